"""tanh-GELU. torch's CPU kernel spends its time in tanh; the same function through a sigmoid is faster."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _odd_cubic(x: Tensor, cubic: float) -> Tensor:
    return torch.addcmul(x.new_tensor(_LINEAR), x, x, value=cubic).mul_(x)


class _SigmoidForm(torch.autograd.Function):
    """x * sigmoid(a x + b x^3)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = _odd_cubic(x, _CUBIC).sigmoid_()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        x, gate = ctx.saved_tensors
        slope = _odd_cubic(x, 3 * _CUBIC)
        torch.ops.aten.sigmoid_backward.grad_input(slope, gate, grad_input=slope)
        return slope.add_(gate).mul_(grads[0])


class GELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32:
            return _SigmoidForm.apply(x)
        return F.gelu(x, approximate="tanh")
