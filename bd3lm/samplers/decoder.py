"""The sampler's forward passes, and the cache that they share."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bd3lm.data.batch import PackedBatch
from bd3lm.models.attention.processor import AttentionProcessor
from bd3lm.models.backbone import Backbone
from bd3lm.models.cache import KVCache, Prefill, Step
from bd3lm.models.visibility import CLEAN, Layout
from bd3lm.samplers.graphs import Graphed


class Decoder:
    """Runs up to `batch` rows of at most `capacity` slots each.

    Args:
        graph: replay passes as CUDA graphs: `true`, `false`, or `auto`, which may fall back.
    """

    def __init__(
        self,
        backbone: Backbone,
        processor: AttentionProcessor,
        block_size: int,
        batch: int,
        capacity: int,
        use_cache: bool,
        graph: bool | str = False,
    ) -> None:
        self.backbone, self.head, self.processor = backbone, backbone.head, processor
        self.device = processor.device
        self.block_size, self.batch, self.capacity = block_size, batch, capacity
        shape = batch, backbone.kv_heads, capacity, backbone.head_dim
        self.cache = KVCache(len(backbone.layers), shape, self.device, processor.dtype) if use_cache else None
        self._graphed = Graphed(required=graph is True) if graph and use_cache else None

    def send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def prefill(self, rows: Sequence[int], prefixes: Sequence[Sequence[int]]) -> None:
        """Cache whole clean blocks from position 0. No block sees the padding that comes after it."""
        assert self.cache is not None
        tokens = padded(prefixes)
        width = tokens.shape[1]
        batch = PackedBatch.from_boundaries(torch.zeros(width), torch.tensor([0, width]))
        self.backbone(
            self.send(tokens),
            torch.arange(width, device=self.device).expand(tokens.shape),
            self.processor.prefill_plan(Layout.of(batch, self.block_size, [CLEAN])),
            torch.zeros(tokens.shape, device=self.device),
            Prefill(self.cache, self.send(np.array(rows))),
            rows=torch.zeros(1, dtype=torch.long, device=self.device),
        )

    def forward(
        self, span: int, tokens: Tensor, cached: Tensor, start: Tensor, rate: Tensor, wanted: Tensor
    ) -> Tensor:
        """One pass, with no value read back: logits (rows, n, vocabulary) at the columns `wanted`.

        A row's `tokens` take the slots from `cached` on: clean ones up to `start`, which the pass
        commits, then copies of the noisy block, then anything. `span` bounds the slots in use.
        """
        rows, width = tokens.shape
        slots = cached[:, None] + torch.arange(width, device=tokens.device)
        beyond = slots - start[:, None]
        hidden = self.backbone(
            tokens,
            torch.where(beyond < 0, slots, start[:, None] + beyond % self.block_size),
            self.processor.decode_plan(cached, start, width, span, self.block_size),
            rate[:, None] * (beyond >= 0),
            None if self.cache is None else Step(self.cache, slots, span),
            (wanted + width * torch.arange(rows, device=tokens.device)[:, None]).flatten(),
        )
        return self.head.logits(hidden).unflatten(0, wanted.shape)

    def step(
        self, span: int, tokens: Tensor, cached: Tensor, start: Tensor, rate: Tensor, wanted: Tensor
    ) -> Tensor:
        """`forward`; or its graph, with the inputs padded to one of a few shapes."""
        if self._graphed is None:
            return self.forward(span, tokens, cached, start, rate, wanted)
        rows, n = wanted.shape
        wanted = F.pad(wanted, (0, (1 << (n - 1).bit_length()) - n))
        inputs = (tokens, cached, start, rate, wanted)
        full = (F.pad(x, (0, 0) * (x.ndim - 1) + (0, self.batch - rows)) for x in inputs)
        return self._graphed(functools.partial(self.forward, self.capacity), *full)[:rows, :n]


def padded(rows: Sequence[Sequence[int]], value: int = 0) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
