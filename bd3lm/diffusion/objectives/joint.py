"""One model that is autoregressive in its clean stream, and diffusion in its noisy one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Role
from bd3lm.diffusion.blocks import Blocks, Corruption
from bd3lm.diffusion.noise.base import Noise
from bd3lm.diffusion.objectives.bd3lm import Objective
from bd3lm.diffusion.streams import NoisedBatch, Stream, Targets
from bd3lm.errors import UserError
from bd3lm.models.head import Head
from bd3lm.registry import register
from bd3lm.settings import NonNegative


@register("joint")
class Joint(Objective):
    """The loss is AR + diffusion_weight * diffusion, as in TiDAR and Nemotron-Labs-Diffusion."""

    clean_causal = True

    diffusion_weight: NonNegative = 0.3

    def model_post_init(self, context: Any) -> None:
        config = self.config
        if config.maskable < 2 or config.one_block:
            raise UserError(
                f"algo={config.algo} needs a block_size of at least {2 + config.shifted}, and below "
                f"model.length={config.length}. For next-token prediction alone, use algo=ar."
            )

    def for_network(self) -> Objective:
        """For a frozen model with a drafter, `algo=joint` is the drafter's loss. Subclasses keep theirs."""
        from bd3lm.diffusion.objectives.lora_drafter import LoRADrafter

        return LoRADrafter(**dict(self)) if self.config.drafter and type(self) is Joint else self

    def prepare_batch(
        self,
        batch: PackedBatch,
        noise: Noise,
        rngs: Sequence[np.random.Generator],
        total_tokens: int,
        quantiles: Sequence[np.ndarray] = (),
    ) -> NoisedBatch:
        """Drafts start at any token, so each row's blocks lie at a random offset, with strata of its own."""
        offsets = [int(rng.integers(self.config.block_size)) for rng in rngs]
        blocks = Blocks(batch, self.config, np.repeat(offsets, batch.row_length))
        return NoisedBatch.from_streams(
            blocks, self.streams(blocks, blocks.draw(noise, rngs), rngs), total_tokens
        )

    def streams(self, blocks: Blocks, draw: Corruption, rngs: Sequence[np.random.Generator]) -> list[Stream]:
        clean, *noisy = super().streams(blocks, draw, rngs)
        return [clean._replace(scored=blocks.roles == Role.TEXT, shifted=True), *noisy]

    def loss(self, head: Head, hidden: Sequence[Tensor], streams: Sequence[Targets]) -> dict[str, Tensor]:
        ar = head.loss(hidden[0], streams[0].clean, streams[0].weight)
        diffusion = super().loss(head, hidden[1:], streams[1:])["loss"]
        return {"loss": ar + self.diffusion_weight * diffusion, "ar_loss": ar, "diffusion_loss": diffusion}

    def extra_eos(self) -> int:
        """The block with the EOS must be whole at any offset, since a short one would give the end away."""
        return self.config.block_size - 1
