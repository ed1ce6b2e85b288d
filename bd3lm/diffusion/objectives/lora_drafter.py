"""The objective of `model.lora.noisy_only`: adapters learn to draft a frozen model's next tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm.diffusion.blocks import Blocks, Corruption
from bd3lm.diffusion.noise.base import build_noise
from bd3lm.diffusion.objectives.joint import Joint
from bd3lm.diffusion.streams import Stream, Targets
from bd3lm.errors import UserError
from bd3lm.models.head import Head


class LoRADrafter(Joint):
    """The loss is KL(clean stream || noisy stream). The clean stream is the frozen model, and the teacher."""

    def model_post_init(self, context: Any) -> None:
        if not self._process.absorbing:
            raise UserError(f"A drafter predicts masks, so it cannot have process={self.config.process}.")

    def streams(self, blocks: Blocks, draw: Corruption, rngs: Sequence[np.random.Generator]) -> list[Stream]:
        """Both streams predict the masked tokens. EOS fill is left out, as the model has never seen it."""
        clean, noisy = super().streams(blocks, draw, rngs)
        scored = noisy.scored & clean.scored
        return [clean._replace(scored=scored), noisy._replace(scored=scored)]

    def loss(self, head: Head, hidden: Sequence[Tensor], streams: Sequence[Targets]) -> dict[str, Tensor]:
        def divergence(log_q: Tensor, teacher_states: Tensor) -> Tensor:
            with torch.no_grad():
                log_p = head.log_probs(teacher_states)
            return torch.linalg.vecdot(log_p.exp(), (log_p - log_q).where(log_p.isfinite(), 0))

        return {"loss": (streams[1].weight * head.map(divergence, hidden[1], hidden[0].detach())).sum()}

    def unused(self) -> dict[str, str]:
        return {"algo.diffusion_weight": "a drafter has one loss"}

    def default_noise(self, has_prompts: bool) -> str:
        return "full"

    def check_training(self) -> None:
        config = self.config
        if build_noise(config).has_second_stream():
            raise UserError(
                f"A drafter learns from one noisy stream, and noise={config.noise} has two. Use noise=full."
            )
