"""Documents into rows. The plan comes from lengths alone; tokens are read when a row is asked for."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np

from bd3lm.data.batch import PackedBatch, Role, Segment
from bd3lm.data.documents import USUAL
from bd3lm.data.token_store import TokenStore
from bd3lm.errors import UserError


class PackedDataset(ABC):
    """A corpus as numbered rows of `length` places.

    Attributes:
        counts: (rows,) the tokens of each row that count, which are those with `Role.TEXT`.
        efficiency: the share of all places that hold neither fill nor padding.
        scored_bytes: the UTF-8 bytes that the counted tokens stand for.
        units: how many documents, or under `wrap` rows, results are reported for.
        parts: for a `Mixture`, the rows of each of its corpora, by name.
    """

    counts: np.ndarray
    efficiency: float
    scored_bytes: float
    units: int

    def __init__(self, store: TokenStore, length: int, bos_id: int, eos_id: int) -> None:
        self.store, self.length, self.bos_id, self.eos_id = store, length, bos_id, eos_id
        self.parts: dict[str, range] = {}

    def __len__(self) -> int:
        return len(self.counts)

    @abstractmethod
    def segments(self, row: int) -> list[Segment]: ...

    @abstractmethod
    def lengths(self, row: int) -> np.ndarray:
        """Return the physical lengths of the row's segments."""

    @abstractmethod
    def owners(self, row: int) -> np.ndarray:
        """Return the unit that each of the row's segments belongs to."""

    def opening(self) -> Segment:
        """Return the first segment of the corpus that has something to score."""
        return self.segments(0)[0]

    def draws(self, positions: range) -> list[tuple[int, int]]:
        """For each position of the training order, return a part, and how often it was drawn from before."""
        return [(0, position) for position in positions]

    def batch(self, rows: Iterable[int]) -> PackedBatch:
        return PackedBatch.from_rows([self.segments(row) for row in rows], self.length, self.eos_id)


