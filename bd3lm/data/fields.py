"""Which fields of a record make a document."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bd3lm.data import decoding
from bd3lm.data.store import Document
from bd3lm.data.tables import column_key
from bd3lm.errors import UserError

log = logging.getLogger(__name__)

_LABELS = {"id", "_id", "uuid", "url", "date", "timestamp", "split", ""}


@dataclass(frozen=True)
class Fields:
    """Column names, matched in any letter case. Without `text`, `messages` or a lone column serves."""

    text: str = "text"
    prompt: str | None = None
    response: str | None = None

    def __post_init__(self) -> None:
        if (self.prompt is None) != (self.response is None):
            raise UserError("data.prompt_field and data.response_field must be set together.")

    @property
    def names(self) -> set[str]:
        return {column_key(n) for n in ([self.text] if self.prompt is None else [self.prompt, self.response])}

    def documents(self, records: Iterable[tuple[int, Any]], source: str) -> Iterator[Document]:
        """`source` and a record's number together tell the user where it stands."""
        column = None
        for number, outer in records:
            where = f"{source} {number}"
            for record in self._unwrap(outer):
                if isinstance(record, str) and self.prompt is None:
                    yield Document(_text(record, where, self.text))
                elif not isinstance(record, Mapping):
                    raise UserError(f"{where}: expected an object with fields, not {_kind(record)}.")
                elif self.prompt is not None and self.response is not None:
                    prompt, response = (
                        _text(_get(record, name, where), where, name) for name in (self.prompt, self.response)
                    )
                    yield Document(response, prompt)
                else:
                    column = column or self._choose(record, where)
                    value = _get(record, column, where)
                    if isinstance(value, list) and (not value or isinstance(value[0], Mapping)):
                        yield Document(messages=[_message(turn, where) for turn in value])
                    else:
                        yield Document(_text(value, where, column))

    def _unwrap(self, record: Any) -> list[Any]:
        """The items of `{"data": [...]}`; any other record alone."""
        if isinstance(record, Mapping) and not (self.names | {"messages"}) & set(map(column_key, record)):
            lists = [value for value in record.values() if isinstance(value, list) and value]
            if len(lists) == 1:
                first = lists[0][0]
                if isinstance(first, Mapping) and self.names & set(map(column_key, first)):
                    return lists[0]
                if len(record) == 1 and not (isinstance(first, Mapping) and "role" in first):
                    return lists[0]
        return [record]

    def _choose(self, record: Mapping[str, Any], where: str) -> str:
        keys = set(map(column_key, record))
        if column_key(self.text) in keys or self.text not in ("text", "prompt"):
            return self.text
        if "messages" in keys and self.text == "text":
            return "messages"
        texts = [
            name
            for name, value in record.items()
            if isinstance(value, str) and column_key(name) not in _LABELS and not _is_number(value)
        ]
        if len(texts) != 1 or any(_rivals(value, record[texts[0]]) for value in record.values()):
            remedy = "Choose with data.text_field" if self.text == "text" else "Name one so"
            raise UserError(f"{where}: no field is named {self.text} among {_listed(record)}. {remedy}.")
        log.info("%s: reading the only text field, %r.", where, texts[0])
        return texts[0]


def _rivals(value: object, text: str) -> bool:
    """Whether `value` may be the record's real content, and `text` only its label."""
    if value is None:
        return len(text.split()) < 2
    return isinstance(value, list | dict) and len(str(value)) > len(text) and "'" in str(value)


def _is_number(text: str) -> bool:
    return bool(text.strip()) and not text.strip("0123456789+-.,:/% ")


def _listed(record: Mapping[str, Any]) -> str:
    return ", ".join(repr(name[:40]) for name in list(record)[:12]) or "none"


def _kind(value: object) -> str:
    names: dict[type, str] = {list: "a list", dict: "an object", str: "text"}
    return names.get(type(value), repr(value)[:40])


def _get(record: Mapping[str, Any], name: str, where: str) -> Any:
    if name in record:
        return record[name]
    matches = [value for key, value in record.items() if column_key(key) == column_key(name)]
    if len(matches) != 1:
        raise UserError(f"{where}: expected one field named {name} among {_listed(record)}.")
    return matches[0]


def _text(value: object, where: str, name: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        advice = ' Save one record a document (in pandas, orient="records").' * isinstance(value, list | dict)
        raise UserError(f"{where}: the field {name} must be text, not {_kind(value)}.{advice}")
    if len(value) > decoding.MAX_DOCUMENT_CHARS:
        raise decoding.too_long(where)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UserError(f"{where}: the field {name} holds half of a surrogate pair.") from None
    return value.replace("\r\n", "\n")


def _message(turn: object, where: str) -> dict[str, str]:
    if not isinstance(turn, Mapping):
        raise UserError(f"{where}: a message must have a role and a content.")
    role, content = (_text(_get(turn, key, where), where, key) for key in ("role", "content"))
    return {"role": column_key(role), "content": content}
