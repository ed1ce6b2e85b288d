"""Several corpora as one: those that `data.weights` mixes, and the named sets of `data.valid`."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bd3lm.data.batch import Segment
from bd3lm.data.documents import Document
from bd3lm.data.packing import PackedDataset


@dataclass(frozen=True)
class Sources:
    """Several sources of documents that go into one token store. The keys name them in messages."""

    parts: Mapping[str, Any]

    def identity(self) -> object:
        return {"parts": [source.identity() for source in self.parts.values()]}

    def documents(self) -> Iterator[Document]:
        """Yield as much text of each part as of the others, so that a new tokenizer learns from all."""

        def with_offsets(source: Any) -> Iterator[tuple[int, Document]]:
            offset = 0
            for document in source.documents():
                yield offset, document
                offset += sum(map(len, document.texts()))

        merged = heapq.merge(*map(with_offsets, self.parts.values()), key=lambda pair: pair[0])
        return (document for _, document in merged)


class Mixture(PackedDataset):
    """Corpora that are each packed by themselves, with their rows numbered one after another.

    Args:
        weights: each one's share of the tokens that training draws, in any unit.
    """

    def __init__(self, corpora: Mapping[str, PackedDataset], weights: Mapping[str, float]) -> None:
        self._corpora = each = list(corpora.values())
        super().__init__(each[0].store, each[0].length, each[0].bos_id, each[0].eos_id)
        self._first_rows = np.cumsum([0, *map(len, each)])
        self._first_units = np.cumsum([0, *(rows.units for rows in each)])
        self.parts = {name: range(*self._first_rows[n : n + 2]) for n, name in enumerate(corpora)}
        self.counts = np.concatenate([rows.counts for rows in each])
        self.efficiency = sum(rows.efficiency * len(rows) for rows in each) / len(self)
        self.scored_bytes, self.units = sum(rows.scored_bytes for rows in each), int(self._first_units[-1])
        # A corpus whose rows hold fewer tokens needs more of them for the same share.
        rates = np.array([weights[name] / rows.counts.mean() for name, rows in corpora.items()])
        self.row_shares = rates / rates.sum()

    def _locate(self, row: int) -> tuple[int, int]:
        part = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        return part, row - int(self._first_rows[part])

    def segments(self, row: int) -> list[Segment]:
        part, own = self._locate(row)
        return self._corpora[part].segments(own)

    def lengths(self, row: int) -> np.ndarray:
        part, own = self._locate(row)
        return self._corpora[part].lengths(own)

    def owners(self, row: int) -> np.ndarray:
        part, own = self._locate(row)
        return self._corpora[part].owners(own) + self._first_units[part]

    def opening(self) -> Segment:
        return self._corpora[0].opening()

    def unit_names(self) -> list[str]:
        """Return the name of the corpus that each document, or under `wrap` each row, belongs to."""
        return np.repeat(list(self.parts), np.diff(self._first_units)).tolist()

    def draws(self, positions: range) -> list[tuple[int, int]]:
        """A part's k-th draw is due at (k + 1/2) / its share of the rows, and draws come in that order.

        So any stretch of a run has the right shares to within a few rows, and no earlier step is needed.
        """
        shares, margin = self.row_shares, 2 * len(self.row_shares)
        first = np.floor(max(positions.start - margin, 0) * shares + 0.5).astype(np.int64)
        numbers = first[:, None] + np.arange(len(positions) + 2 * margin)  # (parts, candidates)
        order = np.argsort((numbers + 0.5) / shares[:, None], axis=None, kind="stable")
        order = order[positions.start - first.sum() :][: len(positions)]
        return list(zip((order // numbers.shape[1]).tolist(), numbers.ravel()[order].tolist(), strict=True))
