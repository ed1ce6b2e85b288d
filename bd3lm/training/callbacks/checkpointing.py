"""When checkpoints are written: at intervals, after each validation, and on a signal."""

import contextlib
import math
import shutil
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from bd3lm import ranks
from bd3lm.checkpoints.lora_files import store_frozen, without_frozen
from bd3lm.checkpoints.shards import RECORD, Shards
from bd3lm.checkpoints.training_state import BEST, LAST, PREVIOUS, export, read_state, write_state
from bd3lm.errors import STOP_SIGNALS, Diverged, Interrupted
from bd3lm.evaluation.tasks.rewards import RewardError
from bd3lm.ranks import full_tensor
from bd3lm.storage import atomic
from bd3lm.training.callbacks.progress import Progress, as_figures, logged
from bd3lm.training.gathering import gathered, map_tensors
from bd3lm.training.lightning_setup import TrainerSettings

State = dict[str, Any]
REWARD_FAILED = ".reward-failed"  # While this file lies among the checkpoints, the reward may be edited.


def _validates(trainer: lightning.Trainer, step: int) -> bool:
    return step == trainer.max_steps or step % int(trainer.val_check_batch or 1) == 0


def _is_stopped_early(trainer: Any) -> bool:
    """Return whether a callback has ended the run.

    `trainer.max_time` only ends a job, and the next goes on.
    """
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]
    is_out_of_time = any((timer.time_remaining() or 0) < 0 for timer in timers)
    return trainer.should_stop and trainer.global_step < trainer.max_steps and not is_out_of_time


