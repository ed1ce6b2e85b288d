"""One small face for every tokenizer. A user's text never turns into a special token."""

import contextlib
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from bd3lm.data.tokenizer_files import FILES, read_files
from bd3lm.data.tokenizer_training import train_bpe
from bd3lm.errors import UserError, first_line
from bd3lm.memory import memory_limit
from bd3lm.settings import checked

GUARD = "\ufdd0"  # A noncharacter. Inside the spelling of a special token, it keeps that text.
_USUAL_TEXT = "a" + "".join(map(chr, range(32, 127))) + "  é ß Ж 鲸 🦊\u00a0ﬁ\t\r\n\n"
_RARE_TEXT = "a" + "".join(map(chr, [*range(1, 32), 127, 0x40000, 0x80000, 0xC0000, 0x100000]))
_RARE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\U00040000-\U0010ffff]")
_PIECE_CHARS = 100_000
_ENCODING_BYTES = 300  # For each character, at the peak and with a margin.


class Tokenizer:
    """A `tokenizers` tokenizer with its special ids. It is built from the text of its files."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = dict(files)
        try:
            self.backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
            self.settings = {
                **json.loads(files.get("special_tokens_map.json", "{}")),
                **json.loads(files.get("tokenizer_config.json", "{}")),
            }
        except Exception as error:  # tokenizers raises the bare class.
            raise UserError(f"The tokenizer's files are damaged: {first_line(error)}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        eos = self._special("eos_token", "sep_token")
        if eos is None:
            raise UserError("The tokenizer has no EOS: set eos_token in its tokenizer_config.json.")
        bos = self._special("bos_token", "cls_token")
        self.eos_id: int = eos
        self.bos_id: int = eos if bos is None else bos
        size = max(self.backend.get_vocab().values()) + 1
        own_mask = self._special("mask_token")
        self.mask_id: int = size if own_mask is None else own_mask
        self.vocab_size: int = max(size, self.mask_id + 1)
        self._variants = {(False, False, False): self.backend}
        self.pad_id = self._special("pad_token")
        self._reserved = {self.bos_id, self.eos_id, self.mask_id}

    def _special(self, *keys: str) -> int | None:
        for key in keys:
            token = self.settings.get(key)
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str) and (index := self.backend.token_to_id(token)) is not None:
                return int(index)
        return None

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, str]]]:
        return type(self), (self.files,)

    @classmethod
    def load(cls, name: str) -> Self:
        """Load `bytes`, a folder, a file or a Hub id."""
        return cls.train([], 257) if name == "bytes" else cls(read_files(name))

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> Self:
        return cls(train_bpe(texts, size))

    def save(self, folder: Path) -> None:
        for name in self.files.keys() & FILES:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(self.files[name], encoding="utf-8")

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name. Files win over `tokenizer_config.json`."""
        saved = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        if in_files := {name: self.files[file] for name, file in saved.items() if file in self.files}:
            return in_files
        listed = self.settings.get("chat_template") or {}
        if isinstance(listed, list):
            return {entry["name"]: entry["template"] for entry in listed}
        return {"default": listed} if isinstance(listed, str) else dict(listed)

    def special_names(self) -> dict[str, str]:
        """Return `eos_token` and its like, as a chat template sees them."""
        ids = {key: self._special(key) for key in sorted(self.settings) if key.endswith("_token")}
        return {key: self.spelling(index) for key, index in ids.items() if index is not None}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.backend.get_added_tokens_decoder().items()
        return frozenset(index for index, token in added if token.special) | {self.bos_id, self.eos_id}

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Matches the spelling of a special token."""
        spellings = sorted(map(self.spelling, self.special_ids), key=lambda text: (-len(text), text))
        return re.compile("|".join(map(re.escape, spellings)))

    def spelling(self, index: int) -> str:
        return str(self.backend.id_to_token(index))

    def guarded(self, text: str, markers: re.Pattern[str] | None = None) -> str:
        return (markers or self.markers).sub(lambda match: match[0][0] + GUARD + match[0][1:], text)

    def unmarked(self, text: str) -> str:
        """Return what `parse` takes as text."""
        return self.markers.sub("", text).replace(GUARD, "")

    def generation_settings(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.files.get("generation_config.json", "{}")))
        except (ValueError, TypeError) as error:
            raise UserError(f"The model's generation_config.json is damaged: {first_line(error)}") from error

    def stop_ids(self) -> set[int]:
        """Return EOS, and those of `generation_config.json`."""
        listed = self.generation_settings().get("eos_token_id")
        ids = checked("eos_token_id of generation_config.json", listed, int | list[int] | None)
        return {self.eos_id, *([ids] if isinstance(ids, int) else ids or [])}

    @property
    def adds_bos(self) -> bool:
        """Whether transformers would start a text with BOS."""
        return self.backend.encode("").ids[:1] == [self.bos_id]

    def with_bos_as_eos(self) -> Self:
        if self.bos_id == self.eos_id:
            return self
        settings = self.settings | dict.fromkeys(
            ["bos_token", "eos_token"], self.backend.id_to_token(self.bos_id)
        )
        files = {name: text for name, text in self.files.items() if name != "special_tokens_map.json"}
        return type(self)(files | {"tokenizer_config.json": json.dumps(settings)})

    def without_spare_tokens(self, size: int) -> Self:
        """Drop the special tokens from id `size` on, which have no embedding. Gemma 3 has one for images."""
        if self.vocab_size <= size + 1:
            return self
        parts = json.loads(self.files["tokenizer.json"])
        parts["added_tokens"] = [x for x in parts["added_tokens"] if x["id"] < size or not x["special"]]
        return type(self)(self.files | {"tokenizer.json": json.dumps(parts)})

    def is_of_characters(self) -> bool:
        return all(len(token) == 1 for token in self.backend.get_vocab(with_added_tokens=False))

    def has_vocabulary_of(self, other: "Tokenizer") -> bool:
        return bool(self.backend.get_vocab() == other.backend.get_vocab())

    def fingerprint(self) -> str:
        """Return a hash of all that decides how plain text is encoded."""
        parts = json.loads(self.backend.to_str())
        shaping = [parts[key] for key in ("model", "normalizer", "pre_tokenizer")]
        added = [(token["id"], token["content"], token["special"]) for token in parts["added_tokens"]]
        text = json.dumps([shaping, added, self.bos_id, self.eos_id, self.mask_id], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _variant(self, parses: bool, continues: bool, guarded: bool = False) -> tokenizers.Tokenizer:
        """Return a backend.

        One that `continues` a text puts no space before it, and a `guarded` one drops guards.
        """
        if (key := (parses, continues, guarded)) not in self._variants:
            parts = json.loads(self.backend.to_str())
            if continues:
                parts |= {name: _without_prefix(parts[name]) for name in ("normalizer", "pre_tokenizer")}
            if guarded:  # Special tokens are found first, and then the normalizer runs.
                unguard = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
                parts["normalizer"] = {
                    "type": "Sequence",
                    "normalizers": [unguard, *filter(None, [parts["normalizer"]])],
                }
                for token in parts["added_tokens"]:
                    token["normalized"] = False
            variant = self._variants[key] = tokenizers.Tokenizer.from_str(json.dumps(parts))
            variant.encode_special_tokens = not parses
        return self._variants[key]

    def encode(self, text: str, continues: bool = False) -> list[int]:
        return self.encode_batch([text], continues)[0]

    def encode_batch(self, texts: Sequence[str], continues: bool = False) -> list[list[int]]:
        """Encode texts on all cores, without BOS or EOS."""
        encoded = _ids(self._variant(False, continues), texts)
        for index, ids in enumerate(encoded):
            # A Unigram vocabulary holds its special tokens as ordinary pieces too. Part them.
            for special in self._reserved.intersection(ids):
                head, found, tail = texts[index].partition(self.decode([special]))
                if len(found) > 1:
                    encoded[index] = self.encode(head + found[0], continues) + self.encode(
                        found[1:] + tail, continues=True
                    )
                    break
        return encoded

    def parse(self, texts: Sequence[str], continues: bool = False) -> list[list[int]]:
        """As `encode_batch`, but a special token's spelling becomes that token, unless it is `guarded`."""
        encoded = _ids(self._variant(True, continues), texts)
        for index, text in enumerate(texts):
            if GUARD in text:
                (encoded[index],) = _ids(self._variant(True, continues, True), [text])
            if self.mask_id in encoded[index]:
                raise UserError(
                    f"A text spells out MASK, {self.spelling(self.mask_id)}, which cannot be a token of it."
                )
        return encoded

    @cached_property
    def _keeps(self) -> list[bool]:
        """Whether it changes no usual text, and whether it has tokens even for the rare bytes."""
        with contextlib.suppress(UserError):
            return [text in self.decode(self.encode(text)) for text in (_USUAL_TEXT, _RARE_TEXT)]
        return [False, False]

    def dropped(self, text: str, ids: Sequence[int]) -> Mapping[str, int]:
        """Count the characters of `text` that its ids do not give back."""
        usual, rare = self._keeps
        if usual and (rare or not _RARE.search(text)):
            return {}
        kept = self.backend.decode(list(ids), skip_special_tokens=False)
        text, kept = self.unmarked(text), self.unmarked(kept)
        return {} if text in kept or text == f" {kept}" else Counter(text) - Counter(kept)

    def size(self, ids: np.ndarray) -> int:
        """Return the UTF-8 bytes of their text."""
        parts = [part.tolist() for part in np.array_split(ids, len(ids) // _PIECE_CHARS + 1)]
        return sum(len(self.backend.decode(part, skip_special_tokens=True).encode()) for part in parts)

    def pieces(self, text: str) -> Iterator[str]:
        """Cut a long text where that changes no token, to keep the memory of encoding low."""
        start, target = 0, _PIECE_CHARS
        while len(text) - target > _PIECE_CHARS:
            breaks = re.compile(r"(?<=\w)\W").finditer(text, target, target + _PIECE_CHARS)
            places = [*(match.start() for match in itertools.islice(breaks, 50)), *range(target, target + 20)]
            if cut := next((place for place in places if self._parts_at(text, place)), None):
                yield text[start:cut]
                start = target = cut
            target += _PIECE_CHARS
            if (target - start) * _ENCODING_BYTES > memory_limit():
                raise UserError(
                    f"A document has {target - start:,} characters with no place at which the tokenizer can "
                    "part them, which does not fit in memory. "
                    "Cut it up; data.split_on does that for a .txt file."
                )
        yield text[start:]

    def _parts_at(self, text: str, cut: int) -> bool:
        left, right = text[cut - 500 : cut], text[cut : cut + 500]
        apart_left, apart_right, together = self.encode_batch([left, right, left + right])
        return apart_left + apart_right == together

    def decode(self, ids: Sequence[int]) -> str:
        text = str(self.backend.decode(list(ids), skip_special_tokens=False))
        if "\ufffd" not in text or self.backend.token_to_id("<0x80>") is None or self.backend.decoder is None:
            return text
        # With byte fallback, one incomplete character would spoil the whole run of bytes that it lies in.
        tokens: list[str] = []
        for is_byte, group in itertools.groupby(filter(None, map(self.backend.id_to_token, ids)), _is_byte):
            run = list(group)
            tokens += (
                [bytes(int(token[3:5], 16) for token in run).decode(errors="replace")] if is_byte else run
            )
        return str(self.backend.decoder.decode(tokens))

    def decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        """Return the text that `ids` add to `context`, with the space that some decoders drop at a start."""
        tail = [] if list(context[-1:]) == [self.bos_id] else list(context[-4:])
        before, whole = self.decode(tail), self.decode([*tail, *ids])
        if not whole.startswith(before):  # The context may end inside a character.
            before = before.removesuffix("\ufffd")
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)


def _ids(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    try:
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    except Exception as error:  # As for an unknown word, if it has no token for those.
        raise UserError(f"The tokenizer cannot encode the text: {first_line(error)}") from error


def _is_byte(token: str) -> bool:
    return re.fullmatch("<0x[0-9A-F]{2}>", token) is not None


def _without_prefix(step: Any) -> Any:
    """Change a normalizer or a pre-tokenizer, in JSON, so that it puts no space before a text."""
    if isinstance(step, list):
        return [kept for kept in map(_without_prefix, step) if kept is not None]
    if not isinstance(step, dict) or step.get("type") == "Prepend":
        return None if isinstance(step, dict) else step
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off.get(key, _without_prefix(value)) for key, value in step.items()}


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = zip(first, second, strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
