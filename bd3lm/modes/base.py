"""What the modes that work on a model have in common."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

import bd3lm
from bd3lm import ranks
from bd3lm.data.mixture import Mixture
from bd3lm.data.overview import show_example, warn_of_cuts
from bd3lm.data.packing import PackedDataset
from bd3lm.data.record import TrainingRecord
from bd3lm.data.sources import DataSettings
from bd3lm.data.splits import AllTrainedOn
from bd3lm.data.token_store import TokenStore
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.objectives.bd3lm import Objective, build_objective
from bd3lm.errors import UserError
from bd3lm.jobs.initial_model import InitialModel, initial_model
from bd3lm.jobs.job import Job
from bd3lm.memory import memory_limit, require
from bd3lm.model import Model
from bd3lm.models.devices import Hardware, resolve_device, resolve_dtype
from bd3lm.terminal import progress_bar

log = logging.getLogger(__name__)
T = TypeVar("T")


class Mode(ABC):
    """The constructor reads the settings, `check` holds them against the model, and `run` does the work.

    Attributes:
        learns: whether the model may be a new one.
        precise: whether `trainer.precision=auto` is float32 on every device.
    """

    learns: ClassVar[bool] = False
    precise: ClassVar[bool] = False
    data: DataSettings | None = None

    def __init__(self, job: Job) -> None:
        hardware = job.read(Hardware)
        self.device = resolve_device(hardware.accelerator)
        exact = self.precise and hardware.precision == "auto"
        self.dtype = torch.float32 if exact else resolve_dtype(hardware.precision, self.device)
        self._data_hash = job.data_hash

    def read_data(self, job: Job) -> None:
        self.data = job.read(DataSettings)
        self.corpus = self.data.corpus()

    @classmethod
    def main(cls, job: Job) -> None:
        mode = cls(job)
        mode.start(job, mode.initial_model(job))

    def initial_model(self, job: Job) -> InitialModel:
        has_prompts = self.data is not None and self.data.prompt_field is not None
        return initial_model(job, self.learns, has_prompts)

    def start(self, job: Job, initial: InitialModel) -> None:
        self.adapt(job, initial)
        job.warn_of_unused(initial.unused() | self.check(initial))
        self.run(initial, job.folder)

    def adapt(self, job: Job, initial: InitialModel) -> None:  # noqa: B027
        """Optional: fit the defaults to the model, now that it is known."""

    @abstractmethod
    def check(self, initial: InitialModel) -> dict[str, str]:
        """Refuse what the model cannot serve. Returns the keys that it leaves unused, with the reasons."""

    @abstractmethod
    def run(self, initial: InitialModel, folder: Path) -> None: ...

    def load(self, initial: InitialModel, dtype: torch.dtype | None = None) -> Model:
        model, loader = initial.build_empty()
        loader.load_weights(model, self.device, dtype or self.dtype)
        return model.place(self.device, dtype or self.dtype).eval()

    def held_out(self, initial: InitialModel) -> TokenStore:
        assert self.data is not None and initial.tokenizer is not None
        with naming_held_out_data(initial):
            store = self.corpus.validation(initial.encoder, initial.trained_on)
        if self._data_hash not in (None, store.fingerprint()):
            raise UserError(
                "data=run: the validation documents have changed since the model was trained. "
                "To use them as they are now, name them with data=files or data=hub."
            )
        return store

    def packed_validation(self, store: TokenStore, initial: InitialModel) -> PackedDataset:
        assert self.data is not None
        return packed(store, initial, weights=dict.fromkeys(self.data.named_sets, 1.0))

    def require_memory(self, initial: InitialModel, floats: int, rows: int = 1, copies: int = 1) -> None:
        """Check for room for `floats` values for each token and feature, and for `copies` of the weights."""
        config, on_gpu = initial.config, self.device.type == "cuda"
        room = torch.cuda.get_device_properties(self.device).total_memory if on_gpu else memory_limit()
        if config.backbone == "dit":
            weights = (
                4 * config.hidden_size * (12 * config.hidden_size + 6 * config.cond_dim) * config.n_blocks
            )
            sizes = (
                f"model.{name}={getattr(config, name)}" for name in ("hidden_size", "n_blocks", "cond_dim")
            )
            require(weights * copies // (2 if on_gpu else 1), room, f"The weights of {' '.join(sizes)}")
        row = config.length * config.hidden_size * floats * self.dtype.itemsize
        require(row, room, f"One row of model.length={config.length}")
        require(row * rows, room, f"loader.batch_size={rows} with model.length={config.length}")

    def lineage(self, initial: InitialModel) -> dict[str, Any]:
        """Return the weights behind a result, and the training behind those."""
        history = initial.history
        known = {"noise": initial.config.noise, "start_hash": history.start_hash} if history.config else {}
        return {"weights": initial.weights, "step": history.step, "training": history.config or None} | known

    def provenance(self, initial: InitialModel) -> dict[str, Any]:
        assert initial.tokenizer is not None
        shaping = ["algo", "process", "backbone", "block_size", "length", "packing"]
        shaping += ["time_conditioning", "self_conditioning", "dropout"]
        if initial.config.packing == "wrap":
            shaping += ["separator", "row_specials"]
        return {
            **{key: getattr(initial.config, key) for key in shaping},
            "block_size": initial.config.draft_block or initial.config.block_size,
            "tokenizer_hash": initial.tokenizer.fingerprint(),
            "seed": initial.source.seed,
            "device": self.device.type,
            "precision": str(self.dtype).removeprefix("torch."),
            "bd3lm_version": bd3lm.__version__,
            **{
                f"{name}_version": metadata.version(name)
                for name in ("torch", "numpy", "tokenizers", "transformers")
            },
        }


@contextlib.contextmanager
def naming_held_out_data(initial: InitialModel) -> Iterator[None]:
    """If the model has trained on all the data, the error says what its run held out."""
    try:
        yield
    except AllTrainedOn as error:
        data = initial.history.config.get("data", {})
        if data.get("valid"):
            own = f"Its run held out data.valid={data['valid']}: name that, or use data=run."
        elif data:
            source = data["train"] or data["name"]
            own = f"Its run held out a part of {source}: use data=run, or set data.valid."
        else:
            own = "Set data.valid."
        raise UserError(f"{error} {own}") from None


def seen_in_training(
    record: TrainingRecord, seen: np.ndarray, what: str = "documents that are scored"
) -> dict[str, int | None]:
    """Return the entry of `metrics.json`. `seen` marks the job's inputs that the `record` has."""
    if count := record.count(seen):
        log.warning(f"{count:,} of the {len(seen):,} {what} are in the model's training data.")
    return {"seen_in_training": count}


