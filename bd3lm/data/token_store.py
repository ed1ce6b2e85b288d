"""Tokenized documents on disk, memory-mapped."""

import contextlib
import hashlib
import itertools
import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from bd3lm.data.documents import USUAL, Document, Part
from bd3lm.data.encoder import Encoder
from bd3lm.data.passages import PASSAGE
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.storage import check_version, read_json

FORMAT_VERSION = 3
# A document's first token, its tokens, how many of them are prompt, the UTF-8 bytes of the scored ones, a
# hash of its text, the ids that stand for its BOS and EOS, and a hash of its prompt.
_FIELDS = [("start", "<i8"), ("length", "<i4"), ("prompt", "<i4"), ("bytes", "<i4"), ("hash", "<u8")]
_FIELDS += [("first", "<i4"), ("last", "<i4"), ("prompt_hash", "<u8")]
INDEX, _ENTRY = np.dtype(_FIELDS), struct.Struct("<qiiiQiiQ")
_ALWAYS_CHECKED = 2**28


def blank_index(count: int) -> np.ndarray:
    index = np.zeros(count, INDEX)
    index["first"] = index["last"] = USUAL
    return index


def map_cache_file(folder: Path, name: str, meta: dict[str, Any], dtype: np.dtype, count: int) -> np.ndarray:
    """Check and map one file of a cache. It is mapped at once, so that a run outlives its removal."""
    path, size = folder / name, count * dtype.itemsize
    if not count:
        return np.zeros(0, dtype)
    if not path.is_file() or path.stat().st_size != size:
        raise UserError(f"The token cache {folder} is damaged: {name} has the wrong size.")
    # Reading a large file would take minutes on each rank, so that is for when it was written to.
    checksum, written = meta.get("checksums", {}).get(name, (None, None))
    trusted = size > _ALWAYS_CHECKED and written == path.stat().st_mtime_ns
    if checksum is not None and not trusted and checksum != _checksum(path):
        raise UserError(f"The token cache {folder} is damaged: the checksum of {name} does not match.")
    return np.asarray(np.memmap(path, dtype, mode="r"))


@dataclass(frozen=True)
class TokenStore:
    """Documents without BOS or EOS: all those of a cache folder, or a selection of them.

    Attributes:
        index: an entry for each document. That of a conversation describes its last answer.
        earlier_turns: an entry for each other answer of a conversation. It has the conversation's `start`,
            as it shares its tokens. This table and `passages` cover the whole cache, whatever is selected.
        head_of: if the store is the start of one document, the hash of the whole.
    """

    folder: Path
    meta: dict[str, Any]
    index: np.ndarray
    tokens: np.ndarray
    earlier_turns: np.ndarray = field(default_factory=lambda: np.zeros(0, INDEX))
    passages: np.ndarray = field(default_factory=lambda: np.zeros(0, PASSAGE))
    head_of: int | None = None

    @classmethod
    def open(cls, folder: Path, index: np.ndarray | None = None) -> Self:
        """Map a cache folder. An `index` takes the place of the folder's own."""
        meta = read_json(folder / "meta.json")
        check_version(meta, FORMAT_VERSION, folder)
        tokens = map_cache_file(folder, "tokens.bin", meta, np.dtype(meta["dtype"]), meta["tokens"])
        if index is None:
            index = map_cache_file(folder, "index.bin", meta, INDEX, meta["documents"])
        turns = map_cache_file(folder, "turns.bin", meta, INDEX, meta.get("earlier_turns", 0))
        passages = map_cache_file(folder, "passages.bin", meta, PASSAGE, meta.get("passages", 0))
        return cls(folder, meta, index, tokens, turns, passages)

    @classmethod
    def in_memory(cls, documents: Sequence[Sequence[int]]) -> Self:
        index = blank_index(len(documents))
        index["length"] = [len(ids) for ids in documents]
        index["start"] = np.cumsum(index["length"]) - index["length"]
        return cls(Path(), {}, index, np.fromiter(itertools.chain.from_iterable(documents), np.int64))

    def __reduce__(self) -> tuple[Any, ...]:
        # Loader workers that are not forked map the tokens again rather than receive a copy.
        return TokenStore.open, (self.folder, np.asarray(self.index))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, document: int) -> np.ndarray:
        entry = self.index[document]
        return self.tokens[entry["start"] : entry["start"] + entry["length"]]

    def turns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return an index entry for each answer or plain text, in order, and its document's number."""
        documents = np.arange(len(self), dtype=np.int32)
        if not len(self.earlier_turns):
            return self.index, documents
        earlier = self.earlier_turns[np.isin(self.earlier_turns["start"], self.index["start"])]
        places = np.searchsorted(self.index["start"], earlier["start"])
        return np.insert(self.index, places, earlier), np.insert(documents, places, places)

    def prompt_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the hash of each prompt, and the document that it belongs to."""
        turns, documents = self.turns()
        asks = turns["prompt_hash"] != 0
        return turns["prompt_hash"][asks], documents[asks]

    @property
    def notes(self) -> dict[str, int]:
        """How many of what were skipped or changed, by reason."""
        return {note: count for note, count in self.meta["notes"].items() if count}

    @property
    def has_prompts(self) -> bool:
        return bool(self.index["prompt"].any())

    def parted(self, length: int, tokenizer: Tokenizer) -> tuple[Self, Self]:
        """Split a store of one document into its first `length` tokens and the rest."""
        head, tail = (np.array(self.index[:1]) for _ in range(2))
        head["length"] = length
        tail["length"] -= length
        tail["start"] += length
        tail["bytes"] = tokenizer.size(self[0][length:])
        head["bytes"] -= tail["bytes"]
        for part in (head, tail):
            part["hash"] ^= part["length"].astype(np.uint64)
        return replace(self, index=head, head_of=int(self.index["hash"][0])), replace(self, index=tail)

    def select(self, documents: np.ndarray | slice) -> Self:
        return replace(self, index=self.index[documents])

    def part_numbers(self) -> np.ndarray:
        """For each document, return its part's place among the `parts` that `write_store` was given."""
        return np.searchsorted(self.meta["part_ends"][:-1], self.index["start"], side="right")

    def fingerprint(self) -> str:
        """Return a hash of the selected documents' text, in order. The tokenizer plays no part."""
        return hashlib.sha256(np.ascontiguousarray(self.turns()[0]["hash"]).data).hexdigest()[:16]


