"""What sampling needs to know of the training data: its entropies, in nats, and its characters."""

import math
from collections.abc import Sequence

import numpy as np

from bd3lm.data.token_store import TokenStore
from bd3lm.data.tokenizer import Tokenizer

_WINDOWS = (8, 16, 32, 64, 128, 256, 512, 1024)
_LENGTHS = (1024, 4096, 16384)
_SAMPLE_TOKENS = 2_000_000
MAX_ALPHABET = 64  # The amino acids in both cases, with their marks.


def token_entropy(tokens: Sequence[int] | np.ndarray) -> float:
    """Return -sum of f log f, over the frequencies f of the distinct tokens."""
    frequencies = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(abs((frequencies * np.log(frequencies)).sum()))


def _spelled(tokens: Sequence[int] | np.ndarray) -> str:
    """Spell each token as one character, so that a substring search can be used."""
    return "".join(map(chr, np.asarray(tokens).tolist()))


def _repeats(text: str) -> bool:
    period = text.find(text[: len(text) - len(text) // 3], 1)
    return period > 0 and text[period:] == text[:-period]


def is_loop(tokens: Sequence[int] | np.ndarray) -> bool:
    """Return whether they are one phrase, three times or more.

    A long phrase has the entropy of ordinary text.
    """
    return _repeats(_spelled(tokens))


def is_degenerate(tokens: list[int], threshold: float, or_loop: bool) -> bool:
    """Return whether the `token_entropy` is below the threshold, or the tokens are a loop.

    The number of distinct tokens is quick to count, and rules both out for most text.
    """
    n, distinct = len(tokens), len(set(tokens))
    most = n - distinct + 1  # The entropy is lowest if one token takes all the places that are left.
    may_be_low = math.log(n) - most / n * math.log(most) < threshold + 1e-9
    return (may_be_low and token_entropy(tokens) < threshold) or (
        or_loop and 3 * distinct <= n and is_loop(tokens)
    )


def sample_stream(store: TokenStore, eos_id: int) -> np.ndarray:
    """Return the corpus with EOS after each document, or about 2 million tokens of a large one."""
    order = np.random.default_rng(0).permutation(len(store))
    enough = np.searchsorted(np.cumsum(store.index["length"][order] + 1, dtype=np.int64), _SAMPLE_TOKENS)
    chosen = np.sort(order[: enough + 1])
    return np.concatenate([np.append(store[index][:_SAMPLE_TOKENS], eos_id) for index in chosen])


def window_entropies(stream: np.ndarray, window: int) -> np.ndarray:
    """Return the `token_entropy` of each window of the stream, where each overlaps the next by half."""
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(stream, window)[:: window // 2])
    opens_run = np.ones(windows.shape, dtype=bool)
    opens_run[:, 1:] = windows[:, 1:] != windows[:, :-1]
    starts = np.flatnonzero(opens_run)
    frequencies = np.diff(starts, append=windows.size) / window
    return np.abs(np.bincount(starts // window, frequencies * np.log(frequencies)))


def entropy_floors(stream: np.ndarray) -> tuple[tuple[int, int, float], ...]:
    """Return (window, length, floor) triples. At most one stretch in 200 has a window below the floor.

    At the greatest length the stream has fewer than 200 stretches, so that floor is its lowest window.
    A loop counts as 0, so data that has loops gets no floor.
    """
    floors, text = [], _spelled(stream)
    for window in [window for window in _WINDOWS if window <= len(stream)]:
        entropies = window_entropies(stream, window)
        few_tokens = np.flatnonzero(entropies <= np.log(window / 3) + 1e-9)
        starts = (few_tokens * (window // 2)).tolist()
        entropies[few_tokens[[_repeats(text[start : start + window]) for start in starts]]] = 0
        for length in _LENGTHS:
            lowest = np.minimum.reduceat(entropies, np.arange(0, len(entropies), 2 * length // window))
            floors.append((window, length, round(float(np.sort(lowest)[len(lowest) // 200]), 4)))
    return tuple(floors)


def is_alphabet(stream: np.ndarray, tokenizer: Tokenizer) -> bool:
    """Return whether the text has only a few characters and no spaces, as bases and amino acids do."""
    characters = set(tokenizer.backend.decode(np.unique(stream).tolist()))
    return len(characters) <= MAX_ALPHABET and " " not in characters
