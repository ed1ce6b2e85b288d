"""The network of DFlash (Chen et al., 2026) and DSpark. Its parameters have the published names.

It reads the hidden states of a frozen target model, and predicts a block of tokens in one pass. The block is
the newest token, called the anchor, and then masks. It uses the target's embeddings and head.
"""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm, Qwen3RotaryEmbedding

from bd3lm.errors import UserError
from bd3lm.models.attention_mask import AttentionPlan
from bd3lm.models.backbones.dit import rotate
from bd3lm.models.kv_cache import Cache
from bd3lm.settings import Count, Natural, Settings

Rotary = tuple[Tensor, Tensor]
_FEWEST_TAPS = 5


class DrafterSettings(Settings):
    """A drafter's shape. What is None is taken from the target.

    Attributes:
        target_layers: the target's layers whose outputs it reads, counted from 0.
        markov_rank: of DSpark's bigram term. 0 is plain DFlash.
        vocab_size: it drafts only so many tokens, the commonest of its training data. None means all.
        from_anchor: each slot predicts the next position, as in DSpark, and not its own.
        mask_token_id: the row of the target's embeddings that stands for a mask.
    """

    section = "model.drafter"

    n_layers: Annotated[int, Field(ge=1, le=64)] = 2
    target_layers: Annotated[list[int], Field(min_length=1)] | None = None
    markov_rank: Annotated[int, Field(ge=0, le=4096)] = 0
    vocab_size: Count | Literal["auto"] | None = None
    from_anchor: bool | None = None
    confidence_head: bool | None = None
    mask_token_id: Natural | None = None
    intermediate_size: Count | None = None
    n_heads: Count | None = None
    kv_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: dict[str, Any] | None = None

    def for_target(self, target: Any) -> Self:
        """Fill in what is None from the target's transformers configuration, and check the rest."""
        depth, heads = target.num_hidden_layers, target.num_attention_heads
        count = max(self.n_layers, _FEWEST_TAPS)
        spread = {round(1 + j * (depth - 4) / (count - 1)) for j in range(count)}
        theta = (getattr(target, "rope_parameters", None) or {}).get("rope_theta", 10_000)
        defaults = {
            "target_layers": sorted({max(min(layer, depth - 2), 0) for layer in spread}),
            "from_anchor": self.markov_rank > 0,
            "confidence_head": self.markov_rank > 0,
            "mask_token_id": target.vocab_size - 1,  # A spare row, or else the rarest token.
            "intermediate_size": getattr(target, "intermediate_size", None) or 3 * target.hidden_size,
            "n_heads": heads,
            "kv_heads": getattr(target, "num_key_value_heads", heads),
            "head_dim": getattr(target, "head_dim", None) or target.hidden_size // heads,
            "rope_parameters": {"rope_type": "default", "rope_theta": float(theta)},
        }
        full: Any = self.model_copy(update={k: v for k, v in defaults.items() if getattr(self, k) is None})
        if absent := [layer for layer in full.target_layers if not 0 <= layer < depth - 1]:
            raise UserError(
                f"The drafter cannot read layer {absent[0]} (model.drafter.target_layers). The target has "
                f"{depth} layers, counted from 0, and the last one is never read."
            )
        if full.mask_token_id >= target.vocab_size:
            raise UserError(
                f"The drafter's mask_token_id={full.mask_token_id} is not among the target's "
                f"{target.vocab_size} tokens."
            )
        if full.n_heads % full.kv_heads or full.head_dim % 2:
            raise UserError("A drafter's n_heads must be a multiple of its kv_heads, and its head_dim even.")
        return full

    def as_qwen3(self, hidden_size: int, context: int) -> dict[str, Any]:
        """Return the keys of `config.json` that describe the layers, which are those of Qwen3."""
        return {
            "hidden_size": hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": self.rms_norm_eps,
            "rope_parameters": dict(self.rope_parameters or {}),
            "max_position_embeddings": context,
        }


