"""Orders that depend on the block alone. Each text has one path, so its likelihood is exact (DUEL, 2026)."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.registry import register
from bd3lm.samplers.block import Block
from bd3lm.samplers.rules.base import RULES, RevealRule
from bd3lm.samplers.rules.first_hitting import FirstHitting
from bd3lm.samplers.rules.parallel import FixedOrder, entropy

OrderName = Literal["leftmost", "top_probability", "margin", "entropy", "random"]


@register("ordered")
class Ordered(FixedOrder):
    """One mask a pass: the leftmost, or the one that the model is surest of by some measure.

    `random` is the first-hitting sampler, so that one sweep over `order` includes that baseline.
    """

    order: OrderName = "leftmost"

    def priority(self, probs: Tensor) -> Tensor:
        if self.order == "leftmost":
            return torch.zeros_like(probs[..., 0])
        if self.order == "entropy":
            return entropy(probs)
        first, second = probs.topk(2).values.unbind(-1)
        return -first if self.order == "top_probability" else second - first

    def resolve(self, config: ModelConfig) -> RevealRule:
        return {"leftmost": _Leftmost(), "random": FirstHitting()}.get(self.order, self)


def fixed_order(reveal: str, options: Mapping[str, Any]) -> FixedOrder:
    """Return the rule that `eval.estimator=path` replays."""
    if not issubclass(RULES[reveal], FixedOrder):
        raise UserError(
            f"eval.estimator=path needs an order that the block alone decides, and sampling={reveal} "
            "has none. Use sampling=ordered or entropy_bounded."
        )
    if options.get("order") == "random":
        raise UserError("eval.estimator=path follows one order. For a random one, use exact or orders.")
    return RULES.options(reveal, options)


class _Leftmost(RevealRule):
    """This order is known ahead, so a pass needs the logits of only one position."""

    from_the_left = replays = True

    def reveal(self, block: Block) -> Iterator[None]:
        size = block.masked.shape[1]
        n_left = block.masked.sum(1, keepdims=True) - np.arange(size)
        yield from block.unmask_in_order(block.masked.cumsum(1) - 1, n_left.clip(0) / size)
