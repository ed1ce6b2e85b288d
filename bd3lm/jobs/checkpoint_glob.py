"""One command for many checkpoints."""

import copy
import glob
import itertools
import os
from dataclasses import replace
from pathlib import Path

from bd3lm.errors import UserError
from bd3lm.evaluation.runs import natural_order
from bd3lm.jobs.job import Job
from bd3lm.settings import Name, checked


def for_each_checkpoint(job: Job) -> list[Job]:
    """A glob or a list in `checkpoint` makes a job of each match, in a subfolder of its own."""
    given = job.config["checkpoint"]
    names = checked("checkpoint", given, list[Name]) if isinstance(given, list) else [str(given)]
    patterns = [os.path.expanduser(name) for name in names]
    if not isinstance(given, list) and not _is_glob(patterns[0]):
        return [job]
    if not (matches := list(dict.fromkeys(path for pattern in patterns for path in _matches(pattern)))):
        raise UserError("checkpoint=[] names no checkpoint.")
    # A subfolder is named after the parts of the path that the patterns do not have in common.
    columns = zip(
        *(Path(each).parts if _is_glob(each) else Path(each).parts[:-1] for each in patterns), strict=False
    )
    fixed = len(list(itertools.takewhile(lambda x: len(set(x)) == 1 and glob.escape(x[0]) == x[0], columns)))
    parts = [[part for part in path.parts[fixed:] if part not in ("/", "..")] for path in matches]
    names = ["_".join(own) for own in parts]
    if len(set(names)) < len(names):  # As for a_b/c and a/b_c.
        names = ["/".join(own) for own in parts]
    if len(set(names)) < len(names) or "" in names:  # As for a and ../a.
        names = [str(number) for number in range(len(names))]
    return [
        replace(job, config=copy.deepcopy(job.config) | {"checkpoint": str(path)}, folder=job.folder / name)
        for path, name in zip(matches, names, strict=True)
    ]


def _is_glob(pattern: str) -> bool:
    return glob.escape(pattern) != pattern and not Path(pattern).exists()


def _matches(pattern: str) -> list[Path]:
    if not _is_glob(pattern):
        return [Path(pattern)]
    marks = ("config.json", "model", "checkpoints")
    matches = [
        path
        for path in sorted(map(Path, glob.glob(pattern, recursive=True)), key=natural_order)
        if path.suffix == ".ckpt" or any((path / mark).exists() for mark in marks)
    ]
    if not matches:
        raise UserError(f"checkpoint={pattern} matches no model folder, run or .ckpt file.")
    return matches
