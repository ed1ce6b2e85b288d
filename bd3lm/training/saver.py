"""When checkpoints are written: at intervals, after each validation, and on a signal."""

import math
import signal
from pathlib import Path
from types import FrameType
from typing import Any

import lightning

from bd3lm import ranks
from bd3lm.checkpoints.training_state import BEST, LAST, PREVIOUS, write_state
from bd3lm.errors import STOP_SIGNALS, Interrupted, UserError, check_int
from bd3lm.training.monitor import Monitor
from bd3lm.training.sharding import whole


class Saver(lightning.Callback):
    """`run` is stored in each checkpoint, and says what a resume must not change."""

    def __init__(
        self, folder: Path, every_n_steps: int, run: dict[str, Any], monitor: Monitor, best: float = math.inf
    ) -> None:
        check_int("checkpointing.every_n_steps", every_n_steps)
        self.folder, self.every_n_steps, self.run, self.monitor, self.best = (
            folder,
            every_n_steps,
            run,
            monitor,
            best,
        )
        self._signal = 0

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise Interrupted(number, "Stopped by a second Ctrl-C, without saving.")
        self._signal = number

    def on_train_batch_end(self, trainer: lightning.Trainer, pl_module: Any, *unused: Any) -> None:
        step = trainer.global_step
        if step == trainer.max_steps:
            trainer.should_stop = True  # Which makes Lightning validate.
        # Validation may move the noise interval, so a step that validates is saved after that.
        if trainer.should_stop or step % int(trainer.val_check_batch or 1) == 0:
            return
        received = ranks.maximum(self._signal)
        if received or step % self.every_n_steps == 0:
            self._save(trainer, pl_module, validated=False)
        self._stop_if(received, step)

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        _check_finite(pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._save(trainer, pl_module, validated=True)
        if not trainer.should_stop:
            self._stop_if(ranks.maximum(self._signal), trainer.global_step)

    def _save(self, trainer: lightning.Trainer, module: Any, validated: bool) -> None:
        self.monitor.flush(trainer, module)
        _check_finite(module, module.results["val_nelbo"] if validated else 0.0)
        improved = validated and module.results["val_nelbo"] < self.best
        self.best = module.results["val_nelbo"] if improved else self.best
        metrics = {
            "step": trainer.global_step,
            **module.results,
            "tokens_per_second": self.monitor.tokens_per_second,
        }
        noise = module.data.noise
        state = module.whole_state() | {
            "run": self.run,
            "metrics": metrics if validated else None,
            "best_val_nelbo": self.best,
            "interval": [noise.low, noise.high] if getattr(noise, "search", False) else None,
        }
        if ranks.rank() == 0:
            if improved:
                write_state(state, self.folder / BEST)
            write_state(state, self.folder / LAST, self.folder / PREVIOUS)
        ranks.maximum(0)  # No rank may exit, and so end the job, before the file is written.
        self.monitor.restart_clock()

    def _stop_if(self, received: int, step: int) -> None:
        if received:
            name, folder = signal.Signals(received).name, self.folder.parent
            raise Interrupted(
                received,
                f"{name}: saved step {step}. Resume with the same command and hydra.run.dir={folder}",
            )


def _check_finite(module: Any, figure: float = 0.0) -> None:
    total = sum(whole(tensor.detach().sum()) for tensor in [*module.trained.values(), *module.ema.values()])
    if not math.isfinite(float(total) + figure):
        raise UserError(
            f"The weights or the validation loss turned NaN or infinite at step {module.global_step}. "
            "The last good checkpoint is kept; try a lower optim.lr."
        )
