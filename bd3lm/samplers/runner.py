"""Runs the network on a KV cache. It is the built-in `Denoiser`."""

from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bd3lm.data.batch import PackedBatch
from bd3lm.data.tokenizer import common_prefix_length
from bd3lm.models.attention.flash import FlashDecodePlan
from bd3lm.models.attention.triton import TritonDecodePlan
from bd3lm.models.attention_mask import CLEAN, AttentionLayout, AttentionPlan, Window, dense_mask, with_window
from bd3lm.models.fast.decoding import arrange_weights
from bd3lm.models.kv_cache import (
    CacheLayout,
    DecodeCache,
    DecodeSDPA,
    KVCache,
    PrefillCache,
    prefers_products,
)
from bd3lm.models.network import Inputs, Network
from bd3lm.samplers.denoisers.base import Denoiser
from bd3lm.samplers.params import EngineSettings
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.sequence import Sequence, padded

_PREFILL_TOKENS = 8192  # Bounds the activations of one prefill pass.


class DecodeInputs(NamedTuple):
    """Each row's cache offsets and uncached tokens, for one pass. It holds arrays first, and then tensors.

    A row's pass holds its pending tokens, which are finished but not cached yet, and then its new tokens.

    Attributes:
        pending: (rows, n) those pending tokens, padded. A row has `n_pending`, (rows, 1), of them.
        order: (rows, n + width) the gather index that drops the padding between pending and new tokens.
        n_cached: (rows,) the first cache column that the pass writes.
        noisy_start: (rows,) the column at which the noisy tokens begin.
        end: (rows,) where each row's padding begins, if rows differ in length.
    """

    pending: Any
    n_pending: Any
    order: Any
    n_cached: Any
    noisy_start: Any
    end: Any = None

    def join(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.pending, tokens], 1).gather(1, self.order) if self.pending.shape[1] else tokens

    def join_previous(self, previous: Tensor | None) -> Tensor | None:
        """As `join`, for (rows, width, hidden size). A pending token gets zeros."""
        if previous is None or not self.pending.shape[1]:
            return previous
        return F.pad(previous, (0, 0, self.pending.shape[1], 0)).take_along_dim(self.order[..., None], 1)

    def columns(self, wanted: Any) -> Any:
        """Map columns of the new tokens to columns of the pass. -1 is the last pending token."""
        return (wanted + self.n_pending).clip(0)

    def span(self) -> int:
        """Count the cache columns that the pass attends to."""
        return int(self.n_cached.max()) + self.order.shape[1]


class AttentionMetadata(NamedTuple):
    """The inputs of a pass that do not depend on its tokens."""

    positions: Tensor
    plan: AttentionPlan
    is_noisy: Tensor
    cache: DecodeCache | None
    row_starts: Tensor


