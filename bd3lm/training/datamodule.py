"""Batches as a function of the seed and the step, so that ranks and resumes cannot change them."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import lightning
import numpy as np
import torch
from pydantic import Field
from torch.utils.data import DataLoader, Dataset

from bd3lm import ranks
from bd3lm.data.packing import PackedDataset, spread
from bd3lm.diffusion.blocks import stratified
from bd3lm.diffusion.noise.base import Noise
from bd3lm.diffusion.objectives.bd3lm import Objective
from bd3lm.diffusion.streams import NoisedBatch
from bd3lm.errors import STOP_SIGNALS, UserError
from bd3lm.settings import Count, Natural, Settings

_ORDER, _NOISE = 0, 1


class LoaderSettings(Settings):
    section = "loader"
    config_keys: ClassVar = {"limit_val_batches": "trainer.limit_val_batches"}

    batch_size: Count
    global_batch_size: Count | None = None
    eval_batch_size: Count
    num_workers: Natural | Literal["auto"] = "auto"
    limit_val_batches: Count | Annotated[float, Field(gt=0, le=1)] | None = None

    def rows_per_step(self, resumed: int | None = None) -> int:
        """Return the rows of a step on all ranks together."""
        rows = self.global_batch_size or resumed or self.batch_size * ranks.world_size()
        if rows % ranks.world_size():
            raise UserError(
                f"loader.global_batch_size={rows} must be a multiple of the {ranks.world_size()} ranks."
            )
        return rows

    def validated(self, items: Any) -> list[int]:
        """Return the numbers of the rows, or of the prompts, that a validation scores."""
        limit = self.limit_val_batches or 1.0
        count = max(1, int(len(items) * limit)) if isinstance(limit, float) else limit * self.eval_batch_size
        return spread(len(items), count, items.parts)


@dataclass(frozen=True)
class StepBatch:
    """This rank's micro-batches of one optimiser step.

    `tokens` counts those of all ranks, and `tokens_by_part` those of each corpus of a mixture.
    """

    step: int
    noise: Noise
    micro_batches: list[NoisedBatch]
    tokens: int
    tokens_by_part: dict[str, int]

    def pin_memory(self) -> "StepBatch":
        return replace(self, micro_batches=[batch.pin_memory() for batch in self.micro_batches])


class TrainingStage(NamedTuple):
    """From the step `start` on, a run trains with this objective, on the rows that it has packed."""

    start: int
    objective: Objective
    rows: PackedDataset


class StepDataset(Dataset[StepBatch]):
    """Epochs follow each other without a gap, each in its own order. Each part of a mixture has its own.

    The stages of a `schedule` take over from `dataset` and `objective`.
    """

    def __init__(
        self,
        dataset: PackedDataset,
        objective: Objective,
        micro_batch_size: int,
        per_step: int,
        seed: int,
        schedule: Sequence[TrainingStage] = (),
    ) -> None:
        self.stages, self.seed = [TrainingStage(0, objective, dataset), *schedule], seed
        self.micro_batch_size, self.per_step = micro_batch_size, per_step
        per_rank = per_step // ranks.world_size()
        self.positions = range(ranks.rank() * per_rank, (ranks.rank() + 1) * per_rank)
        self._orders: dict[int, tuple[tuple[int, int], np.ndarray]] = {}

    def stage_at(self, step: int) -> TrainingStage:
        return [stage for stage in self.stages if stage.start <= step][-1]

    def _shuffled(self, number: int, n_rows: int, part: int = 0) -> int:
        """Return which of its `n_rows` a part gives the `number`-th time that it is drawn from."""
        epoch, index = divmod(number, n_rows)
        if part not in self._orders or self._orders[part][0] != (epoch, n_rows):
            rng = np.random.default_rng([self.seed, _ORDER, epoch, *([part] if part else [])])
            self._orders[part] = (epoch, n_rows), rng.permutation(n_rows)
        return int(self._orders[part][1][index])

    def __getitem__(self, key: tuple[int, Noise]) -> StepBatch:
        (step, noise), size = key, self.per_step
        _, objective, dataset = self.stage_at(step)
        parts, config = list(dataset.parts.values()) or [range(len(dataset))], objective.config
        draws = dataset.draws(range(step * size, (step + 1) * size))
        rows = [parts[part][self._shuffled(number, len(parts[part]), part)] for part, number in draws]
        ends = np.cumsum([(-(-dataset.lengths(row) // config.block_size)).sum() for row in rows])
        strata = stratified(ends[-1], np.random.default_rng([self.seed, _NOISE, step, size]))
        quantiles, tokens = np.split(strata, ends[:-1]), int(dataset.counts[rows].sum())
        micro_batches = []
        for first in range(0, len(self.positions), self.micro_batch_size):
            positions = self.positions[first : first + self.micro_batch_size]
            batch = dataset.batch(rows[position] for position in positions)
            rngs = [np.random.default_rng([self.seed, _NOISE, step, position]) for position in positions]
            if config.prompt_dropout:
                batch = batch.without_prompts(config.prompt_dropout, config.mask_id, rngs)
            noised = objective.prepare_batch(batch, noise, rngs, tokens, [quantiles[p] for p in positions])
            noised.step = step
            micro_batches.append(noised)
        by_part = {
            name: sum(int(dataset.counts[row]) for row in rows if row in own)
            for name, own in dataset.parts.items()
        }
        return StepBatch(step, noise, micro_batches, tokens, by_part)


class PackedDataModule(lightning.LightningDataModule):
    """One item of the training loader is one optimiser step, so Lightning's intervals count those.

    Attributes:
        noise: the training noise, which the interval search may change.
    """

    def __init__(
        self,
        steps: StepDataset,
        noise: Noise,
        step_range: range,
        valid: PackedDataset,
        loader: LoaderSettings,
    ) -> None:
        super().__init__()
        self.steps, self.noise, self.step_range, self.valid = steps, noise, step_range, valid
        self.eval_batch_size, self.num_workers = loader.eval_batch_size, loader.num_workers
        self.valid_rows = loader.validated(valid)

    def train_dataloader(self) -> DataLoader[StepBatch]:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        workers = 2 * on_gpu if self.num_workers == "auto" else self.num_workers
        return DataLoader(
            self.steps,
            batch_size=None,
            sampler=_Keys(self),
            num_workers=workers,
            persistent_workers=workers > 0,  # So that the loader keeps them for `on_exception`.
            pin_memory=on_gpu,
            worker_init_fn=_outlive_signals,
        )

    def on_exception(self, exception: BaseException) -> None:
        """End the loader's workers. They ignore the signal that Python sends at exit, and it would wait."""
        loader = self.trainer and self.trainer.train_dataloader
        if (workers := getattr(loader, "_iterator", None)) is not None:
            workers._shutdown_workers()

    def val_dataloader(self) -> DataLoader[torch.Tensor]:
        """Load row numbers. No row is scored twice, so a rank that runs out gets empty batches."""
        mine, size = torch.tensor(self.valid_rows)[ranks.share()], self.eval_batch_size
        most = -(-len(self.valid_rows) // ranks.world_size())
        batches: Any = [mine[at : at + size] for at in range(0, most, size)]
        return DataLoader(batches, batch_size=None)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, StepBatch):
            return batch
        if self.noise.search_fields and batch.noise != self.noise:  # Read ahead of a search.
            batch = self.steps[batch.step, self.noise]
        return replace(batch, micro_batches=[part.to(device) for part in batch.micro_batches])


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
