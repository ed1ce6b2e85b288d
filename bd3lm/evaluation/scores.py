"""Per-segment likelihoods, and the figures that they add up to."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bd3lm.data.batch import Role
from bd3lm.data.packing import PackedDataset
from bd3lm.diffusion.likelihood import BatchScorer, Estimator
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig

if TYPE_CHECKING:
    from bd3lm.model import Model

log = logging.getLogger(__name__)


def ratio_stderr(sums: np.ndarray, counts: np.ndarray) -> float | None:
    """Return the standard error of sum(sums) / sum(counts), with the items as independent draws."""
    n, residuals = len(sums), sums - counts * (sums.sum() / counts.sum())
    return math.sqrt(n / (n - 1) * (residuals**2).sum()) / float(counts.sum()) if n > 1 else None


def perplexity(nats: float) -> float:
    return math.exp(min(nats, 700))  # JSON has no infinity.


@dataclass(frozen=True)
class Scores:
    """One entry a segment, in nats.

    Attributes:
        owner: the document, or under `wrap` the row, that the segment belongs to.
        nelbo: (draws, segments).
        ar_nll: of a joint model's AR stream.
    """

    row: np.ndarray
    owner: np.ndarray
    tokens: np.ndarray
    nelbo: np.ndarray
    nll: np.ndarray | None
    is_random: bool
    ar_nll: np.ndarray | None = None

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> "Scores":
        """Join scores in the order of the rows, so that sums do not depend on which rank scored what."""
        order = np.argsort(np.concatenate([part.row for part in parts]), kind="stable")

        def joined(name: str) -> Any:
            values = [getattr(part, name) for part in parts]
            return None if values[0] is None else np.concatenate(values, -1)[..., order]

        return cls(
            joined("row"),
            joined("owner"),
            joined("tokens"),
            joined("nelbo"),
            joined("nll"),
            parts[0].is_random,
            joined("ar_nll"),
        )

    def summary(self) -> dict[str, Any]:
        """Return the metrics per token. A standard error is None if there is too little to take it from."""
        tokens, nelbo = int(self.tokens.sum()), self.nelbo.mean(0)
        if not tokens:
            raise UserError("The validation data holds no token to score.")
        mc_stderr: float | None = None if self.is_random else 0.0
        if self.is_random and len(self.nelbo) > 1:
            # Rows are independent; the segments of one row share its strata.
            by_row = np.stack([np.bincount(self.row, draw) for draw in self.nelbo])
            mc_stderr = math.sqrt(by_row.var(0, ddof=1).sum() / len(by_row)) / tokens
        metrics = {
            "nelbo": float(nelbo.sum()) / tokens,
            "nelbo_stderr": ratio_stderr(nelbo, self.tokens),
            "nelbo_mc_stderr": mc_stderr,
            "ppl": perplexity(nelbo.sum() / tokens),
            "tokens": tokens,
        }
        for name, ppl, sums in (("nll", "nll_ppl", self.nll), ("ar_nll", "ar_ppl", self.ar_nll)):
            if sums is not None:
                mean, stderr = float(sums.sum()) / tokens, ratio_stderr(sums, self.tokens)
                metrics |= {name: mean, f"{name}_stderr": stderr, ppl: perplexity(mean)}
        return metrics

    def by_part(self, parts: Mapping[str, range], figures: Sequence[str]) -> dict[str, Any]:
        """Return those `figures` of each named set's `summary` that it has, as in `nelbo_news`."""
        metrics = {}
        for name, rows in parts.items():
            own = (rows.start <= self.row) & (self.row < rows.stop)
            arrays: Any = {key: x[..., own] for key, x in vars(self).items() if isinstance(x, np.ndarray)}
            summary = replace(self, **arrays).summary()
            for figure in filter(summary.__contains__, figures):
                metrics[f"{figure}_{name}"] = summary[figure]
                if f"{figure}_stderr" in summary:
                    metrics[f"{figure}_{name}_stderr"] = summary[f"{figure}_stderr"]
        return metrics

    def by_owner(self, owners: int) -> list[dict[str, Any]]:
        columns = {"tokens": self.tokens, "nelbo_sum": self.nelbo.mean(0), "nll_sum": self.nll}
        columns["ar_nll_sum"] = self.ar_nll
        sums = {
            k: np.bincount(self.owner, v, owners).astype(v.dtype).tolist()
            for k, v in columns.items()
            if v is not None
        }
        return [
            {"index": index, **{key: values[index] for key, values in sums.items()}}
            for index in range(owners)
        ]


def score_rows(
    model: "Model", dataset: PackedDataset, numbers: Sequence[int], estimator: Estimator, seed: int
) -> Scores:
    scorer = BatchScorer(model, dataset.batch(numbers))
    return collect(scorer, dataset, numbers, estimator, seed)


def collect(
    scorer: BatchScorer, dataset: PackedDataset, numbers: Sequence[int], estimator: Estimator, seed: int
) -> Scores:
    """Do as `score_rows` does, for a batch whose clean pass has run."""
    nelbo, nll = estimator(scorer, seed, numbers)
    real = scorer.blocks.batch.cu_seqlens.diff().numpy() > 0
    owners = [dataset.owners(number) for number in numbers]
    return Scores(
        row=np.repeat(numbers, [len(owner) for owner in owners]),
        owner=np.concatenate(owners),
        tokens=scorer.by_segment(scorer.blocks.roles == Role.TEXT)[real].astype(np.int64),
        nelbo=nelbo[:, real],
        nll=None if nll is None else nll[real],
        is_random=estimator.is_random,
        ar_nll=None if scorer.causal is None else scorer.by_segment(scorer.causal)[real],
    )


def warn_of_fill(config: ModelConfig) -> None:
    if config.foreign and config.packing == "documents" and not config.one_block:
        log.warning(
            f"Each document also pays for up to {config.block_size - 1} EOS tokens that fill its last block. "
            "If this model never learned them, the bound is loose. Wrapped text and the harness have no fill."
        )
