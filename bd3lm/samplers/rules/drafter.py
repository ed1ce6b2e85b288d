"""Drafts from a DFlash or DSpark drafter."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from bd3lm.diffusion.objectives.dflash import drafts_per_block
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.registry import register
from bd3lm.samplers.block import Block
from bd3lm.samplers.filters import draw
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.rules.proposer import Proposer
from bd3lm.settings import Share


@register("drafter")
class DrafterRule(Proposer):
    """The drafter always runs a whole block, as in training, and the first `draft_length` drafts are used.

    Attributes:
        confidence_threshold: DSpark's drafts end before the first that is less likely to be accepted.
    """

    backbone_inputs: ClassVar = {"feeds_drafter": True}

    confidence_threshold: Share = 0.0

    def resolve(self, config: ModelConfig) -> RevealRule:
        if config.target is None:
            raise UserError(f"sampling=drafter needs a model=drafter, and this model has algo={config.algo}.")
        if self.confidence_threshold and not config.backbone_options["drafter"]["confidence_head"]:
            raise UserError("sampling.confidence_threshold needs DSpark's confidence head, which this lacks.")
        most = drafts_per_block(config)
        asked = most if self.draft_length == "auto" else self.draft_length
        return self.model_copy(update={"draft_length": min(asked, most)})

    def propose(self, block: Block, n: int) -> tuple[Tensor, Tensor | None]:
        # A sample's first token comes from the target alone, since a drafter learns no anchor in a prompt.
        is_first = np.array([each.n_final == len(each.request.prefix) for each in block.sequences])
        if is_first.all() or not n:
            return block.tokens[:, :0], None
        backbone, states = block.draft_states()
        anchors = block.send(np.array([each.tokens[each.block_start - 1] for each in block.sequences]))
        uniform, probs = block.send(block.uniform(n)), []

        def choose(logits: Tensor, slots: slice) -> Tensor:
            probs.append(block.filter(logits))
            return draw(probs[-1], uniform[:, slots])

        drafts = backbone.draw_drafts(states[:, :n], anchors, choose)
        is_dropped = block.send(is_first)[:, None]
        if self.confidence_threshold:
            previous = torch.cat([anchors[:, None], drafts[:, :-1]], 1)
            confidence = backbone.drafter.confidence(states[:, :n], previous).sigmoid()
            is_dropped = is_dropped | (confidence < self.confidence_threshold)
        return drafts.masked_fill(is_dropped, block.mask_id), backbone.over_all_tokens(torch.cat(probs, 1), 0)