@dataclass(frozen=True)
class ForwardPass:
    """One pass of the network. It keeps no state and reads nothing back, so a CUDA graph can capture it.

    Attributes:
        inputs: further keywords for the backbone.
        applies_head: whether `logits` goes through the head. If not, it returns the hidden states.
    """

    network: Network
    cache: KVCache | None
    backend: str
    dtype: torch.dtype
    max_length: int
    inputs: Mapping[str, Any] = field(default_factory=dict)
    applies_head: bool = True

    def metadata(
        self, layout: CacheLayout, key_columns: Tensor, inputs: DecodeInputs, width: int
    ) -> AttentionMetadata:
        """Prepare for `width` tokens a row. `key_columns` are the cache columns 0, 1, ... to attend to."""
        columns = inputs.n_cached[:, None] + torch.arange(width, device=key_columns.device)
        # A closure over all of `inputs` would be compiled again for each number of pending tokens.
        n_cached, noisy_start, end = inputs.n_cached, inputs.noisy_start, inputs.end
        queries = layout.locate(columns, noisy_start, end)

        def build_plan(window: Window | None) -> AttentionPlan:
            if self.backend == "flash":
                return FlashDecodePlan(n_cached, layout.block_size, width)
            seen = dense_mask(queries, layout.locate(key_columns, noisy_start, end), window)
            mask = torch.where(seen, 0.0, -torch.inf).to(self.dtype)
            is_triton = self.backend == "triton"
            return TritonDecodePlan(mask, n_cached, width) if is_triton else DecodeSDPA(mask, width)

        slots = torch.arange(columns.shape[0], device=key_columns.device)[:, None]
        return AttentionMetadata(
            positions=queries.position.clamp(0, self.max_length - 1),  # Drafts may reach past it, unused.
            plan=with_window(build_plan, self.network.backbone.window),
            is_noisy=queries.stream != CLEAN,
            cache=None
            if self.cache is None
            else DecodeCache(self.cache, slots, columns, key_columns.shape[0]),
            row_starts=width * slots,
        )

    def logits(
        self,
        metadata: AttentionMetadata,
        tokens: Tensor,
        wanted: Tensor,
        rate: Tensor | None,
        previous: Tensor | None = None,
    ) -> Tensor:
        """Return (rows, n, vocabulary) at the columns `wanted`."""
        batch = Inputs(
            tokens=tokens,
            positions=metadata.positions,
            mask_rate=None if rate is None else rate[:, None].float() * metadata.is_noisy,
            output_index=(wanted + metadata.row_starts).flatten(),
            previous=previous,
        )
        hidden = self.network(batch, plan=metadata.plan, cache=metadata.cache, **self.inputs).hidden[0]
        return (self.network.head.logits(hidden) if self.applies_head else hidden).unflatten(0, wanted.shape)


