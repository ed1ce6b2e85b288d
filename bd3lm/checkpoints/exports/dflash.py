"""A drafter in one folder that transformers, llama.cpp, vLLM and SGLang all take."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from bd3lm.checkpoints.adapters.dflash import DFLASH, DSPARK
from bd3lm.checkpoints.exports.base import ExportFormat
from bd3lm.checkpoints.targets import DRAFTER
from bd3lm.diffusion.objectives.dflash import drafts_per_block
from bd3lm.models.weights import LazyTensors

_TRANSFORMERS = r"""**transformers** takes one prompt at a time. Its warning about the type is harmless.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer, MuseGlimmerAssistantModel

name = "{target}"
target, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
# Without this renaming, it would draft with random weights.
names = {{r"^fc\.": "encoder.fc.", r"^hidden_norm\.": "encoder.output_norm_enc."}}
drafter = MuseGlimmerAssistantModel.from_pretrained("export", key_mapping=names, dtype=target.dtype)
inputs = {inputs}
ids = target.generate(**inputs, assistant_model=drafter, speculation_type="dflash", max_new_tokens=20)
print(tokenizer.decode(ids[0]))
```

"""
_CHAT = """tokenizer.apply_chat_template(
    [{"role": "user", "content": "What is 12 times 7?"}], add_generation_prompt=True, return_tensors="pt"
)"""
_SERVERS = r"""**llama.cpp** converts the target from a folder. Give it the number of drafts as it is here:
by default it runs a shorter block, which changes the drafts.

```bash
python convert_hf_to_gguf.py TARGET_FOLDER --outfile target.gguf
python convert_hf_to_gguf.py export --target-model-dir TARGET_FOLDER --outfile drafter.gguf
llama-server -m target.gguf -md drafter.gguf --spec-type draft-{method} --spec-draft-n-max {drafts}
```

**vLLM** and **SGLang** have not been run with this export. Their commands are:

```bash
vllm serve {target} \
    --speculative-config '{{"method": "{method}", "model": "export", "num_speculative_tokens": {drafts}}}'
python -m sglang.launch_server --model-path {target} \
    --speculative-algorithm {METHOD} --speculative-draft-model-path export
```"""


class DFlashFormat(ExportFormat):
    """It is z-lab's layout, or for DSpark DeepSpec's without its copies of the target's embeddings and head.

    llama.cpp would take such a copy of the embeddings for the head.
    """

    name = "dflash"
    for_drafters = True

    @property
    def _shape(self) -> dict[str, Any]:
        return self.config.backbone_options["drafter"]

    @property
    def _target(self) -> str | None:
        """The target's Hub id. The path of a folder is the user's own, and is not published."""
        assert self.config.target is not None
        name = self.config.target.name
        return name if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) else None

    def demands(self) -> Iterator[tuple[bool, str]]:
        yield self.config.target is not None, "model=drafter"
        if self.config.target is not None:  # The engines would not agree on what any other mixture means.
            is_plain = not (self._shape["from_anchor"] or self._shape["confidence_head"])
            yield is_plain or self._shape["markov_rank"] > 0, "model.drafter.markov_rank above 0"

    @property
    def usage(self) -> str:  # type: ignore[override]
        method, target = "dspark" if self._shape["markov_rank"] else "dflash", self._target or "TARGET_FOLDER"
        values = {"target": target, "method": method, "METHOD": method.upper()}
        inputs = _CHAT if self.config.chat else 'tokenizer("Once upon", return_tensors="pt")'
        first = _TRANSFORMERS.format(target=target, inputs=inputs) if method == "dflash" else ""
        return first + _SERVERS.format(drafts=drafts_per_block(self.config), **values)

    def load_arguments(self) -> str:
        return '"export"' if self._target else '"export", target="TARGET_FOLDER"'

    def record(self) -> dict[str, Any]:
        from bd3lm.models.drafters.dflash import DrafterSettings  # It imports transformers, which is slow.

        config, shape = self.config, self._shape
        assert config.target is not None
        layers = DrafterSettings(**shape).as_qwen3(config.hidden_size, config.target.context)
        # Some engines look for these on top, and others in `dflash_config`.
        drafting = {"mask_token_id": shape["mask_token_id"], "target_layer_ids": shape["target_layers"]}
        record = (
            layers
            | drafting
            | {
                "architectures": [DFLASH],
                "model_type": "qwen3",
                "block_size": config.draft_block,
                "dflash_config": drafting,
                "num_target_layers": config.n_blocks,
                "vocab_size": config.mask_id,
                "layer_types": ["full_attention"] * shape["n_layers"],
                "rope_theta": shape["rope_parameters"]["rope_theta"],
                "attention_bias": False,
                "tie_word_embeddings": False,
                "bos_token_id": self.tokenizer.bos_id,
                "eos_token_id": self.tokenizer.eos_id,
                "pad_token_id": None,
            }
        )
        if not shape["markov_rank"]:
            return record
        return record | {
            "architectures": [DSPARK],
            "markov_rank": shape["markov_rank"],
            "markov_head_type": "vanilla",
            "sample_from_anchor": shape["from_anchor"],
            "enable_confidence_head": shape["confidence_head"],
            "confidence_head_with_markov": shape["confidence_head"],
        }

    def own_settings(self) -> dict[str, Any]:
        assert self.config.target is not None
        return super().own_settings() | {
            "target": self._target,
            "target_checksum": self.config.target.checksum,
        }

    def tensors(self, ours: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        own = (name for name in ours if name.startswith(DRAFTER) and name != f"{DRAFTER}vocabulary")
        return LazyTensors.renamed(ours, {name.removeprefix(DRAFTER): name for name in own})

    def caveats(self) -> list[str]:
        notes = [] if self._target else ["The export does not name its target, which is a local folder."]
        if size := self._shape["vocab_size"]:
            notes.append(
                f"It was trained and validated on the {size:,} commonest tokens. The export drafts from all, "
                "so its acceptance length may differ: mode=sample on the export measures that."
            )
        return notes + ["transformers does not run DSpark."] * bool(self._shape["markov_rank"])
