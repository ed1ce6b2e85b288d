"""Turns the engine's events into samples, a stream of text, or frames of tokens."""

from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bd3lm.data.tokenizer import Tokenizer, common_prefix_length
from bd3lm.samplers.block import Block
from bd3lm.samplers.sequence import Sequence


@dataclass(frozen=True)
class Sample:
    """`text` and `token_ids` are the continuation only. A closing EOS is in `token_ids` alone.

    Attributes:
        stop_reason: `length`, `eos`, `stop` or `low_entropy`. A stop string is in `token_ids` alone too.
        nfe: the forward passes that the sample took part in, prefill and failed attempts included.
        accepted: under speculation, how many drafts were accepted in each round that checked some.
    """

    prompt: str
    text: str
    token_ids: list[int]
    stop_reason: str
    nfe: int
    attempts: int
    accepted: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class TextUpdate:
    """Sample number `index` loses the `withdrawn` end of its text, then gains `text`.

    Its last update carries the finished `sample`.
    """

    index: int
    text: str
    withdrawn: str = ""
    sample: Sample | None = None


def to_sample(sequence: Sequence, tokenizer: Tokenizer) -> Sample:
    assert sequence.stop_reason is not None
    ids = sequence.continuation
    context = sequence.request.context(sequence.tokens, len(sequence.request.prefix))
    text = tokenizer.decode_after(context, ids[:-1] if sequence.stop_reason == "eos" else ids)
    if sequence.stop_reason == "stop":
        text = text[
            : min((text.index(stop) for stop in sequence.request.stops.strings if stop in text), default=None)
        ]
    counts = sequence.nfe, sequence.attempts, sequence.accepted
    return Sample(sequence.request.prompt, text, ids, sequence.stop_reason, *counts)


@dataclass
class _Shown:
    attempts: int
    n_final: int
    parts: list[str] = field(default_factory=list)


class TextStream:
    """Turns finished blocks into updates. Part of a character or of a stop string is held back."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._shown: dict[int, _Shown] = {}

    def forget(self, index: int) -> None:
        self._shown.pop(index, None)

    def update(self, sequence: Sequence) -> TextUpdate:
        prefix = len(sequence.request.prefix)
        shown = self._shown.setdefault(sequence.index, _Shown(1, prefix))
        if sequence.stop_reason is not None:
            sample = to_sample(sequence, self.tokenizer)
            before = "".join(self._shown.pop(sequence.index).parts)
            same = common_prefix_length(before, sample.text)
            return TextUpdate(sequence.index, sample.text[same:], before[same:], sample)
        if sequence.attempts != shown.attempts:
            self._shown[sequence.index] = _Shown(sequence.attempts, prefix)
            return TextUpdate(sequence.index, "", "".join(shown.parts))
        context = sequence.request.context(sequence.tokens, shown.n_final)
        text = self.tokenizer.decode_after(context, sequence.tokens[shown.n_final : sequence.n_final])
        starts = (stop[:size] for stop in sequence.request.stops.strings for size in range(1, len(stop)))
        # Bytes that never become a character must not hold the text back for ever.
        is_partial = text.endswith("\ufffd") and sequence.n_final - shown.n_final < 64
        if is_partial or text.endswith(tuple(starts)):
            return TextUpdate(sequence.index, "")
        shown.n_final = sequence.n_final
        shown.parts.append(text)
        return TextUpdate(sequence.index, text)


def frames(
    events: Iterable[Block | Sequence], sequences: abc.Sequence[Sequence], mask_id: int, eos_id: int
) -> Iterator[Tensor]:
    """Yield (samples, length) after each pass, with MASK for tokens to come and EOS after a sample's end."""
    canvas = torch.full((len(sequences), max(sequence.request.length for sequence in sequences)), eos_id)

    def paint(sequence: Sequence, tokens: abc.Sequence[int]) -> None:
        canvas[sequence.index, : sequence.request.length] = eos_id if sequence.stop_reason else mask_id
        canvas[sequence.index, : len(tokens)] = torch.tensor(tokens, dtype=torch.long)

    for sequence in sequences:
        paint(sequence, [*sequence.request.prefix, *sequence.request.template])
    started = False
    for event in events:
        if isinstance(event, Sequence):
            paint(event, event.tokens[: event.n_final] if event.stop_reason else event.tokens)
            continue
        # A frame waits for the next reveal, so that it shows the stops that followed its own.
        if started:
            yield canvas.clone()
        started = True
        for sequence, tokens in zip(event.sequences, event.tokens.cpu(), strict=True):
            room = canvas[sequence.index, sequence.block_start : sequence.request.length][: len(tokens)]
            room.copy_(tokens[: len(room)])
    yield canvas
