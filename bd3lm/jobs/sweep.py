"""What a job of a sweep returns to Hydra's sweeper: the figure that `sweep_metric` names."""

import math
from dataclasses import dataclass
from typing import Any, Self, get_args

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from bd3lm.errors import UserError, not_one_of
from bd3lm.evaluation.names import higher_is_better, lower_is_better
from bd3lm.evaluation.runs import FollowUp
from bd3lm.jobs.job import Job
from bd3lm.storage import read_json
from bd3lm.terminal import say


@dataclass(frozen=True)
class SweepMetric:
    """`searches` is whether the sweeper reads the figure, which Hydra's own grid does not."""

    name: str
    searches: bool
    maximizes: bool

    @classmethod
    def of(cls, job: Job) -> Self:
        hydra: Any = HydraConfig.get()
        name = job.value("sweep_metric", str)
        searches = hydra.mode == RunMode.MULTIRUN and not hydra.sweeper._target_.endswith(".BasicSweeper")
        direction = hydra.sweeper.get("direction") if searches else None  # Optuna's.
        maximizes = higher_is_better(name) if direction is None else str(direction).endswith("maximize")
        if higher_is_better(name) and not maximizes:
            raise UserError(f"This would search for the lowest {name}. Add hydra.sweeper.direction=maximize.")
        if lower_is_better(name) and maximizes:
            raise UserError(f"This would search for the highest {name}. Set sweep_metric, or the direction.")
        return cls(name, searches, maximizes)

    @property
    def worst(self) -> float:
        """What a job that diverged returns. An error or NaN would end Optuna's search."""
        return -math.inf if self.maximizes else math.inf

    def read(self, job: Job) -> float | None:
        """Find the figure among the finished job's own, or else among those of its `then=` modes."""
        figures: dict[str, float] = {}
        for folder in ("", *get_args(FollowUp)):
            if (path := job.folder / folder / "metrics.json").exists():
                figures = {k: v for k, v in read_json(path).items() if type(v) in (int, float)} | figures
        if self.name not in figures and self.searches:
            raise not_one_of("sweep_metric", self.name, figures)
        if self.name not in figures and figures and "sweep_metric" in job.overrides:
            say(f"Warning: this job has no figure {self.name}, which sweep_metric names.", "yellow")
        return figures.get(self.name)
