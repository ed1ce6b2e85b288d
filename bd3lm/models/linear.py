"""Matrix products. On x86, float32 ones go through oneDNN, which beats torch's default BLAS there."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_SMALL_WEIGHT = 2**14  # Below this many entries the call costs more than it saves.


def _onednn_serves(weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and _HAS_ONEDNN
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _SMALL_WEIGHT
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    activation, variant = ("gelu", "tanh") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], variant)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grads[0].reshape(-1, len(weight)).contiguous()
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _onednn(grad, weight.T).view(x.shape) if wants_x else None,
            weight_gradient(grad, x.reshape(len(grad), -1)) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if not (_onednn_serves(weight) and x.numel()):
        return F.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN has no fast kernel for other strides.
    return _OneDNNLinear.apply(x, weight, bias)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x, in either memory order. oneDNN copies its left operand, so that is the smaller."""
    return linear(grad.T, x.T) if grad.shape[1] <= x.shape[1] else linear(x.T, grad.T).T


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FrozenLinear(nn.Module):
    """A linear layer for decoding, packed ahead on CPU: products with few rows then run at memory speed."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> None:
        super().__init__()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.gelu = gelu
        self.packed = None
        if _onednn_serves(weight):
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 16)

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is not None and not torch.compiler.is_compiling():
            return _onednn(x, self.packed, self.bias, self.gelu)
        out = F.linear(x, self.weight, self.bias)
        return F.gelu(out, approximate="tanh") if self.gelu else out
