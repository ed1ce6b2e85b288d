"""The optimiser that `optim.*` names, whichever it is, and its state in a checkpoint."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bd3lm.errors import UserError, first_line
from bd3lm.models.backbones.base import Backbone
from bd3lm.ranks import placed_like
from bd3lm.settings import NonNegative, Settings
from bd3lm.training.gathering import map_tensors

_OUR_KEYS = ("momentum", "betas", "eps", "weight_decay")


class OptimizerSettings(Settings):
    """`arguments` are all of `optim.*` but the target."""

    section = "optim"

    target: str
    kind: type[torch.optim.Optimizer]
    arguments: dict[str, Any]
    lr: NonNegative | None = None

    def model_post_init(self, context: Any) -> None:
        try:  # Now, so that a wrong argument does not wait for the data and the model.
            self._make([nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))])
        except UserError:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(f"optim: {self.kind.__name__} cannot be used so: {first_line(error)}") from error

    def unused(self) -> dict[str, str]:
        """Another `_target_` inherits the keys of our YAML, and need not take them."""
        taken = inspect.signature(self.kind).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values())
        left = [name for name in _OUR_KEYS if name not in taken and not takes_any]
        # Adafactor's `eps` is a pair, and so is not ours.
        pair = "eps" in taken and isinstance(taken["eps"].default, tuple)
        left += ["eps"] if pair and not isinstance(self.arguments.get("eps"), list) else []
        return {self.key(name): f"{self.kind.__name__} does not take it" for name in left}

    def _make(self, parameters: Any) -> torch.optim.Optimizer:
        unused = self.unused()
        return self.kind(parameters, **{k: v for k, v in self.arguments.items() if self.key(k) not in unused})

    def build(self, backbone: Backbone) -> torch.optim.Optimizer:
        """Build it with three groups: the layers' matrices, other matrices, and vectors (without decay)."""
        trained = [p for p in backbone.parameters() if p.requires_grad]
        if issubclass(self.kind, torch.optim.LBFGS):  # It takes one group only.
            return self._make(trained)
        inner = backbone.layer_matrices()
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p in inner], "in_layers": True},
            {"params": [p for p in trained if p not in inner and p.ndim == 2]},
            {"params": [p for p in trained if p not in inner and p.ndim != 2], "weight_decay": 0.0},
        ]
        return self._make([group for group in groups if group["params"]])


class OptimizerState:
    """Saves and restores a fresh optimiser's state by parameter name.

    torch's `load_state_dict` would cast integer tensors to floats, and undo changed settings.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self.optimizer, self.parameters = optimizer, parameters
        self._settings = [
            {k: repr(v) for k, v in group.items() if k != "params"} for group in optimizer.param_groups
        ]

    def save(self) -> dict[str, Any]:
        optimizer, names = self.optimizer, {parameter: name for name, parameter in self.parameters.items()}
        # Some optimisers count in their groups, and some in entries of their own.
        groups = [
            {
                k: v
                for k, v in group.items()
                if k != "params" and (torch.is_tensor(v) or repr(v) != fresh.get(k))
            }
            for group, fresh in zip(optimizer.param_groups, self._settings, strict=True)
        ]
        own = {
            key: value
            for key, value in optimizer.state_dict().items()
            if key not in ("state", "param_groups")
        }
        state: dict[Any, Any] = {name: {} for name in self.parameters} | {
            names.get(k, k): v for k, v in optimizer.state.items()
        }
        return {"optimizer": state, "optimizer_groups": groups, "optimizer_own": own}

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer, device = self.optimizer, next(iter(self.parameters.values())).device

        def copied(state: Any, like: Tensor | None = None) -> Any:
            return map_tensors(
                lambda x: (x.to(device) if like is None else placed_like(x, like)).clone(), state
            )

        if checkpoint.get("optimizer_own"):
            optimizer.load_state_dict(optimizer.state_dict() | copied(checkpoint["optimizer_own"]))
        for group, changes in zip(
            optimizer.param_groups, checkpoint.get("optimizer_groups", []), strict=False
        ):
            group.update(copied(changes))
        for name, state in checkpoint["optimizer"].items():
            optimizer.state[self.parameters.get(name, name)] = copied(state, self.parameters.get(name))
