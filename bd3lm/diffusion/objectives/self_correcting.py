"""Self-correction (DMax, arXiv:2604.08302): the model learns to mend its own guesses.

The network runs twice: on the masked blocks, and on the same blocks with its likeliest token in place of each
mask. Both passes predict the clean token at every position, masked or not. `sampling=editing` relies on that.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bd3lm.diffusion.blocks import Blocks, Corruption
from bd3lm.diffusion.objectives.refinement import Refinement
from bd3lm.diffusion.streams import NoisedBatch, Stream
from bd3lm.models.network import Network
from bd3lm.registry import register


@register("self_correcting")
class SelfCorrecting(Refinement):
    predicts_visible = True

    def streams(self, blocks: Blocks, draw: Corruption, rngs: Sequence[np.random.Generator]) -> list[Stream]:
        streams = super().streams(blocks, draw, rngs)
        return [stream if stream.clean else stream._replace(scored=blocks.maskable) for stream in streams]

    def forward(self, network: Network, batch: NoisedBatch, **frozen: Network) -> dict[str, Tensor]:
        hidden = network(batch).hidden
        on_masks = self.loss(network.head, hidden, batch.targets)["loss"]

        with torch.no_grad():
            guesses = network.head.map(lambda log_probs: log_probs.argmax(1), torch.cat(hidden))  # (n,)
        guessed = batch.showing(guesses, where=batch.all_targets.noisy == self.config.mask_id)
        on_guesses = self.loss(network.head, network(guessed).hidden, guessed.targets)["loss"]
        return {"loss": (on_masks + on_guesses) / 2, "loss_on_masks": on_masks, "loss_on_guesses": on_guesses}

    def default_noise(self, has_prompts: bool) -> str:
        return "fixed"

    def default_rule(self) -> str:
        return "editing"
