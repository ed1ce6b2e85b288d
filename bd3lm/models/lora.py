"""Low-rank adaptation of a pretrained backbone, through peft."""

import functools
import importlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from bd3lm.errors import UserError
from bd3lm.models.backbones.base import BACKBONES, Backbone
from bd3lm.models.config import Drafter, ModelConfig
from bd3lm.models.experts import Experts, router_parts
from bd3lm.models.weights import LazyTensors, allocate
from bd3lm.settings import Natural, Settings

_DRAFTER_RANK = 32


class LoRA(Settings):
    """Adapters on the matrices of the layers and of their experts, but not on routers.

    MASK's embedding is trained too. With `noisy_only` they are a drafter, which is part of the model's
    configuration and never merged.
    """

    section = "model.lora"

    rank: Natural | None = 0
    alpha: PositiveFloat | None = None
    noisy_only: bool = False

    @property
    def merges(self) -> bool:
        return bool(self.rank) and not self.noisy_only

    def unused(self) -> dict[str, str]:
        return {} if self.rank or self.noisy_only else {"model.lora.alpha": "model.lora.rank is 0"}

    def record(self) -> dict[str, Any] | None:
        """Return what a checkpoint keeps."""
        return {"rank": self.rank, "alpha": self.alpha or 2 * (self.rank or 0)} if self.merges else None

    def check(self, config: ModelConfig) -> None:
        if (self.rank or self.noisy_only) and not BACKBONES[config.backbone].pretrained:
            key = "noisy_only" if self.noisy_only else "rank"
            raise UserError(f"model.lora.{key} applies to pretrained backbones only.")
        if config.drafter and self.merges:
            raise UserError(
                "This model is frozen, and only its drafter learns: set model.lora.noisy_only=true."
            )
        if config.drafter and not config.clean_causal:
            raise UserError(f"A drafter is trained with algo=joint, not algo={config.algo}.")

    def drafter(self, config: ModelConfig) -> Drafter:
        """Return the one that `noisy_only` asks for, or that the model has."""
        self.check(replace(config, drafter=None))
        if (own := config.drafter) is None:
            rank = self.rank or _DRAFTER_RANK
            return Drafter(rank, float(self.alpha or 2 * rank), BACKBONES[config.backbone].context(config))
        if (self.rank or own.rank, self.alpha or own.alpha) != (own.rank, own.alpha):
            raise UserError(f"This model's drafter has model.lora.rank={own.rank} and alpha={own.alpha:g}.")
        return own

    def settings(self, layers: Iterable[str], family: str) -> Any:
        """Return peft's configuration for adapters on the linear `layers`."""
        try:
            import peft
        except ImportError:
            raise UserError("LoRA needs peft: install bd3lm with the `lora` extra.") from None
        return peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha or 2 * (self.rank or 0),
            target_modules=list(layers),
            fan_in_fan_out=family == "gpt2",
        )

    def attach(self, backbone: Backbone) -> None:
        """Add the adapters, and freeze the transformer. Its own weights may be on the meta device."""
        if not self.merges:
            return
        lm: Any = backbone.lm
        inside = {module for layer in backbone.layers for module in layer.modules()} - router_parts(backbone)
        linears = {name: m for name, m in lm.named_modules() if m in inside and _is_linear(m)}
        settings = self.settings(linears, lm.config.model_type)
        on_meta = [module.weight for module in linears.values() if module.weight.is_meta]
        for weight in on_meta:  # peft would put the adapters on that device too.
            allocate(weight, "cpu", weight.dtype)
        importlib.import_module("peft").inject_adapter_in_model(settings, lm)
        for weight in on_meta:
            allocate(weight, "meta", weight.dtype)
        for module in lm.modules():
            if isinstance(module, Experts):
                module.add_adapters(settings.r, settings.lora_alpha)

    def merged(self, weights: Mapping[str, Tensor], config: ModelConfig) -> LazyTensors:
        """Merge the adapters into the weights, in float32: W + alpha / rank * B A."""
        transposed = (config.transformer or {}).get("model_type") == "gpt2"

        def merge(name: str, down_name: str) -> Tensor:
            down, up = weights[down_name], weights[down_name.replace(".lora_A.", ".lora_B.")]
            with torch.autocast(down.device.type, enabled=False):
                change = (up @ down).mul_((self.alpha or 2 * down.shape[-2]) / down.shape[-2])
            return weights[plain[name]] + (change.T if transposed else change)

        plain = {name.replace(".base_layer.", "."): name for name in weights if ".lora_" not in name}
        adapted = {re.sub(r"lora_A\.(default\.)?", "", name): name for name in weights if ".lora_A." in name}
        return LazyTensors.renamed(weights, plain) | LazyTensors(
            {name: functools.partial(merge, name, down) for name, down in adapted.items()}
        )


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__.endswith("Conv1D")  # GPT-2's is one too.


def frozen_matrices(backbone: Backbone) -> set[Tensor]:
    """Return the frozen weights that autocast would round in each pass, so that they can be kept rounded."""
    exact: set[Tensor] = {weight for part in router_parts(backbone) for weight in part.parameters()}
    return {x for x in backbone.parameters() if x.ndim > 1 and not x.requires_grad and x not in exact}
