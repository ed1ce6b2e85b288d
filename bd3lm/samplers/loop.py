"""The one decoding loop, for every objective and reveal rule."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from bd3lm.diffusion.objectives.base import Objective
from bd3lm.samplers.block import Block
from bd3lm.samplers.decoder import Decoder
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.rows import Row, Stops
from bd3lm.samplers.rules.base import RevealRule

_PREFILL_TOKENS = 8192  # Bounds the activations of one prefill pass.


@dataclass(frozen=True)
class Loop:
    decoder: Decoder
    objective: Objective
    rule: RevealRule
    token_filter: TokenFilter
    stops: Stops
    stride: int
    seed: int

    @torch.inference_mode()
    def run(self, queue: Iterable[Row]) -> Iterator[Block | Row]:
        """Yield the `Block` after each reveal, and each `Row` once its block is finished and judged."""
        config, waiting = self.objective.config, (row.restart() for row in queue)
        rows = list(itertools.islice(waiting, self.decoder.batch))
        while rows:
            tokens = np.array([row.open_block(config, self.stride) for row in rows])
            self._prefill(rows)
            block = Block(rows, tokens, self.decoder, self.objective, self.token_filter, self.seed)
            if block.reveal_leading():
                yield block
            if block.masked.any():
                for _ in self.rule.reveal(block):
                    yield block
            for row, finished, passes in zip(rows, block.tokens.tolist(), block.passes.tolist(), strict=True):
                row.nfe, fresh_from = row.nfe + passes, row.done
                row.close_block(finished, config.mask_id)
                self.stops.apply(row, fresh_from)
                yield row
            self._refill(rows, waiting)

    def _prefill(self, rows: list[Row]) -> None:
        """Cache each row's window, except its last finished block: that shares the next pass."""
        if self.decoder.cache is None:
            return
        size = self.objective.block_size
        behind = [place for place, row in enumerate(rows) if row.start - row.cached > size]
        for place in behind:
            rows[place].cached = rows[place].start - size
            rows[place].nfe += 1
        behind.sort(key=lambda place: rows[place].cached, reverse=True)
        while behind:
            count = max(1, _PREFILL_TOKENS // rows[behind[0]].cached)
            group, behind = behind[:count], behind[count:]
            windows = [rows[place].tokens[rows[place].offset :][: rows[place].cached] for place in group]
            self.decoder.prefill(group, windows)

    def _refill(self, rows: list[Row], waiting: Iterator[Row]) -> None:
        """A row that has ended gives its place to a waiting one, or else to the batch's last."""
        for place in reversed(range(len(rows))):
            if rows[place].stop_reason is None:
                continue
            successor = next(waiting, None) or rows.pop()
            if place < len(rows):
                rows[place] = successor
                if successor.cached and self.decoder.cache is not None:
                    self.decoder.cache.move(len(rows), place, successor.cached)
