"""Counts the floating-point operations of a pass's matrix products, from its shapes.

The count is the same on every device and back end. It leaves out masked attention scores, padded targets, and
whatever activation checkpointing computes twice.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from bd3lm.models.attention_mask import CLEAN, AttentionLayout, Window


@dataclass(frozen=True)
class PassSize:
    """The size of one pass, summed over its rows.

    Attributes:
        tokens: those of all streams.
        outputs: the tokens whose states are returned.
        context: further tokens that it attends to in a cache.
        pairs: the queries and keys that see each other.
        sliding_pairs: those of them that lie within the backbone's window.
        learns: whether a backward pass follows.
    """

    tokens: int
    outputs: int
    context: int
    pairs: int
    sliding_pairs: int
    learns: bool

    def products(self, part: nn.Module | Tensor, count: int, input_learns: bool = True) -> int:
        """Return the FLOPs of applying a matrix, or each one of a module, to `count` tokens.

        A backward pass repeats the product if the input needs a gradient (`input_learns`), and again if the
        matrix is trained.
        """
        matrices = [part] if isinstance(part, Tensor) else [x for x in part.parameters() if x.ndim > 1]
        passes = (1 + input_learns + x.requires_grad if self.learns else 1 for x in matrices)
        return sum(2 * count * x.numel() * n for x, n in zip(matrices, passes, strict=True))

    def attention(self, width: int, layers: int, slides: bool = False) -> int:
        """Return the FLOPs of the scores and the weighted sums. `width` is that of all query heads."""
        return 4 * (self.sliding_pairs if slides else self.pairs) * width * layers * (3 if self.learns else 1)


def visible_pairs(layout: AttentionLayout, n_queries: int, window: Window | None = None) -> int:
    """Count what `attention_mask.visible` allows the last `n_queries` tokens of each row, without a mask."""
    segment, block, stream = (x.numpy().astype(np.int64) for x in layout.coords[:3])
    # Number all blocks of the batch, in the order in which a clean stream has them.
    segment_start = (np.arange(len(segment))[:, None] * (segment.max() + 1) + segment) * (block.max() + 1)
    number = segment_start + block
    clean = number[stream == CLEAN]
    segment_start, number, stream = (x[:, -n_queries:].ravel() for x in (segment_start, number, stream))
    clean_past = np.searchsorted(clean, number) - np.searchsorted(clean, segment_start)
    block_ends = np.flatnonzero((np.diff(number) != 0) | (np.diff(stream) != 0))
    block_sizes = np.diff(np.r_[-1, block_ends, len(number) - 1])
    own_block = np.repeat(block_sizes, block_sizes)
    if window is None:
        return int((clean_past + own_block).sum())
    place = np.arange(len(number)) - np.repeat(block_sizes.cumsum() - block_sizes, block_sizes)
    if window.by_block:
        return int((np.minimum(clean_past, window.size - 1) + own_block).sum())
    before, onwards = clean_past + place, own_block - place
    return int((np.minimum(before, window.size - 1) + np.minimum(onwards, window.size)).sum())
