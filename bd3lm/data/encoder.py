"""Documents into the token ids of examples, a batch at a time, with a count of all that is lost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bd3lm.data.chat import Chat
from bd3lm.data.documents import EMPTY, USUAL, Conversation, Document, Ids, Part
from bd3lm.data.passages import PassageTable, prompt_hash
from bd3lm.data.token_ids import id_parts
from bd3lm.data.tokenizer import Tokenizer, common_prefix_length

_BATCH_CHARS = 2_000_000


class Text(NamedTuple):
    """To be encoded. For a turn of a conversation, `text` starts with `prompt`."""

    text: str
    prompt: str
    hash: int | None
    is_turn: bool = False
    continues: bool = False
    prompt_hash: int = 0


class Encoder:
    """Its attributes describe the documents that `batches` has read since `reset`.

    Attributes:
        notes: counts what was skipped or changed, and `lost` the characters that were dropped.
    """

    def __init__(self, tokenizer: Tokenizer, parse_special: bool = False) -> None:
        self.tokenizer = tokenizer
        self.parse_special = parse_special
        self.chat = Chat(tokenizer, parse_special)
        self.reset()

    def reset(self) -> None:
        self.notes: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.has_chat = self.has_ids = False
        self.passages = PassageTable()

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the ids that ask for the assistant's next turn, from the very first."""
        return self.parsed(self.rendered(conversation))

    def rendered(self, conversation: Conversation, leave_open: bool = False) -> str:
        return self.chat.prompt(conversation, leave_open)

    def parsed(self, text: str) -> list[int]:
        """Return the ids of a text that the template has written."""
        return self.tokenizer.parse([text])[0]

    def identity(self) -> list[object]:
        """Return JSON that changes whenever the ids may."""
        tokenizer = self.tokenizer
        return [
            tokenizer.fingerprint(),
            tokenizer.chat_templates,
            tokenizer.special_names(),
            self.parse_special,
        ]

    def batches(self, documents: Iterable[Document]) -> Iterator[list[Part]]:
        batch: list[Text | Part] = []
        size = 0
        for document in documents:
            for item in self.items(document):
                batch.append(item)
                size += 100 + (
                    len(item.text) + len(item.prompt) if isinstance(item, Text) else 4 * len(item.ids)
                )
                if size >= _BATCH_CHARS:
                    yield self._encoded(batch)
                    batch, size = [], 0
        yield self._encoded(batch)

    def items(self, document: Document) -> Iterable[Text | Part]:
        if document.notes:
            self.notes.update(document.notes)
        if document.encoded is not None:
            self.passages.add(document.hash(), document)
            return [document.encoded]
        if document.ids is not None:
            self.has_ids = True
            return self._ids(document.ids)
        if document.conversation is not None and document.conversation.learned:
            self.has_chat = True
            self.passages.add(document.hash(), document)
            return self.turns(document)
        if not document.text.strip():
            self.notes[EMPTY] += not document.notes
            return []
        self.passages.add(document.hash(), document)
        return self.texts(document)

    def _ids(self, source: Ids) -> Iterator[Part]:
        """Their passages are those of their text, so that a record knows a document in both forms."""
        decode = self.tokenizer.backend.decode
        for part in id_parts(source, self.tokenizer, self.notes):
            if part.hash is not None and not self.passages.is_full:
                ids = np.asarray(part.ids[:_BATCH_CHARS]).tolist()
                prompt = decode(ids[: part.prompt]) if part.prompt else None
                self.passages.add(part.hash, Document(decode(ids[part.prompt :]), prompt))
            yield part

    def turns(self, document: Document) -> Iterable[Text | Part]:
        assert document.conversation is not None
        conversation, key = document.conversation, document.hash()
        if conversation.messages[-1]["role"] != "assistant":
            self.notes["conversations lose the turns after their last answer"] += 1
        for text, prompt, number in self.chat.turns(conversation, self.notes):
            yield Text(text, prompt, key, True, prompt_hash=prompt_hash(conversation.messages[:number]))

    def texts(self, document: Document) -> Iterator[Text]:
        prompt, markers = document.prompt or "", self.tokenizer.markers
        if not self.parse_special and (marker := markers.search(document.text) or markers.search(prompt)):
            advice = "data.parse_special=true reads it as the token"
            self.notes[f"documents spell out {marker[0]}, which stays text; {advice}"] += 1
        *pieces, last = self.tokenizer.pieces(document.text)
        for number, piece in enumerate([*pieces, last]):
            key = document.hash() if number == len(pieces) else None
            first_prompt, asked = "" if number else prompt, prompt_hash(prompt) if prompt else 0
            yield Text(piece, first_prompt, key, continues=bool(first_prompt), prompt_hash=asked)

    def _encoded(self, batch: list[Text | Part]) -> list[Part]:
        """Texts of one kind go to the tokenizer together, which spreads them over all cores."""
        groups: dict[tuple[bool, bool], list[Text]] = {}
        for item in batch:
            if isinstance(item, Text):
                groups.setdefault((item.is_turn, item.continues), []).append(item)
        parts = {
            (is_turn, continues): self._turns(items) if is_turn else self._pairs(items, continues)
            for (is_turn, continues), items in groups.items()
        }
        return [
            next(parts[item.is_turn, item.continues]) if isinstance(item, Text) else item for item in batch
        ]

    def encode(self, texts: list[str], continues: bool = False) -> list[list[int]]:
        encode = self.tokenizer.parse if self.parse_special else self.tokenizer.encode_batch
        return encode(texts, continues)

    def _size(self, text: str, ids: Sequence[int]) -> int:
        """Return the bytes of `text` that its ids keep."""
        if not (lost := self.tokenizer.dropped(text, ids)):
            return len(text.encode())
        self.lost.update(lost)
        return len(text.encode()) - sum(len(character.encode()) * count for character, count in lost.items())

    def _pairs(self, items: list[Text], continues: bool) -> Iterator[Part]:
        """A prompt is encoded by itself, as it will be when sampling."""
        prompts = (
            self.encode([item.prompt for item in items])
            if any(item.prompt for item in items)
            else [[]] * len(items)
        )
        for item, prompt, ids in zip(
            items, prompts, self.encode([item.text for item in items], continues), strict=True
        ):
            self._size(item.prompt, prompt)
            size = self._size(item.text, ids)
            yield Part(prompt + ids, len(prompt), size, item.hash, prompt_hash=item.prompt_hash)

    def _turns(self, items: list[Text]) -> Iterator[Part]:
        """A token that spans the end of the prompt is the assistant's."""
        tokenizer = self.tokenizer
        prompts = tokenizer.parse([item.prompt for item in items])
        wholes = tokenizer.parse([item.text for item in items])
        for item, prompt, ids in zip(items, prompts, wholes, strict=True):
            given = len(prompt) if ids[: len(prompt)] == prompt else common_prefix_length(prompt, ids)
            first = ids[0] if given else USUAL
            last = ids[-1] if len(ids) > given and ids[-1] in tokenizer.special_ids else USUAL
            answer = tokenizer.unmarked(item.text[len(item.prompt) :])
            body = ids[bool(given) : len(ids) - (last != USUAL)]
            size = self._size(answer, ids[given:])
            yield Part(body, max(given - 1, 0), size, item.hash, first, last, item.prompt_hash)
