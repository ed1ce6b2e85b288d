"""JSON Lines and JSON as a stream of records.

`json.load` would hold a whole array in memory. ijson rejects NaN, and garbles lone surrogates.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from bd3lm.data import text_files
from bd3lm.data.text_files import TextFile, too_long
from bd3lm.errors import UserError

MAX_NESTING = 200
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_MESSAGES = re.compile(r'\[ ?\{"(role|from)": ?"(system|user|human)"')
_SPACE = re.compile(r"\s*")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs) and any(record[key] != value for key, value in pairs):
        raise ValueError("an object holds one key twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    depth = 0
    for bracket in re.finditer(r"[][{}]", _STRING.sub("", text)):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MAX_NESTING:
            return True
    return False


class _Scanner:
    """Parses one value at a time, holding little more of the file than that value."""

    def __init__(self, file: TextFile) -> None:
        self.path, self._chunks = file.path, file.chunks()
        self._text, self._at = "", 0
        self.line = 1

    def _read(self, at_least: int) -> bool:
        parts = [self._text[self._at :]]
        for chunk in self._chunks:
            parts.append(chunk)
            at_least -= len(chunk)
            if at_least <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def skip(self, size: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + size)
        self._at += size

    def peek(self) -> str:
        """Return the next character that is not white space; nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self.skip(len(space[0]) if space else 0)
            if self._at < len(self._text) or not self._read(2**16):
                return self._text[self._at : self._at + 1]

    def starts(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self._at) is not None

    def fail(self, problem: str, line: int | None = None) -> UserError:
        return UserError(f"{self.path}, line {line or self.line}: {problem}.")

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if _too_deep(self._text[self._at : end]):
                    raise RecursionError
            except RecursionError:
                raise self.fail(f"JSON nested deeper than the limit of {MAX_NESTING}") from None
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can mend only an error in the last line held.
                held = len(self._text) - self._at
                if "\n" not in self._text[error.pos :] and "control character" not in error.msg:
                    if held > text_files.MAX_DOCUMENT_CHARS:
                        raise too_long(f"{self.path}, line {self.line}") from None
                    if self._read(min(held, text_files.MAX_DOCUMENT_CHARS - held + 1)):
                        continue
                    line = self.line
                else:
                    line = self.line + self._text.count("\n", self._at, error.pos)
                start = "" if line == self.line else f", in the record that starts at line {self.line}"
                raise self.fail(f"not valid JSON ({error.msg.removesuffix(' at')}{start})", line) from None
            except ValueError as error:
                raise self.fail(str(error)) from None
            self.skip(end - self._at)
            return value


def json_records(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yield (line, record) for values that follow each other, or for the items of one top-level array."""
    scanner = _Scanner(file)
    # A line of JSON Lines may be a list of messages.
    if scanner.peek() != "[" or scanner.starts(_MESSAGES):
        while scanner.peek():
            yield scanner.line, scanner.value()
        return
    scanner.skip(1)
    while scanner.peek() != "]":
        yield scanner.line, scanner.value()
        if scanner.peek() == ",":
            scanner.skip(1)
        elif scanner.peek() != "]":
            raise scanner.fail("not valid JSON (the array needs a comma or a closing bracket)")
    scanner.skip(1)
    if scanner.peek():
        raise scanner.fail("more follows the top-level array; a line must be an object or a string")
