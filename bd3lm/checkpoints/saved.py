"""A checkpoint that has been found and described, with its weights still on disk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.models.lora import LoRA, merge_adapters
from bd3lm.models.model import LanguageModel


@dataclass(frozen=True)
class Saved:
    """`tokenizer` is a name where the checkpoint does not hold the files."""

    path: Path
    config: ModelConfig
    tokenizer: Tokenizer | str
    read_weights: Callable[[], Mapping[str, Tensor]]
    lora: LoRA | None = None
    published: bool = False

    def resolve_tokenizer(self, name: str | None = None) -> Tokenizer:
        """The checkpoint's tokenizer. `name` stands in where it has none, and must agree where it has."""
        if isinstance(self.tokenizer, str):
            try:
                return Tokenizer.load(name or self.tokenizer)
            except UserError as error:
                raise UserError(f"{self.path} holds no tokenizer; set data.tokenizer. {error}") from error
        if (
            name not in (None, "bpe")
            and Tokenizer.load(str(name)).fingerprint() != self.tokenizer.fingerprint()
        ):
            raise UserError(f"data.tokenizer={name} is not the tokenizer of {self.path}. Leave it out.")
        return self.tokenizer

    def build(self, config: ModelConfig, tokenizer: Tokenizer, attn_backend: str = "auto") -> LanguageModel:
        """The model in float32 on the CPU, with adapters merged."""
        weights = self.read_weights()
        with torch.random.fork_rng(devices=[]):
            model = LanguageModel(config, tokenizer, attn_backend)
            if self.lora is not None:
                self.lora.attach(model.backbone)
        model.load_weights(weights, self.path)
        merge_adapters(model)
        return model.requires_grad_().eval()


def parse_config(record: Any, source: Path) -> ModelConfig:
    try:
        if unknown := record.keys() - {field.name for field in fields(ModelConfig)}:
            raise UserError(f"{source} has the unknown setting {min(unknown)}.")
        floors = tuple((int(window), float(floor)) for window, floor in record["entropy_floors"])
        return ModelConfig(**{**record, "entropy_floors": floors})
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{source} is damaged: its model settings are incomplete ({error}).") from error
