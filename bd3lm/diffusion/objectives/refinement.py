"""What the objectives share that train a masked model on, so that it needs fewer passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bd3lm.diffusion.blocks import Blocks, Corruption
from bd3lm.diffusion.objectives.bd3lm import Objective
from bd3lm.diffusion.streams import Stream
from bd3lm.errors import UserError


class Refinement(Objective):
    """Every scored token has the same weight, whatever its block's mask rate. So the loss is no NELBO."""

    refines = True

    def model_post_init(self, context: Any) -> None:
        config = self.config
        if not self._process.absorbing:
            raise UserError(f"algo={config.algo} predicts masks, so it cannot have process={config.process}.")
        if config.maskable < 2:
            raise UserError(
                f"algo={config.algo} teaches a model to reveal several masks of a block at once, so it needs "
                f"a block_size of at least {2 + config.shifted}."
            )

    def streams(self, blocks: Blocks, draw: Corruption, rngs: Sequence[np.random.Generator]) -> list[Stream]:
        ones = np.ones(len(blocks.tokens))
        return [stream._replace(weight=ones) for stream in super().streams(blocks, draw, rngs)]
