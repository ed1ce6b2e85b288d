"""What a source gives: text, a pair, a conversation or token ids; and what it is encoded to."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

EMPTY = "documents were skipped, as they have no text or no response"
USUAL = -1


class Conversation(NamedTuple):
    """In the form that transformers' chat templates take.

    Attributes:
        learned: the numbers of the assistant's turns that are scored.
        options: further variables of the template, `tools` among them.
    """

    messages: Sequence[dict[str, Any]]
    learned: Sequence[int]
    options: dict[str, Any]


class Ids(NamedTuple):
    """Tokens, in chunks: a `stream` of documents that are parted by EOS, or else one document.

    Attributes:
        scored: the start and the end of each run of the one document's tokens that is scored.
        vocabulary: the text of each id, if the file comes with that.
    """

    chunks: Iterator[np.ndarray]
    where: str
    scored: Sequence[Sequence[int]] = ()
    stream: bool = False
    vocabulary: Mapping[int, str] | None = None


class Document(NamedTuple):
    """Plain `text`; or a response, as `text`, to a `prompt`; or a `conversation`; or `ids`.

    Attributes:
        notes: what was dropped or changed on the way, each as the plural that follows a count in a warning.
            A document with notes and no content has been skipped for those reasons.
        shared_hash: for the branches of one conversation tree, which are held out together.
        encoded: its ids, if a model has written it and they are known.
    """

    text: str = ""
    prompt: str | None = None
    conversation: Conversation | None = None
    ids: Ids | None = None
    notes: Sequence[str] = ()
    shared_hash: int | None = None
    encoded: "Part | None" = None

    def texts(self) -> list[str]:
        if self.conversation is None:
            return [self.text] if self.prompt is None else [self.prompt, self.text]
        messages = self.conversation.messages
        extras = (
            turn[key] for turn in messages for key in ("reasoning_content", "tool_calls") if key in turn
        )
        return [turn["content"] for turn in messages] + [
            x if isinstance(x, str) else json.dumps(x) for x in extras
        ]

    def hash(self) -> int:
        return self.shared_hash or content_hash("\0".join(self.texts()).encode())


class Part(NamedTuple):
    """An example, or a piece of a long one. Its last piece has the document's `hash`.

    Attributes:
        prompt: how many of the ids are not scored.
        size: the UTF-8 bytes that the others stand for.
        first, last: the ids that take the places of BOS and EOS, unless they are `USUAL`.
        prompt_hash: of the prompt's text, and 0 if there is no prompt.
    """

    ids: Sequence[int] | np.ndarray
    prompt: int
    size: int
    hash: int | None
    first: int = USUAL
    last: int = USUAL
    prompt_hash: int = 0


def content_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def field_key(name: object) -> str:
    return str(name).strip().casefold()
