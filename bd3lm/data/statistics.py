"""Entropies of token counts, in nats."""

from collections.abc import Sequence

import numpy as np

from bd3lm.data.store import TokenStore

_WINDOWS = (8, 16, 32, 64, 128, 256, 512, 1024)
_SAMPLE_TOKENS = 2_000_000


def token_entropy(tokens: Sequence[int] | np.ndarray) -> float:
    """-sum of f log f, over the frequencies f of the distinct tokens."""
    frequencies = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(abs((frequencies * np.log(frequencies)).sum()))


def sample_stream(store: TokenStore, eos_id: int) -> np.ndarray:
    """The corpus with EOS after each document; of a large one, about 2 million tokens of it."""
    order = np.random.default_rng(0).permutation(len(store))
    enough = np.searchsorted(np.cumsum(store.index["length"][order] + 1, dtype=np.int64), _SAMPLE_TOKENS)
    chosen = np.sort(order[: enough + 1])
    return np.concatenate([np.append(store[index][:_SAMPLE_TOKENS], eos_id) for index in chosen])


def entropy_floors(stream: np.ndarray) -> tuple[tuple[int, float], ...]:
    """(window, first percentile of the entropies of such windows), for windows that fit."""
    floors = []
    for window in _WINDOWS:
        if window <= len(stream):
            starts = np.linspace(0, len(stream) - window, min(1000, len(stream) // window)).astype(int)
            entropies = [token_entropy(stream[start : start + window]) for start in starts]
            floors.append((window, float(np.percentile(entropies, 1))))
    return tuple(floors)
