"""The paper's search for the clipping interval whose loss varies least."""

from typing import TYPE_CHECKING

import numpy as np

from bd3lm import ranks
from bd3lm.data.packing import PackedDataset, spread
from bd3lm.diffusion.likelihood import BatchScorer, MonteCarlo
from bd3lm.diffusion.noise.base import Noise
from bd3lm.evaluation.scores import Scores, collect, ratio_stderr

if TYPE_CHECKING:
    from bd3lm.model import Model

_ROWS = 128


def candidate_scores(
    model: "Model", dataset: PackedDataset, noise: Noise, batch_size: int
) -> list[list[Scores]]:
    """Score each of this rank's batches under each of the noise's candidates."""
    rows = spread(len(dataset), _ROWS, dataset.parts) if len(dataset) > 1 else []
    candidates, mine = noise.candidates(), rows[ranks.share()]
    batches = []
    for at in range(0, len(mine), batch_size):
        numbers = mine[at : at + batch_size]
        scorer = BatchScorer(model, dataset.batch(numbers))
        batches.append(
            [collect(scorer, dataset, numbers, MonteCarlo(candidate, 1), seed=0) for candidate in candidates]
        )
    return batches


def lowest_variance_noise(noise: Noise, batches: list[list[Scores]]) -> Noise:
    """Return the candidate whose loss varies least.

    A batch is a random set of rows, so the variance between batches is that between rows, scaled.
    """
    spreads = []
    for parts in zip(*(batch for of_rank in ranks.gather(batches) for batch in of_rank), strict=True):
        scores = Scores.join(parts)
        row = np.unique(scores.row, return_inverse=True)[1]
        spreads.append(
            ratio_stderr(np.bincount(row, scores.nelbo[0]), np.bincount(row, scores.tokens)) or 0.0
        )
    return noise.candidates()[int(np.argmin(spreads))] if spreads else noise
