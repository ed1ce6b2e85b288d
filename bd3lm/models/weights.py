"""Helpers for weights. They are loaded a tensor at a time, so that a second copy never exists."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bd3lm.errors import UserError


class LazyTensors(Mapping[str, Any]):
    """Each value is read or computed when it is asked for, and is not kept."""

    def __init__(self, readers: Mapping[str, Callable[[], Any]]) -> None:
        self.readers = dict(readers)

    @classmethod
    def renamed(cls, source: Mapping[str, Tensor], names: Mapping[str, str]) -> "LazyTensors":
        """`names` maps each new name to the one in `source`."""
        return cls({new: functools.partial(source.__getitem__, old) for new, old in names.items()})

    @classmethod
    def mapped(
        cls, source: Mapping[str, Tensor], function: Callable[[Tensor], Tensor] = lambda x: x
    ) -> "LazyTensors":
        def read(name: str) -> Tensor:
            return function(source[name])

        return cls({name: functools.partial(read, name) for name in source})

    def __or__(self, other: Mapping[str, Tensor]) -> "LazyTensors":
        return LazyTensors(self.readers | LazyTensors.mapped(other).readers)

    def __getitem__(self, name: str) -> Any:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return each parameter once, and the buffers that a state dict would hold."""
    kept = module.state_dict().keys()
    return dict(module.named_parameters()) | {name: x for name, x in module.named_buffers() if name in kept}


def allocate(parameter: Tensor, device: torch.device | str, dtype: torch.dtype) -> None:
    """Give it new, unwritten memory. It stays the same object, so tied weights stay tied."""
    empty = torch.empty(parameter.shape, device=device, dtype=dtype)
    torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))


class WeightLoader:
    """Loads `weights` into a model. Its modules may be wrapped or renamed before that happens."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
        own = named_weights(model)
        for problem, names in (("lacks", own.keys() - weights), ("has the unknown", weights.keys() - own)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise UserError(f"{source} {problem} tensor {min(names)}{more}.")
        self.weights, self.source, self._names = weights, source, {x: name for name, x in own.items()}
        self._done: set[Tensor] = set()

    def read(self, own: Tensor) -> Tensor:
        """Return the value for one of the model's tensors."""
        tensor = self.weights[name := self._names[own]]
        if tensor.shape != own.shape:
            raise UserError(
                f"{self.source}: tensor {name} has shape {tuple(tensor.shape)}, "
                f"and the configuration calls for {tuple(own.shape)}."
            )
        if (
            tensor.is_floating_point()
            and tensor.numel()
            and not torch.stack(tensor.aminmax()).isfinite().all()
        ):
            raise UserError(f"{self.source}: tensor {name} holds NaN or infinity.")
        return tensor

    def is_stored_as(self, own: Tensor, dtype: torch.dtype) -> bool:
        return own in self._names and self.weights[self._names[own]].dtype == dtype

    def checked(self) -> LazyTensors:
        return LazyTensors({name: functools.partial(self.read, own) for own, name in self._names.items()})

    def mark_unloaded(self, module: nn.Module) -> None:
        """Have the next `load_weights` read `module`'s parameters again."""
        self._done -= set(module.parameters())

    @torch.no_grad()
    def load_weights(
        self,
        module: nn.Module,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        skip: Collection[Tensor] = (),
    ) -> None:
        """Load those of `module`'s weights that are not loaded yet.

        The largest come first, while there is still room for a temporary copy.
        """
        left = self._names.keys() - self._done - set(skip)
        pending = [x for x in (*module.parameters(), *module.buffers()) if x in left]
        self._done.update(pending)
        for own in sorted(pending, key=lambda x: -x.numel()):
            if isinstance(own, nn.Parameter) and (own.device, own.dtype) != (torch.device(device), dtype):
                allocate(own, device, dtype)
            own.copy_(self.read(own))


def replace_modules(root: nn.Module, change: Callable[[Any], nn.Module | None]) -> None:
    """Replace each module under `root` for which `change` returns another."""
    for name in [name for name, _ in root.named_children()]:  # By name, so that each is freed in its turn.
        replace_modules(root.get_submodule(name), change)
        if (new := change(root.get_submodule(name))) is not None:
            setattr(root, name, new)


def has_hooks(root: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in root.modules())


def fingerprint(module: nn.Module) -> str:
    """Hash the parameters. Their bits are summed as integers, which gives the same on any device."""
    sums = torch.stack([_as_integers(weight).sum() for weight in module.parameters()]).tolist()
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


def _as_integers(weight: Tensor) -> Tensor:
    """View the bits as 64-bit words if they fit, since those are summed without a copy."""
    flat, size = weight.detach().flatten(), weight.element_size()
    fits = not (len(flat) * size % 8 or flat.storage_offset() * size % 8)
    return flat.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[8 if fits else size])
