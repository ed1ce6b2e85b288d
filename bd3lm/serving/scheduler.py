"""The server's loop around `Engine.step`. Other threads hand it tickets, and hear what is written."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bd3lm.errors import RequestFailed, UserError
from bd3lm.model import Model
from bd3lm.samplers.block import Block
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.outputs import TextUpdate
from bd3lm.samplers.params import EngineSettings
from bd3lm.samplers.sequence import Sequence
from bd3lm.serving.groups import RequestGroup
from bd3lm.serving.metrics import Metrics
from bd3lm.serving.protocol import ApiError

log = logging.getLogger(__name__)

MAX_RULES = 4  # Each rule and threshold in use has an engine, with a KV cache of its own.


class Frame(NamedTuple):
    """What one pass changed: for each place after the prompt, its text, or None for a mask."""

    choice: int
    pieces: dict[int, str | None]


Event = tuple[int, TextUpdate] | Frame | ApiError


@dataclass(eq=False)
class Ticket:
    """A group under way. `notify` gets each choice's updates, the frames that it watches, or one error."""

    group: RequestGroup
    notify: Callable[[Event], object]
    arrival: float = field(default_factory=time.perf_counter)
    start: float = 0.0
    has_text: bool = False
    is_over: bool = False

    @functools.cached_property
    def engine_key(self) -> str:
        """Tickets with the same key share a batch."""
        return repr(self.group.settings)


@dataclass
class _Choice:
    ticket: Ticket
    number: int
    shown: dict[int, int] = field(default_factory=dict)


@dataclass
class _Batch:
    engine: Engine
    choices: dict[int, _Choice] = field(default_factory=dict)


