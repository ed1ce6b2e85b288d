"""Which prompts reinforcement learning validates on: none that the model has trained on."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bd3lm.data import conversations
from bd3lm.data.documents import content_hash, field_key
from bd3lm.data.fields import Fields
from bd3lm.data.passages import answers, prompt_hash
from bd3lm.data.record import TrainingRecord, among
from bd3lm.data.sources import DataSettings
from bd3lm.data.splits import AllTrainedOn, hold_out
from bd3lm.errors import UserError


class Hashes(NamedTuple):
    """Those under which a `TrainingRecord` may know one record of the data.

    Attributes:
        documents: of what supervised training makes of it, with this job's fields and with the default ones.
        fields: of each of its other texts, which an earlier run may have taken as the prompt or the document.
        order: the one that decides whether it is held out. It is the one that `mode=train` would go by.
    """

    prompt: int
    documents: tuple[int, ...]
    fields: tuple[int, ...]
    order: int

    @classmethod
    def of(cls, prompt: Any, record: Mapping[str, Any], data: DataSettings, where: str) -> "Hashes":
        asked = prompt
        if not isinstance(prompt, str):
            said = conversations.conversation(prompt, {}, where).conversation
            asked = said.messages if said else ""
        prompt_field = (data.prompt_field or "prompt") if data.response_field else None
        own = Fields(data.text_field or "text", prompt_field, data.response_field, data.text_field is None)
        as_asked, as_usual = _document_hashes(own, record), _document_hashes(Fields(), record)
        others = (
            value for name, value in record.items() if field_key(name) != field_key(data.response_field)
        )
        fields = tuple(prompt_hash(value) for value in others if isinstance(value, str) and value.strip())
        order = as_asked[0] if as_asked else content_hash(repr(prompt).encode())
        return cls(prompt_hash(asked), as_asked + as_usual, fields, order)


def _document_hashes(fields: Fields, record: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the hash of the document, and then that of its text in any shape."""
    with contextlib.suppress(UserError):  # Supervised training could not read it so.
        if (document := fields.known(record, "")) and any(document.texts()):
            return document.hash(), *list(answers(document))[-1:]
    return ()


def seen_by(record: TrainingRecord, problems: Sequence[Hashes]) -> np.ndarray:
    """Mark the problems that the model has trained on, as a prompt or as a document."""
    groups = [(each.prompt, *each.documents, *each.fields) for each in problems]
    hashes = np.array([value for group in groups for value in group], np.uint64)
    owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return np.bincount(owners, among(hashes, record.prompts) | among(hashes, record.texts), len(groups)) > 0


def after_training(record: TrainingRecord, problems: Sequence[Hashes]) -> TrainingRecord:
    documents = [document for each in problems for document in each.documents]
    return record.with_rewarded([each.prompt for each in problems], documents)


def held_out(problems: Sequence[Hashes], share: float, record: TrainingRecord) -> np.ndarray:
    """Mark the problems to validate on. A prompt that would have a record on each side is trained on."""
    seen = seen_by(record, problems)
    if len(seen) and seen.all():
        raise AllTrainedOn
    prompts, order = (
        np.array([getattr(x, name) for x in problems], np.uint64) for name in ("prompt", "order")
    )
    # An earlier run may have split by other fields. A complete record tells what it held out all the same.
    held = hold_out(order, share, ~seen, top_up=record.complete)
    return ~np.isin(prompts, prompts[~held])
