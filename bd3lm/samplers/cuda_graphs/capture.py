"""CUDA graphs: a decoding pass is hundreds of tiny kernels, and launching them is most of its time."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm.errors import fast_path_failed

_KEPT = 256  # Graphs. A sweep over filters would add to them without end.
_CAPTURING = threading.Lock()  # torch allows one at a time.


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for each device, as the allocator keeps memory for each stream."""
    return torch.cuda.Stream(device)


def capture(run: Callable[[], Any], device: torch.device, peer: Any) -> tuple[Any, Any]:
    """Record `run`, in the memory of the graph `peer`. Returns the graph, and what each replay overwrites."""
    side, main, graph = _side_stream(device), torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
    autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    # Torch captures on the current device. A cast that autocast has cached would be freed under the graph.
    with _CAPTURING, torch.cuda.device(device), torch.autocast("cuda", *autocast, cache_enabled=False):
        side.wait_stream(main)
        with torch.cuda.stream(side):  # After a failed capture, torch would leave that stream current.
            run()  # Compilers and libraries do their setting up on first use.
            main.wait_stream(side)
            # Deleting any graph frees its stream's cuBLAS workspace, so each gets one in its own memory.
            torch._C._cuda_clearCublasWorkspaces()
            try:
                with torch.cuda.graph(graph, peer and peer.pool(), side, capture_error_mode="thread_local"):
                    return graph, run()
            finally:
                torch._C._cuda_clearCublasWorkspaces()


class _Inputs:
    """Fixed tensors of so many `rows` for a graph to read. All arrays from the host arrive in one copy."""

    def __init__(self, examples: Sequence[Any], rows: int, device: torch.device) -> None:
        arrays = [x for x in examples if isinstance(x, np.ndarray)]
        words = [-(-rows * x[0].size // 2) * 2 for x in arrays]  # Kernels want multiples of 16 bytes.
        self._host = torch.zeros(sum(words), dtype=torch.int64, device="cpu")
        self._sent = torch.zeros_like(self._host, device=device)
        parts = iter(zip(self._host.split(words), self._sent.split(words), strict=True))
        self.tensors: list[Tensor | None] = []
        self._targets: list[Any] = []
        for x in examples:
            if isinstance(x, np.ndarray):
                shape, dtype = (rows, *x.shape[1:]), torch.float64 if x.dtype.kind == "f" else torch.int64
                staged, tensor = (part.view(dtype)[: rows * x[0].size].view(shape) for part in next(parts))
                self.tensors.append(tensor)
                self._targets.append(staged.numpy())
            else:
                self.tensors.append(None if x is None else x.new_zeros(rows, *x.shape[1:]))
                self._targets.append(self.tensors[-1])

    def fill(self, values: Sequence[Any]) -> None:
        """The rows that are left over keep what they held."""
        for target, value in zip(self._targets, values, strict=True):
            if value is not None:
                target[: len(value)] = value
        self._sent.copy_(self._host, non_blocking=True)


@dataclass
class _Entry:
    inputs: _Inputs
    graph: Any = None
    output: Any = None


class Graphs:
    """Captures functions once and replays them. They share memory, so a result lasts until the next call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._entries: dict[Hashable, _Entry] = {}
        self._last: Any = None

    def __call__(self, variant: Hashable, rows: int, function: Callable[..., Any], *inputs: Any) -> Any:
        """Call `function` on the `inputs`, which are arrays, tensors or None, padded to so many `rows`.

        `variant` tells apart functions that differ in more than the shapes of their inputs.
        """
        key = variant, rows, *[None if x is None else (x.shape[1:], x.dtype) for x in inputs]
        entry = self._entries.pop(key, None) or _Entry(_Inputs(inputs, rows, self.device))
        self._entries[key] = entry
        if len(self._entries) > _KEPT:
            del self._entries[next(iter(self._entries))]
        entry.inputs.fill(inputs)
        if entry.graph is None:
            self._capture(entry, functools.partial(function, *entry.inputs.tensors))
        entry.graph.replay()
        return entry.output

    def _capture(self, entry: _Entry, run: Callable[[], Any]) -> None:
        try:
            entry.graph, entry.output = capture(run, self.device, self._last)
        except RuntimeError as error:
            raise fast_path_failed("The CUDA graph", "sampling.cuda_graph=false", error) from error
        self._last = entry.graph
