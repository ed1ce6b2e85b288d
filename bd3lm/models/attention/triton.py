"""Our own Triton kernel for decoding. This back end also turns on the other kernels of `fast/kernels/`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bd3lm.models.attention import flash
from bd3lm.models.fast.kernels import ops


def unavailable(device: torch.device, dtype: torch.dtype, head_dims: frozenset[int]) -> str | None:
    """Return why the kernels cannot run here, if they cannot. They need what FlashAttention needs."""
    if others := head_dims - {16, 32, 64, 128}:
        return f"it needs heads of 16, 32, 64 or 128 features, not {max(others)}"
    return flash.unavailable(device, dtype)


@dataclass(frozen=True)
class TritonDecodePlan:
    """As `DecodeSDPA`, but each row reads only its `n_cached` keys, (rows,), and those of this pass."""

    mask: Tensor
    n_cached: Tensor
    n_outputs: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        q, k, v = (x.to(self.mask.dtype) for x in (q, k, v))
        return ops.attend(q, k, v, self.mask, self.n_cached, q.shape[-1] ** -0.5 if scale is None else scale)
