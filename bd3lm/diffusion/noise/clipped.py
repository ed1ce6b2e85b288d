"""The paper's clipped mask rates: less variance, at the price of a bias."""

from dataclasses import dataclass, replace

import numpy as np

from bd3lm.diffusion.noise.base import NOISES, Draw, Noise
from bd3lm.diffusion.noise.schedules import MIN_RATE
from bd3lm.errors import check_flag, check_number


@NOISES.register("clipped")
@dataclass(frozen=True)
class Clipped(Noise):
    """A rate uniform in [low, high], with weight 1 / rate.

    Attributes:
        redraw: the share that is masked must lie in the interval too.
        search: each validation moves to the candidate whose loss varies least between batches.
    """

    low: float = 0.45
    high: float = 0.95
    redraw: bool = True
    search: bool = False

    def __post_init__(self) -> None:
        check_number("noise.low", self.low, "[0, 1]")
        check_number("noise.high", self.high, f"[{max(self.low, MIN_RATE)}, 1]")
        check_flag("noise.redraw", self.redraw)
        check_flag("noise.search", self.search)

    def draw(self, sizes: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator) -> Draw:
        low = max(self.low, MIN_RATE)  # So that the weight is finite.
        rate = low + (self.high - low) * quantiles
        if not self.redraw:
            return Draw(1 / rate, rate)
        count, uniform = np.empty_like(sizes), rng.random(len(sizes))
        for size in np.unique(sizes):
            alike = sizes == size
            count[alike] = self._restricted_binomial(size, rate[alike], uniform[alike])
        return Draw(1 / rate, rate, count)

    def _restricted_binomial(self, size: int, rate: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """What redrawing until the share fits would give. If no count fits, the nearest one."""
        counts = np.arange(1, size + 1)
        distance = np.maximum(self.low - counts / size, counts / size - self.high)
        fits = distance <= 1e-9
        if not fits.any():
            return np.full(len(rate), counts[distance <= distance.min() + 1e-9][0])
        log_choose = np.cumsum(np.log((size - counts + 1) / counts))[fits]
        log_odds = np.log(rate) - np.log(np.maximum(1 - rate, 1e-300))
        log_mass = log_choose + counts[fits] * log_odds[:, None]
        cumulative = np.exp(log_mass - log_mass.max(1, keepdims=True)).cumsum(1)
        return counts[fits][(cumulative < uniform[:, None] * cumulative[:, -1:]).sum(1)]

    def candidates(self) -> list["Clipped"]:
        """The paper's grid: widths 0.5 to 0.9, with starts 0.05 apart."""
        return [
            replace(self, low=start / 20, high=(start + width) / 20)
            for width in range(10, 19, 2)
            for start in range(21 - width)
        ]
