"""A training run: from its settings and its last checkpoint, if it has one, to its last step."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning
import torch

from bd3lm import ranks
from bd3lm.checkpoints import migrations
from bd3lm.checkpoints.frozen import load_frozen
from bd3lm.checkpoints.lora_files import all_weights
from bd3lm.checkpoints.training_state import latest_state
from bd3lm.data.record import TrainingRecord
from bd3lm.diffusion.objectives.bd3lm import Objective
from bd3lm.errors import UserError
from bd3lm.model import Model
from bd3lm.models.check_backbone import check_backbone
from bd3lm.models.fast.layers import pinned, training_product
from bd3lm.models.lora import LoRA
from bd3lm.models.network import Network
from bd3lm.models.weights import WeightLoader, fingerprint
from bd3lm.settings import flatten
from bd3lm.training.callbacks.budgets import FlopsBudget, TimeBudget
from bd3lm.training.callbacks.checkpointing import Checkpointing
from bd3lm.training.callbacks.progress import Progress
from bd3lm.training.datamodule import LoaderSettings, PackedDataModule, StepDataset, TrainingStage
from bd3lm.training.lightning_setup import UNBOUNDED, TrainerSettings, run_trainer
from bd3lm.training.loggers import Loggers
from bd3lm.training.module import DiffusionModule, ObjectiveModule, TrainingSettings
from bd3lm.training.optimizer_setup import OptimizerSettings
from bd3lm.training.resume_checks import check_resume, stays_stopped

log = logging.getLogger(__name__)

# Settings that shape the result, and that may still change on resuming. Checkpoints keep them as `recipe`.
RECIPE: tuple[str, ...] = ("optim.", "noise.", "lr_scheduler.", "trainer.gradient_clip_val")
RECIPE += ("training.ema", "training.block_size_schedule")


@dataclass(frozen=True)
class Task:
    """What a run trains, and on what.

    Attributes:
        build: makes the model without its weights, and the loader that has them.
        train, valid: `PackedDataset`s, unless the `dataset` and `module` classes take something else.
        trained_on: the record of all that the model will have trained on.
        identity: the seed, the starting weights, and the hashes of the data and the tokenizer.
        provenance: says where the metrics come from, and is saved with them.
        schedule: the objectives and the rows of other block sizes, each from its step on.
        start: returns the model with the starting weights, for an objective that asks for it.
    """

    objective: Objective
    build: Callable[[], tuple[Model, WeightLoader]]
    start: Callable[[], Model]
    train: Any
    valid: Any
    trained_on: TrainingRecord
    identity: dict[str, Any]
    provenance: dict[str, Any]
    dataset: type[StepDataset] = StepDataset
    module: Callable[..., DiffusionModule] = DiffusionModule
    recipe: tuple[str, ...] = RECIPE
    schedule: Sequence[TrainingStage] = ()


@dataclass(frozen=True)
class TrainingRun:
    """`record` has the job's config. Checkpoints keep it, and it tells what a resume changes."""

    loader: LoaderSettings
    settings: TrainingSettings
    optim: OptimizerSettings
    lora: LoRA
    trainer: TrainerSettings
    callbacks: Sequence[lightning.Callback]
    budget: TimeBudget | FlopsBudget | None
    device: torch.device
    dtype: torch.dtype
    folder: Path
    record: dict[str, Any]
    logs: Loggers

    def fit(self, task: Task) -> None:
        config, checkpoints = task.objective.config, self.folder / "checkpoints"
        path, state = latest_state(checkpoints) or (self.folder, {})
        if not state and (self.folder / "model").exists():
            raise UserError(f"Training would replace {self.folder / 'model'}. Use another hydra.run.dir.")
        identity = self._identity(task, state.get("run", {}))
        last = self.budget.resume(state, self.trainer.max_steps) if self.budget else self.trainer.max_steps
        steps = range(state.get("global_step", 0), last)
        if state:
            migrations.continue_run(state, identity, self.folder)
            if stays_stopped(state, self.record["config"]):
                steps = range(steps.start, steps.start)
            check_resume(
                self.folder, state, identity | asdict(config) | {"lora": self.lora.record()}, steps.stop
            )
            if not steps:
                log.info(
                    "The run has finished, so nothing is trained. Its figures and settings stay as they are."
                )
                return
            state["state_dict"] = all_weights(state, path)

        check_backbone(config)
        model, weights = task.build()
        frozen = self._frozen_networks(task, model, identity, state)
        noise, per_step = model.noise, identity["global_batch_size"]
        if state.get("interval") and noise.candidates():
            noise = noise.model_copy(update=dict(zip(noise.search_fields, state["interval"], strict=True)))
        batches = task.dataset(
            task.train, task.objective, self.loader.batch_size, per_step, identity["seed"], task.schedule
        )
        data = PackedDataModule(batches, noise, steps, task.valid, self.loader)
        own_callbacks = any(not type(each).__module__.startswith("lightning.") for each in self.callbacks)
        loss = ObjectiveModule(model, task.objective, frozen)
        module = task.module(
            loss, weights, data, self.settings, self.optim, self.lora, state, own_callbacks, task.trained_on
        )
        del weights  # It may hold the starting weights.
        count = sum(p.numel() for p in module.parameters() if p.requires_grad)
        with_noise = f"with noise={config.noise}, " if module.draws_noise else ""
        duration = "within its budget, in steps" if steps.stop == UNBOUNDED else f"for {steps.stop} steps"
        log.info(
            f"Training {count:,} parameters {duration} of {per_step} rows, {with_noise}"
            f"on {ranks.world_size()} {self.device.type}."
        )

        progress = Progress(self.trainer, self.logs)
        budgets = [self.budget] if self.budget else []
        stateful = [*budgets, *self.callbacks]
        saving = Checkpointing(checkpoints, self.trainer, identity | self.record, progress, stateful, state)
        self.logs.start(steps.start)
        with pinned(identity["matmul"] or "torch"):
            run_trainer(
                module,
                self.trainer,
                self.device,
                self.dtype,
                self.logs.loggers,
                [*budgets, progress, *self.callbacks, saving],
            )

    def _identity(self, task: Task, earlier: dict[str, Any]) -> dict[str, Any]:
        """Collect what a resume compares. Some values stay those of the `earlier` job of the run."""
        config = self.record["config"]
        return task.identity | {
            "labels": task.provenance,
            "global_batch_size": self.loader.rows_per_step(earlier.get("global_batch_size")),
            "optim": self.optim.target,
            "monitor": self.settings.monitor,
            "recipe": {key: value for key, value in flatten(config).items() if key.startswith(task.recipe)},
            "matmul": (earlier.get("matmul") or training_product()) if self.device.type == "cpu" else None,
        }

    def _frozen_networks(
        self, task: Task, model: Model, identity: dict[str, Any], state: dict[str, Any]
    ) -> dict[str, Network]:
        """Load the objective's teachers. No checkpoint holds them, so it holds their hashes instead."""

        def load(checkpoint: str | os.PathLike[str] | None = None) -> Network:
            if checkpoint is None:
                return task.start().network.as_frozen()
            identity.setdefault("frozen_paths", []).append(os.fspath(checkpoint))
            return load_frozen(model, checkpoint, self.device)

        frozen = task.objective.frozen_networks(load)
        if not all(isinstance(network, Network) for network in frozen.values()):
            raise UserError("frozen_networks must return what its argument `load` gives.")
        identity["frozen_networks"] = hashes = {
            name: fingerprint(network) for name, network in frozen.items()
        }
        for name, before in state.get("run", {}).get("frozen_networks", {}).items():
            if hashes.get(name) != before:
                raise UserError(
                    f"Cannot resume {self.folder}: the weights of its {name} have changed, or are gone. "
                    "Undo that, name their new place, or start a new run from this one with checkpoint=."
                )
        return frozen