class Scheduler:
    """`add`, `withdraw` and `stop` are for any thread. Only the one that calls `run` touches the model."""

    def __init__(self, model: Model, default: EngineSettings, max_queue: int, metrics: Metrics) -> None:
        self.model, self.metrics, self._default = model, metrics, repr(default)
        self._batches = {self._default: _Batch(Engine(model, default))}
        self._room = default.batch_size + max_queue
        self._inbox: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._tickets: set[Ticket] = set()
        self._lock, self._stops = threading.Lock(), False

    @property
    def engine(self) -> Engine:
        return self._batches[self._default].engine

    def add(self, ticket: Ticket) -> None:
        if ticket.group.size > self._room:
            raise ApiError(400, f"This server has room for at most {self._room} choices.", "n")
        with self._lock:
            if self._stops:
                raise ApiError(503, "The server is shutting down.")
            if sum(each.group.size for each in self._tickets) + ticket.group.size > self._room:
                raise ApiError(503, "The queue is full. Try again later.", code="queue_full")
            if (
                len({self._default, ticket.engine_key, *(each.engine_key for each in self._tickets)})
                > MAX_RULES
            ):
                raise ApiError(
                    503, f"{MAX_RULES} rules or thresholds are in use. Try again later.", code="queue_full"
                )
            self._tickets.add(ticket)
        self._inbox.put(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        """Give up a ticket's room. Its choices leave the batch before the next block."""
        with self._lock:
            ticket.is_over = True
            self._tickets.discard(ticket)

    def stop(self) -> None:
        self._stops = True
        self._inbox.put(None)

    def run(self) -> None:
        try:
            while not self._stops:
                self._take_tickets()
                for key, batch in list(self._batches.items()):
                    self._step(batch)
                    if not batch.choices and key != self._default:
                        del self._batches[key]
                self._count()
        finally:
            with self._lock:
                self._stops, left = True, list(self._tickets)
            for ticket in left:
                self._fail(ticket, ApiError(503, "The server is shutting down."))

    def _take_tickets(self) -> None:
        """Take all that have come. With nothing to do, wait for one."""
        waits = not any(batch.choices for batch in self._batches.values())
        while waits or not self._inbox.empty():
            ticket, waits = self._inbox.get(), False
            if ticket is None or ticket.is_over:
                continue
            group = ticket.group
            try:
                batch = self._batches.get(ticket.engine_key) or _Batch(Engine(self.model, group.settings))
            except Exception as error:  # Such as a lack of memory for one more cache.
                self._fail(
                    ticket, ApiError.of(error) if isinstance(error, UserError) else _model_failed(error)
                )
                continue
            self._batches[ticket.engine_key], ticket.start = batch, time.perf_counter()
            self.metrics.prompt_tokens.inc(sum(len(request.prefix) for request in group.requests))
            for number in range(group.size):
                index = batch.engine.submit(group.requests[number // group.n], group.seed, number)
                batch.choices[index] = _Choice(ticket, number)

    def _step(self, batch: _Batch) -> None:
        for index in [index for index, choice in batch.choices.items() if choice.ticket.is_over]:
            batch.engine.abort(index)
            del batch.choices[index]
        if not batch.choices:
            return
        try:
            updates = batch.engine.step(lambda block: self._show(batch, block))
        except RequestFailed as error:
            self._fail(batch.choices[error.request_id].ticket, ApiError.of(error))
        except Exception as error:  # Such as a lack of memory. The server goes on with those that wait.
            answer = _model_failed(error)
            failed = [each.index for each in batch.engine.running if each.index in batch.choices]
            for index in failed or batch.choices:
                self._fail(batch.choices[index].ticket, answer)
        else:
            for update in updates:
                self._deliver(batch, update)

    def _deliver(self, batch: _Batch, update: TextUpdate) -> None:
        choice = batch.choices[update.index]
        ticket = choice.ticket
        if not ticket.has_text:
            ticket.has_text = True
            self.metrics.first_token.observe(time.perf_counter() - ticket.arrival)
        if update.sample:
            del batch.choices[update.index]
            self.metrics.completion_tokens.inc(len(update.sample.token_ids))
            self.metrics.passes.inc(update.sample.nfe)
        if update.sample or ticket.group.streams:
            ticket.notify((choice.number, update))

    def _fail(self, ticket: Ticket, error: ApiError) -> None:
        if not ticket.is_over:
            self.withdraw(ticket)
            ticket.notify(error)

    def _show(self, batch: _Batch, block: Block) -> None:
        for row, sequence in enumerate(block.sequences):
            choice = batch.choices[sequence.index]
            if choice.ticket.group.watches and (
                pieces := self._changes(choice, sequence, block.tokens[row].tolist())
            ):
                choice.ticket.notify(Frame(choice.number, pieces))

    def _changes(self, choice: _Choice, sequence: Sequence, block: list[int]) -> dict[int, Any]:
        """Spell the tokens that differ from those last shown. A character is shown with its last byte."""
        start, prefix, mask_id = sequence.block_start, len(sequence.request.prefix), self.model.config.mask_id
        tokens = [*sequence.tokens[:start], *block, *sequence.tokens[start + len(block) :]]
        pieces: dict[int, str | None] = {}
        for at in range(max(start, prefix), min(len(tokens), sequence.request.length)):
            if choice.shown.get(at) != tokens[at]:
                choice.shown[at] = tokens[at]
                context = [token for token in sequence.request.context(tokens, at) if token != mask_id]
                text = (
                    None
                    if tokens[at] == mask_id
                    else self.model.tokenizer.decode_after(context, [tokens[at]])
                )
                pieces[at - prefix] = text and text.replace("\ufffd", "")
        return pieces

    def _count(self) -> None:
        waiting = sum(len(batch.engine.waiting) for batch in self._batches.values())
        self.metrics.waiting.set(waiting)
        self.metrics.running.set(sum(len(batch.choices) for batch in self._batches.values()) - waiting)


def _model_failed(error: Exception) -> ApiError:
    log.error("The model has failed.", exc_info=error)
    return ApiError(500, "The model failed. See the server's log.")
