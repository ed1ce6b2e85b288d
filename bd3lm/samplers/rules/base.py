"""What the sampling loop asks of a reveal rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from bd3lm.diffusion.objectives.base import Objective
from bd3lm.registry import Registry
from bd3lm.samplers.block import Block


class RevealRule(ABC):
    """Its constructor's arguments are its `sampling.*` keys."""

    copies = 1  # The most copies of a block that one pass runs.

    def resolve(self, objective: Objective, device: torch.device, batch: int) -> "RevealRule":
        """The rule to use for this model, device and batch. It may refuse them."""
        return self

    @abstractmethod
    def reveal(self, block: Block) -> Iterator[None]:
        """Fill in every mask, and yield after each pass."""


RULES: Registry[RevealRule] = Registry("sampling", "bd3lm.samplers.rules")


def gather_marked(marked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's marked positions, padded with others to one width, and which of them are marked."""
    positions = np.argsort(~marked, axis=1, kind="stable")[:, : marked.sum(1).max()]
    return positions, np.take_along_axis(marked, positions, 1)
