"""torch's scaled dot-product attention (SDPA) on packed rows."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bd3lm.models.attention_mask import AttentionLayout, TokenCoords, Window, dense_mask, visible

_GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_KEPT_MASK_ENTRIES = 2**23  # Past this, each layer builds a tile's mask again.


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. It is pinned first, so that the copy does not wait for earlier work."""
    return (x.contiguous().pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Call SDPA without cuDNN, which an H100 would choose. It prepares a plan for each new shape."""
    with contextlib.nullcontext() if q.is_cpu else sdpa_kernel(_GPU_KERNELS):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Give the keys and values as many heads as `q`. SDPA's masked GPU kernel takes no grouped heads."""
    if (groups := q.shape[1] // k.shape[1]) > 1:
        return k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    return k, v


class DenseSDPA:
    """SDPA with one mask over whole rows. Its shapes do not depend on the packing, so it can be compiled."""

    def __init__(self, layout: AttentionLayout, n_outputs: int, device: torch.device) -> None:
        coords = layout.coords.map(lambda x: send(x, device))
        self.mask, self.n_outputs = dense_mask(coords, coords, layout.window), n_outputs

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        mask = self.mask[:, :, -q.shape[2] :]
        return sdpa(q, *repeat_heads(q, k, v), mask, scale).transpose(1, 2)


def tile_table(
    queries: TokenCoords,
    keys: TokenCoords,
    query_starts: Sequence[int],
    key_starts: Sequence[int],
    window: Window | None = None,
) -> tuple[Tensor, Tensor]:
    """Return two tables (rows, q tiles, k tiles): where any key may be seen, and where all are seen.

    It asks `visible` about the tiles' extremes, so its cost does not depend on the tiles' size.
    """

    def extremes(values: Tensor, starts: Sequence[int], axis: int) -> list[Tensor]:
        ends = (end.reduceat(values.numpy(), starts, axis=1) for end in (np.minimum, np.maximum))
        return [torch.from_numpy(end).unsqueeze(axis) for end in ends]

    best, worst = [], []
    for query, key in zip(queries[:3], keys[:3], strict=True):
        (q_low, q_high), (k_low, k_high) = (extremes(query, query_starts, 2), extremes(key, key_starts, 1))
        nearest = k_low.clamp(q_low, q_high)
        best.append(((nearest, nearest.clamp(k_low, k_high)), (q_high, k_low)))
        worst.append(((q_low, k_high), (q_high, k_low)))

    def ask(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        query, key = (TokenCoords._make([*side, torch.zeros(())]) for side in zip(*pairs, strict=True))
        return visible(query, key)

    # The rule has two clauses: one is likeliest where all is equal, the other where the key is lowest.
    some = ask([pair[0] for pair in best]) | ask([best[0][0], best[1][1], best[2][1]])
    full = torch.stack([ask(pairs) for pairs in itertools.product(*worst)]).all(0)
    if window is not None:
        q_low, q_high = extremes(window.coordinate(queries), query_starts, 2)
        k_low, k_high = extremes(window.coordinate(keys), key_starts, 1)
        some &= torch.maximum(q_low - k_high, k_low - q_high) < window.size
        full &= torch.maximum(q_high - k_low, k_high - q_low) < window.size
    return some, full


@dataclass
class _Tile:
    """A run of queries, and the runs of keys that any of them sees."""

    rows: slice
    queries: slice
    keys: list[slice]
    tile_coords: TokenCoords | None  # None where every query sees every key.
    window: Window | None
    keep: bool
    kept: Tensor | None = None

    def gather(self, x: Tensor) -> Tensor:
        parts = [x[self.rows, :, run] for run in self.keys]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def scatter_add(self, total: Tensor, part: Tensor) -> None:
        for run, piece in zip(self.keys, part.split([r.stop - r.start for r in self.keys], 2), strict=True):
            total[self.rows, :, run].add_(piece)

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        if self.tile_coords is None or (self.kept is not None and self.kept.dtype == dtype):
            return self.kept
        keys = self.tile_coords.map(lambda x: torch.cat([x[:, run] for run in self.keys], 1))
        seen = dense_mask(self.tile_coords.map(lambda x: x[:, self.queries]), keys, self.window)
        bias = torch.where(seen, 0.0, -torch.inf).to(dtype)
        self.kept = bias if self.keep else None
        return bias


class TiledSDPA:
    """SDPA on those tiles of the mask that are not empty. Its memory is linear in the length."""

    def __init__(self, layout: AttentionLayout, n_outputs: int, device: torch.device) -> None:
        self.n_outputs = n_outputs
        length, coords = layout.length, layout.coords
        on_cpu = device.type == "cpu"
        size = (64 if length <= 512 else 128) if on_cpu else 512
        starts = [at for at in range(layout.seq_len) if at % length % size == 0]
        edges = [*starts, layout.seq_len]
        alike = all(bool((x == x[:1]).all()) for x in coords)
        if alike:
            coords = coords.map(lambda x: x[:1])
        some, full = (table.numpy() for table in tile_table(coords, coords, starts, starts, layout.window))
        coords = coords.map(lambda x: send(x, device))
        # A row by itself skips more tiles; rows together make fewer calls.
        together = alike or length <= 256 or not on_cpu
        groups = [slice(None)] if together else [slice(row, row + 1) for row in range(len(some))]
        self.tiles: list[_Tile] = []
        entries = 0
        for rows in groups:
            tile_coords = TokenCoords(*(x[rows] for x in coords))
            for index in range(len(starts)):
                seen = np.any(some[rows, index], axis=0)
                turns = np.flatnonzero(np.diff(np.r_[False, seen, False])).reshape(-1, 2)
                keys = [slice(edges[first], edges[last]) for first, last in turns]
                masked = not full[rows, index][:, seen].all()
                entries += masked * len(tile_coords.segment) * size * size * int(seen.sum())
                queries = slice(edges[index], edges[index + 1])
                keep = entries <= _KEPT_MASK_ENTRIES
                self.tiles.append(
                    _Tile(rows, queries, keys, tile_coords if masked else None, layout.window, keep)
                )

    def covering(self, q: Tensor, k: Tensor) -> Iterator[tuple[_Tile, tuple[slice, ...]]]:
        """Yield the tiles of the queries that are present, each with its index into `q`."""
        absent = k.shape[2] - q.shape[2]
        for tile in self.tiles:
            if tile.queries.start >= absent:
                yield (
                    tile,
                    (tile.rows, slice(None), slice(tile.queries.start - absent, tile.queries.stop - absent)),
                )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        k, v = repeat_heads(q, k, v)
        return _TiledAttention.apply(q.to(v.dtype), k.to(v.dtype), v, self, scale).transpose(1, 2)


def _has_cpu_kernel(x: Tensor) -> bool:
    return x.device.type == "cpu"


def _token_major_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[2], x.shape[1], x.shape[3]).transpose(1, 2)


class _TiledAttention(torch.autograd.Function):
    """Plain autograd would keep each tile's gathered keys and values, and their sum is quadratic.

    On CPU we call SDPA's own forward and backward kernels. Elsewhere a tile is computed again.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: TiledSDPA, scale: float | None) -> Tensor:
        out = _token_major_like(q)
        ctx.plan, ctx.scale, ctx.log_sums = plan, scale, []
        for tile, at in plan.covering(q, k):
            inputs, bias = (q[at], tile.gather(k), tile.gather(v)), tile.bias(q.dtype)
            if _has_cpu_kernel(q):
                out[at], log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    *inputs, attn_mask=bias, scale=scale
                )
                ctx.log_sums.append(log_sum)
            else:
                out[at] = sdpa(*inputs, bias, scale)
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        dq, dk, dv = _token_major_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for number, (tile, at) in enumerate(ctx.plan.covering(q, k)):
            inputs, bias = (q[at], tile.gather(k), tile.gather(v)), tile.bias(q.dtype)
            if _has_cpu_kernel(q):
                parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    grads[0][at],
                    *inputs,
                    out[at],
                    ctx.log_sums[number],
                    0.0,
                    False,
                    attn_mask=bias,
                    scale=ctx.scale,
                )
            else:
                with torch.enable_grad():
                    query, key, value = leaves = [x.detach().requires_grad_() for x in inputs]
                    again = sdpa(query, key, value, bias, ctx.scale)
                parts = torch.autograd.grad(again, leaves, grads[0][at])
            dq[at] = parts[0]
            tile.scatter_add(dk, parts[1])
            tile.scatter_add(dv, parts[2])
        return dq, dk, dv, None, None