class ModelRunner(Denoiser):
    """Owns a KV cache. A finished block enters it with the next block's first pass, not in one of its own.

    Each pass is added to `nfe`, which has an entry for each batch slot. Under self-conditioning, the block
    sets `previous`, (rows, block size, hidden size), for the time of a pass.
    """

    def __init__(self, network: Network, settings: EngineSettings, rule: RevealRule, nfe: np.ndarray) -> None:
        self.network, self.nfe, self.device = network, nfe, network.device
        self.config = config = network.config.causal() if rule.causal else network.config
        self.layout = CacheLayout(config.block_size, config.clean_block)
        self.cache = None
        if settings.kv_cache and not config.one_block:
            self.cache = KVCache(network.backbone, len(nfe), self.device, network.dtype)
        backend = network.backend_for("decoding", rule.pattern_for(network.config))
        self.forward_pass = ForwardPass(
            network, self.cache, backend, network.dtype, config.length, rule.backbone_inputs
        )
        # Columns after the text.
        self._extra_columns = rule.tokens_per_pass(config.block_size) + max(
            config.block_size, config.draft_block
        )
        self._takes_rate = config.has_noise and network.config.takes_mask_rate
        self.previous: Tensor | None = None
        self._texts: list[list[int]] = [[] for _ in nfe]  # Each slot's committed tokens.
        self._n_cached = [0] * len(nfe)
        self._drafts: list[list[int]] = [[] for _ in nfe]  # Cached after the text, until `commit`.
        self._ends = np.zeros_like(nfe) if config.variable_length_block else None
        self._prepared: dict[object, tuple[DecodeInputs, AttentionMetadata]] = {}  # Most passes reuse one.
        rows = len(nfe) * rule.tokens_per_pass(config.block_size)
        self._usual_rows = rows, rows if rule.causal else len(nfe)
        self._arrange_weights()

    def _arrange_weights(self) -> None:
        if self.network.decodes_only:
            arrange_weights(self.network, *self._usual_rows)

    def refresh(self) -> None:
        """Notice changes that were made to the network while the engine was idle, as by another engine."""
        self._arrange_weights()

    def _to_device(self, values: np.ndarray | list[int] | list[list[int]]) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.device, non_blocking=True)

    def open(self, sequences: Mapping[int, Sequence]) -> None:
        for slot, sequence in sequences.items():
            self._texts[slot], self._n_cached[slot], self._drafts[slot] = [], 0, []
            if self._ends is not None:
                self._ends[slot] = sequence.request.length - sequence.offset
                self.layout = CacheLayout(sequence.block_size, sequence.block_size)
        if sequences and self.cache is not None:
            longest = min(max(sequence.request.length for sequence in sequences.values()), self.config.length)
            if (capacity := self._capacity_for(longest + self._extra_columns)) > self.cache.capacity:
                self._grow_cache(self.cache, capacity)

    def _capacity_for(self, columns: int) -> int:
        return columns + -columns % 16

    def _grow_cache(self, cache: KVCache, capacity: int) -> None:
        cache.grow(capacity)

    def move(self, source: int, target: int) -> None:
        self._texts[target], self._n_cached[target] = self._texts[source].copy(), self._n_cached[source]
        self._drafts[target] = self._drafts[source]
        if self.cache is not None:
            self.cache.move(source, target, self._n_cached[source] + len(self._drafts[source]))

    def commit(self, tokens: abc.Sequence[abc.Sequence[int]]) -> None:
        texts = self._texts[: len(tokens)]
        for slot, new in enumerate(tokens):
            texts[slot].extend(new)
            if drafts := self._drafts[slot]:
                # Accepted drafts keep their keys. The last token stays pending, as it predicts the next.
                self._n_cached[slot] += common_prefix_length(drafts, list(new[:-1]))
                self._drafts[slot] = []
        if self.cache is not None:
            self._prefill(self.cache, len(texts))
        self._prepared.clear()
        self._pending = padded([text[n:] for text, n in zip(texts, self._n_cached, strict=False)])

    def _prefill(self, cache: KVCache, rows: int) -> None:
        """Where more than one block is pending, cache all but the last.

        Prompts that have the same block boundaries run in one batch.
        """
        size, clean = self.layout.block_size, self.layout.clean_block
        # A short first block cannot stay pending, since a pass runs whole blocks.
        ends = [len(text) - size if len(text) >= clean else len(text) for text in self._texts]
        needs_prefill = sorted(
            (s for s in range(rows) if ends[s] > self._n_cached[s]), key=lambda s: -ends[s]
        )
        while needs_prefill:
            width = ends[needs_prefill[0]]
            group = [s for s in needs_prefill if (width - ends[s]) % clean == 0][
                : max(1, _PREFILL_TOKENS // width)
            ]
            needs_prefill = [slot for slot in needs_prefill if slot not in group]
            tokens = padded([self._texts[slot][: ends[slot]] for slot in group])
            row = PackedBatch.from_boundaries(torch.zeros(width), torch.tensor([0, width]))
            layout = AttentionLayout.from_batch(
                row, clean, [CLEAN], starts_block=(width - row.position_ids) % clean == 0
            )
            batch = Inputs(
                tokens=self._to_device(tokens),
                positions=torch.arange(width, device=self.device).expand(tokens.shape),
                output_index=torch.zeros(1, dtype=torch.long, device=self.device),
            )
            self.network(
                batch,
                plan=self.network.sdpa_plan(layout),
                cache=PrefillCache(cache, self._to_device(group)),
                **self.forward_pass.inputs,
            )
            for slot in group:
                self._n_cached[slot] = ends[slot]
                self.nfe[slot] += 1

    def predict(self, tokens: Tensor, wanted: Tensor, rate: Tensor) -> Tensor:
        wanted = wanted - 1 if self._is_shifted(tokens.shape[1]) else wanted
        logits = self._run(self.forward_pass, self.layout, 0, tokens, wanted, self._mask_rate_input(rate))
        self._finish_pass()
        return logits

    def _is_shifted(self, width: int) -> bool:
        """A pass with no noisy tokens can only predict from the clean token before."""
        return self.config.shifted or not width

    def _mask_rate_input(self, rate: Any) -> Any:
        """A drafter reads the rate only to tell noisy tokens from clean ones, so it gets 1."""
        if not self._takes_rate:
            return None
        return rate if self.config.time_conditioning else rate * 0 + 1

    def speculate(self, drafts: Tensor, ahead: int, skip: int) -> tuple[Tensor, Tensor]:
        """With two drafts and `ahead` = 2, a row of the pass is: pending tokens, d1 d2, ___ ___ ___.

        Block j of masks sees the text and the first j drafts. `Denoiser.speculate` has the shapes.
        """
        config, (rows, n), size = self.network.config, drafts.shape, ahead + 1
        tokens, rate, wanted = drafts, None, np.arange(skip - 1, n)
        if ahead:  # A block of masks follows the text, and each draft.
            blocks = drafts.new_full((rows, n + 1, size), config.mask_id)
            if config.shifted:  # A block then starts with the token before its masks.
                blocks[..., 0] = torch.cat(
                    [self._to_device([text[-1:] for text in self._texts[:rows]]), drafts], 1
                )
            tokens = torch.cat([drafts, blocks.flatten(1)], 1)
            rate = torch.ones(rows, device=self.device) if config.takes_mask_rate else None
            wanted = np.r_[wanted, np.arange(n, tokens.shape[1]).reshape(-1, size)[:, 1:].ravel()]
        layout = CacheLayout(size, 1, back=n + config.shifted, step=1)
        logits = self._run(
            self.forward_pass, layout, n, tokens, self._to_device(wanted).expand(rows, -1), rate
        )
        self._finish_pass()
        if self.cache is not None:
            self._drafts[:rows] = drafts.tolist()
        return logits[:, : n + 1 - skip], logits[:, n + 1 - skip :].unflatten(1, (n + 1, ahead))

    def draft(self) -> Tensor:
        """The block's first token is the one that is pending. It stays so, and `nfe` counts no pass."""
        config, rows = self.config, len(self._pending)
        masks = torch.full((rows, config.draft_block - 1), config.mask_id, device=self.device)
        wanted = torch.arange(-1, masks.shape[1], device=self.device).expand(rows, -1)
        forward = replace(self.forward_pass, inputs={"drafts": True}, applies_head=False)
        return self._run(forward, CacheLayout(config.draft_block, 1), -1, masks, wanted, None)

    def _run(
        self,
        forward: ForwardPass,
        layout: CacheLayout,
        n_clean: int,
        tokens: Tensor,
        wanted: Tensor,
        rate: Tensor | None,
    ) -> Tensor:
        """Run the pending tokens and then `tokens`, of which the first `n_clean` are clean."""
        if (key := (layout, n_clean, tokens.shape[1])) not in self._prepared:
            on_host = self._inputs(tokens.shape[1], n_clean)
            inputs = DecodeInputs(*(None if x is None else self._to_device(x) for x in on_host))
            span, cache = on_host.span(), self.cache
            if cache is not None and prefers_products(cache.keys[0]) and 2 * span > cache.capacity:
                span = cache.capacity
            key_columns = torch.arange(span, device=self.device)
            self._prepared[key] = (
                inputs,
                forward.metadata(layout, key_columns, inputs, on_host.order.shape[1]),
            )
        inputs, metadata = self._prepared[key]
        return forward.logits(
            metadata, inputs.join(tokens), inputs.columns(wanted), rate, inputs.join_previous(self.previous)
        )

    def _inputs(self, width: int, n_clean: int) -> DecodeInputs:
        rows, most = self._pending.shape
        n_cached, lengths = np.array(self._n_cached[:rows]), np.array(list(map(len, self._texts[:rows])))
        n_pending, column = (lengths - n_cached)[:, None], np.arange(most + width)
        order = np.where(column < n_pending, column, np.minimum(column - n_pending + most, len(column) - 1))
        ends = None if self._ends is None else self._ends[:rows]
        return DecodeInputs(self._pending, n_pending, order, n_cached, lengths + n_clean, ends)

    def _finish_pass(self) -> None:
        """Count a pass, which has also put the pending tokens into the cache."""
        rows, most = self._pending.shape
        self.nfe[:rows] += 1
        if most and self.cache is not None:
            self._prepared.clear()
            self._n_cached[:rows] = map(len, self._texts[:rows])
            self._pending = self._pending[:, :0]
