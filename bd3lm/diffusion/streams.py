"""Streams, which are the clean and noisy copies of a batch, and the network's inputs that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bd3lm.data.batch import Role
from bd3lm.diffusion.blocks import Blocks, Corruption
from bd3lm.diffusion.processes.base import Process
from bd3lm.models.attention_mask import CLEAN, NOISY
from bd3lm.models.config import ModelConfig
from bd3lm.models.head import Head
from bd3lm.models.network import Inputs

_ALIGNMENT = 64


class Stream(NamedTuple):
    """One copy of a batch's rows, clean or noisy, on the host. The arrays have an entry for each token.

    Attributes:
        scored: which tokens are predicted, each with its `weight`.
        shifted: token i is predicted from position i - 1.
        clean: whether this is the clean copy. Noisy streams see its earlier blocks, and never each other.
    """

    tokens: np.ndarray
    scored: np.ndarray
    weight: np.ndarray
    rate: np.ndarray
    shifted: bool
    clean: bool = False


def noisy_stream(
    blocks: Blocks, process: Process, corruption: Corruption, rngs: Sequence[np.random.Generator]
) -> Stream:
    """Corrupt the rows. Under masking only the masks are scored, and otherwise all maskable tokens are."""
    clean, hit, rate = (x.reshape(len(rngs), -1) for x in (blocks.tokens, corruption.hit, corruption.rate))
    noisy = [process.corrupt(clean[row], hit[row], rate[row], rng) for row, rng in enumerate(rngs)]
    return Stream(
        tokens=blocks.with_noisy_tokens(np.concatenate(noisy)),
        scored=corruption.hit if process.absorbing else blocks.maskable,
        weight=corruption.weight,
        rate=corruption.rate,
        shifted=blocks.config.shifted,
    )


class Targets(NamedTuple):
    """A stream's scored tokens, on the device: (n,) each. `noisy` is what the network was shown."""

    clean: Tensor
    noisy: Tensor
    weight: Tensor
    rate: Tensor


def token_costs(head: Head, process: Process, hidden: Tensor, targets: Targets) -> Tensor:
    """Return each token's cost before its weight. Under masking it is -log p.

    Otherwise it is the process's cost times the rate, because that cost and the weight both hold 1 / rate.
    """

    def cost(log_probs: Tensor, clean: Tensor, noisy: Tensor, rate: Tensor) -> Tensor:
        nll = -log_probs.gather(1, clean[:, None])[:, 0]
        if process.absorbing:
            return nll
        noised = rate > 0
        return torch.where(noised, rate * process.cost(log_probs, clean, noisy, rate.where(noised, 0.5)), nll)

    return head.map(cost, hidden, targets.clean, targets.noisy, targets.rate)


