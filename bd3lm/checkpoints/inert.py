"""Reads a torch file whose pickle names foreign classes, without running any of them."""

import collections
import pickle
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

from bd3lm.errors import UserError, first_line


class Inert:
    """Stands for every class or function that we do not know. It only remembers what it was given."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *args: Any, **kwargs: Any) -> "Inert":
        return self

    __call__ = __setitem__ = append = extend = add = _ignore


def _tensor(
    storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *rest: Any
) -> torch.Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Fresh objects each time, because a pickle can set attributes on whatever it is handed.
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *args: _tensor(*args)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda data, *rest: data
        return type("Inert", (Inert,), {})


def load_inert(path: Path) -> Any:
    """Tensors, containers and plain values as they are; anything else as an `Inert`."""
    module = types.ModuleType("inert")
    module.Unpickler = _Unpickler  # type: ignore[attr-defined]
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load would hand such an archive to the TorchScript interpreter.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
        return torch.load(path, "cpu", pickle_module=module, weights_only=False, mmap=True)
    except Exception as error:  # A broken pickle can raise anything.
        raise UserError(f"{path} is cut off, damaged or not a checkpoint: {first_line(error)}") from error
