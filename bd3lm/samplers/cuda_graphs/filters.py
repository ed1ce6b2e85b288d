"""The rows' filters as an input of a graph, so that a new temperature or nucleus needs no new graph."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bd3lm.models.fast.kernels import ops
from bd3lm.samplers.filters import TokenFilter, draw, nucleus_by_rank

_SMALLEST_TOP_K = 64


@dataclass(frozen=True)
class FilterSteps:
    """The steps that any row of a batch needs. A graph is captured for these, and reads the numbers.

    Its methods take the `table` of `tabulate`, with a line for each row of the `logits`.

    Attributes:
        is_greedy: whether all rows are.
        top_k: a power of two that no row's top-k exceeds, or 0 if no row has one.
    """

    is_greedy: bool
    top_k: int
    has_nucleus: bool

    def probabilities(self, logits: Tensor, table: Tensor) -> Tensor:
        """Map logits (rows, vocabulary) to what each row's `TokenFilter` gives."""
        if self.is_greedy:
            return TokenFilter(temperature=0)(logits)
        temperature, p_nucleus, is_within, _ = table.split(1, 1)
        logits = self._keep_top_k(logits, table)
        probs = ((logits.double() - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
        return nucleus_by_rank(probs, logits, p_nucleus, is_within > 0) if self.has_nucleus else probs

    def draw(self, logits: Tensor, table: Tensor, uniform: Tensor, backend: str) -> Tensor:
        """Draw a token for each row, at its `uniform` number."""
        if self.is_greedy:
            return logits.argmax(-1)
        if backend == "triton":
            return ops.draw(
                self._keep_top_k(logits, table), logits.amax(-1), uniform, table, self.has_nucleus
            )
        return draw(self.probabilities(logits, table), uniform)

    def _keep_top_k(self, logits: Tensor, table: Tensor) -> Tensor:
        if not self.top_k:
            return logits
        top_k, (best, index) = table[:, 3:], logits.topk(min(self.top_k, logits.shape[-1]))
        best = best.masked_fill(torch.arange(best.shape[-1], device=best.device) >= top_k, -torch.inf)
        return torch.full_like(logits, -torch.inf).scatter_(-1, index, best).where(top_k > 0, logits)


@functools.lru_cache(16)
def tabulate(filters: tuple[TokenFilter, ...]) -> tuple[FilterSteps, np.ndarray]:
    """Return the steps, and a line for each filter: its temperature, nucleus, `within` rule and top-k."""
    table = np.array([_line(each) for each in filters], dtype=np.float64)
    is_greedy, top_k = not any(each.temperature for each in filters), int(table[:, 3].max())
    most = max(1 << (top_k - 1).bit_length(), _SMALLEST_TOP_K) if top_k else 0
    return FilterSteps(is_greedy, most, bool(table[:, 1].min() < 1)), table


def _line(each: TokenFilter) -> tuple[float, float, bool, int]:
    if not each.temperature:  # Beside rows that draw, it is a nucleus of the likeliest token alone.
        return 1.0, 1e-300, False, 0
    # No sum reaches 2, so such a row loses no token to rounding when another row has a nucleus.
    p_nucleus = each.p_nucleus if each.p_nucleus < 1 else 2.0
    return each.temperature, p_nucleus, each.nucleus_rule == "within", each.top_k or 0