@dataclass(kw_only=True)
class NoisedBatch(Inputs):
    """The inputs and the targets of one training pass. Each row holds its streams side by side.

    Attributes:
        all_targets: those of all streams, joined. `targets` splits them.
        all_target_index: where each of those lies in `tokens.flatten()`. `target_index` splits them.
        token_fraction: this micro-batch's share of the optimiser step: of its text tokens, or its rollouts.
        n_unmasked: how many of the `n_segments` have no token to predict under this noise.
        step: the optimiser steps that the run has taken before this batch.
    """

    all_targets: Targets
    all_target_index: Tensor
    token_fraction: float
    n_unmasked: int
    n_segments: int
    step: int = 0

    @property
    def targets(self) -> list[Targets]:
        """For each stream, its scored tokens. `targets[i]` goes with `network(batch).hidden[i]`."""
        return list(map(Targets, *(values.split(self.outputs_per_stream) for values in self.all_targets)))

    @property
    def target_index(self) -> list[Tensor]:
        """For each stream, where its `targets` lie in `tokens.flatten()`. Padding has -1."""
        return list(self.all_target_index.split(self.outputs_per_stream))

    @property
    def target_rows(self) -> Tensor:
        """The row of each of `all_targets`. Padding has row 0."""
        return self.all_target_index.clamp(min=0) // self.tokens.shape[1]

    def put(self, grid: Tensor, values: Tensor, where: Tensor) -> Tensor:
        """Copy `grid`, (rows, seq, ...), and put `values` at those of `all_targets` that `where` marks."""
        flat = grid.flatten(0, 1)
        flat = torch.cat([flat, flat[:1]])  # The other values, and the padding, go to this spare place.
        flat[self.all_target_index.where(where, -1)] = values
        return flat[:-1].view_as(grid)

    def showing(self, tokens: Tensor, where: Tensor) -> Self:
        """Return a copy in which the network is shown `tokens` at those of `all_targets` that `where` marks.

        A token that is shown in place of a mask is known, so it loses its self-conditioning.
        """
        previous = self.previous
        if previous is not None:
            revealed = where & (tokens != self.all_targets.noisy)
            previous = self.put(previous, previous.new_zeros(()), revealed)
        targets = self.all_targets._replace(noisy=tokens.where(where, self.all_targets.noisy))
        return replace(
            self, tokens=self.put(self.tokens, tokens, where), all_targets=targets, previous=previous
        )

    def with_tokens(self, stream: int, tokens: Tensor) -> Self:
        """Return a copy in which the network is shown `tokens`, (n,), at that stream's targets."""
        noisy = [targets.noisy for targets in self.targets]
        marks = [torch.zeros_like(each, dtype=torch.bool) for each in noisy]
        noisy[stream], marks[stream] = tokens, ~marks[stream]
        return self.showing(torch.cat(noisy), torch.cat(marks))

    @classmethod
    def from_streams(cls, blocks: Blocks, streams: Sequence[Stream], total_tokens: int) -> "NoisedBatch":
        """Join the streams. Weights are divided by `total_tokens`, the count of the whole optimiser step."""
        batch, length, total_tokens = blocks.batch, blocks.batch.row_length, max(total_tokens, 1)

        def side_by_side(arrays: Sequence[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate([array.reshape(-1, length) for array in arrays], 1))

        # A clean stream that predicts nothing is only context, so the network returns no states for it.
        first = streams[0]
        is_only_context = first.clean and not first.shifted and not first.scored.any()
        n_skipped = length if is_only_context else 0
        n_outputs = length * len(streams) - n_skipped

        # For each stream, its scored tokens, and the outputs that predict them.
        parts = []
        for number, stream in enumerate(streams):
            at = np.flatnonzero(stream.scored)
            row, column = at // length, at % length + number * length
            output_index = row * n_outputs + column - n_skipped - (1 if stream.shifted else 0)
            values = blocks.tokens[at], stream.tokens[at], stream.weight[at], stream.rate[at]
            parts.append(_Scored(output_index, row * length * len(streams) + column, *values))
        n_targets, parts = sum(len(part.clean) for part in parts), _padded(parts, blocks.config)
        joined = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))
        outputs, target_index, clean, noisy, weight, rate = joined

        n_segments = int((batch.cu_seqlens.diff() > 0).sum())
        scored_segments = np.unique(np.concatenate([blocks.segment[stream.scored] for stream in streams]))
        return cls(
            tokens=side_by_side([blocks.context_tokens(s.tokens) if s.clean else s.tokens for s in streams]),
            positions=side_by_side([batch.position_ids.numpy()] * len(streams)),
            mask_rate=side_by_side([s.rate for s in streams]).float(),
            layout=blocks.layout([CLEAN if s.clean else NOISY + number for number, s in enumerate(streams)]),
            is_real=side_by_side([blocks.roles != Role.PAD] * len(streams)),
            n_outputs=n_outputs,
            output_index=outputs,
            outputs_per_stream=[len(part.output_index) for part in parts],
            n_padded=len(outputs) - n_targets,
            all_targets=Targets(clean, noisy, (weight / total_tokens).float(), rate.float()),
            all_target_index=target_index,
            token_fraction=float((blocks.roles == Role.TEXT).sum()) / total_tokens,
            n_unmasked=n_segments - len(scored_segments),
            n_segments=n_segments,
        )

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {k: function(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, all_targets=Targets(*map(function, self.all_targets)), **changed)

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        """Move the tensors. The layout stays on the host."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))


class _Scored(NamedTuple):
    """A stream's `Targets` on the host, with the indices of the outputs that predict them and their own."""

    output_index: np.ndarray
    target_index: np.ndarray
    clean: np.ndarray
    noisy: np.ndarray
    weight: np.ndarray
    rate: np.ndarray


def _padded(parts: list[_Scored], config: ModelConfig) -> list[_Scored]:
    """Pad the targets of each call of the head to a multiple of 64, with targets of weight 0.

    oneDNN then compiles fewer kernels, and a rank that has no target still gets gradients.
    """

    def pad(part: _Scored, n_targets: int) -> _Scored:
        size = -n_targets % _ALIGNMENT if n_targets else _ALIGNMENT
        values = 0, -1, config.pad_token, config.pad_token, 0.0, 0.5  # Any rate between 0 and 1 would do.
        return _Scored(*(np.append(x, np.full(size, value)) for x, value in zip(part, values, strict=True)))

    if config.clean_causal:  # A joint model calls the head for each stream, and any other calls it once.
        return [pad(part, len(part.clean)) for part in parts]
    return [*parts[:-1], pad(parts[-1], sum(len(part.clean) for part in parts))]
