"""Faster kernels for `nn.Linear`, `nn.GELU` and the head. The parameters and the results stay the same.

Which matrix product is the fastest differs between processors, so `timing` measures it once on each.
"""

import bisect
import contextlib
import functools
import importlib
import math
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.models.fast import timing
from bd3lm.settings import checked

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_SMALL_WEIGHT = 2**14  # Below this many entries, a call of oneDNN costs more than it saves.
LARGE_WEIGHT = 2**18  # A weight of this size does not stay in the processor's cache.
_TIMED_ROWS = (1, 2, 4, 8, 32)  # Each stands for the counts up to the next.
_FEW_ROWS = 128
_HALF = (torch.bfloat16, torch.float16)
_LINEAR = 2 * math.sqrt(2 / math.pi)  # tanh-GELU is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_CUBIC = 0.044715 * _LINEAR
_pinned: list[str] = []


def use_fast_layers(root: nn.Module) -> None:
    """Change the class of each plain layer under `root`. It stays the same object, with its hooks."""
    for module in root.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear
        elif type(module) is nn.GELU and module.approximate == "tanh":
            module.__class__ = FastGELU
        elif type(module).__module__ == "transformers.pytorch_utils" and type(module).__name__ == "Conv1D":
            module.__class__ = importlib.import_module("bd3lm.models.fast.gpt2").FastConv1D


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class DecodingLinear(nn.Module):
    """A linear layer whose weight may be in any layout. With a few rows, reading it takes all the time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.is_large = weight.numel() >= LARGE_WEIGHT and (is_cpu_float32(weight) or is_cpu_bfloat16(weight))
        self.is_packable = True
        self._slices: Tensor | None = None
        if is_cpu_float32(weight):  # A small one is faster by columns.
            self.weight = self.weight.contiguous() if self.is_large else self.weight.T.contiguous().T

    def arrange(self, rows: int) -> None:
        """Give the weight the layout that is fastest for so many rows. It serves other numbers too."""
        if not self.is_large:
            return
        fastest = "packed" if self.weight.dtype == torch.bfloat16 else decoding_products(rows)[0]
        if (packed := fastest == "packed" and self.is_packable) != self.weight.is_mkldnn:
            self.weight = pack(self.weight) if packed else self.weight.to_dense()
        parts, self._slices = torch.get_num_threads(), None
        if fastest == "split" and rows == 1 and self.bias is None and len(self.weight) % parts == 0:
            self._slices = self.weight.unflatten(0, (parts, -1))

    def forward(self, x: Tensor) -> Tensor:
        if self._slices is not None and x.numel() == x.shape[-1]:
            return _row_product(x, self._slices)
        if not self.is_large:
            return F.linear(x, self.weight, self.bias)
        return (onednn if self.weight.is_mkldnn else linear)(x, self.weight, self.bias)


class FastGELU(nn.GELU):
    """torch's CPU kernel spends its time in tanh. For the few rows of decoding, it is still the faster."""

    def forward(self, input: Tensor) -> Tensor:
        if is_cpu_float32(input) and not torch.is_inference_mode_enabled():
            return _SigmoidGELU.apply(input)
        return super().forward(input)


def is_cpu_float32(x: Tensor) -> bool:
    is_eager = not torch.compiler.is_compiling()
    return is_eager and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def is_cpu_bfloat16(x: Tensor) -> bool:
    """Whether `x` is bfloat16, on a processor for which oneDNN has kernels of that type."""
    return x.is_cpu and x.dtype == torch.bfloat16 and has_bfloat16_kernels()


@functools.cache
def has_bfloat16_kernels() -> bool:
    return _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias."""
    if not (is_cpu_float32(weight) and weight.numel() >= _SMALL_WEIGHT and x.numel()):
        return F.linear(x, weight, bias)
    if torch.is_inference_mode_enabled() and (rows := x.numel() // x.shape[-1]) <= _FEW_ROWS:
        if weight.numel() < LARGE_WEIGHT or not weight.is_contiguous():
            return F.linear(x, weight, bias)
        name = next(name for name in decoding_products(rows) if name != "packed")
        out = _PRODUCTS[name](x.reshape(rows, -1), weight).contiguous()
        return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], -1)
    if training_product() != "onednn":
        return F.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN has no fast kernel for other strides.
    return _OneDNNLinear.apply(x, weight, bias)


def _alignment(x: Tensor) -> int:
    return 1 if x.is_cpu else 64


def aligned(x: Tensor) -> Tensor:
    """Pad the vocabulary, the first dimension, with zeros. A GPU's fast products need aligned rows."""
    spare = -len(x) % _alignment(x)
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, spare)) if spare else x


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return x @ weight.T + bias, which is not rounded to a half type. The bias has the result's type."""
    if x.dtype not in _HALF:
        return linear(x, weight, bias)
    if not (x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0)):
        if x.is_cpu and not torch.compiler.is_compiling():
            return _linear_in_parts(x.float(), weight, bias)
        return linear(x.float(), weight.float(), bias)
    product = torch.mm(x, weight.T, out_dtype=torch.float32)
    return product if bias is None else product.add_(bias)


