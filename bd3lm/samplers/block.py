"""The block that each row is working on: all that a reveal rule sees."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bd3lm.diffusion.objectives.base import Objective
from bd3lm.samplers.decoder import Decoder, padded
from bd3lm.samplers.filters import TokenFilter, draw
from bd3lm.samplers.rows import Row


class Block:
    """One block for each row, wherever in its sequence that row stands.

    Attributes:
        tokens: (rows, block size) on the device. A rule fills in its masks.
        masked: (rows, block size) on the host: the masks that the rule started with.
        passes: (rows,) the forward passes that each row has needed.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        tokens: np.ndarray,
        decoder: Decoder,
        objective: Objective,
        token_filter: TokenFilter,
        seed: int,
    ) -> None:
        self.rows, self.decoder, self.filter = list(rows), decoder, token_filter
        self.send = decoder.send
        self.mask_id, self.shifted = objective.config.mask_id, objective.shifted
        self.masked = tokens == self.mask_id
        self.tokens = self.send(tokens)
        self.passes = np.zeros(len(rows), dtype=np.int64)
        self._rngs = [row.generator(seed) for row in rows]
        self._start = self.send(np.array([row.start for row in rows]))
        self._cached = self.send(np.array([row.cached for row in rows]))
        self._no_rate = torch.zeros(len(rows), device=decoder.device)
        # Finished blocks that are not in the cache. They ride along with the next pass.
        self._pending = self.send(
            padded([row.tokens[row.offset + row.cached : row.block_start] for row in rows])
        )
        self._reach = max(row.cached for row in rows)

    def uniform(self, *shape: int) -> np.ndarray:
        """(rows, *shape) from each row's own generator. The shape must not depend on the batch."""
        return np.stack([rng.random(shape) for rng in self._rngs])

    def predict(
        self, wanted: Tensor, active: np.ndarray, copies: Tensor | None = None, rate: Tensor | None = None
    ) -> Tensor:
        """Logits (rows, n, vocabulary) for the positions `wanted`, (rows, n). Valid until the next call.

        Args:
            active: (rows,) the rows that need this pass.
            copies: (rows, copies, block size), run in place of `tokens` without seeing each other.
                `wanted` then counts through all of them.
            rate: (rows,) the mask rate, for time conditioning.
        """
        noisy = self.tokens if copies is None else copies.flatten(1)
        columns = (wanted - 1).clamp(min=0) if self.shifted else wanted
        return self._pass(noisy, noisy.shape[1], columns, active, rate)

    def write(self, positions: Tensor, tokens: Tensor, chosen: Tensor) -> None:
        """Reveal `tokens` at `positions` where `chosen`. All are (rows, n); other positions may repeat."""
        size = self.tokens.shape[1]
        spare = torch.nn.functional.pad(self.tokens, (0, 1))
        self.tokens = spare.scatter_(1, positions.masked_fill(~chosen, size), tokens)[:, :size]

    def reveal_leading(self) -> bool:
        """Under a shift, draw each block's first token from the clean block before it."""
        if not self.shifted:
            return False
        uniform, due = self.uniform(1), self.masked[:, 0].copy()
        if due.any():
            first = torch.zeros_like(self.tokens[:, :1])
            tokens = draw(self.filter(self._pass(self.tokens, 0, first - 1, due, None)), self.send(uniform))
            self.write(first, tokens, self.send(due)[:, None])
            self.masked[:, 0] = False
        return bool(due.any())

    def _pass(
        self, noisy: Tensor, n_noisy: int, columns: Tensor, active: np.ndarray, rate: Tensor | None
    ) -> Tensor:
        feed, n_clean = noisy, self._pending.shape[1]
        if n_clean:
            lead = (self._start - self._cached)[:, None]
            column = torch.arange(n_clean + n_noisy, device=feed.device)
            source = torch.where(column < lead, column, column - lead + n_clean)
            both = torch.cat([self._pending, noisy], 1)
            feed = both.gather(1, source.clamp(max=both.shape[1] - 1))
            columns = (columns + lead).clamp(min=0)
        rate = self._no_rate if rate is None else rate.float()
        logits = self.decoder.step(
            self._reach + feed.shape[1], feed, self._cached, self._start, rate, columns
        )
        self.passes += active
        if n_clean and self.decoder.cache is not None:
            for row in self.rows:
                row.cached = row.start
            self._cached, self._pending = self._start, self._pending[:, :0]
            self._reach = max(row.start for row in self.rows)
        return logits
