"""One request while it is being decoded: its tokens, its context window, and whether it has ended."""

from collections import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bd3lm.data.statistics import is_degenerate
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.models.config import ModelConfig

if TYPE_CHECKING:
    from bd3lm.samplers.requests import LogitsProcessor, Request

_SAMPLING = 3  # Part of the seed, so that each use of randomness has its own generator.


@dataclass(eq=False)
class Sequence:
    """The state of a sample between blocks.

    Attributes:
        index: the request's id in its engine.
        seed, sample_number: they decide its random numbers, whatever else is in the batch.
        tokens: the whole sequence, with MASK in the gaps that are still open.
        n_final: the length of the prefix of `tokens` that has no mask left.
        offset: where in `tokens` the model's context window begins.
        block_start, block_size: where in `tokens` the current block begins, and its length.
        n_committed: how many tokens of the window the denoiser has been given.
        nfe: the forward passes that it has taken part in.
        accepted: how many drafts were accepted in each round of speculation.
        drafts: what a speculative rule has guessed of the next tokens.
    """

    index: int
    request: "Request"
    seed: int
    sample_number: int = 0
    tokens: list[int] = field(default_factory=list)
    n_final: int = 0
    offset: int = 0
    block_start: int = 0
    block_size: int = 0
    n_committed: int = 0
    attempts: int = 0
    nfe: int = 0
    is_degenerate: bool = False
    stop_reason: str | None = None
    processors: abc.Sequence["LogitsProcessor"] = ()
    accepted: list[int] = field(default_factory=list)
    drafts: Any = None

    def start_attempt(self) -> None:
        request = self.request
        self.attempts += 1
        self.tokens, self.n_final = [*request.prefix, *request.template], len(request.prefix)
        self.offset, self.n_committed, self.accepted = 0, 0, []
        self.is_degenerate, self.drafts, self.processors = False, None, request.processors
        if request.constraint is not None:
            context = request.context(self.tokens, self.n_final)
            self.processors = [*self.processors, request.constraint.processor(self.n_final, context)]

    @property
    def continuation(self) -> list[int]:
        return self.tokens[len(self.request.prefix) : self.n_final]

    def block_rng(self) -> np.random.Generator:
        """Return the random numbers of the current block."""
        return np.random.default_rng([self.seed, _SAMPLING, self.sample_number, self.attempts, self.n_final])

    def open_block(self, config: ModelConfig, size: int, stride: int, width: int) -> list[int]:
        """Find the block of the next mask, and return `width` tokens from its start, padded with MASK.

        `width` exceeds the block's `size` only under a causal rule. If the block would end past the model's
        context, the context window moves on by `stride`, and is encoded again.
        """
        self._advance_to_next_mask(config.mask_id)
        grid_offset = config.block_offset(len(self.request.prefix))

        def start_in_context() -> int:
            return (self.n_final - self.offset + grid_offset) // size * size - grid_offset

        while start_in_context() + size > config.length:
            self.offset += stride
            self.n_committed = 0
        self.block_start, self.block_size = self.offset + start_in_context(), size
        block = self.tokens[self.block_start : self.block_start + width]
        block += [config.mask_id] * (width - len(block))
        if config.variable_length_block:  # What lies past this request's end is padding, which no token sees.
            end = self.request.length - self.block_start
            block[end:] = [config.pad_token] * len(block[end:])
        return block

    def take_uncommitted(self) -> list[int]:
        """Return the tokens before the block that the denoiser has not been given yet."""
        first, self.n_committed = self.offset + self.n_committed, self.block_start - self.offset
        return self.tokens[first : self.block_start]

    def close_block(self, block: list[int], mask_id: int, tokenizer: Tokenizer) -> None:
        """Take in the finished block, and then end the sample, start it again, or leave it to go on."""
        first_new = self.n_final
        self.tokens[self.block_start : self.block_start + len(block)] = block
        del self.tokens[self.request.length :]
        self._advance_to_next_mask(mask_id)
        self._check_stops(first_new, tokenizer)
        if self.stop_reason is None:
            self._check_entropy()
        if self.stop_reason is None and self.n_final == self.request.length:
            is_closed = self.request.template and self.request.template[-1] == tokenizer.eos_id
            self.stop_reason = "low_entropy" if self.is_degenerate else "eos" if is_closed else "length"

    def _advance_to_next_mask(self, mask_id: int) -> None:
        while self.n_final < len(self.tokens) and self.tokens[self.n_final] != mask_id:
            self.n_final += 1

    def _check_stops(self, first_new: int, tokenizer: Tokenizer) -> None:
        """End at the first stop token or stop string among the tokens from `first_new` on."""
        request, stops, end = self.request, self.request.stops, self.n_final
        if stops.var_length:
            end = next((at for at in range(first_new, end) if self.tokens[at] in stops.token_ids), end)
        if end < self.n_final:
            self.n_final, self.stop_reason = end + 1, "eos"
        if not stops.strings:
            return
        # A string cannot span more tokens than it has bytes.
        start = max(first_new - max(len(stop.encode()) for stop in stops.strings), len(request.prefix))

        def has_string(upto: int) -> bool:
            text = tokenizer.decode_after(request.context(self.tokens, start), self.tokens[start:upto])
            return any(stop in text for stop in stops.strings)

        if has_string(end):
            self.n_final = next(upto for upto in range(first_new + 1, end + 1) if has_string(upto))
            self.stop_reason = "stop"

    def _check_entropy(self) -> None:
        stops = self.request.stops
        if not stops.entropy_threshold or self.n_final - len(self.request.prefix) <= stops.entropy_window:
            return
        window = self.tokens[self.n_final - stops.entropy_window : self.n_final]
        if is_degenerate(window, stops.entropy_threshold, stops.catches_loops):
            if stops.var_length:
                self.n_final, self.stop_reason = self.n_final - stops.entropy_window, "low_entropy"
            elif self.attempts < stops.max_attempts:
                self.start_attempt()
            else:
                self.is_degenerate = True


def padded(rows: abc.Sequence[abc.Sequence[int]], value: int = 0) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