def _linear_in_parts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply float32 rows by a weight in a half type, with no whole copy of it and no gradient."""
    size = 512 if x.numel() <= _FEW_ROWS * x.shape[-1] else 4096
    wide = weight[:size].float()  # One buffer serves all parts, since new ones would fragment the heap.
    out = x.new_empty(*x.shape[:-1], len(weight))
    for at in range(0, len(weight), size):
        part = weight[at : at + size]
        out[..., at : at + size] = F.linear(x, wide[: len(part)].copy_(part))
    return out if bias is None else out.add_(bias)


def float32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight.float() if weight.dtype == torch.float64 else weight
    bias = None if bias is None else bias.float()
    is_compiling = torch.compiler.is_compiling()
    if weight.dtype in _HALF and weight.is_cpu and not (torch.is_grad_enabled() or is_compiling):
        return _linear_in_parts(hidden.float(), weight, bias)
    # Decoding has so few rows that a copy of the weight would take longer than the product.
    if is_compiling or torch.is_inference_mode_enabled():
        return wide_linear(hidden.to(weight.dtype), weight, bias).float()
    logits = linear(hidden.float(), aligned(weight.float()), None if bias is None else aligned(bias))
    return logits if logits.shape[-1] == len(weight) else logits[..., : len(weight)]


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Return grad.T @ x, in either memory order. oneDNN copies its left operand, so that is the smaller."""
    if not (is_cpu_float32(x) and training_product() == "onednn"):
        return grad.T @ x
    return linear(grad.T, x.T) if grad.shape[1] <= x.shape[1] else linear(x.T, grad.T).T


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def pack(weight: Tensor) -> Tensor:
    """Copy a weight into oneDNN's own layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def _split(x: Tensor, weight: Tensor) -> Tensor:
    """Give each thread a slice of the weight. Some BLAS libraries run a thin product on one thread."""
    parts = torch.get_num_threads()
    even = weight.shape[0] // parts * parts
    if x.shape[0] == 1 and even == weight.shape[0]:
        return _row_product(x, weight.view(parts, -1, x.shape[1]))
    out = torch.bmm(weight[:even].view(parts, -1, x.shape[1]), x.T.expand(parts, -1, -1)).flatten(0, 1)
    return (out if even == len(weight) else torch.cat([out, weight[even:] @ x.T])).T


def _row_product(x: Tensor, slices: Tensor) -> Tensor:
    """Do as `_split` does, for one row. `slices` is (threads, outputs / threads, inputs)."""
    parts, _, width = slices.shape
    column = x.as_strided((parts, width, 1), (0, x.stride(-1), width))
    return torch.bmm(slices, column).view(*x.shape[:-1], -1)


# Ways to compute x @ weight.T for a few rows. All but `packed` read the weight as it is.
_PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "torch": F.linear,
    "split": _split,
    "onednn": lambda x, w: onednn(w, x).T,
    "packed": onednn,
}


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grads[0].reshape(-1, len(weight)).contiguous()
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            onednn(grad, weight.T).view(x.shape) if wants_x else None,
            weight_gradient(grad, x.reshape(len(grad), -1)) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


def _odd_cubic(x: Tensor, cubic: float) -> Tensor:
    return torch.addcmul(x.new_tensor(_LINEAR), x, x, value=cubic).mul_(x)


class _SigmoidGELU(torch.autograd.Function):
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


def training_product() -> str:
    """Return `onednn` or `torch`: the kernel for products with many rows."""
    return _pinned[-1] if _pinned else _forced(os.environ.get("BD3LM_MATMUL")) or _time_training_products()


def decoding_products(rows: int) -> list[str]:
    """Return the names of the `_PRODUCTS` for that many rows, the fastest first."""
    if forced := _forced(os.environ.get("BD3LM_MATMUL")):
        return ["packed", "onednn"] if forced == "onednn" else [forced]
    return _time_decoding_products()[bisect.bisect(_TIMED_ROWS, rows) - 1]


@functools.cache
def _forced(name: str | None) -> str | None:
    names = Literal["torch", "onednn", None] if _HAS_ONEDNN else Literal["torch", None]
    return checked("BD3LM_MATMUL", name or None, names)


@contextlib.contextmanager
def pinned(product: str) -> Iterator[None]:
    """Keep the `training_product` that a run began with, since the other would round differently."""
    _pinned.append(product if _HAS_ONEDNN else "torch")
    try:
        yield
    finally:
        _pinned.pop()


@functools.cache
def _time_training_products() -> str:
    def measure() -> str:
        x, weight = (torch.ones(rows, 768, device="cpu", requires_grad=True) for rows in (1024, 1536))
        grad = torch.ones(1024, 1536, device="cpu")

        def work(name: str) -> None:
            with pinned(name):
                torch.autograd.grad(linear(x, weight), (x, weight), grad)

        return timing.fastest_first(["onednn", "torch"], work)[0]

    with torch.inference_mode(False), torch.enable_grad():
        return timing.once("training-product", measure) if _HAS_ONEDNN else "torch"


@functools.cache
def _time_decoding_products() -> list[list[str]]:
    def measure() -> list[list[str]]:
        names = list(_PRODUCTS) if _HAS_ONEDNN else ["torch", "split"]
        plain = torch.ones(32, 768, 768, device="cpu").unbind()  # More than a processor's cache holds.
        weights = {name: list(map(pack, plain)) if name == "packed" else plain for name in names}
        x = torch.ones(max(_TIMED_ROWS), 768, device="cpu")

        def work(rows: int, name: str) -> None:
            for weight in weights[name]:
                _PRODUCTS[name](x[:rows], weight)

        return [timing.fastest_first(names, functools.partial(work, rows)) for rows in _TIMED_ROWS]

    return timing.once("thin-products", measure)
