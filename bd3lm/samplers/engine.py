"""The decoding loop, for every objective and reveal rule. Requests may join and leave between blocks."""

import contextlib
import functools
import itertools
import logging
from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from bd3lm.diffusion.compatibility import needs_time
from bd3lm.diffusion.processes.base import build_process
from bd3lm.errors import UserError
from bd3lm.models.network import evaluating
from bd3lm.samplers.block import Block
from bd3lm.samplers.cuda_graphs.runner import GraphRunner
from bd3lm.samplers.denoisers.base import DENOISERS, Denoiser
from bd3lm.samplers.denoisers.guidance import Guided
from bd3lm.samplers.outputs import TextStream, TextUpdate
from bd3lm.samplers.params import EngineSettings, SamplingParams
from bd3lm.samplers.prompts import Prompt
from bd3lm.samplers.requests import (
    LogitsProcessor,
    Request,
    RequestBuilder,
    check_first_token,
    warn_if_gaps_miss_later_text,
    warn_of_lost_characters,
)
from bd3lm.samplers.runner import ModelRunner
from bd3lm.samplers.sequence import Sequence
from bd3lm.samplers.stops import stop_ids

if TYPE_CHECKING:
    from bd3lm.model import Model

log = logging.getLogger(__name__)


class Engine:
    """Decodes up to `batch_size` requests together, one block of each in every `step`.

    The keywords are the `sampling.*` keys of `EngineSettings`, and those of its rule and its denoiser.
    It runs the model's own modules, without dropout, and under the autocast that it was made in.

    Attributes:
        running: the sequences in the batch. Each one's place in this list is its slot in the KV cache.
        config: the model's, or `config.causal()` under a rule that draws from the AR stream.
        runners: the model runners inside the denoiser.
        nfe: (batch size,) the forward passes of each slot in this step. The model runners add to it.
    """

    def __init__(self, model: "Model", settings: EngineSettings | None = None, /, **keywords: Any) -> None:
        if not hasattr(model, "network"):
            raise UserError("Engine takes a model, as bd3lm.load returns it.")
        if settings is not None and (keywords or not isinstance(settings, EngineSettings)):
            raise UserError("Engine takes its settings as keywords. SamplingParams go to add_request.")
        settings = (settings or EngineSettings.from_keywords(keywords)).with_default_rule(model.config)
        self.model, self.settings = model, settings
        self.rule = settings.rule_for(model.config, model.device)
        self.config = model.config.causal() if self.rule.causal else model.config
        self.process = build_process(self.config) if self.rule.causal else model.process
        self._blocks_per_step = self.rule.max_tokens_per_step  # A causal rule has blocks of one token.
        self.stride = settings.stride_for(self.config)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.nfe = np.zeros(settings.batch_size, dtype=np.int64)
        self.autocast = current_autocast(model.device)
        self._build_denoiser()
        self._unmasks_everything = self.rule.causal or needs_time(self.config) is not None
        self._ids = itertools.count()
        self._text = TextStream(model.tokenizer)
        self._modules: list[nn.Module] = []
        asked = getattr(settings.parts()[0], "draft_length", "auto")
        used = getattr(self.rule, "draft_length", 0)  # With no room for a draft, another rule has taken over.
        if isinstance(asked, int) and used < asked and (model.config.has_noise or used):
            log.warning("sampling.draft_length=%d is cut to %d, the most that a block allows.", asked, used)

    def _build_denoiser(self) -> None:
        """Wrap the model runner in the user's denoiser, and that in guidance, where they are asked for."""
        settings = self.settings
        self.runners: list[ModelRunner] = []
        self._built_for = self._weights_kind()
        vars(self).pop("banned_in_gaps", None)  # It is on the model's device.
        self.device = self.model.device

        has_graphs = settings.uses_graphs(self.config, self.device)
        if has_graphs and self.model.backbone.waits_for_device(self.model.dtype):
            problem = "On this GPU and in this precision, the experts cannot run in CUDA graphs"
            if True in (settings.cuda_graph, settings.compile):
                raise UserError(f"{problem}. Leave out sampling.cuda_graph and sampling.compile.")
            log.warning("%s, so they run without.", problem)
            has_graphs = False

        def runner() -> Denoiser:
            kind = GraphRunner if has_graphs else ModelRunner
            self.runners.append(kind(self.model.network, settings, self.rule, self.nfe))
            return self.runners[-1]

        build = runner
        if settings.denoiser is not None:
            build = functools.partial(DENOISERS[settings.denoiser], runner, settings.parts()[1])
        if settings.guidance != 1:
            mask_id, bos_id = self.config.mask_id, self.model.tokenizer.bos_id
            build = functools.partial(Guided, build, settings.guidance, mask_id, bos_id)
        self.denoiser = build()
        self.graph_runner = self.denoiser if isinstance(self.denoiser, GraphRunner) else None

    def _weights_kind(self) -> tuple[torch.device, torch.dtype]:
        return self.model.device, next(self.model.parameters()).dtype

    # Requests.

    def add_request(
        self,
        prompt: Prompt = "",
        params: SamplingParams | None = None,
        logits_processor: LogitsProcessor | abc.Sequence[LogitsProcessor] | None = None,
    ) -> int:
        """Queue a request, and return its id. Its tokens do not depend on the other requests."""
        params, model = params or SamplingParams(), self.model
        if not isinstance(params, SamplingParams):
            raise UserError(f"params must be bd3lm.SamplingParams, not {type(params).__name__}.")
        params.check_rule(self.rule, self.settings.reveal, model.config)
        request = RequestBuilder(params, model.config, model.tokenizer, logits_processor).from_prompt(prompt)
        check_first_token(request, model.config, self.settings)
        self.warn_about([request])
        return self.submit(request, seed_or_random(params.seed))

    def submit(self, request: Request, seed: int, sample_number: int = 0) -> int:
        """Queue a request that has been built and checked already, and return its id."""
        self.waiting.append(Sequence(next(self._ids), request, seed, sample_number))
        return self.waiting[-1].index

    def abort(self, request_id: int) -> None:
        """Drop a request, which then gets no further update. One that has ended is left alone."""
        self.waiting = deque(sequence for sequence in self.waiting if sequence.index != request_id)
        for sequence in self.running:
            if sequence.index == request_id and sequence.stop_reason is None:
                sequence.stop_reason = "abort"
                self._text.forget(request_id)

    def has_unfinished(self) -> bool:
        return bool(self.waiting) or any(sequence.stop_reason is None for sequence in self.running)

    def warn_about(self, requests: abc.Sequence[Request]) -> None:
        """Log what will make these requests' samples differ from what the user expects."""
        model = self.model
        warn_if_gaps_miss_later_text([request for request in requests if request.template], self.config)
        warn_of_lost_characters(requests, model.tokenizer)
        self.rule.warn_about(model.config)
        model.objective.warn_before_sampling(model.tokenizer, not self.config.has_noise)
        if self.settings.guidance != 1 and not any(request.prompt for request in requests):
            log.warning("sampling.guidance will have no effect but on the speed: there is no prompt.")
        elif self.settings.guidance != 1 and not self.config.prompt_dropout:
            log.warning("This model was trained without training.prompt_dropout, so guidance may mislead it.")

    # The loop.

    def step(self, on_pass: Callable[[Block], object] | None = None) -> list[TextUpdate]:
        """Admit the requests that fit, write one block of each, and return their new text.

        `on_pass` is shown the block after each pass of the network.
        """
        updates = []
        for event in self._step_events():
            if isinstance(event, Sequence):
                updates.append(self._text.update(event))
            elif on_pass is not None:
                on_pass(event)
        return [update for update in updates if update.text or update.withdrawn or update.sample]

    def run(self, sequences: Iterable[Sequence]) -> Iterator[Block | Sequence]:
        """Decode these sequences to their ends, for callers that want more than text.

        It yields the `Block` after each pass, and each `Sequence` after each of its blocks.
        """
        self.waiting.extend(sequences)
        while self.has_unfinished():
            yield from self._step_events()

    def _step_events(self) -> Iterator[Block | Sequence]:
        """Run `_decode_block` in inference mode, autocast and eval, and restore all three at each yield."""
        was_idle = all(sequence.stop_reason is not None for sequence in self.running)
        if was_idle:  # The model may have new hooks or adapters since, or another type or device.
            if self._built_for != self._weights_kind():
                with torch.autocast(*self.autocast):
                    self._build_denoiser()
            self._modules = list(self.model.modules())
            for runner in self.runners:
                runner.refresh()
        events, training = self._decode_block(), [module for module in self._modules if module.training]
        while True:
            is_same = current_autocast(self.device) == self.autocast  # Entering it would take a while.
            autocast = contextlib.nullcontext() if is_same else torch.autocast(*self.autocast)
            with torch.inference_mode(), autocast, evaluating(training):
                try:
                    event = next(events, None)
                except BaseException:  # Discard this block, and make the next step prefill again.
                    for sequence in self.running:
                        sequence.n_committed = 0
                    raise
            if event is None:
                break
            yield event
        yield from list(self.running)

    def _decode_block(self) -> Iterator[Block]:
        self._schedule()
        if not self.running:
            return

        # Give the denoiser the text before each sequence's next block.
        size = self.config.block_size
        if self.config.variable_length_block:
            size = min(size, max(sequence.request.length for sequence in self.running))
        width = size * self._blocks_per_step
        tokens = np.array([each.open_block(self.config, size, self.stride, width) for each in self.running])
        self.nfe[:] = 0
        self.denoiser.open({slot: each for slot, each in enumerate(self.running) if not each.n_committed})
        self.denoiser.commit([sequence.take_uncommitted() for sequence in self.running])

        # Fill in the masks.
        to_unmask = self._to_unmask(tokens)
        block = Block(self, tokens, to_unmask)
        if not self.rule.causal and (self.config.shifted or self.settings.ar_first):
            for _ in block.unmask_first_token():
                yield block
        if block.masked.any():
            for _ in self.rule.reveal(block) or [None]:  # A user's rule may have no `yield`.
                yield block

        # Append the tokens, and see which sequences end.
        for slot, pieces in enumerate(self._validate_and_split(tokens, to_unmask, block.result())):
            sequence, attempts = self.running[slot], self.running[slot].attempts
            sequence.nfe += int(self.nfe[slot])
            for piece in pieces:
                if sequence.stop_reason is None and sequence.attempts == attempts:
                    sequence.close_block(piece, self.config.mask_id, self.model.tokenizer)
            if sequence.attempts == attempts:  # Drafts past the sample's end do not count.
                kept = sequence.n_final - sequence.block_start
                sequence.accepted += [max(min(n, kept - first), 0) for first, n in block.rounds[slot]]

    def _schedule(self) -> None:
        """Give the slot of each ended sequence to a waiting one.

        If none waits, the last running sequence moves into it, so that the slots in use stay contiguous.
        """
        running = self.running
        for slot in reversed(range(len(running))):
            if running[slot].stop_reason is None:
                continue
            running[slot].drafts, running[slot].processors = None, ()
            successor = self._admit() if self.waiting else running.pop()
            if slot < len(running):
                running[slot] = successor
                if successor.n_committed:
                    self.denoiser.move(len(running), slot)
        while self.waiting and len(running) < self.settings.batch_size:
            running.append(self._admit())

    def _admit(self) -> Sequence:
        sequence = self.waiting.popleft()
        sequence.start_attempt()
        return sequence

    def _to_unmask(self, tokens: np.ndarray) -> np.ndarray:
        """Mark the masks to fill in now: none past a template's end, and only those of the first window."""
        masks, window = tokens == self.config.mask_id, self.settings.window
        if self._unmasks_everything:
            return masks
        for line, sequence in zip(masks, self.running, strict=True):
            if sequence.request.template:
                line[sequence.request.length - sequence.block_start :] = False
            if window is not None:
                # Windows start at multiples of their size. In a model of one block, they follow the prompt.
                first = sequence.n_final - sequence.block_start
                if not self.config.one_block:
                    first -= first % window
                line[first + window :] = False
        return masks

    def _validate_and_split(
        self, before: np.ndarray, to_unmask: np.ndarray, after: np.ndarray
    ) -> list[list[list[int]]]:
        """Check the rule's work, and return for each row the pieces after which stops are looked for.

        That is its whole block. Under a causal rule it is each token in turn, so that a sample stops at the
        same token however many drafts were accepted.
        """
        written, expected = after != before, to_unmask
        if self.rule.causal:  # It writes the first token, and any number of those that follow.
            written_prefix = np.logical_and.accumulate(written, axis=1)
            written_prefix[:, 0] = True
            expected = to_unmask & written_prefix
        if (written != expected).any():
            raise UserError(
                f"{type(self.rule).__name__} left a mask in a block, or changed a given token or a later one."
            )
        if not self.rule.causal:
            return [[line] for line in after.tolist()]
        n_written = written.sum(1).tolist()
        return [[line[: n + 1] for n in range(n_written[row])] for row, line in enumerate(after.tolist())]

    @functools.cached_property
    def banned_in_gaps(self) -> Tensor:
        """(vocabulary,) the ids that a template's gap may not draw."""
        tokenizer, banned = self.model.tokenizer, torch.ones(self.config.vocab_size, dtype=torch.bool)
        special = tokenizer.special_ids | stop_ids(self.config, tokenizer)
        banned[list(set(tokenizer.backend.get_vocab().values()) - special)] = False
        return banned.to(self.device)


def current_autocast(device: torch.device) -> tuple[str, torch.dtype, bool]:
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


def seed_or_random(seed: int | None) -> int:
    return int(torch.randint(2**31, ())) if seed is None else seed
