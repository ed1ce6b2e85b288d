"""Frozen networks that take the student's weights during a run, as `Objective.renewed_at` asks."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from bd3lm.model import Model
from bd3lm.models.lora import LoRA
from bd3lm.models.network import Network
from bd3lm.models.weights import LazyTensors, named_weights
from bd3lm.ranks import full_tensor, placed_like


class Renewal:
    """Every rank must call its methods.

    Attributes:
        snapshots: for each network that has been renewed, the `trained` weights as they were then. They are
            sharded as those are, and checkpoints hold them.
    """

    def __init__(
        self, student: Model, trained: Mapping[str, Tensor], lora: LoRA, frozen: Mapping[str, Network]
    ) -> None:
        self._student, self._trained, self._lora, self._frozen = student, trained, lora, frozen
        self.snapshots: dict[str, dict[str, Tensor]] = {}

    def renew(self, names: Iterable[str]) -> None:
        for name in names:
            self._take(name, {key: weight.detach().clone() for key, weight in self._trained.items()})

    def restore(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, weights in saved.items():
            self._take(name, {key: placed_like(weights[key], live) for key, live in self._trained.items()})

    @torch.no_grad()
    def _take(self, name: str, snapshot: dict[str, Tensor]) -> None:
        self.snapshots[name] = snapshot
        whole = LazyTensors.mapped(self._student.weights() | snapshot, full_tensor)
        with torch.autocast(self._student.device.type, enabled=False):
            merged = self._lora.merged(whole, self._student.config)
            for key, weight in named_weights(self._frozen[name]).items():
                weight.copy_(merged[key])
