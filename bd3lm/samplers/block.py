"""The current block of each running sequence. It is all that a reveal rule sees."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bd3lm.errors import NOT_FINITE, Diverged, RequestFailed, UserError
from bd3lm.models.head import with_mask_column
from bd3lm.samplers.filters import draw, likeliest
from bd3lm.samplers.previous_pass import PreviousPass

if TYPE_CHECKING:
    from bd3lm.samplers.engine import Engine


class Write(NamedTuple):
    """One pass put `tokens` at `positions`, where `chosen` is true. All are (rows, n)."""

    positions: Tensor
    tokens: Tensor
    chosen: Tensor


def gather_marked(marked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's marked positions, padded with others to one width, and which of them are marked."""
    positions = np.argsort(~marked, axis=1, kind="stable")[:, : marked.sum(1).max()]
    return positions, np.take_along_axis(marked, positions, 1)


class Block:
    """The current block of each running sequence, one in each row. The rows may be at different positions.

    Attributes:
        tokens: (rows, block size) on the device. A rule fills in its masks with `write`.
        masked: (rows, block size) on the host: the positions that the rule must fill in. Other masks stay.
        trace: every write so far.
        rounds: for each row, its rounds of speculation: the first column, and the drafts accepted.
        largest_logits: of each pass. They are checked for NaN once, after the block.
        filters: the filter of each row, or only one if all rows have the same.
    """

    draw = staticmethod(draw)

    def __init__(self, engine: "Engine", tokens: np.ndarray, masked: np.ndarray) -> None:
        self._engine, self.sequences = engine, list(engine.running)
        self.config, self.process, self.mask_id = engine.config, engine.process, engine.config.mask_id
        self._rngs = [sequence.block_rng() for sequence in self.sequences]
        self.masked: Any = masked.copy()
        if not self.process.absorbing:  # The block starts from the process's own noise, not from masks.
            tokens = np.where(masked, self.noise(), tokens)
        self.tokens = self.send(tokens.copy())
        self.trace: list[Write] = []
        self.rounds: list[list[tuple[int, int]]] = [[] for _ in self.sequences]
        self.largest_logits: list[Tensor] = []
        requests = [sequence.request for sequence in self.sequences]
        filters = tuple(request.token_filter for request in requests)
        self.filters = filters[:1] if len(set(filters)) == 1 else filters
        self._has_processors = any(sequence.processors for sequence in self.sequences)
        self._previous = PreviousPass(engine, *tokens.shape) if self.config.self_conditioning else None
        self._in_template: Tensor | None = None
        if any(request.template for request in requests):
            ends = [s.request.length - s.block_start if s.request.template else 0 for s in self.sequences]
            self._in_template = self.send(np.arange(tokens.shape[1]) < np.array(ends)[:, None])

    @functools.cached_property
    def positions(self) -> Tensor:
        """(rows, block size) on the device: 0, 1, ... in each row."""
        return torch.arange(self.masked.shape[1], device=self.tokens.device).expand(self.masked.shape)

    def send(self, values: np.ndarray) -> Tensor:
        """Move an array to the model's device."""
        return torch.from_numpy(values).to(self._engine.device, non_blocking=True)

    def uniform(self, *shape: int) -> np.ndarray:
        """Draw (rows, *shape) from each row's own generator. The shape must not depend on the batch."""
        return self._for_each_row(np.random.Generator.random, shape)

    def noise(self) -> np.ndarray:
        """Draw (rows, block size) tokens from the process's prior, with each row's own generator."""
        return self._for_each_row(lambda rng, shape: self.process.prior(shape, rng), self.masked.shape[1:])

    def _for_each_row(self, sample: Callable[..., np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        width = self.masked.shape[1]
        if not (self.config.variable_length_block and shape[-1:] == (width,)):
            return np.stack([sample(rng, shape) for rng in self._rngs])
        # The block is as long as the longest request, and a row draws numbers for its own length only.
        lengths = [min(sequence.request.length, width) for sequence in self.sequences]
        drawn = [sample(rng, (*shape[:-1], length)) for rng, length in zip(self._rngs, lengths, strict=True)]
        return np.stack(
            [np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])], "edge") for x in drawn]
        )

    def predict(
        self,
        wanted: Tensor,
        active: np.ndarray | None = None,
        copies: Tensor | None = None,
        rate: Tensor | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """Run one pass, and return logits (rows, n, vocabulary) for the positions `wanted`, (rows, n).

        Args:
            active: (rows,) the rows whose `nfe` counts this pass. By default they are those with a mask left.
            copies: (rows, copies, block size), which run in place of `tokens` and do not see each other.
                `wanted` then indexes the flattened copies * block size columns.
            rate: (rows,) the time, for time conditioning. By default it is the share of masks.
            temperature: divides the logits, already before they condition the next pass.
        """
        tokens = self.tokens if copies is None else copies.flatten(1)
        if active is None:
            active = (self.tokens == self.mask_id).any(1).cpu().numpy()
        rate = (self.tokens == self.mask_id).float().mean(1) if rate is None else rate.float()
        with self._counting(active):
            if self._previous is None or not tokens.shape[1]:
                logits = self._engine.denoiser.predict(tokens, wanted, rate)
            elif tokens.shape == self.tokens.shape:
                logits = self._previous.predict(
                    tokens, wanted, rate, self.send(self.masked), self.send(active), temperature
                )
            else:
                raise UserError(
                    "Under algo.self_conditioning, a pass cannot run copies of a block side by side."
                )
        logits = self._ban_special_tokens(logits if temperature == 1 else logits / temperature, wanted)
        if not self._has_processors:
            return logits
        logits, size = with_mask_column(logits, self.mask_id).clone(), self.masked.shape[1]
        for row in np.flatnonzero(active).tolist():
            for number, column in enumerate(wanted[row].tolist()):
                if self.masked[row, column % size]:
                    self._apply_logits_processors(
                        row, tokens[row, column // size * size : column], logits[row, number]
                    )
        return logits

    def filter(self, logits: Tensor) -> Tensor:
        """Map logits (rows, ..., vocabulary) to float64 probabilities, with each row's own filter."""
        if len(self.filters) not in (1, len(logits)):
            raise UserError(f"block.filter takes logits for all {len(self.filters)} rows, not {len(logits)}.")
        if graphs := self._engine.graph_runner:
            return graphs.filter(self.filters, logits)
        if len(self.filters) == 1:
            return self.filters[0](logits)
        return torch.stack([each(row) for each, row in zip(self.filters, logits, strict=True)])

    def write(self, positions: Tensor, tokens: Tensor, chosen: Tensor) -> None:
        """Put `tokens` at `positions` where `chosen`. All are (rows, n). The other entries are ignored."""
        size = self.tokens.shape[1]
        with_spare_column = F.pad(self.tokens, (0, 1))
        self.tokens = with_spare_column.scatter_(1, positions.masked_fill(~chosen, size), tokens)[:, :size]
        self.trace.append(Write(positions, tokens, chosen))

    def unmask(self, marked: np.ndarray, uniform: np.ndarray, rate: np.ndarray, noisy: bool = True) -> None:
        """Run one pass, and draw a token at each `marked` position, with the `uniform` number there.

        With `noisy=False` it predicts from the last clean token, without running the block.
        """
        positions, chosen = gather_marked(marked)
        wanted, no_tokens = self.send(positions), self.tokens[:, None, :0]
        logits = self.predict(wanted, chosen.sum(1) > 0, None if noisy else no_tokens, self.send(rate))
        if not any(each.temperature for each in self.filters):
            tokens = likeliest(logits)
        else:
            tokens = draw(self.filter(logits), self.send(np.take_along_axis(uniform, positions, 1)))
        self.write(wanted, tokens, self.send(chosen))

    def unmask_in_order(
        self, reveal_step: np.ndarray, rates: np.ndarray, noisy: bool = True
    ) -> Iterator[None]:
        """Reveal each mask in its `reveal_step`, and yield after each pass.

        Pass t has the time `rates[:, t]`. As the order is known ahead, the host never waits for the device.
        """
        width, graphs = reveal_step.shape[1], self._engine.graph_runner
        reveal_step, uniform = np.where(self.masked[:, :width], reveal_step, -1), self.uniform(width)
        is_plain = self._in_template is None and not self._has_processors and self._previous is None
        if graphs and is_plain:
            # On a GPU, the loop below runs as one CUDA graph.
            yield from graphs.unmask_in_order(self, reveal_step, uniform, rates, noisy)
            return
        for step in range(reveal_step.max() + 1):
            self.unmask(reveal_step == step, uniform, rates[:, step], noisy)
            yield

    def unmask_first_token(self) -> Iterator[None]:
        """Draw each block's first token from the clean text before it, as a shifted model does."""
        first = np.zeros((len(self.sequences), 1), dtype=np.int64)
        yield from self.unmask_in_order(first, first.astype(float), noisy=False)
        self.masked[:, 0] = False

    def speculate(
        self, drafts: Tensor, ahead: int, skip: int = 0, active: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run `Denoiser.speculate`. Templates and logits processors act on the AR stream's logits alone."""
        with self._counting(np.ones(len(drafts), dtype=bool) if active is None else active):
            ar_logits, draft_logits = self._engine.denoiser.speculate(drafts, ahead, skip)
        ar_logits = self._ban_special_tokens(ar_logits, self.positions[:, skip : drafts.shape[1] + 1])
        if not self._has_processors:
            return ar_logits, draft_logits
        ar_logits = with_mask_column(ar_logits, self.mask_id).clone()
        for row, n_writable in enumerate(self.writable_length().tolist()):
            for count, scores in zip(range(skip, n_writable), ar_logits[row], strict=False):
                self._apply_logits_processors(row, drafts[row, :count], scores)
                if scores[drafts[row, count : count + 1]].isinf().any():
                    break  # A processor is not asked about a text that it has ruled out.
        return ar_logits, draft_logits

    def draft_states(self) -> tuple[Any, Tensor]:
        """Run `Denoiser.draft`. Return the backbone too, which turns its states into drafts."""
        backbone: Any = self._engine.model.backbone
        return backbone, backbone.draft_states(self._engine.denoiser.draft())

    def count_round(self, accepted: Tensor, had_drafts: np.ndarray, first: int = 0) -> None:
        """Note how many drafts each row has `accepted`, from column `first` on."""
        for rounds, count, counts in zip(self.rounds, accepted.tolist(), had_drafts, strict=True):
            if counts:
                rounds.append((first, count))

    def writable_length(self) -> np.ndarray:
        """Count each row's leading masks, up to the end of its sample and of the model's context."""
        ends = [min(s.request.length, s.offset + self.config.length) - s.block_start for s in self.sequences]
        return np.minimum(self.masked.cumprod(1).sum(1), ends)

    def result(self) -> np.ndarray:
        """Return the tokens on the host, after checking that all logits were finite."""
        if self.largest_logits and not np.isfinite(torch.stack(self.largest_logits).cpu().numpy()).all():
            raise Diverged(NOT_FINITE)
        return self.tokens.cpu().numpy()

    @contextlib.contextmanager
    def _counting(self, active: np.ndarray) -> Iterator[None]:
        """Keep the passes that run meanwhile out of the `nfe` of the rows that are not `active`."""
        nfe = self._engine.nfe[: len(active)]
        before = nfe.copy()
        yield
        np.copyto(nfe, before, where=~active)

    def _ban_special_tokens(self, logits: Tensor, columns: Tensor) -> Tensor:
        """Note the largest logit for the check in `result`, and ban special tokens in templates' gaps."""
        self.largest_logits.append(logits.amax())
        if self._in_template is None:
            return logits
        in_gap = self._in_template.gather(1, columns % self._in_template.shape[1])
        return logits.masked_fill(
            in_gap[..., None] & self._engine.banned_in_gaps[: logits.shape[-1]], -torch.inf
        )

    def _apply_logits_processors(self, row: int, before: Tensor, scores: Tensor) -> None:
        """As in transformers, a processor gets the ids before a position, and that position's scores."""
        sequence = self.sequences[row]
        if not sequence.processors:
            return
        ids = torch.cat([before.new_tensor(sequence.tokens[: sequence.block_start]), before])
        try:
            for processor in sequence.processors:
                new = processor(ids[None], scores[None])
                if getattr(new, "shape", None) != (1, len(scores)):
                    raise UserError(f"logits_processor must return scores of shape (1, {len(scores)}).")
                scores[:] = new[0]
            scores[self.mask_id] = -torch.inf
            if ~scores.max().isfinite():
                raise UserError("logits_processor left no token to draw, or a score that is NaN or infinite.")
        except UserError as error:
            self._engine.abort(sequence.index)
            raise RequestFailed(str(error), sequence.index) from error
