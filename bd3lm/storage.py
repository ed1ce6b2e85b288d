"""Writes that happen whole or not at all, and the version stamp of our formats."""

import contextlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bd3lm.errors import NOT_FINITE, Diverged, UserError, first_line


@contextlib.contextmanager
def atomic(
    target: Path, previous: Path | None = None, own_files: Collection[str] | None = None
) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which takes `target`'s place once it is on disk.

    What stood there is kept as `previous`, if given. One writer at a time: callers hold a lock.

    A folder that users work in comes with `own_files`, the names that we may have written there. All else
    in it is theirs, and moves into the new folder.
    """
    scratch = target.with_name(f".{target.name}.partial")
    replaced = target.with_name(f".{target.name}.replaced")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove(scratch)
        if own_files is not None and replaced.is_dir() and not target.exists():  # After a kill.
            replaced.replace(target)
        _carry_over(replaced, target, own_files)
        yield scratch
        for path in [scratch, *scratch.rglob("*")]:
            _sync(path)
        if previous is not None and target.exists():
            if target.is_dir() or previous.is_dir():
                _remove(previous)
            target.replace(previous)
        elif target.is_dir() or (scratch.is_dir() and target.exists()):  # Only a file can replace a file.
            _remove(replaced)
            target.replace(replaced)
        scratch.replace(target)
        _sync(target.parent)
        _carry_over(replaced, target, own_files)
        _remove(replaced)
    except OSError as error:
        raise cannot_write(target, error) from error
    finally:
        _remove(scratch)


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {path}: {error.strerror or first_line(error)}. "
        "What was saved before is intact; mend that and run the same command again."
    )


def _carry_over(old: Path, new: Path, own_files: Collection[str] | None) -> None:
    if own_files is not None and old.is_dir():
        for entry in old.iterdir():
            if entry.name not in own_files and not os.path.lexists(new / entry.name):
                entry.rename(new / entry.name)


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bd3lm"


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    if broken := [
        key for key, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)
    ]:
        raise Diverged(f"{broken[0]} is {metrics[broken[0]]}. {NOT_FINITE}")
    write_json(folder / "metrics.json", metrics)


def write_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def read_jsonl(path: Path, count: int) -> list[dict[str, Any]]:
    """Return the first records of a file of ours."""
    with path.open(encoding="utf-8") as file:
        return [dict(json.loads(line)) for line in itertools.islice(file, count)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


class NewerFormatError(UserError):
    """The file is sound, but a later release wrote it."""


def check_version(record: Mapping[str, Any], newest: int, source: Path) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{source} has no format_version, so bd3lm did not write it.")
    if version > newest:
        raise NewerFormatError(
            f"{source} has format version {version}, and this release reads up to {newest}. Upgrade bd3lm."
        )
