"""The head: from hidden states to log-probabilities and the cross-entropy."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bd3lm.models.fast.cross_entropy import FusedCrossEntropy, chunk_rows
from bd3lm.models.fast.layers import FastLinear, float32_logits


def with_mask_column(logits: Tensor, mask_id: int) -> Tensor:
    """Pad logits to the whole vocabulary. A pretrained head has no column for MASK."""
    missing = mask_id + 1 - logits.shape[-1]
    return F.pad(logits, (0, missing), value=-torch.inf) if missing > 0 else logits


@dataclass(frozen=True)
class Head:
    """A linear projection that never predicts MASK. Callers pass only the hidden states that they need.

    Attributes:
        projection: an `nn.Linear`, or a module that wraps one and has its `weight`.
        transform: the modules that an encoder applies before the projection.
        cap: if given, each logit x becomes cap * tanh(x / cap).
        compiles: whether the loss goes through `torch.compile`.
    """

    projection: Any
    mask_id: int
    transform: tuple[Callable[[Tensor], Tensor], ...] = field(default=(), kw_only=True)
    cap: float | None = field(default=None, kw_only=True)
    compiles: bool = field(default=False, kw_only=True)

    @property
    def _is_bare_linear(self) -> bool:
        """Whether the projection has no hook and no adapter, so that a fused kernel may bypass it."""
        layer = self.projection
        return type(layer) in (nn.Linear, FastLinear) and not (
            layer._forward_hooks or layer._forward_pre_hooks
        )

    def _transformed(self, hidden: Tensor) -> Tensor:
        for step in self.transform:
            hidden = step(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Return logits in float32. Near -100, where GPT-2's logits lie, bfloat16's values are 0.5 apart."""
        layer, kind = self.projection, "cuda" if hidden.is_cuda else "cpu"
        hidden = self._transformed(hidden)
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            if self._is_bare_linear:
                logits = float32_logits(hidden, layer.weight, layer.bias)
            else:
                logits = layer(hidden.to(layer.weight.dtype)).float()
                logits = logits.clone() if logits.requires_grad else logits
        if self.cap is not None:
            logits = self.cap * torch.tanh(logits / self.cap)
        logits[..., self.mask_id : self.mask_id + 1] = -torch.inf
        return logits

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Map (n, hidden size) to (n, vocabulary). MASK's column is minus infinity."""
        return with_mask_column(self.logits(hidden), self.mask_id).log_softmax(-1)

    def map(self, cost: Callable[..., Tensor], hidden: Tensor, *values: Tensor) -> Tensor:
        """Compute `cost(log_probs, *values)` a chunk of tokens at a time, so that the logits fit."""

        def run(part: Tensor, *rest: Tensor) -> Tensor:
            return cost(self.log_probs(part), *rest)

        chunk_size = chunk_rows(self.projection.weight)
        if len(hidden) <= chunk_size:
            return run(hidden, *values)
        chunks = zip(*(x.split(chunk_size) for x in (hidden, *values)), strict=True)
        return torch.cat([checkpoint(run, *chunk, use_reentrant=False) for chunk in chunks])

    def loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the sum of weight * -log p(target). The last two lines are that in plain PyTorch."""
        if not targets.shape == weights.shape == hidden.shape[:1]:
            raise ValueError(f"Targets and weights must both have the shape ({len(hidden)},).")
        # The fused kernel has no gradient for the weights.
        if self._is_bare_linear and self.cap is None and not weights.requires_grad:
            weight, bias = self.projection.weight, self.projection.bias
            return FusedCrossEntropy.apply(
                self._transformed(hidden), weight, bias, targets, weights, self.mask_id, self.compiles
            )
        picked = self.map(lambda log_probs, wanted: log_probs.gather(1, wanted), hidden, targets[:, None])
        return -(weights * picked[:, 0]).sum()
