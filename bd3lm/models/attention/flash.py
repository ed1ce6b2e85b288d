"""FlashAttention, which takes boundaries and no mask: flash-attn's kernels, or else torch's own copy."""

import functools
import importlib
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from bd3lm.errors import fast_path_failed
from bd3lm.models.attention.sdpa import repeat_heads, send
from bd3lm.models.attention_mask import AttentionLayout


def unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why FlashAttention cannot run here, if it cannot."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a CUDA GPU, Ampere or newer"
    if dtype not in (torch.float16, torch.bfloat16):
        return "it needs trainer.precision=bf16"
    return None


@functools.cache
def has_library() -> bool:
    """Return whether flash-attn 2 is installed. One that does not import is an error."""
    try:
        library = importlib.import_module("flash_attn")
    except ImportError as error:  # As a rule it was built for another torch.
        if isinstance(error, ModuleNotFoundError) and error.name == "flash_attn":
            return False
        raise fast_path_failed("flash-attn", "model.attn_backend=sdpa", error) from error
    return hasattr(library, "flash_attn_varlen_func")  # Version 4 has the same name, and other functions.


class FlashPlan:
    """Packed rows of one stream, causal or full within each segment."""

    def __init__(
        self, layout: AttentionLayout, n_outputs: int, device: torch.device, static: bool = False
    ) -> None:
        self.n_outputs, self.causal, self.library = n_outputs, layout.pattern == "causal", has_library()
        if self.library:
            self.kernel = importlib.import_module("flash_attn").flash_attn_varlen_func
        else:
            self.kernel = importlib.import_module("torch.nn.attention.varlen").varlen_attn
        boundaries = layout.cu_seqlens()
        self.max_seqlen = layout.length if static else int(boundaries.diff().max())
        # One tensor in both places of flash-attn's autograd function would break the compiled graph.
        self.bounds = [send(boundaries.clone(), device) for _ in ("queries", "keys")]
        for bounds in self.bounds * static:  # The number of segments is the one size that packings differ in.
            torch._dynamo.maybe_mark_dynamic(bounds, 0)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        options: dict[str, object] = {"softmax_scale": scale, "causal": self.causal}
        if not self.library:  # It takes no grouped heads in torch 2.11.
            k, v = repeat_heads(q, k, v)
            # With no window at all, torch would take long rows to cuDNN, which we have not checked.
            options = {"scale": scale, "window_size": (-1, 0) if self.causal else (self.max_seqlen,) * 2}
        flat = (x.to(v.dtype).transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        try:
            out = self.kernel(*flat, *self.bounds, self.max_seqlen, self.max_seqlen, **options)
        except RuntimeError as error:
            raise fast_path_failed("FlashAttention", "model.attn_backend=sdpa", error) from error
        return out.unflatten(0, (len(q), -1))


@torch.library.custom_op("bd3lm::flash_on_cache", mutates_args=())
def _on_cache(q: Tensor, k: Tensor, v: Tensor, cached: Tensor, size: int, scale: float | None) -> Tensor:
    """Call flash-attn as a custom operator, because the compiler cannot trace this function."""
    from flash_attn import flash_attn_with_kvcache

    outputs = []
    for number, block in enumerate(q.split(size, 1), start=1):
        seen = (cached + number * size).int()
        try:
            outputs.append(flash_attn_with_kvcache(block, k, v, cache_seqlens=seen, softmax_scale=scale))
        except RuntimeError as error:
            raise fast_path_failed("FlashAttention", "model.attn_backend=sdpa", error) from error
    return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).contiguous()


_on_cache.register_fake(lambda q, *rest: q.new_empty(q.shape))


@dataclass(frozen=True)
class FlashDecodePlan:
    """Consecutive blocks on a cache: one call for each, which sees the cache up to its own end."""

    cached: Tensor  # (rows,) keys before the first query.
    block_size: int
    n_outputs: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        q, k, v = (rearrange(x.to(v.dtype), "rows heads seq dim -> rows seq heads dim") for x in (q, k, v))
        return _on_cache(q, k, v, self.cached, self.block_size, scale)
