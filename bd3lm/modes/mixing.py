"""`data.weights` in a training job: which documents it trains on, and what the user is told of each entry."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from bd3lm.data.mixture import Mixture
from bd3lm.data.sources import DataSettings
from bd3lm.data.token_store import TokenStore
from bd3lm.errors import UserError

log = logging.getLogger(__name__)


def _entry(data: DataSettings, number: int | str) -> str:
    return str(data.train[int(number)] if isinstance(data.train, list) else data.train)


def without_zero_weights(train: TokenStore, data: DataSettings) -> TokenStore:
    """Leave out the documents of the entries whose weight is 0."""
    if data.weights is None:
        return train
    numbers = train.part_numbers()
    for number, weight in enumerate(data.weights):
        if weight and number not in numbers:
            raise UserError(
                f"All of {_entry(data, number)} is held out, so it cannot have its share of data.weights."
            )
    return train.select(np.array(data.weights)[numbers] > 0)


def announce(mixture: Mixture, data: DataSettings, rows_per_step: int) -> None:
    weights = data.weights_by_name
    for (name, rows), share in zip(mixture.parts.items(), mixture.row_shares, strict=True):
        steps = len(rows) / share / rows_per_step
        log.info(
            f"{_entry(data, name)} gives {weights[name] / sum(weights.values()):.1%} of the tokens. It has "
            f"{mixture.counts[rows].sum():,} tokens, and repeats every {steps:,.1f} steps."
        )


def measured(mixture: Mixture, data: DataSettings, totals: Mapping[str, Any]) -> dict[str, float]:
    """From a run's counts of tokens, log and return each entry's share of them, and its number of epochs."""
    figures: dict[str, float] = {}
    for name, rows in mixture.parts.items():
        tokens = totals[f"train_tokens_{name}"]
        share, epochs = tokens / totals["train_tokens"], tokens / int(mixture.counts[rows].sum())
        log.info(f"{_entry(data, name)} gave {share:.1%} of the tokens, in {epochs:,.2f} epochs.")
        figures |= {f"train_share_{name}": share, f"train_epochs_{name}": epochs}
    return figures
