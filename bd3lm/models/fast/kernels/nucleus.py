"""Draws as `draw(TokenFilter(logits), uniform)` does, up to float64's rounding, and without sorting.

Logits map to 32-bit keys in the same order. The key at the edge of the nucleus is the largest for which the
tokens from that key up have enough probability. Each round of the search finds a few more of its bits.
A program works on one chunk of one row, and the next kernel adds up the chunks.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bd3lm.models.fast.kernels.launching import launch, wait_for_inputs

_MOST_CHUNKS, _BITS, _WARPS = 128, 4, 4


def draw(logits: Tensor, largest: Tensor, uniform: Tensor, table: Tensor, has_nucleus: bool) -> Tensor:
    """Map logits (rows, vocabulary) to tokens (rows,). `largest` is each row's largest logit.

    A row's line of the `table`, (rows, 4) in float64, begins with its temperature, its nucleus, and 1 if
    its rule is `within`.
    """
    rows, size = logits.shape
    chunk = max(triton.next_power_of_2(size) // _MOST_CHUNKS, 128)
    n_chunks, rounds = triton.cdiv(size, chunk), triton.cdiv(32, _BITS) if has_nucleus else 0
    padded = triton.next_power_of_2(n_chunks)
    masses = logits.new_empty(rows, rounds + 1, padded, 2**_BITS, dtype=torch.float64)
    edges = logits.new_empty(rows, rounds + 1, dtype=torch.long)
    tokens = logits.new_empty(rows, dtype=torch.long)
    shared = logits.contiguous(), largest.contiguous(), masses, edges, table.contiguous()
    options: dict[str, Any] = {
        "SIZE": size,
        "CHUNK": chunk,
        "CHUNKS": padded,
        "ROUNDS": rounds,
        "BITS": _BITS,
        "num_warps": _WARPS,
    }
    for number in range(rounds + 1):
        # The first does not start early, so that all the others may read the logits before they wait.
        stage = {"IS_FIRST": number == 0, "IS_LAST": number == rounds, "starts_early": number > 0}
        launch(_search, (rows, n_chunks), *shared, number, **stage, **options)
    launch(_pick, (rows,), *shared, uniform.contiguous(), tokens, **options)
    return tokens


@triton.jit
def _filter_of_row(table: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    line = table + 4 * tl.program_id(0)
    return tl.load(line), tl.load(line + 1), tl.load(line + 2) > 0


@triton.jit
def _read(
    logits: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
    chunk: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a chunk's keys, and its probabilities times the row's normaliser."""
    row, ids = tl.program_id(0).to(tl.int64), chunk * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + row * SIZE + ids, ids < SIZE, float("-inf"))
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True)).to(tl.int64)
    weights = tl.exp((values.to(tl.float64) - tl.load(largest + row).to(tl.float64)) / temperature)
    return tl.where(bits < 0, -1 - bits, bits + 2**31), weights


