"""FlexAttention, with block masks that are built without the dense square."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from bd3lm.models.attention.sdpa import send, tile_table
from bd3lm.models.attention_mask import AttentionLayout, TokenCoords, visible
from bd3lm.models.fast.compiling import compiled

TILE = 128


def block_mask(layout: AttentionLayout, n_queries: int, device: torch.device) -> BlockMask:
    """Return the mask for the last `n_queries` positions.

    Its tensors' shapes do not depend on the packing.
    """

    def padded(coords: TokenCoords, segment: int) -> TokenCoords:
        # Kernels ask about whole tiles, so the coordinates reach to a tile's end.
        return coords.map(lambda x: F.pad(x, (0, -x.shape[1] % TILE), value=segment).contiguous())

    queries, keys = (padded(layout.coords.map(lambda x: x[:, -n_queries:]), -1), padded(layout.coords, -2))
    some, full = tile_table(
        queries, keys, range(0, n_queries, TILE), range(0, layout.seq_len, TILE), layout.window
    )

    def listed(table: Tensor) -> tuple[Tensor, Tensor]:
        chosen = table[:, None].int()
        order = chosen.argsort(dim=-1, descending=True, stable=True)
        return send(chosen.sum(-1).int(), device), send(order.int(), device)

    queries, keys = (coords.map(lambda x: send(x, device)) for coords in (queries, keys))
    window = layout.window

    def mask_mod(row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return visible(queries.map(lambda x: x[row, q]), keys.map(lambda x: x[row, k]), window)

    return BlockMask.from_kv_blocks(
        *listed(some & ~full), *listed(full), TILE, mask_mod, seq_lengths=(n_queries, layout.seq_len)
    )


class FlexPlan:
    def __init__(self, layout: AttentionLayout, n_outputs: int, device: torch.device) -> None:
        self.n_outputs = n_outputs
        self.whole = block_mask(layout, layout.seq_len, device)
        self.last = self.whole if n_outputs == layout.seq_len else block_mask(layout, n_outputs, device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        kernel: Callable[..., Tensor] = flex_attention
        if not torch.compiler.is_compiling():
            # Uncompiled, flex ignores the block table. Its CPU kernels need fixed shapes.
            kernel = compiled(flex_attention, "model.attn_backend=sdpa", False if q.is_cpu else None)
        mask = self.whole if q.shape[2] == k.shape[2] else self.last
        q, k, v = (x.to(v.dtype).contiguous() if x.is_cpu else x.to(v.dtype) for x in (q, k, v))
        # For under 128 queries it would pick its decoding kernel, which fails on grouped heads.
        options, grouped = None if q.is_cpu else {"BACKEND": "TRITON"}, q.shape[1] != k.shape[1]
        out = kernel(q, k, v, block_mask=mask, scale=scale, enable_gqa=grouped, kernel_options=options)
        return out.transpose(1, 2)
