"""What a job can do: record a result, compare with a reference, and have the GPU to itself."""

import contextlib
import faulthandler
import fcntl
import json
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from bd3lm.errors import first_line
from bd3lm.models.fast.timing import machine

PATIENCE = 300
HAND_OVER = 5  # The seconds in which the job that was timed before may come to its end.


class Job:
    """Each result is written at once, so a job that crashes or is stopped keeps what it has found."""

    scratch: Path

    def __init__(self, stage: str, name: str, device: torch.device, folder: Path) -> None:
        self.stage, self.name, self.device, self._folder = stage, name, device, folder
        self.path = folder / stage / (re.sub(r"\W+", "-", name).strip("-") + ".jsonl")
        self.log = self.path.with_suffix(".log")
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def clear(self) -> None:
        self.path.write_text("")

    def run(self, work: Callable[["Job"], object]) -> None:
        faulthandler.enable()
        with (self._folder / "lock").open("w") as self._lock, tempfile.TemporaryDirectory() as scratch:
            self.scratch, self._start = Path(scratch), time.monotonic()
            fcntl.flock(self._lock, fcntl.LOCK_SH)
            # Past its limit of compilations, torch would run a function uncompiled.
            with self.attempt("its work"), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
                work(self)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Wait until each other job has ended or is waiting too. So jobs are timed one at a time.

        If another job hangs, this one is timed all the same after `PATIENCE` seconds, and fails.
        """
        torch.cuda.empty_cache()
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        with (self._folder / "turn").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            deadline = max(self._start + PATIENCE, time.monotonic() + HAND_OVER)
            while not self._is_alone():
                if time.monotonic() > deadline:
                    self.record("its turn", ok=False, fault="It was timed while another job still worked.")
                    break
                time.sleep(0.05)
            try:
                yield
            finally:
                torch.cuda.empty_cache()
                fcntl.flock(self._lock, fcntl.LOCK_SH)

    def _is_alone(self) -> bool:
        """Each working job has a share of the lock. Take all of it, if none has."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def record(self, title: str, ok: bool = True, **values: Any) -> None:
        line = {
            "stage": self.stage,
            "job": self.name,
            "title": title,
            "ok": ok,
            "machine": machine(self.device),
        }
        with self.path.open("a") as file:
            print(json.dumps(line | values), file=file)

    @contextlib.contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        """Record an exception as a failure, and go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.record(title, ok=False, fault=f"{type(error).__name__}: {first_line(error)[:300]}")

    def compare(
        self, title: str, tolerance: float, ours: Callable[[], Tensor], exact: Callable[[], Tensor]
    ) -> None:
        """Record the norm of the difference, over the norm of the `exact` result."""
        with self.attempt(title):
            got, wanted = ours().double().cpu(), exact().double().cpu()
            error = float((got - wanted).norm() / wanted.norm())
            fault = "" if error <= tolerance else f"The relative error is {error:.1e}, past {tolerance:.0e}."
            self.record(title, ok=not fault, fault=fault, error=error)

    def at_most(self, title: str, counts: dict[str, float], **limits: float) -> None:
        """Record `counts`. Each must be 0, or within its entry in `limits`."""
        past = [f"{name} is {count:g}" for name, count in counts.items() if count > limits.get(name, 0)]
        self.record(title, ok=not past, fault=", ".join(past), counts=counts)
