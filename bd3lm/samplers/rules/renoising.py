"""DiffusionGemma's sampler: keep the surest draws, and replace all others with fresh noise."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import PositiveFloat

from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.registry import register
from bd3lm.samplers.block import Block
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.rules.parallel import EntropyBounded, entropy
from bd3lm.settings import Count, Natural, NonNegative


@register("renoising")
class Renoising(RevealRule):
    """Each pass draws at every position, and keeps what `entropy_bounded` would. No draw is final.

    The temperature falls linearly from `first_temperature` towards `last_temperature`. A block ends after
    `max_passes`, or once its likeliest tokens have stayed the same for `stable_passes` and its mean entropy
    is under `stop_entropy`. Those likeliest tokens are the result.
    """

    needs_masks = False

    max_passes: Count = 48
    first_temperature: PositiveFloat = 0.8
    last_temperature: PositiveFloat = 0.4
    entropy_budget: NonNegative = 0.1
    stop_entropy: NonNegative = 0.005
    stable_passes: Natural = 1

    def resolve(self, config: ModelConfig) -> RevealRule:
        if is_absorbing(config) or config.time_conditioning:
            raise UserError("sampling=renoising needs process=uniform, and a network that takes no time.")
        return self

    def reveal(self, block: Block) -> Iterator[None]:
        is_open, active = block.send(block.masked), block.masked.any(1)
        surest = EntropyBounded(entropy_budget=self.entropy_budget)
        best, n_stable = torch.full_like(block.tokens, -1), block.send(np.zeros(len(active), dtype=np.int64))
        for left in range(self.max_passes, 0, -1):
            share = left / self.max_passes
            temperature = self.last_temperature + (self.first_temperature - self.last_temperature) * share
            logits = block.predict(block.positions, active, temperature=temperature)
            entropies = entropy(logits.softmax(-1))  # (rows, block size)

            drawn = block.draw(block.filter(logits), block.send(block.uniform(block.masked.shape[1])))
            kept = surest.pick(entropies.masked_fill(~is_open, torch.inf))
            tokens = torch.where(kept, drawn, block.send(block.noise()))

            before, best = best, logits.argmax(-1)
            n_stable = torch.where(((best == before) | ~is_open).all(1), n_stable + 1, 0)
            is_sure = (entropies * is_open).sum(1) < self.stop_entropy * is_open.sum(1)
            ends = (is_sure & (n_stable >= self.stable_passes)) | (left == 1)
            block.write(
                block.positions, best.where(ends[:, None], tokens), is_open & block.send(active)[:, None]
            )
            active = active & ~ends.cpu().numpy()
            yield
            if not active.any():
                return
