"""The model runner in CUDA graphs: single passes, and series of passes that each draw and write a token."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from bd3lm.models.fast.compiling import compiled
from bd3lm.models.kv_cache import CacheLayout, KVCache
from bd3lm.models.network import Network
from bd3lm.models.weights import has_hooks
from bd3lm.samplers.block import Block, Write
from bd3lm.samplers.cuda_graphs.capture import Graphs
from bd3lm.samplers.cuda_graphs.filters import (
    GREEDY,
    NUCLEUS,
    TOP_K,
    draw_rows,
    filter_rows,
    level_for,
    tabulate,
)
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.params import EngineSettings
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.runner import DecodeInputs, ForwardPass, ModelRunner

log = logging.getLogger(__name__)

_MIN_SPAN = 128  # The fewest cache columns that a pass attends to. The span doubles as the text grows.
_MAX_SERIES = 16  # The most passes in one graph.
# With more rows of logits than these, launches take little of the time, and a graph would keep much memory.
_MAX_PASS_ROWS, _MAX_FILTER_ROWS = 1024, 64
# Launches cost more than memory here, so kernels are fused for any saving at all. Inductor splits the softmax
# over a vocabulary, and would warn that it then cannot use its online form.
_INDUCTOR: dict[str, Any] = {"score_fusion_memory_threshold": 1, "online_softmax": False}


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def whole_pass(
    forward: ForwardPass,
    layout: CacheLayout,
    key_columns: Tensor,
    inputs: DecodeInputs,
    tokens: Tensor,
    wanted: Tensor,
    rate: Tensor | None,
    previous: Tensor | None,
) -> Tensor:
    metadata = forward.metadata(layout, key_columns, inputs, tokens.shape[1])
    return forward.logits(metadata, tokens, wanted, rate, previous)


def fill_in(
    level: int, backend: str, table: Tensor, logits: Tensor, uniform: Tensor, tokens: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `tokens` with a draw at `target`, and the largest logits, which tell whether all were finite."""
    logits = logits[:, 0]
    drawn = draw_rows(level, logits, table, uniform[:, 0], backend)
    is_target = torch.arange(tokens.shape[1], device=tokens.device) == target
    return torch.where(is_target, drawn[:, None], tokens), logits.amax(-1)


def _module_state(network: Network) -> list[object]:
    """Captured graphs can be reused only if all these values are the same. Weights may change in place."""
    plain = bool, int, float, str, list, dict
    state: list[object] = []
    for module in network.modules():
        tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
        attributes = {name: value for name, value in vars(module).items() if isinstance(value, plain)}
        for name in ("_parameters", "_buffers", "_modules", "training"):
            del attributes[name]
        state.append((id(module), [x.data_ptr() for x in tensors], repr(attributes)))
    return state


