"""The `data.*` settings, and the corpus that they name."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from bd3lm.data.cleanups import CLEANUPS
from bd3lm.data.corpus import Corpus, Source
from bd3lm.data.fields import Fields
from bd3lm.data.files import FileSource
from bd3lm.data.folders import RECORDS, file_format, has_validation_split
from bd3lm.data.hub import HubSource
from bd3lm.data.mixture import Sources
from bd3lm.data.pydoc import PydocSource
from bd3lm.errors import UserError, not_one_of
from bd3lm.settings import Name, NonNegative, Settings

_HUB_KEYS = ("path", "subset", "revision", "cleanup", "streaming")
Records = Iterator[tuple[str, Any]]  # Each with where it stands.


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


class DataSettings(Settings):
    section = "data"

    name: Name
    source: Literal["pydoc", "files", "hub"]
    train: Name | list[Name] | None
    weights: list[NonNegative] | None = None
    valid: Name | list[Name] | dict[Name, Name | list[Name]] | None
    valid_fraction: Annotated[float, Field(gt=0, lt=1)]
    text_field: Name | None
    prompt_field: Name | list[Name] | None
    response_field: Name | None
    split_on: Literal["auto", "file", "blank_line", "line", "marker"]
    marker: Annotated[str, Field(min_length=1)]
    encoding: str | None
    cache_dir: Name | None
    keep_overlap: bool
    check_ids: bool
    path: Name | None = None
    subset: Name | None = None
    revision: Name | None = None
    cleanup: str = "none"
    streaming: bool = False

    def model_post_init(self, context: Any) -> None:
        if self.weights is not None:
            if self.source != "files":
                raise UserError("data.weights mixes the entries of data.train, so it needs data=files.")
            if len(self.weights) != (count := len(_listed(self.train))):
                raise UserError(
                    f"data.weights has {len(self.weights)} weights for the {count} entries of data.train. "
                    "Give one for each entry. A folder or a glob is one entry."
                )
            if not any(self.weights):
                raise UserError("One of data.weights must be above 0.")
        if self.valid == {}:
            raise UserError("data.valid names no set. Write it as in data.valid={news:a.jsonl,code:b.jsonl}.")
        for name, files in self.named_sets.items():
            if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII) or name.endswith(("stderr", "start")):
                raise UserError(
                    f"data.valid: {name!r} becomes part of a figure's name. Use letters, digits, _ and -, "
                    "and do not end in stderr or start."
                )
            if not files:
                raise UserError(f"data.valid.{name} names no file.")

    @property
    def named_sets(self) -> dict[str, str | list[str]]:
        return self.valid if isinstance(self.valid, dict) else {}

    @property
    def weights_by_name(self) -> dict[str, float]:
        """The figures of a mixture name each entry by its place in `data.train`."""
        return {str(number): weight for number, weight in enumerate(self.weights or ())}

    def unused(self) -> dict[str, str]:
        foreign = {
            "pydoc": (
                *_HUB_KEYS,
                "split_on",
                "marker",
                "encoding",
                "text_field",
                "prompt_field",
                "response_field",
            ),
            "files": _HUB_KEYS,
            "hub": ("split_on", "marker", "encoding"),
        }
        unused = {self.key(name): f"data={self.name} has no use for it" for name in foreign[self.source]}
        if self.valid is not None:
            unused["data.valid_fraction"] = "data.valid is set"
        if self.split_on not in ("auto", "marker"):
            unused["data.marker"] = f"data.split_on is {self.split_on}"
        if self.prompt_field is not None:
            unused["data.text_field"] = "data.prompt_field is set"
        return unused

    def _held_out(self) -> dict[str, Any]:
        """Return the source of each validation set. A single one has no name, and may lie in `data.train`."""
        valid = self.valid
        if isinstance(valid, dict):
            return {name: self._source("data.valid", files) for name, files in valid.items()}
        if valid is None and self.source == "files":
            valid = list(filter(has_validation_split, _listed(self.train))) or None
        return {} if valid is None else {"": self._source("data.valid", valid)}

    def _training_source(self) -> Source | None:
        if not self.weights:
            return self._source("data.train", self.train)
        parts, owners = dict[str, Any](), dict[object, str]()
        for entry in _listed(self.train):
            parts[entry] = self._source("data.train", entry)
            for path in parts[entry].files:
                if path.resolve() in owners:
                    raise UserError(
                        f"{path} is in two entries of data.train, {owners[path.resolve()]} and {entry}, "
                        "so it has two of data.weights."
                    )
                owners[path.resolve()] = entry
        return Sources(parts)

    def records(self, skips_plain_files: bool = False) -> tuple[Records | None, dict[str, Records]]:
        """Return those of the training data, and those of each validation set."""
        if self.source == "pydoc":
            raise UserError("data=pydoc has no prompts. Name some, with data=files or data=hub.")
        prompt = self.prompt_field or "prompt"
        named = self.model_copy(
            update={"prompt_field": prompt, "response_field": self.response_field or _listed(prompt)[0]}
        )

        def read(source: Any) -> Records:
            if skips_plain_files and isinstance(source, FileSource):
                source.files = {path: x for path, x in source.files.items() if file_format(path) in RECORDS}
            for records, where in source.tables():
                for number, record in records:
                    yield from ((f"{where} {number}", each) for each in source.fields.unwrap(record))

        train = named._source("data.train", self.train)
        sets = {name: read(source) for name, source in named._held_out().items()}
        return None if train is None else read(train), sets

    def corpus(self) -> Corpus:
        train, sets = self._training_source(), self._held_out()
        valid = (
            Sources({f"data.valid.{name}": sets[name] for name in sets}) if self.named_sets else sets.get("")
        )
        if self.source == "pydoc":
            train = PydocSource()
        elif train is None and valid is None:
            raise UserError(f"data={self.name} needs data.train or data.valid.")
        return Corpus(train, valid, self.cache_dir, self.valid_fraction, self.keep_overlap, self.check_ids)

    def _source(self, key: str, value: str | list[str] | None) -> Source | None:
        fields = Fields(
            self.text_field or "text", self.prompt_field, self.response_field, self.text_field is None
        )
        if value is None:
            return None
        if self.source == "pydoc":
            raise UserError(f"{key} is set, but data=pydoc is built in. Add data=files.")
        if self.source == "files":
            return FileSource(key, _listed(value), fields, self.split_on, self.encoding, self.marker)
        if self.path is None:
            raise UserError("data=hub needs data.path: a data set's Hub id, or a folder.")
        if self.cleanup not in CLEANUPS:
            raise not_one_of("data.cleanup", self.cleanup, CLEANUPS)
        return HubSource(
            self.path, str(value), fields, self.subset, self.revision, self.cleanup, self.streaming
        )