@triton.jit(do_not_specialize=["number"])
def _search(
    logits: tl.tensor,
    largest: tl.tensor,
    masses: tl.tensor,
    edges: tl.tensor,
    table: tl.tensor,
    number: tl.tensor,
    IS_FIRST: tl.constexpr,
    IS_LAST: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROUNDS: tl.constexpr,
    BITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Take the bits that the last round found, and weigh this chunk's tokens for each value of the next ones.

    The last call has the whole edge. It stores the mass above it, and its tokens' number and weight.
    """
    DIGITS: tl.constexpr = 2**BITS
    row, chunk, digit, chunks = tl.program_id(0), tl.program_id(1), tl.arange(0, DIGITS), tl.arange(0, CHUNKS)
    temperature, p_nucleus, is_within = _filter_of_row(table)
    keys, weights = _read(logits, largest, temperature, chunk, SIZE, CHUNK)
    masses += row * (ROUNDS + 1) * CHUNKS * DIGITS
    edges += row * (ROUNDS + 1)
    n_open = ((ROUNDS - number) * BITS).to(tl.int64)  # The bits of the edge that are not known yet.

    wait_for_inputs(OVERLAPS)
    edge = tl.zeros((), tl.int64)
    if not IS_FIRST:
        is_chunk = chunks * CHUNK < SIZE
        found = tl.load(
            masses + (((number - 1) * CHUNKS + chunks) * DIGITS)[:, None] + digit, is_chunk[:, None], 0.0
        )
        whole, edge = tl.load(masses + chunks * DIGITS, is_chunk, 0.0), tl.load(edges + number - 1)
        sums, wanted = tl.sum(found, 0), p_nucleus * tl.sum(whole)
        is_enough = tl.where(is_within, sums > wanted, sums >= wanted)
        edge += tl.max(tl.where(is_enough, digit, 0)).to(tl.int64) << n_open
    tl.store(edges + number, edge, chunk == 0)
    masses += (number * CHUNKS + chunk) * DIGITS
    if IS_LAST:
        tl.store(masses, tl.sum(tl.where(keys > edge, weights, 0.0)))
        tl.store(masses + 1, tl.sum((keys == edge).to(tl.float64)))
        tl.store(masses + 2, tl.max(tl.where(keys == edge, weights, 0.0)))
    else:
        reached = tl.minimum((keys - edge) >> (n_open - BITS), DIGITS).to(tl.int32)
        reached = tl.where(keys < edge, -1, reached)
        tl.store(
            masses + digit, tl.sum(tl.where(reached[None, :] >= digit[:, None], weights[None, :], 0.0), 1)
        )


@triton.jit
def _invert(weights: tl.tensor, level: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Return where the running sum passes `level`. Despite rounding, that is never at a weight of 0."""
    index = tl.arange(0, N)
    first = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > level), index, N))
    return tl.minimum(first, tl.max(tl.where(weights > 0, index, 0)))


@triton.jit
def _pick(
    logits: tl.tensor,
    largest: tl.tensor,
    masses: tl.tensor,
    edges: tl.tensor,
    table: tl.tensor,
    uniform: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROUNDS: tl.constexpr,
    BITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Draw a chunk, and then a token in it. Of the tokens at the edge, those with the lower ids stay."""
    DIGITS: tl.constexpr = 2**BITS
    row, chunks = tl.program_id(0), tl.arange(0, CHUNKS)
    is_chunk = chunks * CHUNK < SIZE
    masses += (row * (ROUNDS + 1) * CHUNKS + chunks) * DIGITS
    last = masses + ROUNDS * CHUNKS * DIGITS
    temperature, p_nucleus, is_within = _filter_of_row(table)

    wait_for_inputs(OVERLAPS)
    whole, above = tl.load(masses, is_chunk, 0.0), tl.load(last, is_chunk, 0.0)
    ties, tie_weights = tl.load(last + 1, is_chunk, 0.0), tl.load(last + 2, is_chunk, 0.0)
    edge, level = tl.load(edges + row * (ROUNDS + 1) + ROUNDS), tl.load(uniform + row)
    tie_weight, mass_above = tl.max(tie_weights), tl.sum(above)
    room = (p_nucleus * tl.sum(whole) - mass_above) / tl.where(tie_weight > 0, tie_weight, 1.0)
    n_kept = tl.where(is_within, tl.floor(room), tl.ceil(room))
    n_kept = tl.maximum(n_kept, (mass_above == 0).to(tl.float64))  # The likeliest token always stays.
    kept = tl.minimum(tl.maximum(n_kept - (tl.cumsum(ties, 0) - ties), 0.0), ties)
    shares = above + kept * tie_weight
    level *= tl.sum(shares)
    chunk = _invert(shares, level, CHUNKS)

    keys, weights = _read(logits, largest, temperature, chunk, SIZE, CHUNK)
    is_tie = keys == edge
    stays = (keys > edge) | (
        is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= tl.sum(tl.where(chunks == chunk, kept, 0.0)))
    )
    level -= tl.sum(tl.where(chunks < chunk, shares, 0.0))
    tl.store(tokens + row, chunk * CHUNK + _invert(tl.where(stays, weights, 0.0), level, CHUNK))
