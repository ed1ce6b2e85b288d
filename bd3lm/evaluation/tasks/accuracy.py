"""Task accuracy: the model answers the prompts, and the rewards score its answers."""

import math
from collections import abc, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bd3lm import ranks
from bd3lm.errors import UserError
from bd3lm.evaluation.scores import ratio_stderr
from bd3lm.evaluation.tasks.problems import Problem, Problems
from bd3lm.evaluation.tasks.rewards import RewardError, Rewards
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.outputs import Sample, to_sample
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.sampler import make_sequences

if TYPE_CHECKING:
    from bd3lm.model import Model

Completion = dict[str, Any]  # A line of `completions.jsonl`.


def mean_reward(values: np.ndarray) -> float:
    """Average over the completions to which a reward applies. The result is NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


@dataclass(frozen=True)
class Accuracy:
    """Scores `sampling.num_samples` answers to each problem. Every rank must call its methods.

    Attributes:
        field_names: the fields of the records that a reward function gets.
    """

    rewards: Rewards
    problems: Problems
    sampling: SamplerSettings
    field_names: abc.Collection[str]

    def __post_init__(self) -> None:
        for each in self.problems.items:
            self.rewards.check(each.response, each.where)
        if len(self.rewards.own) > 1 and (both := self.rewards.own.keys() & self.problems.parts.keys()):
            raise UserError(f"A reward and a set of data.valid are both called {min(both)}. Rename the set.")

    def rewards_of(
        self, problems: abc.Sequence[Problem], samples: abc.Sequence[Sample]
    ) -> dict[str, np.ndarray]:
        """Call the rewards on this rank's samples. If that fails on one rank, it does on all."""
        texts = [sample.text for sample in samples]
        arguments = {str(name): [each.record.get(name) for each in problems] for name in self.field_names}
        arguments |= {
            "prompts": [each.prompt for each in problems],
            "completions": [
                text if isinstance(each.prompt, str) else [{"role": "assistant", "content": text}]
                for each, text in zip(problems, texts, strict=True)
            ],
            "completion_ids": [sample.token_ids for sample in samples],
        }
        rewards, failure = {}, None
        try:
            if samples:
                rewards = self.rewards(texts, [each.response for each in problems], arguments)
        except RewardError as error:
            failure = str(error)
        if failure := next(filter(None, ranks.gather(failure)), None):
            raise RewardError(failure)
        return rewards

    def answer(self, model: "Model", numbers: abc.Iterable[int]) -> list[Completion]:
        """Have the model answer the problems with those `numbers`, which the ranks share."""
        each = self.sampling.num_samples
        indices = [number * each + n for number in numbers for n in range(each)][ranks.share()]
        sequences = make_sequences(self.sampling, self.problems.requests, indices)
        if sequences:
            size = min(self.sampling.batch_size, len(sequences))
            deque(Engine(model, self.sampling.model_copy(update={"batch_size": size})).run(sequences), 0)
        return self.scored({each.index: to_sample(each, model.tokenizer) for each in sequences})

    def scored(self, samples: abc.Mapping[int, Sample]) -> list[Completion]:
        """Score this rank's samples, which `make_sequences` has numbered. Return those of all ranks."""
        numbers = [index // self.sampling.num_samples for index in samples]
        problems = [self.problems.items[number] for number in numbers]
        rewards, mine = self.rewards_of(problems, list(samples.values())), {}
        for at, (index, sample) in enumerate(samples.items()):
            line = {"index": numbers[at], "prompt": problems[at].prompt, "completion": sample.text}
            if sets := [name for name, own in self.problems.parts.items() if numbers[at] in own]:
                line["set"] = sets[0]
            line |= {"response": problems[at].response, "stop_reason": sample.stop_reason}
            mine[index] = line | {name: _or_none(values[at]) for name, values in rewards.items()}
        everyone = {index: line for part in ranks.gather(mine) for index, line in part.items()}
        return [everyone[index] for index in sorted(everyone)]

    def summary(self, lines: abc.Sequence[Completion]) -> dict[str, Any]:
        """Return the mean `reward` with its standard error, and that of each reward and each named set."""
        names = [name for name in lines[0] if name.startswith("reward_")]
        metrics = _with_stderr("reward", lines) | {"prompts": len({line["index"] for line in lines})}
        metrics["cut_off_share"] = float(np.mean([line["stop_reason"] == "length" for line in lines]))
        metrics |= {name: _or_none(mean_reward(np.array([x[name] for x in lines], float))) for name in names}
        for name in self.problems.parts:
            metrics |= _with_stderr(f"reward_{name}", [line for line in lines if line["set"] == name])
        return metrics

    def provenance(self) -> dict[str, Any]:
        return {"rewards": str(self.rewards), "reward_hash": self.rewards.code_hash()}


def _with_stderr(name: str, lines: abc.Sequence[Completion]) -> dict[str, Any]:
    """Answers to one prompt are not independent, so they count as one unit."""
    rewards = np.array([line["reward"] for line in lines])
    prompts = np.unique([repr(line["prompt"]) for line in lines], return_inverse=True)[1]
    error = ratio_stderr(np.bincount(prompts, rewards), np.bincount(prompts))
    return {name: float(rewards.mean()), f"{name}_stderr": error}
