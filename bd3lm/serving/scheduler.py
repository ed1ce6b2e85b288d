"""The server's loop around `Engine.step`. Other threads hand it orders, and it tells them what is written."""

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
from bd3lm.serving.metrics import Metrics
from bd3lm.serving.orders import Order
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
    """An order under way. `tell` gets each choice's updates, the frames that it watches, or one error."""

    order: Order
    tell: Callable[[Event], object]
    arrival: float = field(default_factory=time.perf_counter)
    start: float = 0.0
    has_text: bool = False
    is_over: bool = False

    @property
    def rule(self) -> str:
        return repr(self.order.settings)


@dataclass
class _Choice:
    ticket: Ticket
    number: int
    shown: dict[int, int] = field(default_factory=dict)


@dataclass
class _Lane:
    engine: Engine
    choices: dict[int, _Choice] = field(default_factory=dict)


class Scheduler:
    """`add`, `withdraw` and `stop` are for any thread. Only the one that calls `run` touches the model."""

    def __init__(self, model: Model, default: EngineSettings, max_queue: int, metrics: Metrics) -> None:
        self.model, self.metrics, self._default = model, metrics, repr(default)
        self._lanes = {self._default: _Lane(Engine(model, default))}
        self._room = default.batch_size + max_queue
        self._inbox: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._tickets: set[Ticket] = set()
        self._lock, self._stops = threading.Lock(), False

    @property
    def engine(self) -> Engine:
        return self._lanes[self._default].engine

    def add(self, ticket: Ticket) -> None:
        with self._lock:
            if self._stops:
                raise ApiError(503, "The server is shutting down.")
            if sum(each.order.size for each in self._tickets) + ticket.order.size > self._room:
                raise ApiError(503, "The queue is full. Try again later.", code="queue_full")
            if len({self._default, ticket.rule, *(each.rule for each in self._tickets)}) > MAX_RULES:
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
                self._take_orders()
                for rule, lane in list(self._lanes.items()):
                    self._step(lane)
                    if not lane.choices and rule != self._default:
                        del self._lanes[rule]
                self._count()
        finally:
            with self._lock:
                self._stops, left = True, list(self._tickets)
            for ticket in left:
                self._fail(ticket, ApiError(503, "The server is shutting down."))

    def _take_orders(self) -> None:
        """Take all that have come. With nothing to do, wait for one."""
        is_idle = not any(lane.choices for lane in self._lanes.values())
        while is_idle or not self._inbox.empty():
            ticket, is_idle = self._inbox.get(), False
            if ticket is None or ticket.is_over:
                continue
            order = ticket.order
            try:
                lane = self._lanes.get(ticket.rule) or _Lane(Engine(self.model, order.settings))
            except UserError as error:
                self._fail(ticket, ApiError(400, str(error)))
                continue
            self._lanes[ticket.rule], ticket.start = lane, time.perf_counter()
            self.metrics.prompt_tokens.inc(sum(len(request.prefix) for request in order.requests))
            for number in range(order.size):
                index = lane.engine.submit(order.requests[number // order.n], order.seed, number)
                lane.choices[index] = _Choice(ticket, number)

    def _step(self, lane: _Lane) -> None:
        for index in [index for index, choice in lane.choices.items() if choice.ticket.is_over]:
            lane.engine.abort(index)
            del lane.choices[index]
        if not lane.choices:
            return
        try:
            updates = lane.engine.step(lambda block: self._show(lane, block))
        except RequestFailed as error:
            self._fail(lane.choices[error.request_id].ticket, ApiError(400, str(error)))
        except Exception as error:  # Such as a lack of memory. The server goes on with those that wait.
            log.error("A batch has failed.", exc_info=error)
            failed = [each.index for each in lane.engine.running if each.index in lane.choices]
            for index in failed or lane.choices:
                self._fail(
                    lane.choices[index].ticket, ApiError(500, "The model failed. See the server's log.")
                )
        else:
            for update in updates:
                self._deliver(lane, update)

    def _deliver(self, lane: _Lane, update: TextUpdate) -> None:
        choice = lane.choices[update.index]
        ticket = choice.ticket
        if not ticket.has_text:
            ticket.has_text = True
            self.metrics.first_token.observe(time.perf_counter() - ticket.arrival)
        if update.sample:
            del lane.choices[update.index]
            self.metrics.completion_tokens.inc(len(update.sample.token_ids))
            self.metrics.passes.inc(update.sample.nfe)
        if update.sample or ticket.order.streams:
            ticket.tell((choice.number, update))

    def _fail(self, ticket: Ticket, error: ApiError) -> None:
        if not ticket.is_over:
            self.withdraw(ticket)
            ticket.tell(error)

    def _show(self, lane: _Lane, block: Block) -> None:
        for row, sequence in enumerate(block.sequences):
            choice = lane.choices[sequence.index]
            if choice.ticket.order.watches and (
                pieces := self._changes(choice, sequence, block.tokens[row].tolist())
            ):
                choice.ticket.tell(Frame(choice.number, pieces))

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
        waiting = sum(len(lane.engine.waiting) for lane in self._lanes.values())
        self.metrics.waiting.set(waiting)
        self.metrics.running.set(sum(len(lane.choices) for lane in self._lanes.values()) - waiting)
