"""AdamW and Muon. Saved runs hold these two import paths, so they must not move."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from bd3lm.models.fast.layers import has_bfloat16_kernels, linear
from bd3lm.ranks import full_tensor, placed_like
from bd3lm.settings import BelowOne, NonNegative, checked

_STACKED = 2**25  # The most numbers that Muon orthogonalises at once. Each rank holds them whole.


class AdamW(torch.optim.AdamW):
    def __init__(
        self,
        params: Any,
        lr: float,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        checked("optim.eps", eps, PositiveFloat)
        checked("optim.weight_decay", weight_decay, NonNegative)
        pair = checked("optim.betas", betas, Annotated[Sequence[BelowOne], Field(min_length=2, max_length=2)])
        super().__init__(params, lr, tuple(pair), eps, weight_decay, fused=True)


class Muon(AdamW):
    """Orthogonalised Nesterov momentum on the layers' matrices, and AdamW on the rest.

    Updates are scaled by 0.2 sqrt(max(rows, columns)), to AdamW's size, so both share one rate. They keep
    that size however small the gradient is, so without weight decay the attention logits grow without bound.
    torch's own Muon is a second optimiser, and always iterates in bfloat16, which most CPUs emulate.
    """

    def __init__(self, params: Any, lr: float, momentum: float = 0.95, **adamw: Any) -> None:
        super().__init__(params, lr, **adamw)
        self.momentum = checked("optim.momentum", momentum, BelowOne)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if group.get("in_layers"):
                self._step_matrices(group)
        super().step()
        return loss

    @torch.no_grad()
    def _step_matrices(self, group: dict[str, Any]) -> None:
        alike: dict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                alike[parameter.shape].append(parameter)
        sizes = {shape: max(_STACKED // shape.numel(), 1) for shape in alike}
        stacks = [(s, alike[s][at : at + n]) for s, n in sizes.items() for at in range(0, len(alike[s]), n)]
        for shape, parameters in stacks:
            directions = torch.stack([self._direction(parameter) for parameter in parameters])
            in_half = directions.is_cuda or (torch.is_autocast_enabled("cpu") and has_bfloat16_kernels())
            with torch.autocast(directions.device.type, enabled=False):
                matrices = directions.flatten(0, -3)  # Each expert's is orthogonalised by itself.
                updates = orthogonalise(matrices.bfloat16() if in_half else matrices).reshape(
                    directions.shape
                )
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(
                    placed_like(update, parameter), alpha=-0.2 * max(shape[-2:]) ** 0.5 * group["lr"]
                )

    def _direction(self, parameter: Any) -> Tensor:
        grad, parameter.grad = parameter.grad, None  # So AdamW passes it over.
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        return full_tensor(grad.lerp(state["momentum"].lerp_(grad, 1 - self.momentum), self.momentum))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Take five Newton-Schulz steps, which bring the singular values near 1 (Jordan et al., 2024)."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).contiguous()
    for _ in range(5):
        gram = _product(x, x.mT)
        x = _product(_product(gram, gram).mul_(2.0315).add_(gram, alpha=-4.7750), x).add_(x, alpha=3.4445)
    return x.mT if tall else x


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cpu and a.shape[1] >= 256:
        return torch.stack([linear(left, right.T) for left, right in zip(a, b, strict=True)])
    return a @ b
