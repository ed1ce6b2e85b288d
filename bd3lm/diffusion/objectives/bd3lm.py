from bd3lm.diffusion.objectives.base import OBJECTIVES, Objective


@OBJECTIVES.register("bd3lm")
class BD3LM(Objective):
    """Autoregressive across blocks, masked diffusion within each (Arriola et al., 2025)."""

    @staticmethod
    def resolve_block_size(requested: int, length: int) -> int:
        return requested
