"""The diffusion transformer (DiT) of the BD3-LM paper. Its parameters have the published names."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.errors import UserError
from bd3lm.models.attention_mask import AttentionPlan
from bd3lm.models.backbones.base import Backbone
from bd3lm.models.config import ModelConfig
from bd3lm.models.flops import PassSize
from bd3lm.models.head import Head
from bd3lm.models.kv_cache import Cache
from bd3lm.models.self_conditioning import SelfConditioning
from bd3lm.registry import register


class RotaryEmbedding(nn.Module):
    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos, and sin with its first half negated. Each is (batch, seq, 1, head_dim)."""
        # Large angles need float64.
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float64, device=positions.device)
        angles = positions[..., None, None] * 10_000.0 ** -(exponents / self.head_dim)
        cos, sin = angles.cos().float(), angles.sin().float()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate feature i together with feature i + head_dim / 2. x is (batch, seq, heads, head_dim)."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


class AdaptiveNorm(nn.Module):
    """layer_norm(x) * weight * (1 + scale) + shift."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        weight = self.weight * (1 + scale)
        if weight.ndim == 1:  # Without time conditioning, all tokens have the same one.
            return F.layer_norm(x, weight.shape, weight, shift)
        return torch.addcmul(shift, F.layer_norm(x, self.weight.shape), weight)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _select(x: Tensor, plan: AttentionPlan, output_index: Tensor | None) -> Tensor:
    """As `Backbone.select`. A vector that all tokens share passes through."""
    return x if x.ndim == 1 else Backbone.select(x, plan, output_index)


class DiTBlock(nn.Module):
    """Attention and an MLP. The time embedding shifts and scales their inputs, and gates their outputs."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.index, self.is_last = index, index == config.n_blocks - 1
        self.n_heads, self.dropout = config.n_heads, config.dropout
        self.norm1, self.norm2 = AdaptiveNorm(hidden_size), AdaptiveNorm(hidden_size)
        # Each layer starts as the identity. The published code zeroes the gates for that, which delays
        # learning for hundreds of steps. This zeroes the output projections instead.
        self.attn_qkv = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.attn_out = _zeroed(nn.Linear(hidden_size, hidden_size, bias=False))
        self.mlp = nn.Sequential(
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.GELU("tanh"),
            _zeroed(nn.Linear(4 * hidden_size, hidden_size)),
        )
        self.adaLN_modulation = _zeroed(nn.Linear(config.cond_dim, 6 * hidden_size))
        nn.init.ones_(self.adaLN_modulation.bias.view(6, hidden_size)[2::3])  # The two gates.

    def forward(
        self,
        x: Tensor,
        condition: Tensor,
        rotary: tuple[Tensor, Tensor],
        plan: AttentionPlan,
        cache: Cache | None,
        output_index: Tensor | None,
    ) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition, x.dtype)
        qkv = self.attn_qkv(self.norm1(x, shift1, scale1)).unflatten(-1, (3 * self.n_heads, -1))
        qk, v = qkv.split_with_sizes([2 * self.n_heads, self.n_heads], 2)
        q, k = rotate(qk, *rotary).transpose(1, 2).chunk(2, 1)  # (batch, heads, seq, dim) each
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(self.index, k, v)
        if self.is_last:  # From here on x is (n, hidden size): only the positions that the caller uses.
            attended = plan.attend(q[:, :, -plan.n_outputs :], k, v).flatten(2)
            x, attended, gate1, shift2, scale2, gate2 = (
                _select(value, plan, output_index) for value in (x, attended, gate1, shift2, scale2, gate2)
            )
        else:
            attended = plan.attend(q, k, v).flatten(2)
        x = self._add(x, self.attn_out(attended), gate1)
        return self._add(x, self.mlp(self.norm2(x, shift2, scale2)), gate2)

    def modulation(self, condition: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Return a shift, a scale and a gate for attention, and the same for the MLP."""
        return self.adaLN_modulation(condition).to(dtype).chunk(6, -1)

    def _add(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        if self.training and self.dropout:
            update = F.dropout(update, self.dropout)
        return torch.addcmul(x, update.to(x.dtype), gate)


class TimeEmbedding(nn.Module):
    """Embeds a mask rate, by way of the noise level sigma = -log(max(1 - rate, 1e-3))."""

    def __init__(self, cond_dim: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(256, cond_dim), nn.SiLU(), nn.Linear(cond_dim, cond_dim))

    def forward(self, mask_rate: Tensor) -> Tensor:
        sigma = -(1 - mask_rate.float()).clamp(min=1e-3).log()
        angles = sigma[..., None] * torch.exp(
            -math.log(10_000) / 128 * torch.arange(128, device=sigma.device)
        )
        features = torch.cat([angles.cos(), angles.sin()], -1)
        return F.silu(self.mlp(features.to(next(self.parameters()).dtype)))


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(
            nn.init.normal_(torch.empty(vocab_size, hidden_size), std=hidden_size**-0.5)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding)


class OutputLayer(nn.Module):
    """The final norm. `Head` applies `linear`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm_final = AdaptiveNorm(config.hidden_size)
        self.adaLN_modulation = _zeroed(nn.Linear(config.cond_dim, 2 * config.hidden_size))
        self.linear = nn.Linear(config.hidden_size, config.vocab_size)
        nn.init.normal_(self.linear.weight, std=0.5 * config.hidden_size**-0.5)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.norm_final(x, *self.adaLN_modulation(condition).to(x.dtype).chunk(2, -1))


@register("dit")
class DiT(Backbone):
    def __init__(self, config: ModelConfig, options: Backbone.Options) -> None:
        super().__init__(config, options)
        self.mask_id, self.time_conditioning = config.mask_id, config.time_conditioning
        self.vocab_embed = Embedding(config.vocab_size, config.hidden_size)
        self.sigma_map = TimeEmbedding(config.cond_dim)
        self.rotary_emb = RotaryEmbedding(self.head_dim)
        self.blocks = nn.ModuleList(DiTBlock(config, index) for index in range(config.n_blocks))
        self.output_layer = OutputLayer(config)
        if config.self_conditioning:
            self.self_conditioning = SelfConditioning(config.hidden_size)

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        if config.hidden_size % (2 * config.n_heads):
            raise UserError(
                f"model.hidden_size={config.hidden_size} must be a multiple of twice "
                f"model.n_heads={config.n_heads}: rotary positions pair a head's features."
            )

    @property
    def head(self) -> Head:
        return Head(self.output_layer.linear, self.mask_id)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.blocks)

    @property
    def embedding_table(self) -> Tensor:
        return self.vocab_embed.embedding

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        plan: AttentionPlan,
        mask_rate: Tensor | None = None,
        cache: Cache | None = None,
        rows: Tensor | None = None,
        previous: Tensor | None = None,
    ) -> Tensor:
        """Return (n, hidden size) for the output positions `rows`. `Backbone.forward` has the shapes."""
        has_time = self.time_conditioning and mask_rate is not None
        condition = self.sigma_map(mask_rate if has_time else tokens.new_zeros(()))
        x, rotary = self.vocab_embed(tokens), self.rotary_emb(positions)
        if previous is not None:
            x = self.self_conditioning(x, previous)
        for block in self.blocks:
            x = block(x, condition, rotary, plan, cache, rows)
        return self.output_layer(x, _select(condition, plan, rows))

    def flops(self, size: PassSize) -> int:
        """The modulations meet each token only under time conditioning, and the last MLP only the outputs."""
        total = super().flops(size)
        if self.time_conditioning:
            total += size.products(self.sigma_map, size.tokens)
            total += size.products(self.output_layer.adaLN_modulation, size.outputs)
        for block in self.layers:
            for name, part in block.named_children():
                if name == "adaLN_modulation" and not self.time_conditioning:
                    total -= size.products(part, size.tokens)
                elif name in ("attn_out", "mlp") and getattr(block, "is_last", False):
                    total -= size.products(part, size.tokens - size.outputs)
        return total
