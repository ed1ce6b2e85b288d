"""AdamW, Muon, and the learning rate's schedule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bd3lm.errors import UserError, check_int, check_number
from bd3lm.models.backbone import Backbone
from bd3lm.models.linear import linear
from bd3lm.training.sharding import placed_like, whole


def parameter_groups(backbone: Backbone) -> list[dict[str, Any]]:
    """The layers' matrices; the other matrices; and the vectors, which never decay."""
    # Without time, a modulation's gradient has rank 1: there is nothing to orthogonalise.
    inner = {p for layer in backbone.layers for name, p in layer.named_parameters() if "adaLN" not in name}
    trained = [p for p in backbone.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim == 2 and p in inner], "in_layers": True},
        {"params": [p for p in trained if p.ndim == 2 and p not in inner]},
        {"params": [p for p in trained if p.ndim != 2], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


class AdamW(torch.optim.AdamW):
    def __init__(
        self,
        params: Any,
        lr: float,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        check_number("optim.lr", lr, "[0, inf)")
        check_number("optim.eps", eps, "(0, inf)")
        check_number("optim.weight_decay", weight_decay, "[0, inf)")
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise UserError(f"optim.betas={betas} must be a list of two numbers.")
        for beta in betas:
            check_number("optim.betas", beta, "[0, 1)")
        super().__init__(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, fused=True)


class Muon(AdamW):
    """Orthogonalised Nesterov momentum on the layers' matrices, and AdamW on the rest.

    Updates are scaled by 0.2 sqrt(max(rows, columns)), to AdamW's size, so both share one rate.
    torch's own Muon is a second optimiser, and always iterates in bfloat16, which most CPUs emulate.
    """

    def __init__(self, params: Any, lr: float, momentum: float = 0.95, **adamw: Any) -> None:
        check_number("optim.momentum", momentum, "[0, 1)")
        super().__init__(params, lr, **adamw)
        self.momentum = momentum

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
        for shape, parameters in alike.items():
            directions = torch.stack([self._direction(parameter) for parameter in parameters])
            with torch.autocast(directions.device.type, enabled=False):
                updates = orthogonalise(directions.bfloat16() if directions.is_cuda else directions)
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(placed_like(update, parameter), alpha=-0.2 * max(shape) ** 0.5 * group["lr"])

    def _direction(self, parameter: Any) -> Tensor:
        grad, parameter.grad = parameter.grad, None  # So AdamW passes it over.
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        return whole(grad.lerp(state["momentum"].lerp_(grad, 1 - self.momentum), self.momentum))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values near 1 (Jordan et al., 2024)."""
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


@dataclass(frozen=True)
class LearningRate:
    """A linear warm-up, a plateau, and a linear decay over the last `decay_fraction` of the steps."""

    max_steps: int
    warmup_steps: int
    decay_fraction: float

    def __post_init__(self) -> None:
        check_int("trainer.max_steps", self.max_steps)
        check_int("lr_scheduler.warmup_steps", self.warmup_steps, 0)
        check_number("lr_scheduler.decay_fraction", self.decay_fraction, "[0, 1]")

    def factor(self, step: int) -> float:
        """For the update that follows `step` finished ones."""
        warmup = (step + 1) / max(self.warmup_steps, 1)
        decay = (self.max_steps - step) / max(self.decay_fraction * self.max_steps, 1)
        return min(1.0, warmup, decay)
