"""The EMA as a model, for validation."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from bd3lm import ranks
from bd3lm.model import Model
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.lora import LoRA
from bd3lm.models.weights import LazyTensors, WeightLoader, allocate, named_weights
from bd3lm.ranks import full_tensor


class _Unmerged(Model):
    """A model with LoRA's adapters. It is saved with them merged, as a run exports it."""

    merged: Mapping[str, Tensor]

    def weights(self) -> dict[str, Tensor]:
        return dict(self.merged)


class EMAModel:
    """Its `model` is whole, or else `by_layer`: it then gathers each layer's shards just while that runs.

    Gathering a weight takes all ranks, so each pass must then run inside `synchronized`. Frozen weights that
    are not sharded are the `live` model's own, and no copy. If those are in bfloat16, so is the rest.
    """

    def __init__(
        self, live: Model, ema: Mapping[str, Tensor], lora: LoRA, backend: str, by_layer: bool
    ) -> None:
        config, device, own = live.config, live.device, named_weights(live)
        weights = LazyTensors.mapped(own | dict(ema), lambda x: full_tensor(x.detach()))
        with torch.random.fork_rng(devices=[]):
            kind = _Unmerged if lora.merges else Model
            self.model = kind(config, live.tokenizer, backend, BACKBONES[config.backbone].empty(config))
            lora.attach(self.model.backbone)
        if isinstance(self.model.eval(), _Unmerged):
            vars(self.model)["merged"] = lora.merged(weights, config)
        self._loader = WeightLoader(self.model, weights, "The run")
        self._dtype = min((weight.dtype for weight in live.parameters()), key=lambda dtype: dtype.itemsize)
        self.by_layer, self._device = by_layer, device
        shared = set()
        for name, weight in self.model.named_parameters():
            if name not in ema and own[name].dtype == self._dtype and not isinstance(own[name], DTensor):
                torch.utils.swap_tensors(weight, nn.Parameter(own[name].detach(), requires_grad=False))
                shared.add(weight)
        self._layers = list(dict.fromkeys(self.model.backbone.layers)) if by_layer else []
        self._inner = [list(layer.parameters()) for layer in self._layers]
        self._loader.load_weights(self.model, device, self._dtype, skip=shared.union(*self._inner))
        for buffer in self.model.buffers():
            buffer.data = buffer.to(device)
        for number, layer in enumerate(self._layers):
            self._release(number)
            layer.register_forward_pre_hook(functools.partial(self._before, number))
            layer.register_forward_hook(functools.partial(self._release, number))

    def _before(self, number: int, *unused: Any) -> None:
        while (wanted := self._next(number)) != number:  # A rank that is behind catches up first.
            self._serve(wanted)
        self._gather(number)

    def _next(self, number: int) -> int:
        """Return the lowest layer that any rank waits for. `len(layers)` means none."""
        return -ranks.maximum(-number)

    def _gather(self, number: int) -> None:
        self._loader.mark_unloaded(self._layers[number])
        self._loader.load_weights(self._layers[number], self._device, self._dtype)

    def _release(self, number: int, *unused: Any) -> None:
        for parameter in self._inner[number]:
            allocate(parameter, "meta", parameter.dtype)

    def _serve(self, number: int) -> None:
        self._gather(number)
        self._release(number)

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """Ranks may run different numbers of passes. One that is done goes on giving out its shards."""
        yield
        while self.by_layer and (wanted := self._next(len(self._layers))) < len(self._layers):
            self._serve(wanted)
