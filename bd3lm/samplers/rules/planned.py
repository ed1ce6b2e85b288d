"""Rules whose order does not depend on the logits. They never wait for the device inside a block."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from bd3lm.diffusion.noise.base import NOISES
from bd3lm.diffusion.noise.schedules import LogLinear, Schedule
from bd3lm.diffusion.objectives.base import Objective
from bd3lm.errors import check_int, check_number
from bd3lm.samplers.block import Block
from bd3lm.samplers.filters import draw
from bd3lm.samplers.rules.base import RULES, RevealRule, gather_marked


class PlannedRule(RevealRule):
    @abstractmethod
    def plan(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """(rows, block size) twice: the pass that reveals each mask, and the mask rate of each pass."""

    def reveal(self, block: Block) -> Iterator[None]:
        turns, rates = self.plan(block)
        turns = np.where(block.masked, turns, -1)
        uniform, rate = block.send(block.uniform(turns.shape[1])), block.send(rates)
        for turn in range(turns.max() + 1):
            due = turns == turn
            positions, chosen = map(block.send, gather_marked(due))
            probs = block.filter(block.predict(positions, due.any(1), rate=rate[:, turn]))
            block.write(positions, draw(probs, uniform.gather(1, positions)), chosen)
            yield


def random_order(block: Block) -> np.ndarray:
    """(rows, block size) each row's masked positions in a uniform order, then its other ones."""
    return np.where(block.masked, block.uniform(block.masked.shape[1]), 2).argsort(1)


@RULES.register("bd3lm")
class FirstHitting(PlannedRule):
    """One uniformly chosen mask a pass. With n left, rate <- rate * u^(1/n) (Zheng et al., 2024)."""

    def plan(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        size = block.masked.shape[1]
        left = np.maximum(block.masked.sum(1, keepdims=True) - np.arange(size), 1)
        return random_order(block).argsort(1), np.cumprod(block.uniform(size) ** (1 / left), 1)


@dataclass(frozen=True)
class Ancestral(PlannedRule):
    """Equal steps from t = 1 to eps. From t to s a mask stays with probability m(s) / m(t).

    That is to say: a mask with a uniform u falls at the step where m sinks below u. So the steps
    that reveal something are known ahead, and only they need a pass.
    """

    num_steps: int
    eps: float
    schedule: type[Schedule] = LogLinear

    def __post_init__(self) -> None:
        check_int("sampling.num_steps", self.num_steps, 1, 10_000_000)
        check_number("sampling.eps", self.eps, "[0, 1)")

    def resolve(self, objective: Objective, device: torch.device, batch: int) -> RevealRule:
        trained = NOISES[objective.config.noise]
        return replace(self, schedule=trained) if issubclass(trained, Schedule) else self

    def plan(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        rates = self.schedule().mask_rate(np.linspace(1, self.eps, self.num_steps + 1)[:-1])
        steps = np.searchsorted(-rates[1:], -block.uniform(block.masked.shape[1]))
        turns, turn_rates = np.zeros_like(steps), np.zeros(steps.shape)
        for row, masked in enumerate(block.masked):
            used, turns[row, masked] = np.unique(steps[row, masked], return_inverse=True)
            turn_rates[row, : len(used)] = rates[used]
        return turns, turn_rates
