"""Speculative first-hitting: the same distribution in fewer passes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bd3lm.diffusion.compatibility import refuse_self_conditioning
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.registry import register
from bd3lm.samplers.block import Block
from bd3lm.samplers.filters import draw
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.rules.drafter import DrafterRule
from bd3lm.samplers.rules.first_hitting import FirstHitting, random_order
from bd3lm.samplers.verifier import AUTO_DRAFT_LENGTH, DraftLength, Drafts, verify


@register("speculative")
class Speculative(RevealRule):
    """Drafts the next tokens of the random order from the last pass, and checks them all in one pass.

    Copy j of the block shows the first j drafts, so it gives the true distribution of the next token.
    """

    draft_length: DraftLength = "auto"

    def tokens_per_pass(self, block_size: int) -> int:
        return (int(self.draft_length) + 1) * block_size

    def resolve(self, config: ModelConfig) -> RevealRule:
        if config.target is not None:
            return DrafterRule(draft_length=self.draft_length).resolve(config)
        if config.time_conditioning:
            raise UserError(
                "sampling=speculative needs a model without time conditioning. Use sampling=bd3lm."
            )
        refuse_self_conditioning(config, "sampling=speculative")
        asked = self.draft_length
        if asked == "auto":  # The first pass has no drafts, so with two masks there is nothing to gain.
            asked = AUTO_DRAFT_LENGTH if config.maskable > 2 else 0
        depth = min(asked, config.maskable - 1)
        return Speculative(draft_length=depth) if depth > 0 else FirstHitting()

    def reveal(self, block: Block) -> Iterator[None]:
        depth, (rows, size) = int(self.draft_length), block.masked.shape
        order, n_left = block.send(random_order(block)), block.masked.sum(1)
        every_row = torch.arange(rows, device=order.device)
        steps = torch.arange(2 * depth + 1, device=order.device)
        drafts: Drafts | None = None
        while n_left.any():
            drafted = drafts.tokens if drafts else order[:, :0]
            n_copies, n_ahead = min(drafted.shape[1] + 1, n_left.max()), min(depth + 1, n_left.max())
            to_accept, to_draw = block.send(block.uniform(2, depth + 1)).unbind(1)
            ahead, remaining = order[:, steps.clamp(max=size - 1)], block.send(n_left)[:, None]
            is_mask = steps < remaining

            # Copy j is asked about its next token, and about those that would be drafted after it.
            wanted = ahead[:, steps[:n_copies, None] + steps[:n_ahead]] + size * steps[:n_copies, None]
            copies = _with_drafts(block.tokens, ahead, drafted, is_mask, n_copies)
            logits = block.predict(wanted.flatten(1), n_left > 0, copies).unflatten(1, (n_copies, n_ahead))

            # Keep the accepted drafts, and one token more.
            tokens, accepted = verify(
                drafts, block.filter(logits[:, :, 0]), is_mask, to_accept, to_draw[:, 0]
            )
            block.count_round(accepted, (n_left > 0) & (drafts is not None))
            n, gained = tokens.shape[1], (accepted[:, None] + 1).minimum(remaining)
            block.write(ahead[:, :n], tokens, steps[:n] < gained)
            order = order.gather(1, (torch.arange(size, device=order.device) + gained).clamp(max=size - 1))
            n_left = n_left - gained[:, 0].cpu().numpy()

            # The next drafts come from the last copy whose drafts were all accepted.
            if n_drafts := int(np.minimum(n_left.max(), depth)):
                probs = block.filter(logits[every_row, accepted.clamp(max=n_copies - 1), 1 : 1 + n_drafts])
                drafts = Drafts(draw(probs, to_draw[:, 1 : 1 + n_drafts]), probs)
            yield


def _with_drafts(tokens: Tensor, ahead: Tensor, drafts: Tensor, is_mask: Tensor, n_copies: int) -> Tensor:
    """Return (rows, copies, block size), where copy j has the first j drafts in place."""
    copies = tokens[:, None].repeat(1, n_copies, 1)
    for j in range(n_copies - 1):
        position = ahead[:, j, None, None].expand(-1, n_copies - 1 - j, 1)
        later = copies[:, j + 1 :]
        later.scatter_(
            2,
            position,
            torch.where(is_mask[:, j, None, None], drafts[:, j, None, None], later.gather(2, position)),
        )
    return copies
