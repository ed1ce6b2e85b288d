"""The objective of `model=drafter`: a block of masks learns the frozen target's next tokens.

    loss = sum over anchors and their drafts j of  exp(-j / gamma) * distance(draft j, the target)

Each anchor is a scored token. Its block sees itself, and the target's states of the tokens before the anchor.
That is the usual block-causal mask, with those states as the clean stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Role
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.objectives.ar import AR
from bd3lm.errors import UserError
from bd3lm.models.attention_mask import CLEAN, NOISY, AttentionLayout, TokenCoords
from bd3lm.models.config import ModelConfig
from bd3lm.models.kv_cache import CleanStreamCache
from bd3lm.models.network import Inputs, Network
from bd3lm.registry import register
from bd3lm.settings import Count, NonNegative


@dataclass(kw_only=True)
class DraftBatch(Inputs):
    """The blocks of some rows, side by side in `tokens`, with the text that they are drafted on.

    Attributes:
        text: the clean rows, as the target takes them. `packed` has them on the host.
        anchors: (rows, anchors) the column of each block's anchor.
        labels, weight: (rows, anchors, drafts) the true tokens. The weight is 0 past an answer's end.
        states: what `target_states` gives, if it is known already.
    """

    packed: PackedBatch
    text: Inputs
    anchors: Tensor
    labels: Tensor
    weight: Tensor
    states: Tensor | None = None
    token_fraction: float = 1.0
    n_unmasked: int = 0
    n_segments: int = 1

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        def mapped(inputs: Any) -> Any:
            return replace(inputs, **{k: function(v) for k, v in vars(inputs).items() if torch.is_tensor(v)})

        return replace(mapped(self), text=mapped(self.text))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))


class Predictions(NamedTuple):
    """The first two are (rows, anchors, drafts, n).

    Attributes:
        logits: the drafter's, over the tokens that it drafts. The bigram term has the true tokens.
        target_states: the target's last hidden states, from which its head predicts the same tokens.
        confidence: (rows, anchors, drafts) the logits of the confidence head, if there is one.
    """

    logits: Tensor
    target_states: Tensor
    confidence: Tensor | None


def drafts_per_block(config: ModelConfig) -> int:
    """DFlash's first slot is the anchor's own, and predicts nothing. DSpark's predicts the next token."""
    return config.draft_block - (not config.backbone_options["drafter"]["from_anchor"])


@torch.no_grad()
def target_states(network: Network, text: Inputs) -> Tensor:
    """Run the target. Return (rows, length, n * width): the tapped layers' outputs, then its last states."""
    backbone: Any = network.backbone
    output = network(text, layers=backbone.settings.target_layers)
    last = output.hidden[0].unflatten(0, text.tokens.shape)
    return torch.cat([output.features, last], -1).to(network.dtype)


def draft_batch(
    config: ModelConfig, batch: PackedBatch, anchors: np.ndarray, scale: np.ndarray
) -> DraftBatch:
    """Build the blocks at the columns `anchors`. Each of a block's labels gets its `scale` as the weight."""
    size, length, n_drafts = config.draft_block, batch.row_length, drafts_per_block(config)
    tokens = (batch.tokens if batch.context is None else batch.context).view(-1, length)
    positions, at = batch.position_ids.view(-1, length), torch.from_numpy(anchors)
    clean = AttentionLayout.from_batch(batch, 1, [CLEAN])

    # A block counts as its anchor's, so it sees the tokens before that. Each is a stream of its own.
    streams = NOISY + torch.arange(at.shape[1]).expand_as(at)
    blocks = TokenCoords(clean.coords.segment.gather(1, at), at, streams, at)
    blocks = blocks.map(lambda x: x.int().repeat_interleave(size, 1))
    coords = TokenCoords(*(torch.cat(pair, 1) for pair in zip(clean.coords, blocks, strict=True)))

    # A segment's first token is never scored, so a run of scored tokens stays within one.
    after = (at[..., None] + torch.arange(1, n_drafts + 1)).flatten(1)
    is_scored = F.pad(batch.roles.view(-1, length) == Role.TEXT, (0, n_drafts)).gather(1, after)
    labels = F.pad(batch.tokens.view(-1, length), (0, n_drafts)).gather(1, after)
    return DraftBatch(
        tokens=F.pad(tokens.gather(1, at)[..., None], (0, size - 1), value=config.mask_id).flatten(1),
        positions=(positions.gather(1, at)[..., None] + torch.arange(size)).flatten(1),
        layout=AttentionLayout(coords, length, "blocks"),
        n_outputs=at.shape[1] * size,
        packed=batch,
        text=Inputs(tokens=tokens, positions=positions, layout=clean),
        anchors=at,
        labels=labels.view(*at.shape, n_drafts),
        weight=is_scored.view(*at.shape, n_drafts).cumprod(-1) * torch.from_numpy(scale).float()[..., None],
    )


