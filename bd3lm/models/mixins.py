"""Adds behaviour to a module of transformers. A forward hook would keep its pass out of CUDA graphs."""

import functools
from typing import Any

from torch import nn


def mix_in(module: nn.Module, mixin: type) -> None:
    """Put the methods of `mixin` before the module's own. It stays the same object, with the same weights."""
    kind: Any = type(module)
    module.__class__ = _derived(mixin, kind)


@functools.cache  # Modules of one class share a compilation.
def _derived(mixin: Any, kind: Any) -> Any:
    return type(kind.__name__, (mixin, kind), {})
