"""Counts what should never happen once a path has warmed up: compiling, capturing and waiting."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import lightning
import torch
from torch._dynamo.utils import counters

from bd3lm.samplers.cuda_graphs import capture


@contextlib.contextmanager
def counting(totals: Counter[str], waits: bool = False) -> Iterator[None]:
    """Add to `totals` what happens meanwhile. Graph breaks are counted from the start of the process."""
    compiled, waits = counters["stats"]["unique_graphs"], waits and torch.cuda.is_initialized()
    with (
        mock.patch.object(capture, "capture", wraps=capture.capture) as captures,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        if waits:
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            if waits:
                torch.cuda.set_sync_debug_mode("default")
    totals["compilations"] += counters["stats"]["unique_graphs"] - compiled
    totals["captures"] += captures.call_count
    totals["graph_breaks"] = sum(counters["graph_break"].values())
    if waits:
        places = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
        totals["waits"] += len(places)
        for place in places:
            print(f"A wait for the device at {place}")


class StepCounts(lightning.Callback):
    """Counts in each training step after the first `warm_up`, from the loss to the EMA."""

    def __init__(self, warm_up: int, waits: bool) -> None:
        self.totals, self._warm_up, self._waits = Counter[str](), warm_up, waits

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        step = module.training_step

        def counted(batch: Any, *unused: Any) -> Any:
            if trainer.global_step < self._warm_up:
                return step(batch)
            with counting(self.totals, self._waits):
                return step(batch)

        module.training_step = counted
