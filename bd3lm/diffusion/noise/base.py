"""What every kind of noise gives. Plain NumPy, on the host."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from bd3lm.registry import Registry


class Draw(NamedTuple):
    """One value a block. As many tokens are masked as `masks` says, or else each at the `rate`."""

    weight: np.ndarray
    rate: np.ndarray
    masks: np.ndarray | None = None


class Noise(ABC):
    has_time = True

    @abstractmethod
    def draw(self, sizes: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator) -> Draw:
        """For blocks of `sizes` >= 1 predictable tokens, at `quantiles` uniform in [0, 1)."""


NOISES: Registry[Noise] = Registry("noise", "bd3lm.diffusion.noise")


def stratified(size: int, rng: np.random.Generator) -> np.ndarray:
    """One uniform draw from each of `size` equal strata, shuffled so that noise does not follow position."""
    return np.minimum((rng.permutation(size) + rng.random(size)) / size, np.nextafter(1, 0))