def possible_anchors(batch: PackedBatch) -> np.ndarray:
    """Mark, in (rows, length), the scored tokens that another one follows."""
    is_scored = (batch.roles == Role.TEXT).view(-1, batch.row_length).numpy()
    return is_scored & np.pad(is_scored[:, 1:], ((0, 0), (0, 1)))


def _draft_states(network: Network, batch: DraftBatch, states: Tensor) -> Tensor:
    """Run the drafter on the `target_states`. Return (rows, anchors, drafts, width)."""
    backbone: Any = network.backbone
    cache, width = CleanStreamCache(), network.config.hidden_size
    backbone.drafter.read(states[..., :-width], batch.text.positions, cache)
    hidden = network(batch, cache=cache, drafts=True).hidden[0]
    return backbone.draft_states(hidden.view(*batch.anchors.shape, -1, width))


def draft_logits(network: Network, ids: Tensor) -> Tensor:
    """Return (drafts, vocabulary) for one text, whose last id is the anchor. Each draft is the likeliest."""
    backbone: Any = network.backbone
    row = PackedBatch.from_boundaries(ids, torch.tensor([0, len(ids)]))
    batch = draft_batch(network.config, row, np.array([[len(ids) - 1]]), np.ones((1, 1))).to(network.device)
    hidden, logits = _draft_states(network, batch, target_states(network, batch.text))[0], []

    def choose(scores: Tensor, slots: slice) -> Tensor:
        logits.append(scores)
        return scores.argmax(-1)

    backbone.draw_drafts(hidden, batch.text.tokens[:, -1], choose)
    return backbone.over_all_tokens(torch.cat(logits, 1)[0], -torch.inf)


def predict(network: Network, batch: DraftBatch) -> Predictions:
    backbone: Any = network.backbone
    drafter, (rows, _, n_drafts), width = backbone.drafter, batch.labels.shape, network.config.hidden_size
    states = target_states(network, batch.text) if batch.states is None else batch.states
    hidden = _draft_states(network, batch, states)
    head, bigram = backbone.draft_tables()
    logits = _centred_logits(hidden, head)
    previous = torch.cat([batch.text.tokens.gather(1, batch.anchors)[..., None], batch.labels[..., :-1]], -1)
    if bigram is not None:
        logits = logits + F.linear(drafter.markov_head.markov_w1(previous), bigram)
    columns = batch.anchors[..., None] + torch.arange(n_drafts, device=states.device)
    every_row = torch.arange(rows, device=states.device)[:, None, None]
    theirs = states[..., -width:][every_row, columns.clamp(max=states.shape[1] - 1)]
    confidence = None if drafter.confidence_head is None else drafter.confidence(hidden, previous)
    return Predictions(logits, theirs, confidence)


def _centred_logits(states: Tensor, head: Tensor) -> Tensor:
    """Softmax ignores what all logits share. Without that part, bfloat16 is precise enough for them."""
    return F.linear(states, head - head.mean(0))


