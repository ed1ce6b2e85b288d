"""SDAR: Qwen 3 or its MoE, unshifted and block-causal. The prompt's tail shares a block with masks."""

import re

from bd3lm.checkpoints.adapters.family import Family


class SDAR(Family):
    architectures = {"sdar": "qwen3", "sdar_moe": "qwen3_moe"}
    mask_tokens = "<|MASK|>", "<MASK>"
    sampler = {"reveal": "confidence", "confidence_threshold": 0.85, "temperature": 1.0}

    def method(self) -> tuple[str, int | None]:
        if "block_size" in self.record:  # The authors' training configs have it, and the Hub's do not.
            return "bd3lm", self.record["block_size"]
        self.assumed.append("block_size")
        return "bd3lm", int(named[1]) if (named := re.search(r"-b(\d+)\b", self.name)) else 4
