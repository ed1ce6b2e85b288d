"""The KV cache, and attention on it. The caller owns a cache, and a backbone only calls `extend`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from bd3lm.models.attention.sdpa import sdpa
from bd3lm.models.attention_mask import CLEAN, NOISY, TokenCoords
from bd3lm.models.fast.layers import is_cpu_bfloat16


class Cache(Protocol):
    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Take a pass's keys and values, (rows, heads, seq, dim), and return all those to attend to."""


class KVCache:
    """Keys and values for each layer, (batch slots, heads, capacity, dim).

    A finished token is stored at its position. A pass writes its noisy tokens after those, and the next
    pass overwrites them.
    """

    def __init__(self, backbone: Any, batch_size: int, device: torch.device, dtype: torch.dtype) -> None:
        shapes = [(batch_size, heads, 0, dim) for heads, dim in backbone.cache_shapes()]
        self.keys = [torch.zeros(shape, device=device, dtype=dtype) for shape in shapes]
        self.values = self.keys.copy()
        self.capacity = 0

    def grow(self, capacity: int) -> None:
        for stores in (self.keys, self.values):
            for layer, store in enumerate(stores):
                # A masked entry still takes part in the product, so it must be 0 and never NaN.
                stores[layer] = F.pad(store, (0, 0, 0, capacity - self.capacity))
        self.capacity = capacity

    def move(self, source: int, target: int, length: int) -> None:
        """Move a sequence's first `length` entries from batch slot `source` to slot `target`."""
        for store in self.keys + self.values:
            store[target, :, :length] = store[source, :, :length]


@dataclass(frozen=True)
class PrefillCache:
    """Stores a pass over prompts in the batch `slots`. The pass attends only to itself."""

    cache: KVCache
    slots: Tensor

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        for store, new in ((self.cache.keys[layer], k), (self.cache.values[layer], v)):
            store[self.slots, :, : new.shape[2]] = new.to(store.dtype)
        return k, v


@dataclass(frozen=True)
class DecodeCache:
    """Stores a pass in the batch `slots`, (rows, 1), at `columns`, (rows, seq). It returns `span` entries."""

    cache: KVCache
    slots: Tensor
    columns: Tensor
    span: int

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        if k.is_cpu and k.shape[0] == keys.shape[0] == 1 and k.dtype == v.dtype == keys.dtype:
            columns, span = self.columns[0], self.span  # One slot takes fewer operators.
            keys, values = keys.index_copy_(2, columns, k), values.index_copy_(2, columns, v)
            return keys.narrow(2, 0, span), values.narrow(2, 0, span)
        # Compiled, a scatter or a write to a view would become a copy of the whole cache.
        keys[self.slots, :, self.columns] = k.transpose(1, 2).to(keys.dtype)
        values[self.slots, :, self.columns] = v.transpose(1, 2).to(values.dtype)
        return keys[: k.shape[0], :, : self.span], values[: k.shape[0], :, : self.span]


@dataclass(frozen=True)
class CleanStreamCache:
    """Keeps the first pass, which is the clean one, and puts it before each later pass."""

    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self.layers[layer] = k, v
            return k, v
        clean_k, clean_v = self.layers[layer]
        return torch.cat([clean_k, k], 2), torch.cat([clean_v, v], 2)


class CacheLayout(NamedTuple):
    """What the cache's columns hold during one pass: clean tokens, and then noisy blocks of `block_size`.

    Attributes:
        clean_block: how many clean tokens see each other both ways.
        back: the first noisy block stands this many positions before the end of the clean tokens.
        step: each later one stands this many positions after the one before. At 0 they are copies.
    """

    block_size: int
    clean_block: int
    back: int = 0
    step: int = 0

    def locate(self, columns: Tensor, noisy_start: Tensor, end: Tensor | None) -> TokenCoords:
        """Return the coordinates of `columns`, which is (rows, n) or (n,).

        The clean tokens end at `noisy_start`, and blocks are counted from there. Positions from `end` on
        are padding. Both are (rows,).
        """
        beyond = columns - noisy_start[:, None]
        copy, clean = beyond // self.block_size, beyond < 0
        first = torch.where(clean, columns, noisy_start[:, None] - self.back + self.step * copy)
        stream = torch.where(clean, CLEAN, NOISY + copy)
        positions = torch.where(clean, columns, first + beyond % self.block_size)
        segment = torch.zeros_like(stream) if end is None else (positions >= end[:, None]).long()
        return TokenCoords(segment, (first - noisy_start[:, None]) // self.clean_block, stream, positions)


@dataclass(frozen=True)
class DecodeSDPA:
    """The `AttentionPlan` for a few queries on many keys. `mask` is additive, (rows, 1, q, k)."""

    mask: Tensor
    n_outputs: int
    _repeated: dict[int, Tensor] = field(default_factory=dict, init=False)  # The mask, for all layers.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        # The heads that share a key run as one longer head, so that the keys are never copied.
        rows, heads, width, dim = q.shape
        groups, mask = heads // k.shape[1], self.mask
        if groups > 1 and width > 1:
            if groups not in self._repeated:
                self._repeated[groups] = mask.repeat(1, 1, groups, 1)
            mask = self._repeated[groups]
        folded = q.reshape(rows, k.shape[1], groups * width, dim)
        if prefers_products(k) and k.is_contiguous():
            scores = torch.add(mask.float(), folded @ k.mT, alpha=scale or dim**-0.5)
            out = scores.softmax(-1).to(v.dtype) @ v
        else:
            out = sdpa(folded, k, v, mask, scale)
        if width == 1:
            return out.reshape(rows, 1, heads, dim)
        return out.unflatten(2, (groups, width)).permute(0, 3, 1, 2, 4).flatten(2, 3)


def prefers_products(keys: Tensor) -> bool:
    """For a large batch in bfloat16 on a CPU, two products over the whole cache take half of SDPA's time."""
    return keys.shape[0] >= 32 and is_cpu_bfloat16(keys)
