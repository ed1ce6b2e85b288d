"""The base class of backbones: what training, scoring and sampling need of a network."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from bd3lm.models.attention_mask import AttentionPlan, Window
from bd3lm.models.config import ModelConfig
from bd3lm.models.flops import PassSize
from bd3lm.models.head import Head
from bd3lm.models.kv_cache import Cache
from bd3lm.registry import Registry
from bd3lm.settings import Settings


class Backbone(nn.Module, ABC):
    """Maps token ids to hidden states. Tokens meet only in `plan.attend`, and it keeps no state.

    Attributes:
        kv_heads, head_dim: the shape of the keys and values that a cache must hold.
        pretrained: whether it starts from the weights of a transformers model.
        window: the sliding window of some of its layers. These attend through `plan.sliding`.
        has_router_loss: whether `forward` takes the keyword `is_real`, and then reports on its routers.
        self_conditioning: under `algo.self_conditioning`, the module that `forward` applies to the embedded
            tokens and its keyword `previous`. Such a backbone has an `embedding_table` too.
    """

    class Options(Settings):
        """The backbone's own `model.*` keys."""

        section = "model"

    pretrained: ClassVar[bool] = False
    window: Window | None = None
    has_router_loss: bool = False
    self_conditioning: nn.Module

    def __init__(self, config: ModelConfig, options: Any) -> None:
        super().__init__()
        self.query_heads = self.kv_heads = config.n_heads
        self.head_dim = config.hidden_size // config.n_heads

    @classmethod
    def is_masked_lm(cls, config: ModelConfig) -> bool:
        """Return whether it was pretrained as BERT was, on texts that all end with EOS."""
        return False

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """Raise `UserError` for a configuration that this backbone cannot serve."""

    @classmethod
    def context(cls, config: ModelConfig) -> int:
        """Return the longest context that the weights can serve."""
        return config.length

    @classmethod
    def build(cls, config: ModelConfig) -> Self:
        """Build it with random weights."""
        return cls(config, BACKBONES.options(config.backbone, config.backbone_options))

    @classmethod
    def empty(cls, config: ModelConfig) -> Self:
        """Build it for weights that are about to be loaded. Its parameters may be on the meta device."""
        return cls.build(config)

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        plan: AttentionPlan,
        mask_rate: Tensor | None = None,
        cache: Cache | None = None,
        rows: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Return the hidden states after the final norm, as `select` picks them.

        `tokens`, `positions` and the time input, `mask_rate`, are (batch, seq). A backbone with losses of
        its own, such as a router's, returns a dict of them too.
        """

    @staticmethod
    def select(x: Tensor, plan: AttentionPlan, rows: Tensor | None) -> Tensor:
        """Flatten the last `plan.n_outputs` positions of (batch, seq, width), and keep their `rows`."""
        flat = x[:, -plan.n_outputs :].flatten(0, 1)
        return flat if rows is None else flat.index_select(0, rows)

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @property
    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """One module for each attention call. Each is sharded, compiled and checkpointed as a unit."""

    @property
    def embedding_table(self) -> Tensor:
        """(vocabulary, hidden size). It may lack the last row, which is then MASK's."""
        raise NotImplementedError

    def cache_shapes(self) -> list[tuple[int, int]]:
        """Return the number and the size of the key heads of each of the `layers`."""
        return [(self.kv_heads, self.head_dim)] * len(self.layers)

    def layer_matrices(self) -> set[Tensor]:
        """Return the weights that Muon orthogonalises. One of three dimensions is a stack of matrices."""
        named = (pair for layer in self.layers for pair in layer.named_parameters())
        # Without time, a modulation's gradient has rank 1: there is nothing to orthogonalise.
        return {weight for name, weight in named if weight.ndim == 2 and "adaLN" not in name}

    def waits_for_device(self, dtype: torch.dtype) -> bool:
        """Return whether a pass reads values back from its GPU. A CUDA graph cannot capture such a pass."""
        return False

    def flops(self, size: PassSize) -> int:
        """Count a pass in which each matrix of the `layers` meets every token, and the head the outputs."""
        products = sum(size.products(layer, size.tokens) for layer in self.layers)
        attention = size.attention(self.query_heads * self.head_dim, len(self.layers))
        return products + attention + size.products(self.head.projection, size.outputs)

    def freeze(self) -> None:
        """Optional: swap modules for forms that decode faster. The backbone is not trained or saved again."""


BACKBONES: Registry[Backbone] = Registry("model.backbone", Backbone)
