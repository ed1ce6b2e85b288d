"""Speculative decoding of an AR model, with drafts from anywhere."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.samplers.block import Block
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.verifier import AUTO_DRAFT_LENGTH, DraftLength, Drafts, verify


class Proposer(RevealRule):
    """A rule that only guesses the next tokens. One pass of the model then checks them.

    The text has exactly the model's distribution, however bad the guesses are.
    """

    causal = speculates = from_the_left = True

    draft_length: DraftLength = "auto"

    @abstractmethod
    def propose(self, block: Block, n: int) -> tuple[Tensor, Tensor | None]:
        """Return up to `n` drafts for each row, and the distributions that they were drawn from.

        The drafts are (rows, n), and a row that has fewer ends them with MASK. The distributions are
        (rows, n, vocabulary), or None if the drafts were not drawn at random.
        """

    def resolve(self, config: ModelConfig) -> RevealRule:
        if not config.is_causal:
            raise UserError(f"{type(self).__name__} drafts for an AR model, and this has algo={config.algo}.")
        is_auto = self.draft_length == "auto"
        return self.model_copy(update={"draft_length": AUTO_DRAFT_LENGTH}) if is_auto else self

    @property
    def max_tokens_per_step(self) -> int:
        return int(self.draft_length) + 1

    def tokens_per_pass(self, block_size: int) -> int:
        return self.max_tokens_per_step

    def reveal(self, block: Block) -> Iterator[None]:
        to_accept, to_draw = block.send(block.uniform(2, self.max_tokens_per_step)).unbind(1)
        n_writable = block.writable_length()
        tokens, probs = self.propose(block, int(self.draft_length))
        n_drafts = (tokens != block.mask_id).cumprod(1).sum(1).cpu().numpy()
        tokens, drafts = tokens[:, : n_drafts.max()], None
        logits, _ = block.speculate(tokens, 0)
        if n_drafts.any():
            tokens = tokens.masked_fill(tokens == block.mask_id, block.config.pad_token)
            drafts = Drafts(tokens, F.one_hot(tokens, logits.shape[-1]) if probs is None else probs)
        usable = np.minimum(n_drafts, n_writable)
        accepted = verify_and_write(block, 0, drafts, usable, logits, to_accept, to_draw[:, 0], n_writable)
        # A pass without drafts is a round too, unless it is a sample's first.
        has_begun = np.array([each.n_final > len(each.request.prefix) for each in block.sequences])
        block.count_round(accepted, has_begun & (usable == 0))
        yield


def verify_and_write(
    block: Block,
    first: int,
    drafts: Drafts | None,
    n_usable: np.ndarray,
    logits: Tensor,
    to_accept: Tensor,
    to_draw: Tensor,
    n_writable: np.ndarray,
) -> Tensor:
    """From column `first` on, write the accepted drafts and one token more. Return how many were accepted."""
    steps = block.positions[:, : logits.shape[1]]
    usable = steps < block.send(n_usable)[:, None]
    tokens, accepted = verify(drafts, block.filter(logits), usable, to_accept, to_draw)
    block.write(first + steps, tokens, steps < (accepted + 1).minimum(block.send(n_writable))[:, None])
    block.count_round(accepted, n_usable > 0, first)
    return accepted