class _Writer:
    """Appends examples to a cache's files. An answer that goes on from the one before shares its tokens."""

    def __init__(self, dtype: np.dtype, tokens: IO[bytes], index: IO[bytes], turns: IO[bytes]) -> None:
        self.dtype, self._files = dtype, (tokens, index, turns)
        self.documents = self.earlier_turns = self.tokens = 0
        self._start = self._prompt = self._size = 0  # Of the document that is being written.
        self._last: Part | None = None  # Its latest part.

    def add(self, part: Part) -> None:
        last, shared = self._last, 0
        if last is not None and _goes_on(last, part) and self.tokens - self._start == len(last.ids):
            self._files[2].write(self._entry(last))
            self.earlier_turns, self._prompt, shared = self.earlier_turns + 1, 0, len(last.ids)
        elif last is not None and last.hash is not None:
            self.end_document()
        self._files[0].write(np.array(part.ids[shared:], self.dtype).data)
        self.tokens += len(part.ids) - shared
        self._prompt, self._size, self._last = self._prompt + part.prompt, self._size + part.size, part

    def end_document(self) -> None:
        if self._last is not None:
            self._files[1].write(self._entry(self._last))
            self.documents += 1
        self._start, self._prompt, self._size, self._last = self.tokens, 0, 0, None

    def _entry(self, part: Part) -> bytes:
        span = self._start, self.tokens - self._start, self._prompt, self._size
        return _ENTRY.pack(*span, part.hash, part.first, part.last, part.prompt_hash)


def _goes_on(turn: Part, later: Part) -> bool:
    """Return whether the prompt of `later` begins with all of `turn`."""
    if turn.hash is None or (later.hash, later.first) != (turn.hash, turn.first):
        return False
    return later.prompt > len(turn.ids) and np.array_equal(later.ids[: len(turn.ids)], turn.ids)


def write_store(
    folder: Path,
    parts: Mapping[str, Iterable[Document]],
    encoder: Encoder,
    on_progress: Callable[[int, int], None] = lambda documents, tokens: None,
) -> None:
    """Tokenize the documents of `parts` into `folder`, in bounded memory. A lone part has an empty name."""
    ends: list[int] = []
    encoder.reset()
    dtype = np.dtype("<u2" if encoder.tokenizer.vocab_size <= 2**16 else "<u4")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as files:
        names = "tokens.bin", "index.bin", "turns.bin"
        writer = _Writer(dtype, *(files.enter_context((folder / name).open("wb")) for name in names))
        for documents in parts.values():
            for batch in encoder.batches(documents):
                for part in batch:
                    writer.add(part)
                on_progress(writer.documents, writer.tokens)
            writer.end_document()
            ends.append(writer.tokens)
    passages = encoder.passages.rows()
    (folder / "passages.bin").write_bytes(passages.tobytes())
    notes = dict(encoder.notes.most_common(20))
    if empty := [name for name, size in zip(parts, np.diff([0, *ends]), strict=True) if not size]:
        what = f"{empty[0]} holds no text" if empty[0] else "The data holds no text to learn"
        reasons = [f" {count:,} {note}." for note, count in notes.items() if count]
        reasons += [" The tokenizer drops all its characters."] if encoder.lost else []
        raise UserError(f"{what}.{''.join(reasons)}")
    meta: dict[str, Any] = {"format_version": FORMAT_VERSION, "dtype": dtype.str, "chat": encoder.has_chat}
    meta.update(documents=writer.documents, tokens=writer.tokens, tokenizer=encoder.tokenizer.fingerprint())
    meta.update(earlier_turns=writer.earlier_turns, passages=len(passages), ids=encoder.has_ids)
    meta.update(
        part_ends=ends,
        notes=notes,
        skipped=sum(n for note, n in notes.items() if "skipped" in note),
        lost=dict(encoder.lost.most_common()),
    )
    meta["checksums"] = {
        file.name: (_checksum(file), file.stat().st_mtime_ns) for file in folder.glob("*.bin")
    }
    (folder / "meta.json").write_text(json.dumps(meta, indent=2))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
