"""Reveals by confidence, and replaces tokens of the open block (LLaDA2.1)."""

import logging
from collections.abc import Iterator

import numpy as np

from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.models.config import ModelConfig
from bd3lm.registry import register
from bd3lm.samplers.block import Block, gather_marked
from bd3lm.samplers.rules.parallel import Confidence
from bd3lm.settings import Natural, Share

log = logging.getLogger(__name__)


def can_edit(config: ModelConfig) -> bool:
    """Return whether the model may have learned to predict at visible tokens. Another group's may have."""
    return config.foreign or build_objective(config).predicts_visible


@register("editing")
class Editing(Confidence):
    """Each pass draws at every position that the block was to fill in.

    It reveals masks as `confidence` does, and replaces each earlier token whose draw differs and passes
    `edit_threshold`. With no mask left, it goes on until nothing changes, for at most `max_edit_passes`.
    """

    confidence_threshold: Share = 0.95
    edit_threshold: Share = 0.9
    max_edit_passes: Natural = 16

    def reveal(self, block: Block) -> Iterator[None]:
        positions, is_open = map(block.send, gather_marked(block.masked))
        has_masks = active = block.masked.any(1)
        edit_passes = np.zeros(len(active), dtype=np.int64)
        while active.any():
            logits = block.predict(positions, active)
            uniform = block.send(block.uniform(block.masked.shape[1])).gather(1, positions)
            probs, drawn = logits.softmax(-1), block.draw(block.filter(logits), uniform)

            current = block.tokens.gather(1, positions)
            is_mask = is_open & (current == block.mask_id)
            is_sure = probs.gather(2, drawn[..., None])[..., 0] > self.edit_threshold
            edits = is_open & ~is_mask & is_sure & (drawn != current)
            chosen = (self.keep(probs, drawn, is_mask) & is_mask | edits) & block.send(active)[:, None]
            block.write(positions, drawn, chosen)

            edit_passes += ~has_masks
            has_masks = (is_mask & ~chosen).any(1).cpu().numpy()
            active = has_masks | (chosen.any(1).cpu().numpy() & (edit_passes < self.max_edit_passes))
            yield

    def warn_about(self, config: ModelConfig) -> None:
        if not can_edit(config):
            log.warning(
                f"algo={config.algo} trains no prediction at a visible token, so sampling=editing may spoil "
                "the text. Train on with algo=self_correcting, or use sampling=confidence."
            )
