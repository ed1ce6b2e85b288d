"""Rules that draw from the AR stream: token by token, or with the noisy stream as its drafter."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.registry import register
from bd3lm.samplers.block import Block
from bd3lm.samplers.filters import draw
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.rules.drafter import DrafterRule
from bd3lm.samplers.rules.proposer import verify_and_write
from bd3lm.samplers.verifier import AUTO_DRAFT_LENGTH, DraftLength, Drafts
from bd3lm.settings import AutoFlag


@register("ar")
class NextToken(RevealRule):
    causal, from_the_left, needs_masks = True, True, False

    def resolve(self, config: ModelConfig) -> RevealRule:
        if not config.is_causal:
            raise UserError(
                f"sampling=ar needs a model trained with algo=ar or algo=joint, and this one has "
                f"algo={config.algo} at block_size={config.block_size}."
            )
        return self

    def reveal(self, block: Block) -> Iterator[None]:
        yield from block.unmask_first_token()


@register("self_speculative")
class SelfSpeculative(RevealRule):
    """Gives the AR stream's distribution in fewer passes.

    A block of masks after the text predicts the tokens after the next one. Drafts from those predictions run
    as clean tokens, and `verify` accepts or corrects them. With two passes, the first gives a token and the
    drafts, and the second checks those. With one, a block of masks follows each draft, so the pass that
    checks the drafts also makes the next ones.
    """

    causal = speculates = from_the_left = True

    draft_length: DraftLength = "auto"
    one_pass: AutoFlag = "auto"

    @property
    def max_tokens_per_step(self) -> int:
        return int(self.draft_length) + (1 if self.one_pass else 2)

    def tokens_per_pass(self, block_size: int) -> int:
        most = self.max_tokens_per_step
        return most * (most + 1) if self.one_pass else most

    def resolve(self, config: ModelConfig) -> RevealRule:
        if config.target is not None:
            return DrafterRule(draft_length=self.draft_length).resolve(config)
        if not config.clean_causal:
            raise UserError(
                f"sampling=self_speculative needs a model trained with algo=joint or model.lora.noisy_only, "
                f"and this one has algo={config.algo}."
            )
        depth = min(
            AUTO_DRAFT_LENGTH if self.draft_length == "auto" else self.draft_length, config.maskable - 1
        )
        return SelfSpeculative(draft_length=depth, one_pass=bool(self.one_pass)) if depth else NextToken()

    def reveal(self, block: Block) -> Iterator[None]:
        to_accept, to_draw = block.send(block.uniform(2, int(self.draft_length) + 2)).unbind(1)
        yield from (self._in_one_pass if self.one_pass else self._in_two_passes)(block, to_accept, to_draw)

    def _in_one_pass(self, block: Block, to_accept: Tensor, to_draw: Tensor) -> Iterator[None]:
        depth, n_writable = int(self.draft_length), block.writable_length()
        drafts, has_drafts = _take_drafts(block)
        ar_logits, draft_logits = block.speculate(drafts.tokens if drafts else block.tokens[:, :0], depth)
        usable = np.where(has_drafts, np.minimum(n_writable, depth), 0)
        accepted = verify_and_write(block, 0, drafts, usable, ar_logits, to_accept, to_draw[:, 0], n_writable)
        probs = block.filter(draft_logits[torch.arange(len(n_writable), device=accepted.device), accepted])
        tokens = draw(probs, to_draw[:, 2:])
        for sequence, count, *own in zip(block.sequences, accepted.tolist(), tokens, probs, strict=True):
            sequence.drafts = sequence.n_final + count + 1, Drafts(*own)
        yield

    def _in_two_passes(self, block: Block, to_accept: Tensor, to_draw: Tensor) -> Iterator[None]:
        n_writable = block.writable_length()
        ar_logits, draft_logits = block.speculate(block.tokens[:, :0], int(self.draft_length))
        verify_and_write(block, 0, None, 0 * n_writable, ar_logits, to_accept, to_draw[:, 0], n_writable)
        yield
        if (n_writable := n_writable - 1).any():
            probs = block.filter(draft_logits[:, 0])
            drafts = Drafts(draw(probs, to_draw[:, 2:]), probs)
            ar_logits, _ = block.speculate(
                torch.cat([block.tokens[:, :1], drafts.tokens], 1), 0, 1, n_writable > 0
            )
            verify_and_write(block, 1, drafts, n_writable, ar_logits, to_accept, to_draw[:, 1], n_writable)
            yield


def _take_drafts(block: Block) -> tuple[Drafts | None, np.ndarray]:
    """Stack the drafts that the last step left, and say which rows have some for their present position."""
    own = [s.drafts[1] if s.drafts and s.drafts[0] == s.n_final else None for s in block.sequences]
    has_drafts = np.array([each is not None for each in own])
    if (filler := next(filter(None, own), None)) is None:
        return None, has_drafts
    return Drafts(*map(torch.stack, zip(*(each or filler for each in own), strict=True))), has_drafts
