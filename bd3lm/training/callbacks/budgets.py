"""Fits the number of steps to a time, or to a number of FLOPs."""

import logging
import statistics
import time
from typing import Any

import lightning
import numpy as np

from bd3lm import ranks
from bd3lm.errors import UserError

log = logging.getLogger(__name__)

_TIMED_STEPS = 5
_MARGIN = 1.1  # For validation and saving.


class TimeBudget(lightning.Callback):
    """Times the first steps, then lowers `max_steps` to what fits into `seconds` from now.

    The choice is kept with the checkpoints, so a resumed run follows the same schedule.
    """

    state_key = "Budget"  # Checkpoints hold it.

    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic()
        self.steps: int | None = None
        self._marks: list[float] = []

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def resume(self, checkpoint: dict[str, Any], max_steps: int) -> int:
        """Return the step at which the run ends, as far as that is known."""
        if steps := checkpoint.get("callbacks", {}).get(self.state_key, {}).get("steps"):
            self.steps = min(steps, max_steps)
            log.info("training.time_budget chose %d steps for this run. Unset it to train on.", steps)
        return self.steps or max_steps

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: Any, outputs: Any, *unused: Any
    ) -> None:
        if self.steps is not None or trainer.global_step == trainer.max_steps:
            return
        float(outputs["train_loss"])  # Waits for the device.
        self._marks.append(time.monotonic())
        if len(self._marks) > _TIMED_STEPS:
            each = statistics.median(np.diff(self._marks))
            fitting = min(ranks.gather(int((self._start + self.seconds - self._marks[-1]) / each / _MARGIN)))
            self.steps = min(trainer.max_steps, trainer.global_step + max(fitting, 1))
            trainer.fit_loop.epoch_loop.max_steps = self.steps
            log.info(
                f"A step takes {each:.2f} seconds here. To end within {self.seconds:g} seconds, "
                f"this run will have {self.steps} steps."
            )


class FlopsBudget(lightning.Callback):
    """After each step, sets `max_steps` to where the FLOPs will run out at the run's mean rate so far.

    So the run ends within a step of its budget, and the learning rate decays with the FLOPs that are left,
    even if the cost of a step changes.
    """

    def __init__(self, flops: float) -> None:
        self.flops, self._limit, self._has_warned = flops, 0, False

    def resume(self, checkpoint: dict[str, Any], max_steps: int) -> int:
        """Return the step at which the run ends, as far as that is known."""
        self._limit = max_steps
        if not checkpoint:
            return max_steps
        if not checkpoint.get("totals"):
            raise UserError("This run has not counted its FLOPs, so unset training.flops_budget.")
        return self._last_step(checkpoint["global_step"], checkpoint["totals"]["train_flops"])

    def _last_step(self, step: int, spent: int) -> int:
        if not spent:
            raise UserError("training.flops_budget counts the objective's calls of a network. It made none.")
        wanted = step + max(round((self.flops - spent) * step / spent), 0)
        if step == 1 and spent > 1.5 * self.flops:
            log.warning(f"One step takes {spent:.3g} FLOPs, which is more than training.flops_budget.")
        if wanted > self._limit and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"trainer.max_steps={self._limit} ends this run before training.flops_budget is spent, "
                f"which would take about {wanted:,} steps."
            )
        return min(wanted, self._limit)

    def on_train_batch_end(self, trainer: lightning.Trainer, pl_module: Any, *unused: Any) -> None:
        spent = pl_module.totals()["train_flops"]
        trainer.fit_loop.epoch_loop.max_steps = self._last_step(trainer.global_step, spent)
