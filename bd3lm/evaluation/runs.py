"""Reads the record that a job keeps in its run folder. `jobs.run_folder` writes it."""

import errno
import fcntl
import logging
import re
from pathlib import Path
from typing import Any, Literal

from bd3lm.errors import UserError
from bd3lm.storage import read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TRAINING_MODES = "train", "rl"
FollowUp = Literal["eval", "sample", "embed", "tradeoff"]
# Settings that say where and how a job runs, and not what it computes.
INCIDENTAL = (
    "resume",
    "sweep_metric",
    "report.",
    "logging.",
    "checkpointing.",
    "loader.num_workers",
    "data.cache_dir",
    "validation.num_samples",
    "sampling.replay",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
)
# For each of Hydra's config groups, the key that says which choice a run has.
GROUP_KEYS = {group: f"{group}.name" for group in ("algo", "process", "noise", "data", "model", "trainer")}
GROUP_KEYS |= {"sampling": "sampling.reveal", "optim": "optim._target_"}


def is_locked(file: Any, mode: int) -> bool:
    """Try to take the lock. Forked loader workers do not inherit this kind, so a kill frees it at once."""
    try:
        fcntl.lockf(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return True
        log.warning("This file system has no locks: see to it that no two jobs write one run folder.")
    return False


def read_record(folder: Path) -> dict[str, Any]:
    """Return `run.json`, or nothing if it is missing or cut off: a run's results do not depend on it."""
    try:
        return read_json(folder / "run.json")
    except UserError:
        return {}


def natural_order(name: object) -> list[Any]:
    """Return a sort key under which step-20 comes before step-100."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(name)))]
