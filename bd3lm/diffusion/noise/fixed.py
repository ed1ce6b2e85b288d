"""Noises with one mask rate for all blocks. Their loss is no estimate of the NELBO."""

from typing import Annotated

import numpy as np
from pydantic import Field

from bd3lm.diffusion.noise.base import Draw, Noise
from bd3lm.registry import register


@register("fixed")
class Fixed(Noise):
    """Each token is masked with the probability `rate`."""

    rate: Annotated[float, Field(gt=0, le=1)] = 0.75

    def draw(self, sizes: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator) -> Draw:
        rate = np.full(len(sizes), self.rate)
        return Draw(1 / rate, rate)


@register("halves")
class Halves(Noise):
    """Each token is masked in one of two noisy streams, which is chosen at random."""

    def draw(self, sizes: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator) -> Draw:
        half = Draw(np.ones(len(sizes)), np.full(len(sizes), 0.5))
        return half._replace(rest=half)
