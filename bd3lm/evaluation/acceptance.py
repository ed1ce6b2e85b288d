"""A drafter's acceptance length on texts that the target has written, without decoding them again.

Given that the target's sample has token x, the draft at that place was accepted with the probability
min(1, q(x) / p(x)), where q is the drafter's distribution and p the target's. That gives the chance that each
token is the anchor of a round, and so the expected numbers of rounds and of accepted drafts.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Role
from bd3lm.diffusion.objectives.dflash import DraftBatch, draft_batch, possible_anchors, predict
from bd3lm.models.network import Network
from bd3lm.samplers.filters import TokenFilter, likeliest

_ANCHORS_AT_ONCE = 128


def every_anchor(network: Network, row: PackedBatch) -> list[DraftBatch]:
    """Return batches that have, between them, a block at each token of one `row` that can be an anchor."""
    anchors = np.flatnonzero(possible_anchors(row)[0])
    batches = []
    for first in range(0, len(anchors), _ANCHORS_AT_ONCE):
        own = anchors[None, first : first + _ANCHORS_AT_ONCE]
        padding = (0, 0), (0, min(_ANCHORS_AT_ONCE, row.row_length) - own.size)  # So the shapes are the same.
        batch = draft_batch(network.config, row, np.pad(own, padding), np.pad(np.ones(own.shape), padding))
        batches.append(batch.to(network.device))
    return batches


@torch.no_grad()
def acceptance_chances(network: Network, batch: DraftBatch, token_filter: TokenFilter) -> np.ndarray:
    """Return (anchors, drafts) for one row: the chance that a draft is accepted, if all before it were."""
    backbone: Any = network.backbone
    logits, their_states, _ = (x if x is None else x[0] for x in predict(network, batch))
    assert logits is not None and their_states is not None
    labels, counts = batch.labels[0], batch.weight[0] > 0
    ids = backbone.drafted_ids()
    if not token_filter.temperature:
        chances = ids[likeliest(logits.float())] == labels
    else:
        is_label = ids == labels[..., None]
        q = (token_filter(logits.float()) * is_label).sum(-1)
        chances = (q / _target_probs(network, batch, their_states, token_filter)).nan_to_num(0).clamp(max=1)
    return (chances * counts)[counts[:, 0]].double().cpu().numpy()


def _target_probs(network: Network, batch: DraftBatch, states: Tensor, token_filter: TokenFilter) -> Tensor:
    """Return the target's probability of each label. Blocks overlap, so each position is computed once."""
    labels, counts = batch.labels[0].flatten(), (batch.weight[0] > 0).flatten()
    columns = (batch.anchors[0, :, None] + torch.arange(states.shape[1], device=labels.device)).flatten()
    distinct, which = columns.where(counts, -1).unique(return_inverse=True)
    first = torch.zeros_like(distinct).scatter_(0, which, torch.arange(len(which), device=labels.device))
    probs = token_filter(network.head.logits(states.flatten(0, 1)[first]))
    return probs[which, labels].view(states.shape[:2])


def rounds_and_accepted(row: PackedBatch, chances: np.ndarray) -> np.ndarray:
    """Return (segments, 2): the expected rounds and accepted drafts. `chances` has a row for each anchor."""
    is_scored, segments = (row.roles == Role.TEXT).numpy(), row.segment_ids().numpy()
    n_drafts, totals = chances.shape[1], np.zeros((segments[-1] + 1, 2))
    # The first token of each answer is an anchor for certain.
    reached = np.r_[is_scored & ~np.r_[False, is_scored[:-1]], np.zeros(n_drafts + 1)]
    for anchor, own in zip(np.flatnonzero(possible_anchors(row)[0]), chances, strict=True):
        at_least = np.r_[1, own.cumprod(), 0]  # The chance of at least 0, 1, ... accepted drafts.
        totals[segments[anchor]] += reached[anchor] * np.array([1, at_least[1:].sum()])
        room = np.r_[is_scored[anchor + 1 : anchor + n_drafts + 2], np.zeros(n_drafts + 1)][: n_drafts + 1]
        reached[anchor + 1 : anchor + n_drafts + 2] -= reached[anchor] * np.diff(at_least) * room.cumprod()
    return totals[totals[:, 0] > 0]
