"""The base class of reveal rules, which choose the masks that each pass fills in."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from bd3lm.models.config import ModelConfig
from bd3lm.registry import Registry
from bd3lm.samplers.block import Block
from bd3lm.settings import Settings


class RevealRule(Settings):
    """The fields of a subclass are its `sampling.*` keys.

    Attributes:
        needs_masks: it serves only the masked process.
        causal: it draws from the AR stream. Its block is the next `max_tokens_per_step` tokens, of which it
            fills in the first, and as many more as it can.
        speculates: it calls `block.speculate`.
        from_the_left: each token is drawn after all those before it, so a grammar can constrain it.
        backbone_inputs: further keywords that the backbone gets in each pass.
        replays: it chooses positions before it draws their tokens, and draws each from one pass alone.
            Reinforcement learning can then replay it.
    """

    section = "sampling"
    needs_masks: ClassVar[bool] = True
    causal: ClassVar[bool] = False
    speculates: ClassVar[bool] = False
    from_the_left: ClassVar[bool] = False
    replays: ClassVar[bool] = False
    backbone_inputs: ClassVar[dict[str, Any]] = {}

    @abstractmethod
    def reveal(self, block: Block) -> Iterator[None]:
        """Fill in every position of `block.masked`, and yield after each pass."""

    def resolve(self, config: ModelConfig) -> "RevealRule":
        """Return the rule to use for this model, or raise `UserError` if it cannot serve it."""
        return self

    def warn_about(self, config: ModelConfig) -> None:
        """Log why the rule may serve this model badly."""

    @property
    def max_tokens_per_step(self) -> int:
        return 1

    def tokens_per_pass(self, block_size: int) -> int:
        """Return the most tokens that one pass runs after the text."""
        return block_size

    def pattern_for(self, config: ModelConfig) -> str:
        """Return `full` if each block of a pass sees all keys up to its own end, and so needs no mask."""
        mixes_streams = config.clean_causal and not self.causal
        has_copies = self.speculates or self.tokens_per_pass(1) > 1
        return "blocks" if mixes_streams or has_copies or config.variable_length_block else "full"


RULES: Registry[RevealRule] = Registry("sampling", RevealRule)
