"""Classes by name, so that configs and checkpoints hold names and never import paths."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Generic, TypeVar

from bd3lm.errors import check_choice

T = TypeVar("T")


class Registry(Generic[T]):
    """The classes that the modules of `package` register. A new file there is found unasked."""

    def __init__(self, key: str, package: str) -> None:
        self.key = key
        self.package = package
        self._classes: dict[str, type[T]] = {}

    def register(self, name: str) -> Callable[[type[T]], type[T]]:
        def add(cls: type[T]) -> type[T]:
            self._classes[name] = cls
            return cls

        return add

    def __getitem__(self, name: str) -> type[T]:
        if name not in self._classes:
            for module in pkgutil.iter_modules(importlib.import_module(self.package).__path__):
                importlib.import_module(f"{self.package}.{module.name}")
        check_choice(self.key, name, sorted(self._classes))
        return self._classes[name]
