"""What an objective decides. Corruption, likelihood and sampling follow from that."""

from abc import ABC, abstractmethod

from bd3lm.data.packing import DocumentRows, Rows, WrappedRows
from bd3lm.data.store import TokenStore
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.models.visibility import CLEAN, NOISY, Layout
from bd3lm.registry import Registry


class Objective(ABC):
    """An algorithm, applied to one model's configuration.

    Attributes:
        always_shifted: token i is predicted from position i - 1 on every backbone.
        learns_to_stop: on `documents`, the model learns where a text ends.
    """

    always_shifted = False
    learns_to_stop = True
    default_packing = "documents"

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.block_size = config.block_size
        if self.block_size != self.resolve_block_size(config.block_size, config.length):
            raise UserError(f"algo={config.algo} cannot have block_size={config.block_size}.")
        # With a shift, a block's first token is predicted from the clean block before it.
        self.shifted = self.always_shifted or config.transformer is not None
        self.has_noise = not (self.shifted and self.block_size == 1)
        self.streams = (CLEAN,) * (not config.one_block) + (NOISY,) * self.has_noise
        self.pattern = Layout.pattern_of(self.block_size, config.length, self.streams)
        if config.time_conditioning and not self.has_noise:
            raise UserError(f"algo={config.algo} has no time: set algo.time_conditioning=false.")

    @staticmethod
    @abstractmethod
    def resolve_block_size(requested: int, length: int) -> int:
        """The block size that this objective uses when the user's `block_size` is `requested`."""

    def fill(self, pairs: bool) -> int:
        """A document's last segment is filled with EOS to a multiple of this."""
        return self.block_size

    def pack(self, store: TokenStore, tokenizer: Tokenizer) -> Rows:
        config = self.config
        common = store, config.length, tokenizer.bos_id, tokenizer.eos_id
        if config.packing == "wrap":
            return WrappedRows(*common, config.separator, config.row_specials)
        return DocumentRows(*common, self.fill(pairs=store.has_prompts))


OBJECTIVES: Registry[Objective] = Registry("algo", "bd3lm.diffusion.objectives")


def objective_for(config: ModelConfig) -> Objective:
    return OBJECTIVES[config.algo](config)
