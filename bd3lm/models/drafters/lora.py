"""Low-rank adapters that act on noisy tokens alone, so the clean stream stays the frozen model's."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.models.config import Drafter
from bd3lm.models.weights import LazyTensors

# transformers hands its linear layers nothing but their input, so the gate waits here while a layer runs.
_running = threading.local()


@contextlib.contextmanager
def gated(noisy: Tensor | None) -> Iterator[None]:
    """`noisy` is (batch, seq, 1), true in the noisy stream. None means that all tokens are clean."""
    _running.noisy = noisy
    yield
    _running.noisy = None


class Adapted(nn.Module):
    """base(x) + noisy * alpha / rank * up(down(x)). It starts as `base`."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int, drafter: Drafter) -> None:
        super().__init__()
        self.base, self.scale = base, drafter.alpha / drafter.rank
        self.down = nn.Parameter(torch.empty(drafter.rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.up = nn.Parameter(torch.zeros(outputs, drafter.rank))

    def forward(self, x: Tensor) -> Tensor:
        if (noisy := _running.noisy) is None:
            return self.base(x)
        return torch.add(self.base(x), F.linear(F.linear(x, self.down) * noisy, self.up), alpha=self.scale)


def with_new_adapters(weights: Mapping[str, Tensor], model: nn.Module) -> LazyTensors:
    """Rename the `weights` of a model without a drafter for `model`, which keeps its fresh adapters."""
    adapted = {name: module for name, module in model.named_modules() if isinstance(module, Adapted)}
    names = {}
    for name in weights:
        owner, _, key = name.rpartition(".")
        names[f"{owner}.base.{key}" if owner in adapted else name] = name
    return LazyTensors.renamed(weights, names) | {
        f"{name}.{key}": getattr(m, key).detach().clone()
        for name, m in adapted.items()
        for key in ("down", "up")
    }
