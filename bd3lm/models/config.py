"""All that a checkpoint must say for its weights to be used rightly."""

from dataclasses import dataclass
from typing import Any

from bd3lm.errors import UserError, check_choice, check_flag, check_int, check_number


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture, and how the model was trained.

    Attributes:
        block_size: as the algorithm uses it: 1 for AR, `length` for MDLM.
        vocab_size: MASK included.
        transformer: for a pretrained backbone, its transformers configuration.
        noise: the name of the training noise.
        chat: whether prompts go through the chat template.
        entropy_floors: (window, first percentile of the training data's entropy in such windows).
    """

    vocab_size: int
    mask_id: int
    length: int
    hidden_size: int
    n_blocks: int
    n_heads: int
    cond_dim: int = 128
    dropout: float = 0.0
    transformer: dict[str, Any] | None = None
    algo: str = "bd3lm"
    block_size: int = 4
    time_conditioning: bool = False
    noise: str = "count"
    packing: str = "documents"
    separator: bool = True
    row_specials: bool = False
    chat: bool = False
    entropy_floors: tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        for name in ("vocab_size", "hidden_size", "n_blocks", "n_heads", "cond_dim"):
            check_int(f"model.{name}", getattr(self, name))
        check_int("model.length", self.length, 2)
        check_int("mask_id", self.mask_id, 0, self.vocab_size - 1)
        check_int("block_size", self.block_size)
        check_number("model.dropout", self.dropout, "[0, 1)")
        check_choice("data.packing", self.packing, ("documents", "wrap"))
        check_flag("algo.time_conditioning", self.time_conditioning)
        check_flag("data.separator", self.separator)
        check_flag("data.row_specials", self.row_specials)
        if self.length % self.block_size:
            raise UserError(f"block_size={self.block_size} must divide model.length={self.length}.")
        if self.transformer is None and self.hidden_size % (2 * self.n_heads):
            raise UserError(
                f"model.hidden_size={self.hidden_size} must be a multiple of twice "
                f"model.n_heads={self.n_heads}: rotary positions pair a head's features."
            )
        if self.transformer is not None and self.time_conditioning:
            raise UserError("model=pretrained has no time input: set algo.time_conditioning=false.")
        if self.transformer is not None and self.one_block:
            raise UserError(
                "model=pretrained needs several blocks a row, which rules out algo=mdlm: "
                "use algo=bd3lm with a block_size below model.length."
            )

    @property
    def one_block(self) -> bool:
        return self.block_size == self.length