class GraphRunner(ModelRunner):
    """Pads its inputs to a few shapes, and keeps a graph for each.

    A graph runs no Python, so a network that has hooks is run as `ModelRunner` runs it.
    """

    def __init__(self, network: Network, settings: EngineSettings, rule: RevealRule, nfe: np.ndarray) -> None:
        super().__init__(network, settings, rule, nfe)
        self._compiles, self._state = bool(settings.compile), list[object]()
        most = self.config.length + self._extra_columns
        self._max_span = most + -most % _MIN_SPAN
        self._filters = Graphs(self.device)  # Apart from the passes, so that those keep their logits.
        self._filter_level = GREEDY
        self.refresh()
        if self._compiles:
            log.info("Compiling the decoding pass. sampling.compile=false starts sooner, and runs slower.")

    def refresh(self) -> None:
        if (state := _module_state(self.network)) != self._state:
            self._state, self._has_hooks = state, has_hooks(self.network)
            self._forget_graphs()
            if self._has_hooks:
                log.warning("The model has forward hooks, which a CUDA graph would skip, so it runs without.")

    def _forget_graphs(self) -> None:
        self._passes, self._outputs = Graphs(self.device), dict[object, Tensor]()

    def _padded_span(self, span: int) -> int:
        """It does not depend on the cache's size, so that earlier requests cannot change the rounding."""
        return span if self.cache is None else min(max(_power_of_two(span), _MIN_SPAN), self._max_span)

    def _capacity_for(self, columns: int) -> int:
        """A span that filled the cache would be contiguous, and the pass would be compiled again for that."""
        return self._padded_span(columns) + 16

    def _grow_cache(self, cache: KVCache, capacity: int) -> None:
        self._forget_graphs()
        cache.grow(capacity)

    def _call(self, function: Callable[..., Any], *args: Any, dynamic: bool | None = None) -> Any:
        if self._compiles:
            function = compiled(function, "sampling.compile=false", dynamic, **_INDUCTOR)
        return function(*args)

    def _logits(
        self,
        forward: ForwardPass,
        layout: CacheLayout,
        key_columns: Tensor,
        inputs: DecodeInputs,
        tokens: Tensor,
        wanted: Tensor,
        rate: Any,
        previous: Tensor | None = None,
    ) -> Tensor:
        tokens, previous = inputs.join(tokens), inputs.join_previous(previous)
        cache, varying = self.cache, [(wanted, 1)]
        if cache is not None or self.config.variable_length_block:
            # One compiled pass then serves all widths, spans and capacities.
            varying += [(key_columns, 0), (tokens, 1)] + ([] if previous is None else [(previous, 1)])
        if cache is not None:
            varying += [(store, 2) for store in cache.keys + cache.values]
        elif self.config.variable_length_block and self._compiles:
            layout = CacheLayout(DynamicInt(layout.block_size), DynamicInt(layout.clean_block))
        for tensor, dim in varying:
            if tensor.shape[dim] > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return self._call(whole_pass, forward, layout, key_columns, inputs, tokens, wanted, rate, previous)

    def _run(
        self,
        forward: ForwardPass,
        layout: CacheLayout,
        n_clean: int,
        tokens: Tensor,
        wanted: Tensor,
        rate: Tensor | None,
    ) -> Tensor:
        (rows, n), slots = wanted.shape, len(self.nfe)
        if self._has_hooks or slots * n > _MAX_PASS_ROWS:
            return super()._run(forward, layout, n_clean, tokens, wanted, rate)
        inputs = self._inputs(tokens.shape[1], n_clean)
        span = self._padded_span(inputs.span())

        def one_pass(
            tokens: Tensor, wanted: Tensor, rate: Tensor | None, previous: Tensor | None, *fields: Any
        ) -> Tensor:
            inputs, key_columns = DecodeInputs(*fields), torch.arange(span, device=self.device)
            logits = self._logits(
                forward, layout, key_columns, inputs, tokens, inputs.columns(wanted), rate, previous
            )
            if (kind := (logits.shape, logits.dtype)) not in self._outputs:  # Such graphs all share it.
                self._outputs[kind] = logits.new_empty(logits.shape)
            return self._outputs[kind].copy_(logits)

        if spare := _power_of_two(max(n, 2)) - n:  # The compiler treats a size of 1 apart from all others.
            wanted = torch.cat([wanted, wanted[:, -1:].expand(-1, spare)], 1)
        logits = self._passes((layout, span), slots, one_pass, tokens, wanted, rate, self.previous, *inputs)
        return logits[:rows, :n].clone()

    def _level_for(self, filters: tuple[TokenFilter, ...]) -> int:
        """The level never falls, so that the graphs which exist go on serving."""
        level = level_for(filters, at_least=self._filter_level)
        # Only our Triton kernels find a nucleus without sorting. After a sort, top-k costs nothing more.
        self._filter_level = TOP_K if level == NUCLEUS and self.forward_pass.backend != "triton" else level
        return self._filter_level

    def filter(self, filters: tuple[TokenFilter, ...], logits: Tensor) -> Tensor:
        """As `Block.filter`, for a rule that chooses by the logits."""
        flat, level = logits.reshape(-1, logits.shape[-1]), self._level_for(filters)
        rows, table = len(flat), tabulate(filters).repeat(len(flat) // len(filters), 0)
        if not 0 < rows <= _MAX_FILTER_ROWS or logits.device != self.device:
            table_there = torch.from_numpy(table).to(logits.device, non_blocking=True)
            return filter_rows(level, flat, table_there).reshape(logits.shape)
        size, function = _power_of_two(rows), functools.partial(filter_rows, level)
        probs = self._filters(level, size, function, flat, np.resize(table, (size, 4)))
        return probs[:rows].reshape(logits.shape).clone()

    def unmask_in_order(
        self, block: Block, reveal_step: np.ndarray, uniform: np.ndarray, rates: np.ndarray, noisy: bool
    ) -> Iterator[None]:
        """As `Block.unmask_in_order`. Passes that reveal at most one token of each row share a graph."""
        series = max(min(self.layout.block_size - self.config.shifted, _MAX_SERIES), 1)
        done, count = 0, reveal_step.max() + 1
        while done < count:
            steps = np.arange(done, done + (series if series <= count - done else 1))
            marked = reveal_step == steps[:, None, None]  # (passes, rows, block size)
            if marked.sum(2).max() == 1 and not self._has_hooks:
                yield from self._unmask_series(block, marked, uniform, rates.T[steps], noisy)
            else:
                for each, step in zip(marked, steps, strict=True):
                    block.unmask(each, uniform, rates[:, step], noisy)
                    yield
            done += len(steps)

    def _unmask_series(
        self, block: Block, marked: np.ndarray, uniform: np.ndarray, rates: np.ndarray, noisy: bool
    ) -> Iterator[None]:
        """Replay all passes as one graph. `marked` is (passes, rows, block size), with up to one a row."""
        (count, rows, _), layout, slots = marked.shape, self.layout, len(self.nfe)
        filter_level, table = self._level_for(block.filters), np.resize(tabulate(block.filters), (slots, 4))
        positions, chosen = marked.argmax(2, keepdims=True), marked.sum(2, keepdims=True) > 0
        levels, targets = uniform[np.arange(rows)[:, None], positions], np.where(chosen, positions, -1)
        width = block.masked.shape[1] if noisy else 0

        # The first pass puts the pending tokens into the cache. All later ones have the same inputs.
        first = self._inputs(width, 0)
        self._finish_pass()
        later = self._inputs(width, 0) if count > 1 else first
        self.nfe[:rows] += chosen.sum((0, 2)) - 1
        wanted = positions - self._is_shifted(width)
        columns = [first.columns(wanted[0]), *later.columns(wanted[1:])]
        times = map(self._mask_rate_input, rates)
        steps = itertools.chain(*zip(columns, times, levels, targets, strict=True))
        span, n = self._padded_span(max(first.span(), later.span())), len(first)

        def series(tokens: Tensor, table: Tensor, *values: Any) -> tuple[Tensor, Tensor]:
            key_columns, states, largest = torch.arange(span, device=self.device), [], []
            inputs = DecodeInputs(*values[:n])
            for at in range(2 * n, len(values), 4):
                column, rate, level, target = values[at : at + 4]
                logits = self._logits(
                    self.forward_pass, layout, key_columns, inputs, tokens[:, :width], column, rate
                )
                if self.config.variable_length_block:
                    torch._dynamo.maybe_mark_dynamic(tokens, 1)
                how = filter_level, self.forward_pass.backend, table
                tokens, peak = self._call(fill_in, *how, logits, level, tokens, target, dynamic=False)
                states.append(tokens)
                largest.append(peak)
                inputs = DecodeInputs(*values[n : 2 * n])
            return torch.stack(states), torch.stack(largest).amax()

        variant = layout, span, filter_level, width
        states, largest = self._passes(variant, slots, series, block.tokens, table, *first, *later, *steps)
        states, sent = states[:, :rows].clone(), block.send(positions)
        block.largest_logits.append(largest.clone())
        for tokens, *write in zip(states, sent, states.gather(2, sent), block.send(chosen), strict=True):
            block.tokens = tokens
            block.trace.append(Write(*write))
            yield
