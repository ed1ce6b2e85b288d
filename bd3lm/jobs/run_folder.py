"""Holds a run folder for one job, and writes its `run.json`."""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from bd3lm.errors import Interrupted, UserError
from bd3lm.evaluation.runs import FORMAT_VERSION, TRAINING_MODES, FollowUp, is_locked, read_record
from bd3lm.storage import write_json, write_text

# No job may replace a file of the user's that has one of these names.
_RESULTS = (
    *("metrics.json", "documents.jsonl", "samples.jsonl", "embeddings.npy", "replay.html", "tradeoff.csv"),
    "completions.jsonl",
    *("report.html", "report.csv", "summary.csv", "summary.tex", "export/model.safetensors"),
)
_SECTIONS = {"eval": ("then", "eval"), "sample": ("then", "sampling", "eval"), "embed": ("then", "embed")}
_SECTIONS["tradeoff"] = (*_SECTIONS["sample"], "tradeoff")


def _spare_users_files(folder: Path, config: Mapping[str, Any], is_run: bool) -> None:
    """A job may replace only what an earlier job wrote, and never what it reads."""
    named = [config["data"].get("train"), config["data"].get("valid"), config["sampling"].get("prompts_file")]
    named += list(named[1].values()) if isinstance(named[1], dict) else []
    names = (name for each in named for name in (each if isinstance(each, list) else [each]))
    inputs = {os.path.realpath(os.path.expanduser(str(name))) for name in names}
    for path in (folder / name for name in _RESULTS):
        if path.exists() and (not is_run or os.path.realpath(path) in inputs):
            raise UserError(f"This job could replace {path} with its results. Use another hydra.run.dir.")


@contextlib.contextmanager
def open_run_folder(
    folder: Path, mode: str, job: Mapping[str, Any], hydra_files: Mapping[str, str]
) -> Iterator[None]:
    """Hold `folder` for one job, and keep in `run.json` and `.hydra/` the job behind its results."""
    path, config = folder / "run.json", job["config"]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        if is_locked(lock, fcntl.LOCK_EX):
            raise UserError(f"Another job is writing {folder}. Wait for it, or use another hydra.run.dir.")
        before = read_record(folder) or ({"mode": "train"} if (folder / "checkpoints").exists() else {})
        if before.get("mode", mode) != mode and (
            (folder / "metrics.json").exists() or (folder / "checkpoints").exists()
        ):
            raise UserError(
                f"{folder} holds the results of mode={before['mode']}. Use another hydra.run.dir."
            )
        _spare_users_files(folder, config, is_run=bool(before) or path.exists())
        record = {
            "format_version": FORMAT_VERSION,
            "mode": mode,
            "status": "running",
            "error": None,
            **_commit(),
            **job,
        }
        saves = _saves(folder)
        earlier = {file.name: file.read_text("utf-8") for file in folder.glob(".hydra/*.yaml")}
        write_json(path, record)
        write_hydra_files(folder, hydra_files)
        try:
            yield
            record["status"] = "finished"
            trained_nothing = mode in TRAINING_MODES and saves[-1:] == _saves(folder)[-1:]
            if trained_nothing and "config" in before:
                ran = {
                    key for name, keys in _SECTIONS.items() if name in (config["then"] or ()) for key in keys
                }
                kept = before["config"] | {
                    key: config[key] for key in ran - ({"sampling"} if mode == "rl" else set())
                }
                record = before | {"status": "finished", "error": None, "config": kept}
        except (Interrupted, KeyboardInterrupt):
            record["status"] = "interrupted"
            raise
        except BaseException as error:
            record.update(status="failed", error=str(error) or type(error).__name__)
            now = _saves(folder)
            if "config" in before and saves and saves == now:  # The results are still the earlier job's.
                record = before
            elif len(now) == 2 and now[0] >= now[1]:  # The model is exported, so only `then=` failed.
                record["status"] = "finished"
            raise
        finally:
            with contextlib.suppress(UserError):  # A full disk must not hide the error that it caused.
                write_json(path, record)
                write_hydra_files(folder, earlier if record["config"] is not config else {})


def _commit() -> dict[str, Any]:
    """Return the working folder's commit, and whether its tracked files have changed. None outside git."""
    command, described = ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"], ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        described = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.strip()
    commit, _, dirty = described.partition("-")
    return {"git_commit": commit or None, "git_dirty": bool(dirty) if commit else None}


def write_hydra_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        write_text(folder / ".hydra" / name, text)


def archive(folder: Path, step: int | None) -> None:
    """Move what `then=` made of the run's earlier model to `earlier/step-<step>/`."""
    for mode in get_args(FollowUp):
        if step is not None and (folder / mode).is_dir() and not (folder / mode / "run.json").exists():
            (folder / "earlier" / f"step-{step}").mkdir(parents=True, exist_ok=True)
            (folder / mode).rename(folder / "earlier" / f"step-{step}" / mode)


def _saves(folder: Path) -> list[int]:
    files = (folder / "metrics.json", folder / "checkpoints" / "last.ckpt")
    return [path.stat().st_mtime_ns for path in files if path.exists()]
