"""A frozen causal LM, the target, with a DFlash drafter beside it. As a language model it is the target."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.errors import UserError
from bd3lm.models.attention_mask import AttentionPlan
from bd3lm.models.backbones.base import BACKBONES, Backbone
from bd3lm.models.backbones.pretrained import PretrainedBackbone
from bd3lm.models.config import ModelConfig
from bd3lm.models.drafters.dflash import DFlash, DrafterSettings
from bd3lm.models.fast.layers import float32_logits
from bd3lm.models.flops import PassSize
from bd3lm.models.kv_cache import Cache
from bd3lm.models.mixins import mix_in
from bd3lm.registry import register


class _Tapped:
    """Mixed into a layer of the target, whose output the drafter reads."""

    index: int

    def forward(self, *args: Any, bd3lm_taps: dict[int, Tensor] | None = None, **kwargs: Any) -> Tensor:
        output = super().forward(*args, **kwargs)  # type: ignore[misc]
        if bd3lm_taps is not None:
            bd3lm_taps[self.index] = output
        return output


@register("drafter")
class DrafterBackbone(PretrainedBackbone):
    class Options(Backbone.Options):
        drafter: dict[str, Any]

    def __init__(self, config: ModelConfig, options: Options, on_meta: bool = False) -> None:
        super().__init__(config, options, on_meta)
        self.requires_grad_(False)
        self.block_size = config.draft_block
        self.settings = cast(Any, DrafterSettings(**options.drafter))  # No None is left in it.
        self.drafter = DFlash(self.settings, self.lm.config, first_index=config.n_blocks)
        self._frozen_tables: tuple[Tensor, Tensor | None] | None = None
        for index in self.settings.target_layers:
            layer: Any = self.layers[index]
            mix_in(layer, _Tapped)
            layer.index = index

    @classmethod
    def empty(cls, config: ModelConfig) -> Self:
        return cls(config, BACKBONES.options(config.backbone, config.backbone_options), on_meta=True)

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        if config.target is None:
            raise UserError("To train a drafter, use model=drafter with model.name_or_path.")
        if config.has_noise or config.clean_causal or config.dropout:
            raise UserError("A drafter's target stays as it is: leave out algo= and model.dropout.")
        if not 2 <= config.draft_block <= 64:
            raise UserError(f"A drafter's block_size must be from 2 to 64, not {config.draft_block}.")
        if (config.transformer or {}).get("final_logit_softcapping"):
            raise UserError("model=drafter cannot serve capped logits. Use model.lora.noisy_only=true.")
        super().check(config)

    @property
    def layers(self) -> list[nn.Module]:
        return [*super().layers, *self.drafter.layers]

    def cache_shapes(self) -> list[tuple[int, int]]:
        own = [(self.settings.kv_heads, self.settings.head_dim)] * self.settings.n_layers
        return super().cache_shapes() + own

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        plan: AttentionPlan,
        mask_rate: Tensor | None = None,
        cache: Cache | None = None,
        rows: Tensor | None = None,
        feeds_drafter: bool = False,
        drafts: bool = False,
        **unused: Any,
    ) -> Any:
        """Run the target. With `feeds_drafter`, the drafter's part of the cache gets these tokens too.

        With `drafts`, run the drafter in its place, on blocks of an anchor and MASKs.
        """
        if not (feeds_drafter or drafts):
            return super().forward(tokens, positions, plan, None, cache, rows)
        assert cache is not None
        if drafts:
            ids = tokens.masked_fill(tokens == self.mask_id, self.settings.mask_token_id)
            embedded = self.lm.get_input_embeddings()(ids).to(self.drafter.norm.weight.dtype)
            return self.select(self.drafter(embedded, positions, plan, cache), plan, rows)
        taps: dict[int, Tensor] = {}
        hidden = super().forward(tokens, positions, plan, None, cache, rows, bd3lm_taps=taps)
        self.drafter.read(torch.cat([taps[n] for n in self.settings.target_layers], -1), positions, cache)
        return hidden

    def flops(self, size: PassSize) -> int:
        """Count a pass of the drafter, which has read `size.context` states. The target's is left out."""
        drafter, shape = self.drafter, self.settings
        attentions = [layer.self_attn for layer in drafter.layers]
        readers = [part for each in attentions for part in (each.k_proj, each.v_proj)]
        n_drafts = size.outputs - (0 if shape.from_anchor else size.outputs // self.block_size)
        tables = [self.head.projection, *([drafter.markov_head.markov_w2] if shape.markov_rank else [])]
        return (
            size.products(drafter.fc, size.context, input_learns=False)
            + sum(size.products(part, size.context) for part in readers)
            + size.products(drafter.layers, size.tokens)
            + size.attention(shape.n_heads * shape.head_dim, shape.n_layers)
            + sum(size.products(table.weight[: shape.vocab_size], n_drafts) for table in tables)
        )

    def drafted_ids(self) -> Tensor:
        """Return the ids that the columns of its logits stand for."""
        return self.drafter.shortlisted(
            torch.arange(self.lm.config.vocab_size, device=self.mask_embedding.device)
        )

    def draft_tables(self) -> tuple[Tensor, Tensor | None]:
        """Return the rows of the target's head, and of the bigram term's, for the tokens that it drafts."""
        if self._frozen_tables is not None:
            return self._frozen_tables
        drafter, bigram = self.drafter, self.drafter.markov_head
        head = drafter.shortlisted(self.head.projection.weight)
        return head, None if bigram is None else drafter.shortlisted(bigram.markov_w2.weight)

    def freeze(self) -> None:
        head, bigram = self.draft_tables()
        self._frozen_tables = head.detach(), None if bigram is None else bigram.detach()

    def draft_states(self, block_states: Tensor) -> Tensor:
        """Keep those of a block's states, (..., block size, width), that predict a draft."""
        return block_states if self.settings.from_anchor else block_states[..., 1:, :]

    def draw_drafts(
        self, states: Tensor, anchors: Tensor, choose: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        """Turn `draft_states`, (rows, n, width), into drafts, (rows, n).

        `choose(logits, slots)` gets (rows, some, drafted vocabulary) and returns the chosen columns. With a
        bigram term it is called for one slot after another, since each draft depends on the one before.
        """
        (head, bigram), ids = self.draft_tables(), self.drafter.vocabulary
        logits = float32_logits(states.flatten(0, 1), head, None).unflatten(0, states.shape[:2])

        def tokens_of(columns: Tensor) -> Tensor:
            return columns if ids is None else ids[columns]

        if bigram is None:
            return tokens_of(choose(logits, slice(states.shape[1])))
        drafts = [anchors[:, None]]
        for slot in range(states.shape[1]):
            term = F.linear(self.drafter.markov_head.markov_w1(drafts[-1]), bigram)
            drafts.append(tokens_of(choose(logits[:, slot : slot + 1] + term, slice(slot, slot + 1))))
        return torch.cat(drafts[1:], 1)

    def over_all_tokens(self, values: Tensor, rest: float) -> Tensor:
        """Spread (..., drafted vocabulary) over the target's, with `rest` for all other tokens."""
        if self.drafter.vocabulary is None:
            return values
        whole = values.new_full((*values.shape[:-1], self.lm.config.vocab_size), rest)
        return whole.index_copy_(-1, self.drafter.vocabulary, values)