class Checkpointing(lightning.Callback):
    """`run` is stored in each checkpoint, with the state of the `stateful` callbacks."""

    def __init__(
        self,
        folder: Path,
        settings: TrainerSettings,
        run: dict[str, Any],
        progress: Progress,
        stateful: Sequence[lightning.Callback],
        resume: dict[str, Any],
    ) -> None:
        self.folder, self.settings, self.run = folder, settings, run
        self.progress, self.stateful = progress, stateful
        self.best, self._states = resume.get("best_val_nelbo", math.inf), resume.get("callbacks", {})
        self._logged: dict[str, float] = {}
        self._signal = 0
        # The run's earlier checkpoints name its file of frozen weights, so a resumed run keeps that file.
        self._frozen = resume.get("frozen", "")

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        for callback in self.stateful:
            if callback.state_key in self._states:
                callback.load_state_dict(map_tensors(Tensor.clone, self._states[callback.state_key]))

    def _callback_states(self) -> dict[str, Any]:
        return gathered({each.state_key: state for each in self.stateful if (state := each.state_dict())})

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._callback_states()  # One that cannot be saved should not wait for the first save.
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise Interrupted(number, "Stopped by a second Ctrl-C, without saving.")
        if self._signal != signal.SIGUSR2:  # It asks submitit to requeue, and SIGTERM may follow it.
            self._signal = number

    def on_train_batch_end(self, trainer: lightning.Trainer, pl_module: Any, *unused: Any) -> None:
        step = trainer.global_step
        if step == trainer.max_steps:
            trainer.should_stop = True  # Which makes Lightning validate.
        # Validation may move the noise interval, so a step that validates is saved after that.
        if trainer.should_stop or _validates(trainer, step):
            return
        # A checkpoint from before a validation that may fail lets a resume repeat it.
        precedes_validation = pl_module.saves_before_validation and _validates(trainer, step + 1)
        received = ranks.maximum(self._signal)
        is_due = received or step % self.settings.save_every == 0 or self._keeps(step)
        if is_due:
            self.progress.flush(trainer, pl_module)
        if is_due or precedes_validation:
            self._save(trainer, pl_module, validated=False)
        self._stop_if(received, step)

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        _check_finite(pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._save(trainer, pl_module, validated=True)
        if not trainer.should_stop:
            self._stop_if(ranks.maximum(self._signal), trainer.global_step)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if any(ranks.gather(logged(trainer).keys() != self._logged.keys())):  # At the end of the one epoch.
            self._save(trainer, pl_module, validated=True, again=True)

    def on_exception(self, trainer: lightning.Trainer, pl_module: Any, exception: BaseException) -> None:
        has_trained = trainer.global_step > pl_module.data.step_range.start and not trainer.validating
        if isinstance(exception, RewardError) and has_trained:
            self.progress.flush(trainer, pl_module)
            self._save(trainer, pl_module, validated=False)
        if isinstance(exception, RewardError) and ranks.rank() == 0 and self.folder.exists():
            (self.folder / REWARD_FAILED).touch()

    def _keeps(self, step: int) -> bool:
        return self.settings.keep_every is not None and step % self.settings.keep_every == 0

    def _save(self, trainer: lightning.Trainer, module: Any, validated: bool, again: bool = False) -> None:
        _check_finite(module, module.monitored_value() if validated else 0.0)
        improved = validated and module.monitored_value() < self.best
        self.best = module.monitored_value() if improved else self.best
        self._logged, totals = logged(trainer), module.totals()
        metrics = {
            **{name: value if math.isfinite(value) else None for name, value in self._logged.items()},
            **({"callback_metrics": list(self._logged)} if self._logged else {}),
            "step": trainer.global_step,
            **module.results,
            "parameters": sum(parameter.numel() for parameter in module.model.parameters()),
            "trained_parameters": sum(parameter.numel() for parameter in module.trained.values()),
            **as_figures(totals),
            "tokens_per_second": self.progress.tokens_per_second,
        }
        noise = module.data.noise
        record = module.checkpoint_metadata() | {
            "run": self.run,
            "metrics": metrics if validated else None,
            "totals": totals or None,
            "best_val_nelbo": self.best,
            "stopped_early": _is_stopped_early(trainer),
            "interval": [getattr(noise, name) for name in noise.search_fields]
            if noise.candidates()
            else None,
            "callbacks": self._callback_states(),
        }
        has_frozen = bool(record["lora"] or module.model.config.drafter)
        write = self._write_shards if module.is_sharded else self._write_whole
        write(module.checkpoint_tensors(), record, has_frozen, improved, again)
        if ranks.rank() == 0:
            (self.folder / REWARD_FAILED).unlink(missing_ok=True)
        ranks.barrier()  # No rank may exit, and so end the job, before the file is written.
        self.progress.restart_clock()

    def _write_whole(self, tensors: State, record: State, has_frozen: bool, best: bool, again: bool) -> None:
        is_stored = has_frozen and any(ranks.gather(self._frozen)) and not self._keeps(record["global_step"])
        state = gathered(without_frozen(tensors, self._frozen) if is_stored else tensors) | record
        if ranks.rank() == 0:
            if self._keeps(step := state["global_step"]):  # First, so that a kill cannot skip it.
                export(state, self.folder / LAST, self.folder / f"step-{step}")
            if has_frozen:
                self._frozen = self._frozen or store_frozen(state, self.folder)
                state = without_frozen(state, self._frozen)
            if best:
                write_state(state, self.folder / BEST)
            write_state(state, self.folder / LAST, None if again else self.folder / PREVIOUS)

    def _write_shards(self, tensors: State, record: State, has_frozen: bool, best: bool, again: bool) -> None:
        """Rank 0 makes the other files from the shards on disk, a tensor at a time."""
        if has_frozen and not self._frozen:
            with _sharded(self.folder / "frozen.shards", tensors, record) as scratch:
                crc = scratch and store_frozen(read_state(scratch), self.folder)
            self._frozen = ranks.gather(crc)[0] or ""
            if scratch:
                shutil.rmtree(self.folder / "frozen.shards")
        if has_frozen:
            tensors = without_frozen(tensors, self._frozen)
        with _sharded(
            self.folder / LAST, tensors, record, None if again else self.folder / PREVIOUS
        ) as scratch:
            if scratch and self._keeps(step := record["global_step"]):
                export(read_state(scratch), scratch, self.folder / f"step-{step}")
            if scratch and best:
                with atomic(self.folder / BEST) as copy:
                    shutil.copytree(scratch, copy)

    def _stop_if(self, received: int, step: int) -> None:
        if received:
            raise Interrupted(received, f"{signal.Signals(received).name}: saved step {step}.")


@contextlib.contextmanager
def _sharded(
    path: Path, tensors: State, record: State, previous: Path | None = None
) -> Iterator[Path | None]:
    """Write a sharded checkpoint.

    Every rank must call it. Rank 0 is given the folder before that takes its place.
    """
    shards = Shards()
    state = gathered(tensors, shards) | record
    with contextlib.nullcontext() if ranks.rank() else atomic(path, previous) as scratch:
        try:
            state["shards"] = shards.write(ranks.gather(scratch)[0] or path)
        except OSError:
            if scratch:
                raise
            ranks.barrier()  # Until rank 0 has said why, and the job ends.
        if scratch:
            write_state(state, scratch / RECORD)
        yield scratch


def _check_finite(module: Any, val_loss: float = 0.0) -> None:
    total = sum(
        full_tensor(tensor.detach().sum()) for tensor in [*module.trained.values(), *module.ema.values()]
    )
    if not math.isfinite(float(total) + val_loss):
        raise Diverged(
            f"The weights or the validation loss turned NaN or infinite at step {module.global_step}. "
            "The last good checkpoint is kept; try a lower optim.lr."
        )