class DraftAttention(nn.Module):
    def __init__(self, shape: Any, index: int) -> None:
        super().__init__()
        width, self.head_dim, self.index = shape.hidden_size, shape.head_dim, index
        self.q_proj = nn.Linear(width, shape.num_attention_heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(width, shape.num_key_value_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(width, shape.num_key_value_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.num_attention_heads * self.head_dim, width, bias=False)
        self.q_norm, self.k_norm = (Qwen3RMSNorm(self.head_dim, shape.rms_norm_eps) for _ in range(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def extend(self, x: Tensor, rotary: Rotary, cache: Cache) -> tuple[Tensor, Tensor]:
        """Put the keys and values of `x`, (rows, seq, width), into the cache. Return all that it has."""
        k, v = rotate(self.k_norm(self._heads(self.k_proj(x))), *rotary), self._heads(self.v_proj(x))
        return cache.extend(self.index, k.transpose(1, 2).to(v.dtype), v.transpose(1, 2))

    def forward(self, x: Tensor, rotary: Rotary, plan: AttentionPlan, cache: Cache) -> Tensor:
        k, v = self.extend(x, rotary, cache)
        q = rotate(self.q_norm(self._heads(self.q_proj(x))), *rotary)
        return self.o_proj(plan.attend(q.transpose(1, 2).to(v.dtype), k, v).flatten(2))


class DraftLayer(nn.Module):
    def __init__(self, shape: Any, index: int) -> None:
        super().__init__()
        self.input_layernorm = Qwen3RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.post_attention_layernorm = Qwen3RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.self_attn, self.mlp = DraftAttention(shape, index), Qwen3MLP(shape)

    def forward(self, x: Tensor, rotary: Rotary, plan: AttentionPlan, cache: Cache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotary, plan, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class DFlash(nn.Module):
    """`read` puts the target's states into a cache, and `forward` runs blocks that attend to those.

    Its layers use the cache's entries from `first_index` on, after the target's own.

    Attributes:
        vocabulary: the ids that it drafts, in rising order, or None if it drafts all.
    """

    vocabulary: Tensor | None

    def __init__(self, settings: Any, target: Any, first_index: int) -> None:
        super().__init__()
        width, rank = target.hidden_size, settings.markov_rank
        shape = Qwen3Config(**settings.as_qwen3(width, target.max_position_embeddings))
        self.fc = nn.Linear(len(settings.target_layers) * width, width, bias=False)
        self.hidden_norm, self.norm = (Qwen3RMSNorm(width, shape.rms_norm_eps) for _ in range(2))
        nn.init.constant_(self.norm.weight, 0.2)  # The target's head would make large logits of unit states.
        self.layers: Any = nn.ModuleList(DraftLayer(shape, first_index + n) for n in range(settings.n_layers))
        self.rotary_emb = Qwen3RotaryEmbedding(shape)
        size = settings.vocab_size
        self.register_buffer("vocabulary", torch.arange(size) if isinstance(size, int) else None)
        self.markov_head: Any = None
        if rank:
            self.markov_head = nn.ModuleDict(
                {name: nn.Embedding(target.vocab_size, rank) for name in ("markov_w1", "markov_w2")}
            )
            nn.init.zeros_(self.markov_head.markov_w2.weight)  # So the bigram term starts at 0.
        self.confidence_head: Any = None
        if settings.confidence_head:
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + rank, 1)})

    def _rotary(self, positions: Tensor) -> Rotary:
        """Return cos and sin in the form that `rotate` takes."""
        cos, sin = self.rotary_emb(positions.new_empty(0, dtype=torch.float32), positions)
        half = sin.shape[-1] // 2
        return cos[:, :, None], torch.cat([-sin[..., :half], sin[..., half:]], -1)[:, :, None]

    def read(self, features: Tensor, positions: Tensor, cache: Cache) -> None:
        """Take in the outputs of the target's layers, (rows, seq, layers * width)."""
        context, rotary = self.hidden_norm(self.fc(features)), self._rotary(positions)
        for layer in self.layers:
            layer.self_attn.extend(context, rotary, cache)

    def forward(self, x: Tensor, positions: Tensor, plan: AttentionPlan, cache: Cache) -> Tensor:
        """Map the embeddings of blocks to the states for the target's head. Both are (rows, seq, width)."""
        rotary = self._rotary(positions)
        for layer in self.layers:
            x = layer(x, rotary, plan, cache)
        return self.norm(x)

    def shortlisted(self, table: Tensor) -> Tensor:
        """Keep those rows of a (vocabulary, n) table that it drafts."""
        return table if self.vocabulary is None else table[self.vocabulary]

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor:
        """Return the logit of the chance that each draft is accepted. `previous` are the tokens before."""
        if self.markov_head is not None:
            states = torch.cat([states, self.markov_head.markov_w1(previous).to(states.dtype)], -1)
        return self.confidence_head.proj(states)[..., 0].float()
