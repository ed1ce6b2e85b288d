"""The likelihood of continuations given their contexts, as multiple-choice tasks need it."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bd3lm.data.batch import PackedBatch, Role, Segment
from bd3lm.diffusion.likelihood import BatchScorer, Estimator
from bd3lm.errors import NOT_FINITE, Diverged
from bd3lm.models.config import ModelConfig

if TYPE_CHECKING:
    from bd3lm.model import Model

Tokens = list[int]


def score_continuations(
    model: "Model",
    pairs: Sequence[tuple[Tokens, Tokens]],
    estimator: Estimator,
    seed: int,
    batch_size: int,
    greedy: bool,
) -> Iterator[tuple[int, tuple[float, bool]]]:
    """Yield each pair's number, its log-likelihood and, if asked, whether greedy decoding would give it.

    The longest pairs come first.
    """
    config = model.config
    segments = [_segment(config, *pair) for pair in pairs]
    order = sorted(range(len(pairs)), key=lambda number: -len(segments[number].tokens))
    for at in range(0, len(order), batch_size):
        numbers = order[at : at + batch_size]
        width = len(segments[numbers[0]].tokens)
        batch = PackedBatch.from_rows([[segments[n]] for n in numbers], width, model.tokenizer.eos_id)
        scorer = BatchScorer(
            model, replace(batch, position_ids=batch.position_ids.clamp(max=config.length - 1))
        )
        # The noise follows from the text, so that neither the ranks nor the cache change a score.
        keys = [zlib.crc32(segments[number].tokens.tobytes()) for number in numbers]
        nelbo, nll = estimator(scorer, seed, keys)
        costs = nelbo.mean(0) if nll is None else nll
        likeliest = scorer.is_greedy() if greedy else np.zeros(len(costs), dtype=bool)
        for number, segment in zip(numbers, np.flatnonzero(batch.cu_seqlens.diff().numpy()), strict=True):
            if not np.isfinite(costs[segment]):
                raise Diverged(NOT_FINITE)
            yield number, (-float(costs[segment]), bool(likeliest[segment]))


def _segment(config: ModelConfig, context: Tokens, continuation: Tokens) -> Segment:
    """The rest of the continuation's last block stays masked, and is not scored."""
    length = len(context) + len(continuation)
    blank = (
        0
        if config.variable_length_block
        else -(length + config.block_offset(len(context))) % config.block_size
    )
    roles = np.repeat([Role.GIVEN, Role.TEXT, Role.BLANK], [len(context), len(continuation), blank])
    return Segment(np.pad(context + continuation, (0, blank)), roles)
