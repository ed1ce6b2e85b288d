"""A layer of Llama, Mistral or Qwen for decoding on a CPU, in as few operators as it takes.

There a pass of a few rows is bound by reading the weights, and each further operator adds its whole overhead.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.models.attention_mask import AttentionPlan
from bd3lm.models.fast.layers import DecodingLinear, FastLinear, is_cpu_float32
from bd3lm.models.kv_cache import Cache

_ARCHITECTURES = "llama", "mistral", "qwen2", "qwen3"


def fuse_layers(lm: Any) -> None:
    """Replace the layers of a transformers model, in place, if all of them are the plain ones."""
    if lm.config.model_type not in _ARCHITECTURES or lm.config.hidden_act != "silu":
        return
    model = lm.base_model
    is_plain = all(
        type(module) is FastLinear or type(module).__module__.startswith("transformers.")
        for layer in model.layers
        for child in layer.children()
        for module in child.modules()
    )
    if is_plain and is_cpu_float32(model.norm.weight):
        model.rotary_emb = _ComplexRotary(model.rotary_emb)
        for index in range(len(model.layers)):
            model.layers[index] = FusedLayer(model.layers[index], index)


class _ComplexRotary(nn.Module):
    """Gives each rotation as a complex number, (rows, 1, seq, head_dim / 2)."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor, position_ids: Tensor) -> Tensor:
        cos, sin = (part.float().chunk(2, -1)[0] for part in self.inner(x, position_ids))
        return torch.complex(cos, sin)[:, None]


def _paired(values: Tensor, head_dim: int) -> Tensor:
    """Reorder each head's features, along the first axis, so that those that rotate together are neighbours.

    Queries and keys get the same order, so their products do not change.
    """
    return values.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _joined(parts: list[Any], norm: Any, rotated: int = 0, head_dim: int = 0) -> DecodingLinear:
    """Join layers, with the gain of the `norm` before them. The first `rotated` of them are `_paired`."""

    def stacked(tensors: list[Tensor]) -> Tensor:
        return torch.cat([_paired(x, head_dim) if n < rotated else x for n, x in enumerate(tensors)])

    weight = stacked([part.weight for part in parts]).mul_(norm.weight * len(norm.weight) ** 0.5)
    return DecodingLinear(weight, None if parts[0].bias is None else stacked([part.bias for part in parts]))


def _unit(x: Tensor, floor: Tensor) -> Tensor:
    """RMSNorm without its gain, and divided by sqrt(width). `floor` is sqrt(epsilon * width)."""
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor)


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, index: int) -> None:
        super().__init__()
        attention, mlp, norm = layer.self_attn, layer.mlp, layer.input_layernorm
        self.index, self.head_dim, self.scale = index, attention.head_dim, attention.scaling
        parts = [attention.q_proj, attention.k_proj, attention.v_proj]
        self.heads = [len(part.weight) // self.head_dim for part in parts]
        self.qkv = _joined(parts, norm, rotated=2, head_dim=self.head_dim)
        self.out = DecodingLinear(attention.o_proj.weight, attention.o_proj.bias)
        self.gate_up = _joined([mlp.gate_proj, mlp.up_proj], layer.post_attention_layernorm)
        self.down = DecodingLinear(mlp.down_proj.weight, mlp.down_proj.bias)
        self.floor = torch.tensor(norm.variance_epsilon * len(norm.weight)).sqrt()
        self.head_floor, self.head_gains = torch.tensor(norm.variance_epsilon * self.head_dim).sqrt(), None
        if hasattr(attention, "q_norm"):  # Qwen3 normalises each head of the queries and keys.
            gains = [attention.q_norm.weight] * self.heads[0] + [attention.k_norm.weight] * self.heads[1]
            self.head_gains = _paired(torch.cat(gains), self.head_dim).view(len(gains), 1, -1)
            self.head_gains *= self.head_dim**0.5

    def forward(
        self,
        x: Tensor,
        position_embeddings: Tensor,
        bd3lm_plan: AttentionPlan,
        bd3lm_cache: Cache | None,
        bd3lm_taps: dict[int, Tensor] | None = None,
        **unused: Any,
    ) -> Tensor:
        rows, seq, _ = x.shape
        qkv = (
            self.qkv.forward(_unit(x, self.floor)).float().view(rows, seq, -1, self.head_dim).transpose(1, 2)
        )
        qk = qkv.narrow(1, 0, self.heads[0] + self.heads[1])
        if self.head_gains is not None:
            qk.copy_(_unit(qk, self.head_floor).mul_(self.head_gains))
        qk.view(torch.complex64).mul_(position_embeddings)
        q, k, v = qkv.split_with_sizes(self.heads, 1)
        if bd3lm_cache is not None:
            k, v = bd3lm_cache.extend(self.index, k, v)
        x = x + self.out.forward(bd3lm_plan.attend(q, k, v, self.scale).reshape(rows, seq, -1))
        gate, up = self.gate_up.forward(_unit(x, self.floor)).chunk(2, -1)
        x = x + self.down.forward(F.silu(gate, inplace=True) * up)
        if bd3lm_taps is not None:
            bd3lm_taps[self.index] = x
        return x
