"""`eval.reward`, which training, `mode=eval` and `mode=tradeoff` share."""

import logging
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from bd3lm.data.record import TrainingRecord
from bd3lm.data.sources import DataSettings
from bd3lm.data.token_store import TokenStore
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.evaluation.tasks.accuracy import Accuracy
from bd3lm.evaluation.tasks.problems import Problems, held_out_problems
from bd3lm.evaluation.tasks.prompt_splits import seen_by
from bd3lm.evaluation.tasks.rewards import EvalRewardSettings, Rewards
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.modes.base import seen_in_training
from bd3lm.modes.sample import for_prompts_of_data, read_sampling
from bd3lm.samplers.params import SamplerSettings

log = logging.getLogger(__name__)

# Each prompt gets one greedy answer, which ends at EOS and is never drawn again.
_DEFAULTS = {
    "temperature": 0.0,
    "num_samples": 1,
    "var_length": True,
    "entropy_threshold": 0.0,
    "batch_size": 64,
}
_PROMPT_KEYS = "prompt", "prompts_file", "template", "replay"


class TaskAccuracy:
    """A job's settings for `eval.reward`, from which it builds the `Accuracy` of a model.

    The answers are drawn with the `sampling.*` keys that the user has set, and else with `_DEFAULTS`.
    """

    def __init__(self, job: Job, device: torch.device, dtype: torch.dtype) -> None:
        self.rewards = Rewards(job.read(EvalRewardSettings), job.import_modules(), has_responses=True)
        self.data, self.device, self.dtype = job.read(DataSettings), device, dtype
        self._asked, self._explicit_keys = read_sampling(job), job.explicit_names("sampling")
        if self.data.source == "pydoc":
            raise UserError("eval.reward needs prompts, and data=pydoc has none. Use data=files or data=hub.")

    @classmethod
    def read(cls, job: Job, device: torch.device, dtype: torch.dtype) -> Self | None:
        return None if job.value("eval.reward", object) is None else cls(job, device, dtype)

    def sampling(self, initial: InitialModel) -> SamplerSettings:
        asked = for_prompts_of_data(self._asked, self._explicit_keys, _DEFAULTS)
        return asked.with_model_defaults(
            initial.config, initial.tokenizer, [*self._explicit_keys, *_DEFAULTS]
        )

    def check(self, initial: InitialModel, other_modes: Iterable[str] = ()) -> dict[str, str]:
        """Refuse what the model cannot serve. Return the keys that neither it nor the `other_modes` use."""
        config, sampling = initial.config, self.sampling(initial)
        pattern = sampling.rule_for(config, self.device).pattern_for(config)
        initial.check_attention("decoding", pattern, self.device, self.dtype)
        if {"sample", "tradeoff"}.intersection(other_modes):
            return {}
        reason = "eval.reward answers the data's prompts"
        return sampling.unused_with(config) | {f"sampling.{key}": reason for key in _PROMPT_KEYS}

    def build(
        self, initial: InitialModel, held_out: TokenStore, record: TrainingRecord, seed: int
    ) -> tuple[Accuracy, dict[str, Any]]:
        """Return the task for a model that has trained on `record`, and what goes beside its figures."""
        assert initial.tokenizer is not None
        sampling = self.sampling(initial).model_copy(update={"seed": seed})
        problems = held_out_problems(self.data, sampling, initial.config, initial.tokenizer, held_out, record)
        _warn_of_long_responses(problems, initial.tokenizer)
        accuracy = Accuracy(self.rewards, problems, sampling, problems.field_names)
        seen = seen_in_training(
            record, seen_by(record, [x.hashes for x in problems.items]), "held-out prompts"
        )
        return accuracy, accuracy.provenance() | {"prompts_seen_in_training": seen["seen_in_training"]}


def _warn_of_long_responses(problems: Problems, tokenizer: Tokenizer) -> None:
    lengths = np.array(list(map(len, tokenizer.encode_batch([x.response for x in problems.items], True))))
    if too_long := (lengths > [request.length - len(request.prefix) for request in problems.requests]).sum():
        log.warning(
            f"{too_long:,} of {len(problems):,} responses are longer than an answer may be, so a right one "
            f"may be cut off. sampling.max_new_tokens={lengths.max()} would hold them all."
        )
