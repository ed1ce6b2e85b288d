"""LLaDA2.0 and 2.1: GLM-4's mixture of experts under other names, unshifted and block-causal."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from bd3lm.checkpoints.adapters.family import GREEDY, Family
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.models.weights import LazyTensors

_NAMES = {
    "word_embeddings": "embed_tokens",
    "attention.dense": "attention.o_proj",
    "query_layernorm": "q_norm",
    "key_layernorm": "k_norm",
    ".attention.": ".self_attn.",
    "expert_bias": "e_score_correction_bias",
}
_JOINED = "query_key_value"
# What their configuration class takes for a missing key.
_DEFAULTS = {
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 2.5,
}
_DEFAULTS |= {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 0}


class LLaDA2(Family):
    architectures = {"llada2_moe": "glm4_moe"}
    mask_tokens = ("<|mask|>",)
    stop_tokens = ("<|role_end|>",)
    sampler = GREEDY | {"confidence_threshold": 0.95}

    def _is_version(self, minor: int) -> bool:
        return re.search(rf"llada[-_]?2[._]?{minor}(?![\db])", self.name) is not None

    def transformer(self) -> dict[str, Any]:
        record = self.record
        if record.get("expert_capacity") or self._is_version(2):
            raise UserError(
                f"{self.source} is LLaDA2.2, which inserts and deletes tokens, and limits the experts of a "
                "block. Only LLaDA2.0 and 2.1 load."
            )
        self.require_values(use_bias=(False,), score_function=(None, "sigmoid"), norm_head=(None, False))
        return (
            _DEFAULTS
            | super().transformer()
            | {
                "n_routed_experts": record["num_experts"],
                "n_shared_experts": record["num_shared_experts"],
                "attention_bias": record.get("use_qkv_bias", False),
                # Their router does not read its own key of this name.
                "norm_topk_prob": record["num_experts_per_tok"] > 1,
            }
        )

    def method(self) -> tuple[str, int | None]:
        self.assumed.append("block_size")
        return "bd3lm", 32

    def own_sampler(self, tokenizer: Tokenizer) -> Mapping[str, Any]:
        """Version 2.1 edits, and only its name tells it from 2.0."""
        return self.sampler | ({"reveal": "editing", "edit_threshold": 0.9} if self._is_version(1) else {})

    def rename(self, name: str) -> str:
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        return name

    def tensors(self, theirs: Mapping[str, Tensor], config: ModelConfig) -> Mapping[str, Tensor]:
        """One tensor holds the rows of the queries, the keys and the values."""
        key_heads = (config.transformer or {})["num_key_value_heads"]
        heads = [config.n_heads, key_heads, key_heads]

        def part(name: str, index: int) -> Tensor:
            return theirs[name].unflatten(0, (sum(heads), -1)).split(heads)[index].flatten(0, 1)

        readers = LazyTensors.mapped(theirs).readers
        for name in [name for name in theirs if _JOINED in name]:
            del readers[name]
            for index, kind in enumerate("qkv"):
                readers[name.replace(_JOINED, f"{kind}_proj")] = functools.partial(part, name, index)
        return super().tensors(LazyTensors(readers), config)
