"""Reinforcement learning in the usual trainer: a step draws its own data, and validation scores rewards."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm import ranks
from bd3lm.diffusion.objectives.grpo import GRPO, RolloutBatch
from bd3lm.evaluation.tasks.accuracy import mean_reward
from bd3lm.evaluation.tasks.problems import Problems
from bd3lm.model import Model
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.outputs import to_sample
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.sequence import Sequence
from bd3lm.training.answering import AnsweringModule
from bd3lm.training.datamodule import StepDataset
from bd3lm.training.rl.rollouts import roll_out

_ROLLOUTS = 5


@dataclass
class Prompts:
    """The problems of a step on all ranks. The step itself fills in `micro_batches` and `tokens`."""

    step: int
    numbers: list[int]
    micro_batches: list[RolloutBatch] = field(default_factory=list)
    tokens: int = 0
    tokens_by_part: dict[str, int] = field(default_factory=dict)


class PromptDataset(StepDataset):
    def __getitem__(self, key: tuple[int, Any]) -> Any:
        step, count = key[0], len(self.stages[0].rows)
        numbers = range(step * self.per_step, (step + 1) * self.per_step)
        return Prompts(step, [self._shuffled(number, count) for number in numbers])


@dataclass(frozen=True)
class RLSetup:
    """`start` is the starting model."""

    grpo: GRPO
    sampling: SamplerSettings
    train: Problems
    start: Model


class RLModule(AnsweringModule):
    """Each step draws rollouts from the live weights, scores them, and then takes GRPO's updates."""

    main_metric, draws_noise = "val_reward", False

    def __init__(self, rl: RLSetup, *args: Any) -> None:
        super().__init__(*args)
        self.rl = rl
        self.model.eval()  # With dropout, the replay would differ from the rollout.

    @functools.cached_property
    def _engine(self) -> Engine:
        model, steps = self.model, self.data.steps
        batch_size = min(steps.micro_batch_size, len(steps.positions)) * self.rl.grpo.group_size
        live = Model(model.config, model.tokenizer, self._sampling_backend, model.backbone)
        return Engine(live, self.rl.sampling.model_copy(update={"batch_size": batch_size}))

    def on_train_start(self) -> None:
        self._start_reward = self.score_answers(self.rl.start, 0)["val_reward"]
        for logger in self.loggers if self.global_step == 0 else ():
            logger.log_metrics({"val_reward": self._start_reward}, 0)

    def training_step(self, batch: Any) -> dict[str, Tensor]:
        facts = self._roll_out(batch)
        for _ in range(self.rl.grpo.updates - 1):
            self._update(batch, self.optimizer.step)  # Lightning would count it as a step.
        metrics = super().training_step(batch)
        metrics["train_clipped_share"] = metrics.pop("train_clipped") / metrics.pop("train_scored")
        return metrics | {
            f"train_{name}": torch.tensor(value, device=self.device).float() for name, value in facts.items()
        }

    def _roll_out(self, batch: Prompts) -> dict[str, float]:
        """Draw and judge this rank's rollouts, and fill in the `batch`. Return the metrics of all ranks."""
        rl, steps, size = self.rl, self.data.steps, self.rl.grpo.group_size
        numbers = [number for number in batch.numbers for _ in range(size)]
        seed = int(np.random.SeedSequence([steps.seed, _ROLLOUTS, batch.step]).generate_state(1)[0])
        mine = range(steps.positions.start * size, steps.positions.stop * size)
        sequences = [Sequence(at, rl.train.requests[numbers[at]], seed, sample_number=at) for at in mine]
        rollouts = roll_out(self._engine, sequences)
        torch.clear_autocast_cache()  # Casts made for decoding cannot carry gradients.
        samples = [to_sample(sequence, self.model.tokenizer) for sequence in sequences]
        parts = self.answering.accuracy.rewards_of([rl.train.items[numbers[at]] for at in mine], samples)
        advantages = rl.grpo.advantages(parts["reward"])
        for at in range(0, len(sequences), each := steps.micro_batch_size * size):
            rngs = [np.random.default_rng([seed, sequence.index]) for sequence in sequences[at : at + each]]
            replay = rl.grpo.replay(rollouts[at : at + each], advantages[at : at + each], rngs, len(numbers))
            batch.micro_batches.append(replay.to(self.device))
        parts["length"] = np.array([len(sequence.continuation) for sequence in sequences])
        everyone = ranks.gather(parts)
        parts = {name: np.concatenate([part[name] for part in everyone]) for name in parts}
        groups, batch.tokens = parts["reward"].reshape(-1, size), int(parts["length"].sum())
        spread = {
            "reward_spread": groups.std(1, ddof=1).mean(),
            "no_signal_share": (np.ptp(groups, axis=1) == 0).mean(),
        }
        return {name: mean_reward(values) for name, values in parts.items()} | spread

    def validation_step(self, rows: Tensor) -> None:
        """No likelihood is computed. `validation_results` has all prompts answered at once."""

    def validation_results(self) -> dict[str, Any]:
        return self.score_answers(self.average, self.global_step) | {"val_reward_start": self._start_reward}
