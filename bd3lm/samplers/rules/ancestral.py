"""The ancestral sampler, which runs the forward process backwards in equal steps."""

import itertools
from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, PrivateAttr

from bd3lm.diffusion.noise.base import build_noise
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.models.config import ModelConfig
from bd3lm.models.head import with_mask_column
from bd3lm.samplers.block import Block
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.settings import BelowOne


class Ancestral(RevealRule):
    """Steps from t = 1 to eps, on the schedule m that the model was trained with. The last goes to 0.

    Where tokens can change, more steps cost more passes. Unless set, they are then 8 for each token.
    """

    needs_masks, replays = False, True
    revises: ClassVar[bool] = False

    num_steps: Annotated[int, Field(ge=1, le=10_000_000)] = 1000
    eps: BelowOne = 1e-5

    _rates: np.ndarray = PrivateAttr(init=False)

    def resolve(self, config: ModelConfig) -> RevealRule:
        rule = self
        if "num_steps" not in self.model_fields_set and (self.revises or not is_absorbing(config)):
            rule = self.model_copy(update={"num_steps": min(8 * config.block_size, self.num_steps)})
        rule._rates = rule.rates(config)
        return rule

    def rates(self, config: ModelConfig) -> np.ndarray:
        """Return the noise level at the start of each step."""
        return build_noise(config).mask_rate(np.linspace(1, self.eps, self.num_steps + 1)[:-1])

    def reveal(self, block: Block) -> Iterator[None]:
        if block.process.absorbing:
            yield from block.unmask_in_order(*self._order(block))
            return
        rows, size = block.masked.shape
        unknown = block.send(block.masked)
        for rate, next_rate in itertools.pairwise([*self._rates.tolist(), 0.0]):
            time = torch.full((rows,), rate, device=unknown.device)
            logits = block.predict(block.positions, block.masked.any(1), rate=time)
            guess = block.filter(with_mask_column(logits, block.mask_id))
            probs = block.process.posterior(guess, block.tokens, rate, next_rate)
            block.write(block.positions, block.draw(probs, block.send(block.uniform(size))), unknown)
            yield

    def _order(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Return the pass that reveals each mask, and the mask rate of each pass.

        From t to s a mask stays with probability m(s) / m(t).
        So a mask with a uniform u falls at the step where m sinks below u. So the steps
        that reveal something are known ahead, and only they need a pass.
        """
        rates = self._rates
        steps = np.searchsorted(-rates[1:], -block.uniform(block.masked.shape[1]))
        reveal_step, step_rates = np.zeros_like(steps), np.zeros(steps.shape)
        for row, masked in enumerate(block.masked):
            used, reveal_step[row, masked] = np.unique(steps[row, masked], return_inverse=True)
            step_rates[row, : len(used)] = rates[used]
        return reveal_step, step_rates
