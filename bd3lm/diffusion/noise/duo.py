import numpy as np

from bd3lm.diffusion.noise.schedules import Schedule
from bd3lm.registry import register


@register("duo")
class Duo(Schedule):
    """m(t) = 0.999 t, the schedule of Duo's checkpoints (Sahoo et al., 2025)."""

    def mask_rate(self, t: np.ndarray) -> np.ndarray:
        return 0.999 * t

    def slope(self, t: np.ndarray) -> np.ndarray:
        return np.full_like(t, 0.999)
