"""From a file, a folder or a glob to the files that are read. A data set's folder has splits."""

import glob
import logging
import os
import re
from pathlib import Path

from bd3lm.data.text_files import COMPRESSED
from bd3lm.errors import UserError

log = logging.getLogger(__name__)

PLAIN = (".txt", ".md")
RECORDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
FASTA = (".fasta", ".fa", ".fas", ".fna", ".faa", ".ffn")
FORMATS = (*PLAIN, *RECORDS, *FASTA, ".bin")
# The words by which `datasets` knows a split. A name that has two belongs to the earlier. Its own search
# would train on Test.txt and on testset.jsonl.
_SPLITS = {
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|dev|val",
    "train": "train|training",
}
_DESCRIPTIONS = (
    "readme.md",
    "readme.txt",
    "license.md",
    "license.txt",
    "dataset_infos.json",
    "dataset_dict.json",
)


def file_format(path: Path) -> str:
    """A file without an extension, such as text8, is plain text."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower() or ".txt"


def matches(key: str, pattern: str) -> tuple[list[Path], list[Path]]:
    """Return the files of known formats, by name, and the others."""
    path = Path(pattern).expanduser()
    if path.is_file():
        if file_format(path) not in FORMATS:
            raise UserError(f"{key}: {path} must end in one of {', '.join(FORMATS)}.")
        return [path], []
    roots = [path] if path.is_dir() else [Path(p) for p in glob.glob(str(path), recursive=True)]
    if not roots:
        raise UserError(f"{key}: there is no file or folder {pattern}.")
    found = set()
    for root in roots:
        inside = glob.glob(f"{glob.escape(str(root))}/**", recursive=True) if root.is_dir() else []
        found |= {file for file in [root, *map(Path, inside)] if not file.is_dir()}
    # `datasets` saves descriptions, and the results of its `map`, beside the data.
    for folder in {file.parent for file in found if file_format(file) == ".arrow"}:
        if (folder / "state.json").exists() or (folder / "dataset_info.json").exists():
            found -= {folder / "state.json", folder / "dataset_info.json", *folder.glob("cache-*.arrow")}
    known = sorted(
        file for file in found if file_format(file) in FORMATS and file_format(file) in file.name.lower()
    )
    if not known:
        raise UserError(f"{key}: {pattern} holds no file that ends in one of {', '.join(FORMATS)}.")
    return known, sorted(found.difference(known))


def _split_of(path: Path, root: Path, exactly: bool) -> str | None:
    """Return the split of a file.

    It must be named `exactly` for it, but for a shard number, or just mention it.
    """
    form = (
        r"^(?:{})[-_ ]?(?:set|data|split)?(?:[-._ 0-9]|of)*(?:\.\w+)*$"
        if exactly
        else r"(?<![a-z])(?:{})(?![a-z])"
    )
    named = path.parent if path.suffix.lower() == ".md" else path  # A page on training is no split.
    for part in named.relative_to(root).parts:
        for split, words in _SPLITS.items():
            if re.search(form.format(words), part.lower()):
                return split
    return None


def _root(files: list[Path], pattern: str) -> Path:
    path = Path(pattern).expanduser()
    return path if path.is_dir() else Path(os.path.commonpath([file.parent for file in files]))


def _by_split(files: list[Path], pattern: str) -> dict[str | None, list[Path]]:
    """Group the data files by split. Mentions count only if most files have one, and not all the same."""
    data, root = [file for file in files if file.name.lower() not in _DESCRIPTIONS], _root(files, pattern)
    names = [_split_of(file, root, exactly=False) for file in data]
    is_data_set = "train" in names and {*names} - {"train", None} and 2 * names.count(None) < len(names)
    splits: dict[str | None, list[Path]] = {}
    for file, name in zip(data, names, strict=True):
        splits.setdefault((name if is_data_set else None) or _split_of(file, root, exactly=True), []).append(
            file
        )
    if 2 * len(splits.get(None, ())) > len(data):  # Then `train` is just one more.
        splits[None] = sorted(splits[None] + splits.pop("train", []))
    # Among pages of text, a README is one more. A .bin among other files may be anything.
    if not splits.keys() - {None} and (not data or all(file_format(file) == ".md" for file in files)):
        return {None: files}
    if None in splits:
        splits[None] = [file for file in splits[None] if file_format(file) != ".bin"] or splits[None]
    return splits


def has_validation_split(pattern: str) -> bool:
    is_folder = Path(pattern).expanduser().is_dir()
    return is_folder and "validation" in _by_split(matches("data.train", pattern)[0], pattern)


def expand(key: str, pattern: str) -> list[Path]:
    """`data.train` gets the training split, and `data.valid` the validation split or else the test split."""
    files, others = matches(key, pattern)
    if len(files) == 1 and not others and not Path(pattern).expanduser().is_dir():
        return files
    splits = _by_split(files, pattern)
    wanted = ("train", None) if key == "data.train" else ("validation", "test", None, "train")
    if not (names := [name for name in wanted if name in splits]):
        raise UserError(f"{key}: {pattern} has no training split. To train on another, name its files.")
    name, taken, root = names[0], splits[names[0]], _root(files, pattern)
    if name is None and any(file.name == "dataset_dict.json" for file in files):
        raise UserError(
            f"{key}: {pattern} holds several splits, none of them named train. Name one of its folders."
        )
    left = {*files, *others} - {*taken}
    if name is not None:
        log.info("%s: reading the %s split of %s.", key, name, pattern)
        left = {
            file
            for file in left - {*files} | {*splits.get(None, ())}
            if file.name.lower() not in _DESCRIPTIONS
        }
        kinds = {_kind(file.relative_to(root)) for file in taken}
        if len(kinds) > 1:
            log.warning(
                "%s: joining %s. If they are variants of one text, name one.",
                key,
                ", ".join(sorted(kinds)[:6]),
            )
    elif key == "data.train" and (
        odd := [f for f in taken if _split_of(f, root, False) in ("test", "validation")]
    ):
        log.warning(
            "%s: training on %d files whose names suggest held-out data, such as %s.", key, len(odd), odd[0]
        )
    if left:
        log.warning("%s: skipped %d files of another kind or split, such as %s.", key, len(left), min(left))
    return taken


def _kind(file: Path) -> str:
    """Return what the shards of one split have in common."""
    name = re.sub(r"(-of-\d+)?(-[0-9a-f]{16})?(?=\.)|\d+", "", file.name)
    return str(file.parent / (name if _split_of(Path(file.name), Path(), False) else "*"))
