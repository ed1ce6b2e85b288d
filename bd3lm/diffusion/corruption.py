"""Which tokens of a packed batch are hidden, and what the model is then given. All on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Role
from bd3lm.diffusion.noise.base import Noise
from bd3lm.diffusion.objectives.base import Objective
from bd3lm.models.visibility import CLEAN, Layout


class Corruption(NamedTuple):
    """(total,) for each token: is it masked, and its block's loss weight and mask rate."""

    masked: np.ndarray
    weight: np.ndarray
    rate: np.ndarray


class Blocks:
    """A batch cut into blocks, numbered through all rows. Row padding counts as blocks too.

    Attributes:
        segment: (total,) the segment of each token. `block` and `row` are alike.
        leading: (total,) under a shift, the scored tokens that open a block. They are never masked.
        maskable: (total,) the other scored tokens.
        sizes: (blocks,) the number of maskable tokens.
    """

    def __init__(self, batch: PackedBatch, objective: Objective) -> None:
        self.batch, self.objective = batch, objective
        self.roles, self.tokens = batch.roles.numpy(), batch.tokens.numpy()
        self.segment = batch.segment_ids().numpy()
        self.row = np.arange(len(self.roles)) // batch.row_length
        opens = batch.offsets().numpy() % objective.block_size == 0
        self.block = opens.cumsum() - 1
        self.first = np.flatnonzero(opens)
        scored = (self.roles == Role.TEXT) | (self.roles == Role.FILL)
        self.leading = scored & opens & objective.shifted
        self.maskable = scored & ~self.leading
        self.sizes = np.bincount(self.block[self.maskable], minlength=len(self.first))

    def real_blocks(self, row: int) -> np.ndarray:
        """The numbers of the row's blocks that are not padding."""
        return np.flatnonzero((self.row[self.first] == row) & (self.roles[self.first] != Role.PAD))

    def ranks(self, keys: np.ndarray) -> np.ndarray:
        """(total,) each token's rank in its block by `keys`. Tokens that cannot be masked come last."""
        order = np.lexsort((keys, ~self.maskable, self.block))
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - self.first[self.block]
        return ranks

    def corrupt(
        self, noise: Noise, quantiles: Sequence[np.ndarray], rngs: Sequence[np.random.Generator]
    ) -> Corruption:
        """Each row has its own generator, and a quantile for each of its `real_blocks`."""
        weight, rate = np.zeros((2, len(self.sizes)))
        count = np.full(len(self.sizes), -1)
        for row, (levels, rng) in enumerate(zip(quantiles, rngs, strict=True)):
            blocks = self.real_blocks(row)
            noised = self.sizes[blocks] > 0
            blocks = blocks[noised]
            draw = noise.draw(self.sizes[blocks], levels[noised], rng)
            weight[blocks], rate[blocks] = draw.weight, draw.rate
            if draw.masks is not None:
                count[blocks] = draw.masks
        uniform = np.concatenate([rng.random(self.batch.row_length) for rng in rngs])
        weight, rate, count = weight[self.block], rate[self.block], count[self.block]
        masked = np.where(count < 0, uniform < rate, self.ranks(uniform) < count)
        return Corruption(masked & self.maskable, weight, rate)

    def noisy_tokens(self, masked: np.ndarray) -> np.ndarray:
        return np.where(masked | (self.roles == Role.BLANK), self.objective.config.mask_id, self.tokens)


@dataclass(frozen=True)
class NoisedBatch:
    """The inputs of one training pass.

    Attributes:
        tokens: (rows, streams * length), as are `positions` and `mask_rate`.
        read: how many of a row's last positions hold predictions.
        rows: (n,) where the predictions are, among those. `targets` and `weights` are alike.
        unmasked: how many segments have nothing to predict under this noise, of `segments`.
    """

    tokens: Tensor
    positions: Tensor
    mask_rate: Tensor | None
    layout: Layout
    read: int
    rows: Tensor
    targets: Tensor
    weights: Tensor
    unmasked: int
    segments: int

    @classmethod
    def of(cls, blocks: Blocks, corruption: Corruption, total_tokens: int) -> "NoisedBatch":
        """The weights are divided by `total_tokens`, the token count of the whole global batch."""
        batch, objective = blocks.batch, blocks.objective
        length, streams = batch.row_length, objective.streams

        def join(clean: np.ndarray, noisy: np.ndarray) -> Tensor:
            parts = [(clean if stream == CLEAN else noisy).reshape(-1, length) for stream in streams]
            return torch.from_numpy(np.concatenate(parts, 1))

        scored = np.flatnonzero(corruption.masked | blocks.leading)
        leading = blocks.leading[scored]
        read = length * len(streams) if objective.shifted else length
        row, column = np.divmod(scored - objective.shifted, length)
        rows = row * read + column + np.where(leading, 0, read - length)
        weights = np.where(leading, 1.0, corruption.weight[scored]) / max(total_tokens, 1)
        # oneDNN compiles a kernel for each size, and an empty pass would leave some ranks without
        # gradients. So the predictions are rounded up with weightless ones.
        spare = (0, -len(scored) % 64 if len(scored) else 64)
        filler = int(objective.config.mask_id == 0)
        timed = objective.config.time_conditioning
        segments = int((batch.cu_seqlens.diff() > 0).sum())
        return cls(
            tokens=join(blocks.tokens, blocks.noisy_tokens(corruption.masked)),
            positions=join(batch.position_ids.numpy(), batch.position_ids.numpy()),
            mask_rate=join(np.zeros_like(corruption.rate), corruption.rate).float() if timed else None,
            layout=Layout.of(batch, objective.block_size, streams),
            read=read,
            rows=torch.from_numpy(np.pad(rows, spare)),
            targets=torch.from_numpy(np.pad(blocks.tokens[scored], spare, constant_values=filler)),
            weights=torch.from_numpy(np.pad(weights, spare)).float(),
            unmasked=segments - len(np.unique(blocks.segment[scored])),
            segments=segments,
        )

    def _map(self, function: Callable[[Tensor], Tensor]) -> "NoisedBatch":
        changed = {name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **changed)  # type: ignore[arg-type]

    def pin_memory(self) -> "NoisedBatch":
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "NoisedBatch":
        """The layout stays on the host."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))
