"""A DiT block that runs as a few Triton kernels, in a compiled pass of few tokens on that back end."""

from typing import Any

import torch
from torch import Tensor

from bd3lm.models.attention.triton import TritonDecodePlan
from bd3lm.models.attention_mask import AttentionPlan
from bd3lm.models.backbones.base import Backbone
from bd3lm.models.backbones.dit import DiTBlock
from bd3lm.models.fast.kernels import ops
from bd3lm.models.kv_cache import Cache, DecodeCache

_MAX_TOKENS = 32  # With more, cuBLAS's products are the faster.
# A kernel holds whole rows of the weights in shared memory. At this width it takes so many bytes.
_MAX_HIDDEN_SIZE, _SHARED_MEMORY = 1024, 2**17


def can_fuse(block: DiTBlock) -> bool:
    weight = block.attn_out.weight
    if (
        type(block) is not DiTBlock
        or not weight.is_cuda
        or weight.dtype not in (torch.float16, torch.bfloat16)
    ):
        return False
    card: Any = torch.cuda.get_device_properties(weight.device)
    has_room = card.shared_memory_per_block_optin >= _SHARED_MEMORY
    return has_room and len(weight) <= _MAX_HIDDEN_SIZE and len(weight) % 32 == 0


class FusedBlock(DiTBlock):
    """It needs a block that is converted for decoding, and has no time input."""

    def forward(
        self,
        x: Tensor,
        condition: Tensor,
        rotary: tuple[Tensor, Tensor],
        plan: AttentionPlan,
        cache: Cache | None,
        output_index: Tensor | None,
    ) -> Tensor:
        rows, width, _ = x.shape
        fuses = isinstance(plan, TritonDecodePlan) and rows * width <= _MAX_TOKENS
        # A pass that is not compiled may have hooks on the modules that the kernels bypass.
        if not (fuses and isinstance(cache, DecodeCache) and torch.compiler.is_compiling()):
            return super().forward(x, condition, rotary, plan, cache, output_index)
        block: Any = self
        keys, values = cache.cache.keys[self.index], cache.cache.values[self.index]
        norm1, norm2, (up, down) = block.norm1, block.norm2, block.mlp
        _, _, gate1, _, _, gate2 = self.modulation(condition, x.dtype)
        q = ops.project_qkv(
            x, norm1.gain, norm1.shift, self.attn_qkv.weight, *rotary, keys, values, cache.columns
        )
        q = q.unflatten(2, (self.n_heads, -1)).transpose(1, 2)
        attended = plan.attend(q, keys[:rows, :, : cache.span], values[:rows, :, : cache.span]).flatten(2)
        mlp = [norm2.gain, norm2.shift, up.weight, up.bias, down.weight, down.bias, gate2]
        x = ops.finish_block(x, attended, [self.attn_out.weight, gate1, *mlp])
        return Backbone.select(x, plan, output_index) if self.is_last else x
