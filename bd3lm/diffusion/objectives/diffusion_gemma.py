"""The loss with which DiffusionGemma is fine-tuned (NeMo AutoModel's recipe)."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bd3lm.diffusion.blocks import Blocks, Corruption
from bd3lm.diffusion.objectives.bd3lm import Objective
from bd3lm.diffusion.objectives.joint import Joint
from bd3lm.diffusion.streams import Stream, Targets
from bd3lm.errors import UserError
from bd3lm.models.head import Head
from bd3lm.registry import register
from bd3lm.settings import NonNegative


@register("diffusion_gemma")
class DiffusionGemma(Joint):
    """The loss is AR + diffusion_weight * the cross-entropy at every position of a block, replaced or not.

    No weight depends on the noise's rate, so this is not the NELBO, which validation still reports.
    """

    predicts_visible = True

    diffusion_weight: NonNegative = 1.0

    prepare_batch = Objective.prepare_batch  # Its blocks lie where its sampler's do, not at random offsets.

    def streams(self, blocks: Blocks, draw: Corruption, rngs: Sequence[np.random.Generator]) -> list[Stream]:
        clean, noisy = super().streams(blocks, draw, rngs)
        return [clean, noisy._replace(weight=np.ones_like(noisy.weight))]

    def loss(self, head: Head, hidden: Sequence[Tensor], streams: Sequence[Targets]) -> dict[str, Tensor]:
        ar, diffusion = (
            head.loss(x, each.clean, each.weight) for x, each in zip(hidden, streams, strict=True)
        )
        return {"loss": ar + self.diffusion_weight * diffusion, "ar_loss": ar, "diffusion_loss": diffusion}

    def check_training(self) -> None:
        if self.config.process != "uniform":
            raise UserError("algo=diffusion_gemma needs process=uniform. For masks, use algo=joint.")

    def default_rule(self) -> str | None:
        return "renoising"
