"""A training module whose validation also scores the model's answers to held-out prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bd3lm import ranks
from bd3lm.evaluation.tasks.accuracy import Accuracy
from bd3lm.model import Model
from bd3lm.storage import write_jsonl
from bd3lm.training.module import DiffusionModule


class Answering(NamedTuple):
    """`numbers` are the problems that a validation scores. `folder` gets the completions of each."""

    accuracy: Accuracy
    numbers: Sequence[int]
    folder: Path


class AnsweringModule(DiffusionModule):
    saves_before_validation = True  # A reward of the user's may fail.

    def __init__(self, answering: Answering, *args: Any) -> None:
        super().__init__(*args)
        self.answering, self._gathers_ema = answering, True

    def score_answers(self, model: Model, step: int) -> dict[str, Any]:
        accuracy, numbers, folder = self.answering
        with self.trainer.precision_plugin.val_step_context():
            lines = accuracy.answer(model, numbers)
        if ranks.rank() == 0:
            write_jsonl(folder / f"step-{step}.jsonl", lines)
        return {f"val_{name}": value for name, value in accuracy.summary(lines).items()}

    def validation_results(self) -> dict[str, Any]:
        return super().validation_results() | self.score_answers(self.average, self.global_step)
