"""The contract that training, scoring and sampling rely on."""

import copy
from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn

from bd3lm.models.attention.plan import AttentionPlan
from bd3lm.models.cache import Cache
from bd3lm.models.head import Head


class Backbone(nn.Module, ABC):
    kv_heads: int
    head_dim: int

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        plan: AttentionPlan,
        mask_rate: Tensor | None = None,
        cache: Cache | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Hidden states after the final norm, (wanted rows, width).

        Args:
            tokens: (batch, seq), as are `positions` and the time input, `mask_rate`.
            rows: flat indices into (batch, the last `plan.read` positions). By default all.
        """

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @property
    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """The units of sharding, compilation and activation checkpointing."""

    @abstractmethod
    def _freeze(self) -> None:
        """Swap modules for their decoding forms. Shared tensors must not be written to."""

    def frozen(self) -> Self:
        """A twin with the same outputs, made fast for decoding. It shares what it does not change."""
        shared = {id(tensor): tensor for tensor in [*self.parameters(), *self.buffers()]}
        twin = copy.deepcopy(self, shared).eval()
        twin._freeze()
        return twin
