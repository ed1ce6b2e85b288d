"""Our own Triton kernel, for the compiled decoding pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bd3lm.models.fast.kernels import ops


def serves(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return ops.has_tensor_cores(device, dtype) and head_dim in (16, 32, 64, 128)


@dataclass(frozen=True)
class TritonDecodePlan:
    """As `DecodeSDPA`, but each row reads only its `n_cached` keys, (rows,), and those of this pass."""

    mask: Tensor
    n_cached: Tensor
    n_outputs: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        q, k, v = (x.to(self.mask.dtype) for x in (q, k, v))
        return ops.attend(q, k, v, self.mask, self.n_cached, q.shape[-1] ** -0.5 if scale is None else scale)
