"""The rows' filters as an input of a graph, so that a request with another filter needs no new graph."""

import functools

import numpy as np
from torch import Tensor

from bd3lm.models.fast.kernels import ops
from bd3lm.samplers.filters import TokenFilter, draw, nucleus_by_rank

# A graph is captured for one of these levels. From NUCLEUS on, each serves all filters of the lower ones.
GREEDY, TEMPERATURE, NUCLEUS, TOP_K = range(4)


def level_for(filters: tuple[TokenFilter, ...], at_least: int = GREEDY) -> int:
    """Return the lowest level that serves all the `filters`."""
    drawing = [own for own in filters if own.temperature]
    needed = (TOP_K if own.top_k else NUCLEUS if own.p_nucleus < 1 else TEMPERATURE for own in drawing)
    level = max([at_least, *needed])
    # Greedy rows are served as a nucleus of one token.
    return NUCLEUS if level == TEMPERATURE and len(drawing) < len(filters) else level


@functools.lru_cache(16)
def tabulate(filters: tuple[TokenFilter, ...]) -> np.ndarray:
    """Return a line for each filter: its temperature, its nucleus, 1 for the rule `within`, and its top-k."""

    def line(own: TokenFilter) -> tuple[float, ...]:
        if not own.temperature:
            return 1.0, 1e-300, False, np.inf
        p_nucleus = own.p_nucleus if own.p_nucleus < 1 else 2.0  # No sum reaches 2, however it is rounded.
        return own.temperature, p_nucleus, own.nucleus_rule == "within", own.top_k or np.inf

    return np.array(list(map(line, filters)), dtype=np.float64)


def filter_rows(level: int, logits: Tensor, table: Tensor) -> Tensor:
    """Map logits (rows, vocabulary) to what each row's `TokenFilter` gives. `table` has a line for each."""
    if level == GREEDY:
        return TokenFilter(temperature=0)(logits)
    temperature, p_nucleus, is_within, top_k = table.split(1, 1)
    probs = ((logits.double() - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    return probs if level == TEMPERATURE else nucleus_by_rank(probs, logits, p_nucleus, is_within > 0, top_k)


def draw_rows(level: int, logits: Tensor, table: Tensor, uniform: Tensor, backend: str) -> Tensor:
    """Draw a token for each row, at its `uniform` number."""
    if level == GREEDY:
        return logits.argmax(-1)
    if backend == "triton" and level < TOP_K:
        return ops.draw(logits, logits.amax(-1), uniform, table, level == NUCLEUS)
    return draw(filter_rows(level, logits, table), uniform)
