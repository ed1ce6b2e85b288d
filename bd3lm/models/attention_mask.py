"""The block-causal attention mask. `visible` defines it, for training and for decoding.

The back ends in `attention/` skip work by its clauses, so a change to it must be made there too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Role

# A pass runs several copies of a row, called streams. Each noisy one has its own number, from NOISY up.
CLEAN, NOISY = 0, 1


class TokenCoords(NamedTuple):
    """Each token's segment (its piece of a document), block, stream and place. The tensors broadcast."""

    segment: Tensor
    block: Tensor
    stream: Tensor
    position: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "TokenCoords":
        return TokenCoords(*(function(x) for x in self))


@dataclass(frozen=True)
class Window:
    """A sliding window: a token sees only those that are fewer than `size` positions away, on either side.

    With `by_block`, the distance is that between the starts of their blocks, so a block sees all of itself.
    That needs a causal clean stream, in which each token is a block.
    """

    size: int
    by_block: bool = False

    def coordinate(self, coords: TokenCoords) -> Tensor:
        return coords.block if self.by_block else coords.position


def visible(query: TokenCoords, key: TokenCoords, window: Window | None = None) -> Tensor:
    """Within its segment, a token sees its own block of its own stream, and the earlier clean blocks."""
    own_block = (key.stream == query.stream) & (key.block == query.block)
    clean_past = (key.stream == CLEAN) & (key.block < query.block)
    seen = (key.segment == query.segment) & (own_block | clean_past)
    if window is None:
        return seen
    return seen & ((window.coordinate(query) - window.coordinate(key)).abs() < window.size)


def dense_mask(queries: TokenCoords, keys: TokenCoords, window: Window | None = None) -> Tensor:
    """Map (rows, q) and (rows, k) to (rows, 1, q, k), which is true where the query sees the key."""
    return visible(queries.map(lambda x: x[:, None, :, None]), keys.map(lambda x: x[:, None, None]), window)


def required_streams(block_size: int, length: int, shifted: bool) -> tuple[int, ...]:
    """Return the streams that a row's likelihood needs: MDLM has no clean one, and AR no noisy one."""
    if block_size >= length:
        return (NOISY,)
    return (CLEAN,) if shifted and block_size == 1 else (CLEAN, NOISY)


class AttentionPlan(Protocol):
    """A back end's form of the mask, built once for all layers. It is all that a backbone knows of it."""

    @property
    def n_outputs(self) -> int:
        """Only this many positions at the end of each row have an output that is used."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """Map q (rows, heads, q, dim), and k and v (rows, kv heads, k, dim), to (rows, q, heads, dim).

        The queries are those of all positions, or of the last `n_outputs`.
        """


@dataclass(frozen=True)
class SlidingPlan:
    """The plan for a backbone that has a `window`. The layers that slide attend through `sliding`."""

    full: AttentionPlan
    sliding: AttentionPlan

    @property
    def n_outputs(self) -> int:
        return self.full.n_outputs

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        return self.full.attend(q, k, v, scale)


def with_window(build: Callable[[Window | None], AttentionPlan], window: Window | None) -> AttentionPlan:
    """Build a plan, and beside it another for the `window`, if there is one."""
    return build(None) if window is None else SlidingPlan(build(None), build(window))


@dataclass(frozen=True)
class AttentionLayout:
    """The coordinates of a packed batch's tokens, on the host. A row has its streams side by side.

    Attributes:
        coords: (rows, streams * length).
        pattern: `causal` or `full` if each segment needs only causal or unmasked attention, or else `blocks`.
    """

    coords: TokenCoords
    length: int
    pattern: str
    window: Window | None = None

    @classmethod
    def from_batch(
        cls,
        batch: PackedBatch,
        block_size: int,
        streams: Sequence[int],
        clean_causal: bool = False,
        starts_block: Tensor | None = None,
    ) -> Self:
        """Lay out the `streams` of a batch. A block is numbered by the column of its first token.

        Args:
            clean_causal: each clean token is a block of its own, so the clean stream is autoregressive.
            starts_block: (total,) the first token of each block. By default it is every `block_size`-th.
        """
        padding, offsets = batch.roles == Role.PAD, batch.offsets()
        if starts_block is None:
            starts_block = offsets % block_size == 0
        # Padding is a segment of its own, so that no text sees it and no softmax is empty.
        new_segment = ((offsets == 0) | (padding != padding.roll(1))).view(-1, batch.row_length)
        new_block = new_segment | starts_block.view_as(new_segment)
        column = torch.arange(batch.row_length, dtype=torch.int32).expand_as(new_block)
        block_start = (column * new_block).cummax(1).values  # The last column so far at which one began.
        clean_block = column if clean_causal else block_start
        block = torch.cat([clean_block if stream == CLEAN else block_start for stream in streams], 1)
        segment = new_segment.cumsum(1).int().repeat(1, len(streams))
        stream = torch.tensor(streams, dtype=torch.int32).repeat_interleave(batch.row_length)
        pattern = cls.pattern_of(block_size, batch.row_length, streams)
        coords = TokenCoords(segment, block, stream.expand_as(segment), column.repeat(1, len(streams)))
        return cls(coords, batch.row_length, pattern)

    @staticmethod
    def pattern_of(block_size: int, length: int, streams: Sequence[int]) -> str:
        if len(streams) == 1 and block_size >= length:
            return "full"
        return "causal" if tuple(streams) == (CLEAN,) and block_size == 1 else "blocks"

    @property
    def seq_len(self) -> int:
        return self.coords.segment.shape[1]

    def cu_seqlens(self) -> Tensor:
        """Return the int32 boundaries of the segments, with the rows laid end to end."""
        segment = self.coords.segment
        starts = (segment.diff(prepend=torch.full_like(segment[:, :1], -1)) != 0).flatten()
        return torch.cat([starts.nonzero()[:, 0], torch.tensor([len(starts)])]).int()
