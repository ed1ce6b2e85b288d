"""Reads a drafter's data, and tells the records that have an answer from those that are only a prompt."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bd3lm.data import conversations, values
from bd3lm.data.documents import Conversation, Document, field_key
from bd3lm.data.fields import Fields, is_text
from bd3lm.data.files import FileSource
from bd3lm.data.folders import PLAIN, RECORDS, file_format
from bd3lm.data.sources import DataSettings
from bd3lm.errors import UserError
from bd3lm.samplers.prompts import ParsedPrompt, prompts_of_lines, prompts_of_records

# `text` is the one of `samples.jsonl`. An `answer` is usually a short result for a reward, and is not taken.
_RESPONSES = "completion", "response", "output", "text"


def read_items(
    source: Any, data: DataSettings, chat: bool, notes: Counter[str]
) -> Iterator[Document | ParsedPrompt]:
    """Yield a `ParsedPrompt` for what the target must answer, and a `Document` for all else."""
    if not isinstance(source, FileSource):
        for records, where in source.tables():
            yield from _of_table(records, where, source.fields, data, chat, notes)
        return
    for path in source.files:
        if file_format(path) in RECORDS:
            yield from _of_table(*source.records(path), source.fields, data, chat, notes)
        elif file_format(path) == PLAIN[0] and data.split_on == "auto":
            yield from prompts_of_lines(path, data.encoding)
        else:
            yield from source.read(path)


def answered(prompt: ParsedPrompt, answer: str, chat: bool) -> Document:
    """Join a prompt and its answer."""
    content = prompt.content if chat or prompt.plain is None else prompt.plain
    if isinstance(content, str) and not chat:
        return Document(answer, content)
    if isinstance(content, str):
        content = Conversation([{"role": "user", "content": content}], (), {})
    messages = [*content.messages, {"role": "assistant", "content": answer}]
    return Document(conversation=Conversation(messages, [len(content.messages)], content.options))


def _of_table(
    records: Iterable[tuple[int, Any]],
    where: str,
    fields: Fields,
    data: DataSettings,
    chat: bool,
    notes: Counter[str],
) -> Iterator[Document | ParsedPrompt]:
    items = (
        (number, *_split(record, f"{where} {number}", data))
        for number, outer in records
        for record in fields.unwrap(outer)
    )
    for is_document, group in itertools.groupby(items, lambda item: item[2] is None):
        if is_document:
            yield from Fields(fields.text).documents((item[:2] for item in group), where)
            continue
        numbers, asked, answers = zip(*group, strict=True)
        prompts = prompts_of_records(zip(numbers, asked, strict=True), where, notes)
        for prompt, answer in zip(prompts, answers, strict=True):
            yield answered(prompt, answer, chat) if answer.strip() else prompt._replace(template=None)


def _split(record: Any, where: str, data: DataSettings) -> tuple[Any, str | None]:
    """Return the record, and its answer. That is "" if it has none, and None if it is a whole document."""
    if not isinstance(record, Mapping):
        record = {"messages": record} if isinstance(record, list) else {"prompt": record}
    fields = values.present(record)
    if data.prompt_field or data.response_field:
        names = Fields(prompt=data.prompt_field or "prompt", response="").prompt_names(record)
        parts = [values.get(record, name, where) for name in names]
        prompt = conversations.turns_of(parts[0]) or "\n\n".join(
            filter(None, (values.text(part, where, name) for part, name in zip(parts, names, strict=True)))
        )
        answer = values.get(record, data.response_field, where) if data.response_field else None
        if not data.response_field:
            answer = values.first_of(
                fields, *(name for name in _RESPONSES if name not in map(field_key, names))
            )
        record = {key: fields[key] for key in (*conversations.SYSTEM, "tools") if key in fields}
        record["prompt"] = prompt
    elif turns := conversations.turns_of(values.first_of(fields, *conversations.FIELDS)):
        said = conversations.conversation(turns, {}, where).conversation
        if said is None:  # It will be skipped, with the reason.
            return record, None
        last = said.messages[-1]
        is_answered = last["role"] == "assistant" and (last["content"].strip() or "tool_calls" in last)
        return record, None if is_answered else ""
    elif fields.keys() & {"prompt", "instruction"}:
        answer = next(filter(None, map(fields.get, _RESPONSES)), None)
    elif "input_ids" in fields or field_key(data.text_field or "text") in map(field_key, record):
        return record, None
    elif len(texts := [name for name, value in fields.items() if is_text(name, value)]) > 1:
        raise UserError(
            f"{where}: any of {', '.join(map(repr, texts[:6]))} could be the prompt. Choose with "
            "data.prompt_field, and with data.response_field if the records have answers to use."
        )
    else:
        return record, ""
    if turns := conversations.turns_of(answer):
        said = conversations.conversation(turns, {}, where).conversation
        answer = said.messages[-1]["content"] if said else ""
    return record, values.text(answer, where, "response")