def pack(
    objective: Objective, store: TokenStore, tokenizer: Tokenizer, weights: Mapping[str, float]
) -> PackedDataset:
    """With `weights`, which names the parts of the store in their order, each is packed by itself."""
    if not weights:
        return objective.pack(store, tokenizer)
    numbers = store.part_numbers()
    parts = {name: store.select(numbers == n) for n, name in enumerate(weights) if weights[name]}
    return Mixture({name: objective.pack(part, tokenizer) for name, part in parts.items()}, weights)


def packed(
    store: TokenStore, initial: InitialModel, show: bool = False, weights: Mapping[str, float] | None = None
) -> PackedDataset:
    """Return the rows of a job's data, as `pack` does. It says what they cut, and may `show` one example."""
    assert initial.tokenizer is not None
    config = initial.config
    rows = pack(build_objective(config), store, initial.tokenizer, weights or {})
    warn_of_cuts(store, config.length, 1 if config.one_block else config.block_size)
    if show:
        show_example(rows.opening(), initial.tokenizer)
    return rows


def over_batches(title: str, rows: PackedDataset, size: int, work: Callable[[Sequence[int]], T]) -> list[T]:
    """Run `work` on every batch of rows, shared among the ranks. Each rank gets all results."""
    starts, results = range(0, len(rows), size)[ranks.share()], []
    with progress_bar(ranks.rank() == 0) as bar:
        task = bar.add_task(title, total=len(starts), note="")
        for start in starts:
            results.append(work(range(start, min(start + size, len(rows)))))
            bar.advance(task)
    return [result for part in ranks.gather(results) for result in part]
