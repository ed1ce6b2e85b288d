"""Batches as a function of the seed and the step, so that ranks and resumes cannot change them."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from bd3lm import ranks
from bd3lm.data.packing import Rows
from bd3lm.diffusion.corruption import Blocks, NoisedBatch
from bd3lm.diffusion.noise.base import Noise, stratified
from bd3lm.diffusion.noise.clipped import Clipped
from bd3lm.diffusion.objectives.base import Objective
from bd3lm.errors import STOP_SIGNALS, UserError, check_int, check_number

_ORDER, _NOISE = 0, 1


@dataclass(frozen=True)
class BatchSizes:
    """Rows of a pass on one rank, and of an optimiser step on all."""

    per_pass: int
    per_step: int

    @classmethod
    def resolve(cls, batch_size: int, global_batch_size: int | None, world_size: int) -> "BatchSizes":
        check_int("loader.batch_size", batch_size)
        per_step = batch_size * world_size if global_batch_size is None else global_batch_size
        check_int("loader.global_batch_size", per_step)
        if per_step % world_size:
            raise UserError(
                f"loader.global_batch_size={per_step} must be a multiple of the {world_size} ranks."
            )
        return cls(min(batch_size, per_step // world_size), per_step)


@dataclass(frozen=True)
class StepBatch:
    """This rank's passes of one optimiser step. `tokens` counts those of all ranks."""

    step: int
    noise: Noise
    passes: list[NoisedBatch]
    tokens: int

    def pin_memory(self) -> "StepBatch":
        return replace(self, passes=[batch.pin_memory() for batch in self.passes])


class Steps(Dataset[StepBatch]):
    """Epochs follow each other without a gap, each in its own order."""

    def __init__(self, rows: Rows, objective: Objective, sizes: BatchSizes, seed: int) -> None:
        self.rows, self.objective, self.sizes, self.seed = rows, objective, sizes, seed
        per_rank = sizes.per_step // ranks.world_size()
        self.places = range(ranks.rank() * per_rank, (ranks.rank() + 1) * per_rank)
        self._order = -1, np.empty(0, dtype=np.int64)

    def _row_at(self, position: int) -> int:
        epoch, index = divmod(position, len(self.rows))
        if self._order[0] != epoch:
            self._order = (
                epoch,
                np.random.default_rng([self.seed, _ORDER, epoch]).permutation(len(self.rows)),
            )
        return int(self._order[1][index])

    def __getitem__(self, key: tuple[int, Noise]) -> StepBatch:
        step, noise = key
        size = self.sizes.per_step
        rows = [self._row_at(step * size + place) for place in range(size)]
        ends = np.cumsum([(-(-self.rows.lengths(row) // self.objective.block_size)).sum() for row in rows])
        strata = stratified(ends[-1], np.random.default_rng([self.seed, _NOISE, step, size]))
        quantiles, tokens = np.split(strata, ends[:-1]), int(self.rows.counts[rows].sum())
        passes = []
        for first in range(0, len(self.places), self.sizes.per_pass):
            places = self.places[first : first + self.sizes.per_pass]
            blocks = Blocks(self.rows.batch(rows[place] for place in places), self.objective)
            rngs = [np.random.default_rng([self.seed, _NOISE, step, place]) for place in places]
            corruption = blocks.corrupt(noise, [quantiles[place] for place in places], rngs)
            passes.append(NoisedBatch.of(blocks, corruption, tokens))
        return StepBatch(step, noise, passes, tokens)


class PackedDataModule(lightning.LightningDataModule):
    """One item of the training loader is one optimiser step, so Lightning's intervals count those.

    Attributes:
        noise: the training noise, which the interval search may change.
    """

    def __init__(
        self,
        steps: Steps,
        noise: Noise,
        step_range: range,
        valid: Rows,
        eval_batch_size: int,
        limit_val_batches: float | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        check_int("loader.eval_batch_size", eval_batch_size)
        check_int("loader.num_workers", num_workers, 0)
        self.steps, self.noise, self.step_range, self.valid = steps, noise, step_range, valid
        self.eval_batch_size, self.num_workers = eval_batch_size, num_workers
        count = len(valid)
        if isinstance(limit_val_batches, float):
            check_number("trainer.limit_val_batches", limit_val_batches, "(0, 1]")
            count = max(1, int(count * limit_val_batches))
        elif limit_val_batches is not None:
            check_int("trainer.limit_val_batches", limit_val_batches)
            count = limit_val_batches * eval_batch_size
        self.valid_rows = valid.spread(count)

    def train_dataloader(self) -> DataLoader[StepBatch]:
        pin = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            self.steps,
            batch_size=None,
            sampler=_Keys(self),
            num_workers=self.num_workers,
            pin_memory=pin,
            worker_init_fn=_outlive_signals,
        )

    def val_dataloader(self) -> DataLoader[list[int]]:
        """Row numbers. No row is scored twice: a rank that runs out gets empty batches."""
        mine, size = self.valid_rows[ranks.share()], self.eval_batch_size
        most = -(-len(self.valid_rows) // ranks.world_size())
        batches: Any = [mine[at : at + size] for at in range(0, most, size)]
        return DataLoader(batches, batch_size=None)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, StepBatch):
            return batch
        if isinstance(self.noise, Clipped) and batch.noise != self.noise:  # Read ahead of a search.
            batch = self.steps[batch.step, self.noise]
        return replace(batch, passes=[part.to(device) for part in batch.passes])


def _outlive_signals(worker: int) -> None:
    """Schedulers signal every process of a job, and a worker that died would prevent the last save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class _Keys:
    def __init__(self, data: PackedDataModule) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data.step_range)

    def __iter__(self) -> Iterator[tuple[int, Noise]]:
        return ((step, self.data.noise) for step in self.data.step_range)
