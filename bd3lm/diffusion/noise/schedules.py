"""The paper's continuous-time schedules."""

from abc import abstractmethod

import numpy as np

from bd3lm.diffusion.noise.base import NOISES, Draw, Noise

MIN_RATE = 1e-3


class Schedule(Noise):
    """t uniform in [t0, 1], where m(t0) = MIN_RATE; rate m(t); weight (1 - t0) m'(t) / m(t)."""

    t0: float

    @abstractmethod
    def mask_rate(self, t: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def slope(self, t: np.ndarray) -> np.ndarray: ...

    def draw(self, sizes: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator) -> Draw:
        t = self.t0 + (1 - self.t0) * quantiles
        rate = self.mask_rate(t)
        return Draw((1 - self.t0) * self.slope(t) / rate, rate)


class Power(Schedule):
    """m(t) = t ** exponent."""

    def __init__(self, exponent: float) -> None:
        self.exponent = exponent
        self.t0 = MIN_RATE ** (1 / exponent)

    def mask_rate(self, t: np.ndarray) -> np.ndarray:
        return t**self.exponent

    def slope(self, t: np.ndarray) -> np.ndarray:
        return self.exponent * t ** (self.exponent - 1)


@NOISES.register("loglinear")
class LogLinear(Power):
    def __init__(self) -> None:
        super().__init__(1.0)


@NOISES.register("square")
class Square(Power):
    def __init__(self) -> None:
        super().__init__(2.0)


@NOISES.register("sqrt")
class Sqrt(Power):
    def __init__(self) -> None:
        super().__init__(0.5)


@NOISES.register("cosine")
class Cosine(Schedule):
    """m(t) = 1 - cos(pi t / 2)."""

    t0 = 2 / np.pi * np.arccos(1 - MIN_RATE)

    def mask_rate(self, t: np.ndarray) -> np.ndarray:
        return 1 - np.cos(np.pi / 2 * t)

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.pi / 2 * np.sin(np.pi / 2 * t)


@NOISES.register("log")
class Log(Schedule):
    """m(t) = log2(1 + t)."""

    t0 = 2**MIN_RATE - 1

    def mask_rate(self, t: np.ndarray) -> np.ndarray:
        return np.log2(1 + t)

    def slope(self, t: np.ndarray) -> np.ndarray:
        return 1 / ((1 + t) * np.log(2))
