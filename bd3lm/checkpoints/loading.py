"""From what a user names as a checkpoint to its description."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

from bd3lm.checkpoints.adapters import published
from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.folder import read_folder
from bd3lm.checkpoints.shards import is_sharded
from bd3lm.checkpoints.targets import with_target
from bd3lm.checkpoints.training_state import LAST, describe_state, latest_state, read_ckpt
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.data.tokenizer_files import looks_like_hub_id
from bd3lm.errors import UserError
from bd3lm.storage import read_json

log = logging.getLogger(__name__)

_ELSEWHERE = ".runs-elsewhere"


def find(
    checkpoint: str | os.PathLike[str],
    tokenizer: str | None = None,
    ema: bool = True,
    target: str | None = None,
) -> tuple[Checkpoint, Tokenizer]:
    """Describe a model folder, a run folder, a `.ckpt` file or a Hub id. `target` is for a drafter."""
    saved = _describe(os.fspath(checkpoint), target) if ema else _live(Path(checkpoint).expanduser())
    saved = with_target(saved, target)
    resolved = saved.resolve_tokenizer(tokenizer)
    if saved.published:
        saved, resolved = published.with_tokenizer(saved, resolved)
    return saved, resolved


def _live(path: Path) -> Checkpoint:
    if path.exists() and path.suffix == ".ckpt":
        return read_ckpt(path, ema=False)
    if latest := latest_state(path / "checkpoints"):
        return describe_state(latest[1], latest[0], ema=False)
    raise UserError(f'weights="live" needs a .ckpt file or a run folder that has one, and {path} is neither.')


def _describe(name: str, target: str | None) -> Checkpoint:
    path = Path(name).expanduser()
    if path.name in ("model.safetensors", "config.json") and path.is_file():
        return read_folder(str(path.parent), target)
    if path.is_file() or is_sharded(path):
        return read_ckpt(path)
    if (path / "config.json").is_file():
        return read_folder(str(path), target)
    exported = path / "model" / "config.json"
    if exported.is_file() and not _trained_on(path, exported):
        return read_folder(str(exported.parent))
    if latest := latest_state(path / "checkpoints"):
        log.info("%s has not finished, so its model comes from %s.", path, latest[0].name)
        return describe_state(latest[1], latest[0])
    if path.exists():
        raise UserError(f"checkpoint={name} holds no config.json, model/ or checkpoints/{LAST}.")
    if (
        "/" not in name
        or name.endswith(".ckpt")
        or name.startswith("outputs/")
        or not looks_like_hub_id(name)
    ):
        raise UserError(f"checkpoint={name}: there is no such file or folder.")
    return read_folder(name, target)


def _trained_on(run: Path, exported: Path) -> bool:
    """Return whether the run has gone on since its export, which is then that of an earlier end."""
    last, record, unfinished = run / "checkpoints" / LAST, run / "run.json", True
    with contextlib.suppress(UserError):  # It may be cut off.
        unfinished = record.is_file() and read_json(record).get("status") != "finished"
    return unfinished and last.exists() and last.stat().st_mtime_ns > exported.stat().st_mtime_ns


def note_run(root: Path, run: Path) -> None:
    """Let `newest_run` find a run that lies outside `root`."""
    if not run.resolve().is_relative_to(root.resolve()):
        path = bytes(run.resolve())
        with contextlib.suppress(OSError):  # The working folder may be read-only.
            (root / _ELSEWHERE).mkdir(parents=True, exist_ok=True)
            (root / _ELSEWHERE / hashlib.sha256(path).hexdigest()[:16]).write_bytes(path)


def newest_run(root: Path) -> Path:
    """Return the run that saved a model last, of those under `root` and those that were noted there."""
    elsewhere = [Path(os.fsdecode(note.read_bytes())) for note in (root / _ELSEWHERE).glob("*")]
    saves = [
        path
        for mark in ("model/config.json", f"checkpoints/{LAST}")
        for path in (*root.rglob(mark), *(run / mark for run in elsewhere))
        if path.exists()
    ]
    if not saves:
        raise UserError("No model has been trained from this folder. Run mode=train, or set checkpoint=.")
    return max(saves, key=lambda path: path.stat().st_mtime_ns).parent.parent
