"""flash-attn, which takes boundaries and no mask."""

import importlib.util
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from bd3lm.models.visibility import Layout


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why flash-attn cannot run here, if it cannot."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a CUDA GPU, Ampere or newer"
    if dtype not in (torch.float16, torch.bfloat16):
        return "it needs trainer.precision=bf16"
    if importlib.util.find_spec("flash_attn") is None:
        return "flash-attn is not installed (it is the `flash` extra)"
    return None


class FlashPlan:
    """Packed rows of one stream, causal or full within each segment."""

    def __init__(self, layout: Layout, read: int, device: torch.device, static: bool = False) -> None:
        from flash_attn import flash_attn_varlen_func

        self.kernel = flash_attn_varlen_func
        self.read, self.causal = read, layout.pattern == "causal"
        boundaries = layout.cu_seqlens()
        self.max_seqlen = layout.length if static else int(boundaries.diff().max())
        self.cu_seqlens = boundaries.to(device, non_blocking=True)
        if static:  # The number of segments is the one size that differs between packings.
            torch._dynamo.maybe_mark_dynamic(self.cu_seqlens, 0)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        flat = (x.to(v.dtype).transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        bounds, longest = self.cu_seqlens, self.max_seqlen
        out = self.kernel(*flat, bounds, bounds, longest, longest, softmax_scale=scale, causal=self.causal)
        return out.unflatten(0, (len(q), -1))


@dataclass(frozen=True)
class FlashDecodePlan:
    """Consecutive blocks on a cache: one call for each, which sees the cache up to its own end."""

    cached: Tensor  # (rows,) keys before the first query.
    block_size: int
    read: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        from flash_attn import flash_attn_with_kvcache

        q, k, v = (rearrange(x, "rows heads seq dim -> rows seq heads dim") for x in (q, k, v))
        outputs = []
        for number, block in enumerate(q.to(v.dtype).split(self.block_size, 1), start=1):
            seen = (self.cached + number * self.block_size).int()
            outputs.append(flash_attn_with_kvcache(block, k, v, cache_seqlens=seen, softmax_scale=scale))
        return torch.cat(outputs, 1)