class DocumentDataset(PackedDataset):
    """`BOS text EOS`, cut into segments of at most a row, filled to a multiple of `fill`, best fit.

    Each later segment of a document repeats the last token of the one before, as its given token.
    With `spare`, the fill is that many tokens instead, up to the length of a row.

    Each answer of a conversation is cut and filled as if the conversation ended with it. With `joins_turns`,
    the pieces that this gives share a segment wherever one's fill ends before the next answer's block.
    """

    def __init__(
        self,
        store: TokenStore,
        length: int,
        bos_id: int,
        eos_id: int,
        fill: int,
        spare: int = 0,
        joins_turns: bool = False,
    ) -> None:
        super().__init__(store, length, bos_id, eos_id)
        stride = length - 1
        self._turns, documents = store.turns()
        targets = self._turns["length"] + 1  # Every token but BOS.
        prompts = self._turns["prompt"]
        skipped = prompts // stride  # Pieces that hold only prompt have nothing to score.
        cuts = -(-targets // stride) - skipped
        # These have an entry for each piece of each turn.
        self._turn = np.repeat(np.arange(len(cuts), dtype=np.int32), cuts)
        first = (np.cumsum(cuts) - cuts - skipped).astype(np.int32)
        self._start = (np.arange(len(self._turn), dtype=np.int32) - first[self._turn]) * stride
        real = np.minimum(targets[self._turn] - self._start, stride) + 1
        self._filled = np.minimum(real + spare, length) if spare else -(-real // fill) * fill
        given = np.maximum(prompts[self._turn] - self._start, 0) + 1

        owners = documents[self._turn]
        joins_next = (np.diff(owners) == 0) & (np.diff(self._start) == 0) & joins_turns
        joins_next &= self._filled[:-1] + spare <= given[1:]
        # These have an entry for each segment.
        self._last = np.flatnonzero(np.r_[~joins_next, True]).astype(np.int32)
        self._document, self._size = owners[self._last], self._filled[self._last]
        counted = np.diff(np.cumsum(real - given, dtype=np.int64)[self._last], prepend=0)

        placed = best_fit(self._size, length)
        self._order = np.argsort(placed, kind="stable").astype(np.int32)
        self._bounds = np.r_[0, np.cumsum(np.bincount(placed))]
        self.counts = np.bincount(placed, weights=counted).astype(np.int64)
        self.efficiency = int(real[self._last].sum(dtype=np.int64)) / (len(self) * length)
        self.scored_bytes = float(store.index["bytes"].sum(dtype=np.int64))
        self.units = len(store)

    def _members(self, row: int) -> np.ndarray:
        return self._order[self._bounds[row] : self._bounds[row + 1]]

    def lengths(self, row: int) -> np.ndarray:
        return self._size[self._members(row)]

    def owners(self, row: int) -> np.ndarray:
        return self._document[self._members(row)]

    def segments(self, row: int) -> list[Segment]:
        return list(map(self._segment, self._members(row)))

    def opening(self) -> Segment:
        return self._segment(0)

    def _segment(self, member: int) -> Segment:
        first, last = int(self._last[member - 1]) + 1 if member else 0, int(self._last[member])
        whole = self._piece(last)
        if first == last:
            return whole
        tokens, roles = whole.tokens.copy(), whole.roles
        for earlier in map(self._piece, range(first, last)):
            answer = np.flatnonzero(earlier.roles != Role.GIVEN)
            tokens[answer], roles[answer] = earlier.tokens[answer], earlier.roles[answer]
        return Segment(tokens, roles, context=whole.tokens)

    def _piece(self, number: int) -> Segment:
        turn = self._turns[self._turn[number]]
        start = int(self._start[number])
        size = int(self._filled[number])
        text = self.store.tokens[turn["start"] : turn["start"] + turn["length"]]
        tokens = np.full(size, self.eos_id if turn["last"] == USUAL else int(turn["last"]))
        body = text[max(start - 1, 0) : start + size - 1]
        if start:
            tokens[: len(body)] = body
        else:
            tokens[0] = self.bos_id if turn["first"] == USUAL else turn["first"]
            tokens[1 : 1 + len(body)] = body
        roles = np.full(size, Role.TEXT)
        roles[: max(turn["prompt"] - start, 0) + 1] = Role.GIVEN
        roles[len(text) + 2 - start :] = Role.FILL
        return Segment(tokens, roles)


class WrappedDataset(PackedDataset):
    """One stream of all documents, cut into rows of one segment each. The last row is padded."""

    def __init__(
        self, store: TokenStore, length: int, bos_id: int, eos_id: int, separator: bool, row_specials: bool
    ) -> None:
        super().__init__(store, length, bos_id, eos_id)
        if store.has_prompts:
            raise UserError("Prompts and conversations need data.packing=documents, not wrap.")
        self._specials = row_specials
        self._width = length - 2 * row_specials
        if self._width < 1:
            raise UserError("data.row_specials needs a model.length of at least 3.")
        self._bounds = np.r_[0, np.cumsum(store.index["length"].astype(np.int64) + separator)]
        total = int(self._bounds[-1])
        starts = np.arange(0, total, self._width)
        self._size = np.minimum(total - starts, self._width) + 2 * row_specials
        self.counts = self._size - 1
        self.efficiency = int(self._size.sum()) / (len(self) * length)
        self.units = len(self)
        # A row's given token is not scored, so its share of the bytes does not count either.
        unscored = 0 if row_specials else len(self) / total
        self.scored_bytes = float(store.index["bytes"].sum(dtype=np.int64)) * (1 - unscored)

    def lengths(self, row: int) -> np.ndarray:
        return self._size[row : row + 1]

    def owners(self, row: int) -> np.ndarray:
        return np.array([row])

    def segments(self, row: int) -> list[Segment]:
        start = row * self._width
        stream = np.arange(start, min(start + self._width, self._bounds[-1]))
        documents = np.searchsorted(self._bounds, stream, side="right") - 1
        entries, within = self.store.index[documents], stream - self._bounds[documents]
        is_text = within < entries["length"]
        tokens = np.full(len(stream), self.eos_id)
        tokens[is_text] = self.store.tokens[(entries["start"] + within)[is_text]]
        if self._specials:
            tokens = np.r_[self.bos_id, tokens, self.eos_id]
        roles = np.full(len(tokens), Role.TEXT)
        roles[0] = Role.GIVEN
        return [Segment(tokens, roles)]


def spread(total: int, count: int, parts: Mapping[str, range]) -> list[int]:
    """Return about `count` numbers below `total`, evenly spaced, and at least one of each of the `parts`.

    The first rows alone would be the longest documents.
    """
    chosen = []
    for part in parts.values() or [range(total)]:
        own = min(max(count * len(part) // total, 1), len(part))
        chosen += [part[index * len(part) // own] for index in range(own)]
    return chosen


def best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Return the row of each item under best-fit decreasing, a whole class of equal sizes at a time."""
    # Shuffled first, so that neighbours in the corpus are not neighbours in a row.
    order = np.random.default_rng(0).permutation(len(sizes)).astype(np.int32)
    order = order[np.argsort(sizes[order].astype(np.min_scalar_type(capacity)), kind="stable")]
    ends = np.cumsum(np.bincount(sizes, minlength=capacity + 1))
    placed = np.empty(len(sizes), dtype=np.int32)
    open_rows: dict[int, list[np.ndarray]] = {}  # By the room that they have left.
    rooms: list[int] = []  # Its keys, sorted.
    opened = 0

    def keep(rows: np.ndarray, room: int) -> None:
        if len(rows) and room:
            if room not in open_rows:
                bisect.insort(rooms, room)
            open_rows.setdefault(room, []).append(rows)

    for size in range(capacity, 0, -1):
        items = order[ends[size - 1] : ends[size]]
        while len(items):
            tightest = bisect.bisect_left(rooms, size)
            if tightest < len(rooms):
                room = rooms.pop(tightest)
                rows = np.concatenate(open_rows.pop(room))
            else:
                room = capacity
                rows = np.arange(opened, opened - (-len(items) // (room // size)), dtype=np.int32)
                opened += len(rows)
            # A row that takes an item is then the tightest fit, so it takes all that it can hold.
            each = min(room // size, len(items))
            used = min(len(rows), len(items) // each)
            placed[items[: used * each]] = np.repeat(rows[:used], each)
            items = items[used * each :]
            keep(rows[:used], room - each * size)
            keep(rows[used:], room)
    return placed
