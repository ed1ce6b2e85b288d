"""Attention of a few queries on a KV cache. Each row reads only its own length of the cache."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bd3lm.models.fast.kernels.launching import launch, wait_for_inputs

# With fewer programs than a GPU has multiprocessors, the keys are split among further programs.
_ENOUGH_PROGRAMS = 128
_FEW: dict[str, Any] = {"split": 128, "TILE_K": 128, "num_warps": 4, "num_stages": 1}
_MANY: dict[str, Any] = {"split": None, "TILE_K": 64, "num_warps": 2, "num_stages": 3}


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, n_cached: Tensor, scale: float) -> Tensor:
    """Do as `DecodeSDPA.attend` does. A row's queries see no key past `n_cached` and their own."""
    (rows, heads, width, dim), (kv_heads, span) = q.shape, k.shape[1:3]
    groups = heads // kv_heads
    tile = 16 if width * groups <= 32 else 64
    grid = rows * kv_heads, triton.cdiv(width * groups, tile)
    options = dict(_FEW if grid[0] * grid[1] < _ENOUGH_PROGRAMS else _MANY)
    split = options.pop("split") or span
    parts = triton.cdiv(span, split)
    out = partial = q.new_empty(rows, width, heads, dim)
    log_sums = None
    if parts > 1:
        partial = q.new_empty(rows, width, heads, parts, dim, dtype=torch.float32)
        log_sums = q.new_empty(rows, width, heads, parts, dtype=torch.float32)
    strides = q.stride(), k.stride(), v.stride(), mask.stride()
    arguments = q, k, v, mask, n_cached, partial, log_sums, *strides, width, span, split, scale
    launch(
        _attend, (*grid, parts), *arguments, KV_HEADS=kv_heads, GROUPS=groups, DIM=dim, TILE_Q=tile, **options
    )
    if parts > 1:
        padded = triton.next_power_of_2(parts)
        launch(
            _join, (rows * width * heads,), partial, log_sums, out, parts, PARTS=padded, DIM=dim, num_warps=1
        )
    return out


@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    n_cached: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    q_stride: tl.tuple,
    k_stride: tl.tuple,
    v_stride: tl.tuple,
    mask_stride: tl.tuple,
    width: tl.tensor,
    span: tl.tensor,
    split: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """One program takes one key head of one row, a tile of the queries that share it, and `split` keys."""
    row, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    index = tl.program_id(1) * TILE_Q + tl.arange(0, TILE_Q)
    query, head = index // GROUPS, kv_head * GROUPS + index % GROUPS
    is_query, feature = query < width, tl.arange(0, DIM)[None, :]
    q += row * q_stride[0] + (head * q_stride[1] + query * q_stride[2])[:, None] + feature * q_stride[3]
    k += row * k_stride[0] + kv_head * k_stride[1] + feature * k_stride[3]
    v += row * v_stride[0] + kv_head * v_stride[1] + feature * v_stride[3]
    mask += row * mask_stride[0] + query[:, None] * mask_stride[2]

    wait_for_inputs(OVERLAPS)
    queries = tl.load(q, is_query[:, None], 0.0)
    start = tl.program_id(2) * split
    stop = tl.minimum(start + split, span)
    end = tl.minimum(stop, tl.load(n_cached + row).to(tl.int32) + width)
    largest = tl.full((TILE_Q,), -1e30, tl.float32)  # Finite, since a query may see no key of a tile.
    total, result = tl.zeros((TILE_Q,), tl.float32), tl.zeros((TILE_Q, DIM), tl.float32)
    for first in range(start, end, TILE_K):
        key = tl.multiple_of(first, 16) + tl.arange(0, TILE_K)
        keys = tl.load(k + key[:, None] * k_stride[2], key[:, None] < end, 0.0)
        values = tl.load(v + key[:, None] * v_stride[2], key[:, None] < end, 0.0)
        bias = tl.load(mask + key[None, :] * mask_stride[3], is_query[:, None] & (key < span), 0.0)
        scores = tl.where(key < end, tl.dot(queries, keys.T) * scale + bias, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None])
        total, largest = total * decay + tl.sum(weights, 1), new_largest

    place = ((row * width + query) * KV_HEADS * GROUPS + head) * tl.num_programs(2) + tl.program_id(2)
    total = tl.maximum(total, 1e-30)
    tl.store(out + place[:, None] * DIM + feature, result / total[:, None], is_query[:, None])
    if log_sums is not None:
        tl.store(log_sums + place, largest + tl.log(total), is_query)


@triton.jit
def _join(
    partial: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Average one query's results over the parts of the cache, each weighted by its share of the softmax."""
    part, feature = tl.arange(0, PARTS), tl.arange(0, DIM)
    place = tl.program_id(0) * parts + part
    wait_for_inputs(OVERLAPS)
    sums = tl.load(log_sums + place, part < parts, float("-inf"))
    results = tl.load(partial + place[:, None] * DIM + feature, part[:, None] < parts, 0.0)
    weights = tl.exp(sums - tl.max(sums))
    tl.store(out + tl.program_id(0) * DIM + feature, tl.sum(results * weights[:, None], 0) / tl.sum(weights))