@register("dflash")
class DFlashObjective(AR):
    """The distance is a weighted sum of the cross-entropy with the true token, KL(target || drafter) and L1.

    Attributes:
        anchors: how many blocks a row gets in each step.
        gamma: the weight of a draft falls by a factor e over so many slots.
    """

    anchors: Count = 64
    gamma: PositiveFloat = 4.0
    ce_weight: NonNegative = 0.5
    kl_weight: NonNegative = 0.5
    l1_weight: NonNegative = 0.0

    def model_post_init(self, context: Any) -> None:
        if self.config.target is None:
            raise UserError("algo=dflash trains a drafter. Use it with model=drafter.")
        if not self.ce_weight + self.kl_weight + self.l1_weight:
            raise UserError("One of algo.ce_weight, kl_weight and l1_weight must be above 0.")

    def prepare_batch(
        self, batch: PackedBatch, noise: Any, rngs: Sequence[Any], total_tokens: int, quantiles: Any = ()
    ) -> Any:
        """Draw each row's anchors. Their weights make the loss an estimate of the mean over all tokens."""
        anchors = np.zeros((len(rngs), min(self.anchors, batch.row_length)), dtype=np.int64)
        scale = np.zeros(anchors.shape)
        for row, (is_possible, rng) in enumerate(zip(possible_anchors(batch), rngs, strict=True)):
            chosen = np.sort(rng.permutation(np.flatnonzero(is_possible))[: anchors.shape[1]])
            anchors[row, : len(chosen)] = chosen
            scale[row, : len(chosen)] = is_possible.sum() / max(len(chosen) * total_tokens, 1)
        blocks = draft_batch(self.config, batch, anchors, scale)
        decay = (-torch.arange(blocks.labels.shape[-1]) / self.gamma).softmax(0)
        share = int((batch.roles == Role.TEXT).sum()) / max(total_tokens, 1)
        return replace(blocks, weight=blocks.weight * decay, token_fraction=share)

    def forward(self, network: Network, batch: Any, **frozen: Network) -> dict[str, Tensor]:
        backbone: Any = network.backbone
        logits, their_states, confidence = predict(network, batch)
        log_q = logits.log_softmax(-1, dtype=torch.float32)  # (rows, anchors, drafts, drafted vocabulary)

        # A true token that is never drafted teaches nothing.
        ids = backbone.drafted_ids()
        columns = torch.searchsorted(ids, batch.labels).clamp(max=len(ids) - 1)
        costs = {"ce": -log_q.gather(-1, columns[..., None])[..., 0] * (ids[columns] == batch.labels)}

        if self.kl_weight or self.l1_weight or confidence is not None:
            with torch.no_grad():
                log_p = _centred_logits(their_states, backbone.draft_tables()[0])
                log_p = log_p.log_softmax(-1, dtype=torch.float32)
                p = log_p.exp()
            costs["kl"] = (p * (log_p - log_q)).sum(-1)
        if self.l1_weight or confidence is not None:
            costs["l1"] = (p - log_q.exp()).abs().sum(-1)
        if confidence is not None:  # A draft is accepted with the probability 1 - L1 / 2.
            accepted = (1 - costs["l1"].detach() / 2).clamp(0, 1)
            costs["confidence"] = F.binary_cross_entropy_with_logits(confidence, accepted, reduction="none")

        factors = {"ce": self.ce_weight, "kl": self.kl_weight, "l1": self.l1_weight, "confidence": 1.0}
        totals = {name: (batch.weight * cost).sum() for name, cost in costs.items()}
        return {"loss": torch.stack([factors[name] * total for name, total in totals.items()]).sum()} | totals

    def default_rule(self) -> str:
        return "drafter"

    def sampling_defaults(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """These are the target's own. As in transformers, it is greedy unless they say `do_sample`."""
        own = {key: value for key, value in tokenizer.generation_settings().items() if value is not None}
        return super().sampling_defaults(tokenizer) | {
            "temperature": float(own.get("temperature", 1) if own.get("do_sample") else 0),
            "top_k": own.get("top_k") or None,
            "p_nucleus": float(own.get("top_p", 1)),
            "inject_bos": tokenizer.adds_bos,
            "max_new_tokens": self.config.length // 2,
        }
