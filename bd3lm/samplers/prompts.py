"""Prompts as users give them: in a file, or to `generate`."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bd3lm.data import conversations, values
from bd3lm.data.chat import Messages
from bd3lm.data.documents import Conversation, field_key
from bd3lm.data.fields import Fields
from bd3lm.data.files import FileSource
from bd3lm.data.folders import PLAIN, RECORDS, file_format
from bd3lm.data.text_files import TextFile
from bd3lm.errors import UserError

log = logging.getLogger(__name__)

Prompt = str | Sequence[int] | Messages | Mapping[str, Any]
CHAT_ONLY = "which only a model trained on conversations gets"
_FIELDS = Fields("prompt")


class ParsedPrompt(NamedTuple):
    """`content` is text, ids or a conversation. `template` takes the place of `sampling.template`.

    `plain` takes the place of `content` for a model that has learned no conversations.
    """

    content: Any
    template: str | None = None
    plain: str | None = None


def _conversation(turns: list[Any], fields: Mapping[str, Any], where: str) -> Conversation:
    if (found := conversations.conversation(turns, fields, where).conversation) is None:
        raise UserError(f"{where}: a prompt's messages can hold text only.")
    return found


def _of_record(record: Mapping[str, Any], where: str, notes: Counter[str]) -> ParsedPrompt | None:
    """Return None if the record has no field that we know."""
    fields = values.present(record)
    template = values.text(fields.get("template"), where, "template")
    if template and "<gap" not in template and len(fields) > 1:
        template = ""
        notes["records have a template without a gap, which is not read"] += 1
    name = next(filter(fields.get, conversations.FIELDS), "prompt")
    if turns := conversations.turns_of(fields.get(name)):
        return ParsedPrompt(_conversation(turns, fields, where), template or None)
    if name != "prompt":
        raise UserError(
            f"{where}: the field {name} must be a list of messages, each with a role and a content."
        )
    if "prompt" in fields or not fields.keys() - {"template"}:
        text = values.text(fields.get("prompt"), where, "prompt")
        notes.update(
            f"records have a field {key} that is not read" for key in filter(fields.get, conversations.INPUTS)
        )
        turns = [{"role": "user", "content": text}]
    elif "instruction" in fields:
        text, turns = conversations.instruction(fields, where), conversations.alpaca_turns(fields, where)[:-1]
    else:
        return None
    for key in filter(fields.get, (*conversations.SYSTEM, "history", "tools")):
        notes[f"records have a field {key}, {CHAT_ONLY}"] += 1
    return ParsedPrompt(_conversation(turns, fields, where) if text else "", template or None, text)


def parse_prompt(prompt: Any) -> ParsedPrompt:
    """Take text, ids, a list of messages, or a record as a prompts file has them."""
    if isinstance(prompt, ParsedPrompt):
        return prompt
    if isinstance(prompt, Mapping):
        if (found := _of_record(prompt, "A prompt", Counter())) is None:
            raise UserError(
                "A prompt that is a record needs prompt, messages or template. A conversation is a list."
            )
        return found
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return ParsedPrompt(_conversation(list(prompt), {}, "A prompt"))
    return ParsedPrompt(prompt)


def read_prompts(path: str, encoding: str | None = None) -> list[ParsedPrompt]:
    """Read a prompt from each line of a `.txt` file that is not blank, or each record of another file."""
    source = FileSource("sampling.prompts_file", [path], _FIELDS, "file", encoding)
    parsed, notes = list[ParsedPrompt](), Counter[str]()
    for file in source.files:
        if file_format(file) == PLAIN[0]:
            parsed += prompts_of_lines(file, encoding)
        elif file_format(file) in RECORDS:
            parsed += prompts_of_records(*source.records(file), notes)
        elif file_format(file) == ".bin":
            raise UserError(f"sampling.prompts_file: {file} holds token ids, not prompts.")
        else:
            parsed += [ParsedPrompt(document.text) for document in source.read(file)]
    for note, count in notes.items():
        log.warning("sampling.prompts_file: %d %s.", count, note)
    if not parsed:
        raise UserError(f"sampling.prompts_file: {path} holds no prompt.")
    return parsed


def prompts_of_lines(file: Path, encoding: str | None) -> list[ParsedPrompt]:
    lines = [line.removesuffix("\n") for line in TextFile(file, encoding).lines()]
    if blank := sum(not line.strip() for line in lines):
        log.info("%s: skipped %d blank lines.", file, blank)
    return [ParsedPrompt(line) for line in lines if line.strip()]


def prompts_of_records(
    records: Iterable[tuple[int, Any]], source: str, notes: Counter[str]
) -> list[ParsedPrompt]:
    """`source` and a record's number tell where it stands. `notes` counts what is left out."""
    parsed, column = [], None
    for number, outer in records:
        where = f"{source} {number}"
        for item in _FIELDS.unwrap(outer):
            record = item if isinstance(item, Mapping) else {"prompt": item}
            if (found := _of_record(record, where, notes)) is None:
                rest = {key: value for key, value in record.items() if field_key(key) != "template"}
                column = _FIELDS.column(rest, where, column)
                found = _of_record({**record, "prompt": values.get(rest, column, where) or ""}, where, notes)
            assert found is not None
            content = found.content
            if isinstance(content, Conversation) and content.messages[-1]["role"] == "assistant":
                found = found._replace(content=content._replace(messages=content.messages[:-1]))
                notes["conversations end in an answer, which is left out"] += 1
            parsed.append(found)
    return parsed
