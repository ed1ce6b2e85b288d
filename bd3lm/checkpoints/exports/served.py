"""SDAR's and Nemotron's layouts, for which SGLang and vLLM have code."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from bd3lm.checkpoints.adapters import lm, nemotron
from bd3lm.checkpoints.exports.base import ExportFormat
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.models.weights import LazyTensors

_CONFIGURATION = """from transformers import {base}


class {name}({base}):
    model_type = "{kind}"
    # SGLang reads this attribute, and transformers 5 keeps the value in rope_parameters alone.
    rope_theta = {rope_theta!r}
"""
_LAUNCH = """```bash
python -m sglang.launch_server --model-path export --trust-remote-code \\
    --dllm-algorithm {algorithm} --dllm-algorithm-config export/sglang.yaml
```"""


class Served(ExportFormat):
    """MASK is a row of the embeddings and a token of the tokenizer, and the head is not tied.

    Attributes:
        kind, architecture: the `model_type` and the class that an engine looks for.
        base: transformers' class for the same settings. An engine reads them through a subclass.
        usual_mask_id: the one that SGLang has in its code.
        algorithm, algorithm_settings: SGLang's decoder for it, and its settings other than the block size.
    """

    kind: ClassVar[str]
    architecture: ClassVar[str]
    base: ClassVar[str]
    usual_mask_id: ClassVar[int]
    algorithm: ClassVar[str]
    algorithm_settings: ClassVar[str] = ""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.settings: dict[str, Any] = config.transformer or {}
        self.mask_id = config.mask_id
        if config.mask_id == self.settings["vocab_size"]:  # It takes the first row that no token has.
            self.mask_id = max(tokenizer.backend.get_vocab().values()) + 1
            self.tokenizer = _with_mask(tokenizer, self.mask_id)
        self._class = self.architecture.removesuffix("ForCausalLM").removesuffix("Model") + "Config"
        theta = float(self.settings["rope_parameters"]["rope_theta"])
        code = _CONFIGURATION.format(base=self.base, name=self._class, kind=self.kind, rope_theta=theta)
        decoder = f"block_size: {config.block_size}\n{self.algorithm_settings}"
        self.files = {f"configuration_{self.kind}.py": code, "sglang.yaml": decoder}
        self.usage = _LAUNCH.format(algorithm=self.algorithm)

    def demands(self) -> Iterator[tuple[bool, str]]:
        yield self.config.process == "masked", "process=masked"
        window = (self.config.transformer or {}).get("sliding_window") or self.config.length
        yield self.config.length <= window, f"model.length={window}, which is its sliding window"
        yield self.config.drafter is None, "model.lora.noisy_only=false"

    def record(self) -> dict[str, Any]:
        rope = self.settings["rope_parameters"]
        return {key: value for key, value in self.settings.items() if not key.startswith("_")} | {
            "model_type": self.kind,
            "architectures": [self.architecture],
            "auto_map": {"AutoConfig": f"configuration_{self.kind}.{self._class}"},
            "vocab_size": max(self.settings["vocab_size"], self.mask_id + 1),
            "head_dim": self.settings.get("head_dim") or self.config.hidden_size // self.config.n_heads,
            "tie_word_embeddings": False,
            "mask_token_id": self.mask_id,
            "block_size": self.config.block_size,
            "rope_theta": rope["rope_theta"],  # Where transformers 4 looks for them.
            "rope_scaling": None if rope["rope_type"] == "default" else rope,
        }

    def tensors(self, ours: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        theirs, table = lm.from_ours(ours), lm.names_of(self.config).table

        def with_mask_row(name: str) -> Tensor:
            rows = theirs[name if name in theirs else table]
            # A new row of the head is the mean of the others, which is never the likeliest.
            rows = torch.cat([rows, rows.mean(0, keepdim=True)[: self.mask_id == len(rows)]])
            if name == table:
                rows[self.mask_id] = ours[lm.MASK]
            return rows

        return theirs | LazyTensors(
            {name: functools.partial(with_mask_row, name) for name in (table, lm.HEAD)}
        )

    def caveats(self) -> list[str]:
        if self.mask_id == self.usual_mask_id:
            return []
        return [
            f"Its MASK is {self.mask_id}. SGLang has {self.usual_mask_id} in its code, which must be changed."
        ]


def _with_mask(tokenizer: Tokenizer, mask_id: int) -> Tokenizer:
    backend = type(tokenizer.backend).from_str(tokenizer.files["tokenizer.json"])
    backend.add_special_tokens(["<|MASK|>"])
    if backend.token_to_id("<|MASK|>") != mask_id:
        raise UserError(
            f"The tokenizer cannot take <|MASK|> as token {mask_id}: its ids have gaps, or it has one."
        )
    settings = json.dumps(tokenizer.settings | {"mask_token": "<|MASK|>"})
    return Tokenizer(
        tokenizer.files | {"tokenizer.json": backend.to_str(), "tokenizer_config.json": settings}
    )


class SDARFormat(Served):
    name, kind, architecture = "sdar", "sdar", "SDARForCausalLM"
    base, usual_mask_id, algorithm = "Qwen3Config", 151669, "LowConfidence"

    def demands(self) -> Iterator[tuple[bool, str]]:
        config = self.config
        yield (config.transformer or {}).get("model_type") == "qwen3", "model=pretrained on a Qwen 3"
        yield not (config.clean_causal or config.one_block), "algo=bd3lm"
        yield not config.shifted, "model.shifted=false"
        yield from super().demands()

    def caveats(self) -> list[str]:
        grid = "Its blocks started at the prompt's end. SDAR's count from the start of the text."
        return super().caveats() + ([grid] if self.config.aligns_to_prompt else [])


class NemotronFormat(Served):
    name, kind, architecture = "nemotron", "nemotron_labs_diffusion", "NemotronLabsDiffusionModel"
    base, usual_mask_id, algorithm = "Ministral3Config", 100, "FastDiffuser"
    # By default SGLang lets the tokens of the context see each other both ways, and a joint model's do not.
    algorithm_settings = "causal_context: true\nfirst_done_first_out_mode: false\n"

    def demands(self) -> Iterator[tuple[bool, str]]:
        settings = self.config.transformer or {}
        is_llama = settings.get("model_type") in ("llama", "mistral", "ministral", "ministral3")
        is_llama &= not (settings.get("attention_bias") or settings.get("mlp_bias"))
        yield is_llama, "model=pretrained on a Llama, Mistral or Ministral without biases"
        yield self.config.clean_causal, "algo=joint"
        yield from super().demands()

    def caveats(self) -> list[str]:
        return ["SGLang serves this layout only with its pull request 25803.", *super().caveats()]

    def record(self) -> dict[str, Any]:
        record, context = super().record(), BACKBONES[self.config.backbone].context(self.config)
        unscaled = {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": context}
        for key in ("rope_scaling", "layer_types"):
            record.pop(key, None)
        if record.get("sliding_window"):  # Within its window, a layer that slides sees everything.
            record |= {
                "sliding_window": None,
                "max_position_embeddings": min(context, record["sliding_window"]),
            }
        return record | {
            "rope_parameters": unscaled | record["rope_parameters"],
            "dlm_paradigm": "bidirectional",
        }

    def tensors(self, ours: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        plain = super().tensors(ours)
        names = {
            theirs + name.removeprefix(usual): name
            for theirs, usual in nemotron.NAMES.items()
            for name in plain
            if name.startswith(usual)
        }
        return LazyTensors.renamed(plain, names)
