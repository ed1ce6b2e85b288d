"""A model's configuration, as a checkpoint stores it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import PositiveFloat, with_config

from bd3lm.errors import UserError
from bd3lm.models.attention_mask import AttentionLayout, required_streams
from bd3lm.settings import BelowOne, Count, Natural, NonNegative

# The keys of `ModelConfig.sampler` that hold whichever reveal rule is used.
RULE_INDEPENDENT_KEYS = "inject_bos", "max_new_tokens", "var_length", "window"
SamplerKey = Literal[
    "inject_bos", "max_new_tokens", "var_length", "window",
    "reveal", "confidence_threshold", "temperature", "p_nucleus", "ar_first", "edit_threshold", "num_steps",
    "max_passes", "first_temperature", "last_temperature", "entropy_budget", "stop_entropy", "stable_passes",
]  # fmt: skip


@with_config(extra="forbid")
@dataclass(frozen=True)
class Drafter:
    """Adapters on the noisy stream of a frozen model, which sees up to `context` tokens."""

    rank: Count
    alpha: PositiveFloat
    context: Count


@with_config(extra="forbid")
@dataclass(frozen=True)
class Target:
    """The causal LM that a DFlash drafter serves. No checkpoint holds its weights.

    Attributes:
        name: its Hub id, or the absolute path of its folder.
        checksum: tells its weights from those of other models of the same shape.
        context: how many tokens it sees.
    """

    name: str
    checksum: str
    context: Count


@with_config(extra="forbid")
@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture, and how the model was trained. Each part stands here by its name and options.

    Attributes:
        block_size: as the algorithm uses it: 1 for AR, `length` for MDLM.
        vocab_size: MASK included.
        transformer: for a pretrained backbone, its transformers configuration.
        router_loss_weight: for a mixture of experts. None is the `transformer`'s own, or else 0.
        marks_noisy: the backbone computes a noisy token otherwise than a clean one, though it has no time.
        shifted: token i is predicted from position i - 1, so a block's first from the clean block before.
        clean_causal: a clean token sees those up to itself, not its whole block, and predicts the next.
        grid: blocks count from the `start` of the text, or so that one starts where the `prompt` ends. A
            model of one block then sees only as many masks as tokens are asked for, and not a whole row.
        sampler: `sampling.*` keys that the model comes with.
        foreign: another group trained it last, on rows of which we know nothing.
        drafter: the adapters of `model.lora.noisy_only`.
        target, draft_block: under `model=drafter`, the frozen model and the drafter's block size. The other
            fields describe the target, which is an AR model.
        self_conditioning: each pass over a block is given what the pass before it predicted.
        prompt_dropout: the share of prompts that training replaced with masks.
        chat: whether prompts go through the chat template.
        parse_special: whether the spelling of a special token in a text is that token.
        entropy_floors: (window, length, floor). In nearly all stretches of the training data that have that
            length, every window has at least the floor's entropy.
        alphabet: whether the training data is spelt in a few letters and no words, as DNA is.
    """

    vocab_size: Count
    mask_id: Natural
    length: Count
    hidden_size: Count
    n_blocks: Count
    n_heads: Count
    cond_dim: Count = 128
    dropout: BelowOne = 0.0
    backbone: str = "dit"
    backbone_options: dict[str, Any] = field(default_factory=dict)
    transformer: dict[str, Any] | None = None
    router_loss_weight: NonNegative | None = None
    marks_noisy: bool = False
    algo: str = "bd3lm"
    algo_options: dict[str, Any] = field(default_factory=dict)
    block_size: Count = 4
    shifted: bool = False
    clean_causal: bool = False
    grid: Literal["start", "prompt"] = "start"
    sampler: dict[SamplerKey, Any] = field(default_factory=dict)
    foreign: bool = False
    drafter: Drafter | None = None
    target: Target | None = None
    draft_block: Natural = 0
    time_conditioning: bool = False
    self_conditioning: bool = False
    process: str = "masked"
    process_options: dict[str, Any] = field(default_factory=dict)
    noise: str = "count"
    noise_options: dict[str, Any] = field(default_factory=dict)
    packing: Literal["documents", "wrap"] = "documents"
    separator: bool = True
    row_specials: bool = False
    prompt_dropout: BelowOne = 0.0
    chat: bool = False
    parse_special: bool = False
    entropy_floors: tuple[tuple[Count, Count, float], ...] = ()
    alphabet: bool = False

    def __post_init__(self) -> None:
        if self.mask_id >= self.vocab_size:
            raise UserError(f"mask_id={self.mask_id} lies outside the {self.vocab_size} tokens.")
        if self.length % self.block_size:
            raise UserError(f"block_size={self.block_size} must divide model.length={self.length}.")
        if self.aligns_to_prompt and self.shifted:
            raise UserError("A shifted model's blocks must count from the start of the text.")
        if self.time_conditioning and not self.has_noise:
            raise UserError(f"algo={self.algo} has no time: set algo.time_conditioning=false.")
        if self.self_conditioning and (not self.has_noise or self.base_is_frozen):
            raise UserError(
                "An AR model and a drafter predict each token once, so they have no previous pass to learn "
                "from: set algo.self_conditioning=false."
            )

    @property
    def pad_token(self) -> int:
        """An id for positions whose output nobody reads. It is never MASK."""
        return 1 if self.mask_id == 0 else 0

    @property
    def one_block(self) -> bool:
        return self.block_size == self.length

    @property
    def aligns_to_prompt(self) -> bool:
        """Whether the prompt's length decides where blocks start."""
        return self.grid == "prompt" and 1 < self.block_size < self.length

    @property
    def variable_length_block(self) -> bool:
        """Whether its one block is only as long as a request's prompt and new tokens together."""
        return self.grid == "prompt" and self.one_block

    def block_offset(self, prompt: int) -> int:
        """Return how many tokens the first block lacks, so that a block starts where that `prompt` ends."""
        return -prompt % self.block_size if self.aligns_to_prompt else 0

    @property
    def maskable(self) -> int:
        """How many tokens of a block the noise can reach."""
        return self.block_size - self.shifted

    @property
    def has_noise(self) -> bool:
        return self.maskable > 0

    @property
    def is_causal(self) -> bool:
        """Whether the clean stream is an autoregressive model."""
        return self.clean_causal or not self.has_noise

    @property
    def clean_block(self) -> int:
        """How many clean tokens see each other both ways."""
        return 1 if self.clean_causal else self.block_size

    @property
    def takes_mask_rate(self) -> bool:
        """Whether the backbone reads `mask_rate`: as its time, or to tell noisy tokens from clean ones."""
        return self.time_conditioning or self.marks_noisy or self.drafter is not None

    @property
    def base_is_frozen(self) -> bool:
        """Whether only a drafter is trained. The model that it serves keeps its weights and its settings."""
        return self.drafter is not None or self.target is not None

    def causal(self) -> "ModelConfig":
        """Describe the clean stream of a model that `is_causal` as an AR model of its own."""
        frozen = self.drafter or self.target
        length = frozen.context if frozen else self.length
        parts: dict[str, Any] = {"algo": "ar", "algo_options": {}, "process": "masked", "process_options": {}}
        parts |= {"time_conditioning": False, "self_conditioning": False}
        return replace(self, block_size=1, shifted=True, length=length, **parts)

    @property
    def streams(self) -> tuple[int, ...]:
        return required_streams(self.block_size, self.length, self.shifted)

    @property
    def pattern(self) -> str:
        return AttentionLayout.pattern_of(self.block_size, self.length, self.streams)
