"""Low-rank adaptation of a pretrained backbone, through peft."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from bd3lm.errors import UserError, check_int, check_number
from bd3lm.models.backbone import Backbone


@dataclass(frozen=True)
class LoRA:
    """Adapters on every linear layer of the transformer's blocks. MASK's embedding is trained too."""

    rank: int
    alpha: float

    def __post_init__(self) -> None:
        check_int("model.lora.rank", self.rank)
        check_number("model.lora.alpha", self.alpha, "(0, inf)")

    def attach(self, backbone: Backbone) -> None:
        lm: Any = getattr(backbone, "lm", None)
        if lm is None:
            raise UserError("model.lora.rank applies to pretrained backbones only.")
        try:
            import peft
        except ImportError:
            raise UserError("LoRA needs peft: install bd3lm with the `lora` extra.") from None
        settings = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            target_modules="all-linear",
            fan_in_fan_out=lm.config.model_type == "gpt2",
        )
        peft.inject_adapter_in_model(settings, lm)


def merge_adapters(backbone: nn.Module) -> None:
    """Add each adapter to its layer's weight and remove it."""
    for parent in list(backbone.modules()):
        child: Any
        for name, child in parent.named_children():
            if hasattr(child, "base_layer"):
                child.merge()
                setattr(parent, name, child.base_layer)
