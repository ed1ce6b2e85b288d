"""A drafter's acceptance length on texts that the target has written, without decoding them again.

Given that the target's sample has token x, the draft at that place was accepted with the probability
min(1, q(x) / p(x)), where q is the drafter's distribution and p the target's. That gives the chance that each
token is the anchor of a round, and so the expected numbers of rounds and of accepted drafts.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Role
from bd3lm.diffusion.objectives.dflash import DraftBatch, draft_batch, possible_anchors, predict
from bd3lm.models.network import Network
from bd3lm.samplers.filters import TokenFilter, likeliest

_AT_ONCE = 128  # Anchors in a pass, or positions in a call of the head.


@torch.no_grad()
def expected_rounds(
    network: Network, row: PackedBatch, token_filter: TokenFilter, states_of: Callable[[DraftBatch], Tensor]
) -> np.ndarray:
    """Return (answers, 2) for one `row`: the expected numbers of rounds, and of accepted drafts.

    `states_of` gives a batch's `target_states`.
    """
    anchors, size = np.flatnonzero(possible_anchors(row)[0]), min(_AT_ONCE, row.row_length)
    states, target_probs, chances = None, None, []
    for first in range(0, len(anchors), size):
        own = anchors[None, first : first + size]
        padded = np.pad(own, ((0, 0), (0, size - own.size)))  # So that all passes have one shape.
        batch = draft_batch(network.config, row, padded, np.ones(padded.shape)).to(network.device)
        if states is None:
            states = states_of(batch)
            target_probs = _target_probs(network, row, states, token_filter)
        chances.append(
            _chances(network, replace(batch, states=states), token_filter, target_probs)[: own.size]
        )
    return _count(row, np.concatenate(chances)) if chances else np.zeros((0, 2))


def _target_probs(
    network: Network, row: PackedBatch, states: Tensor, token_filter: TokenFilter
) -> Tensor | None:
    """Return (length,): the target's probability of the token after each position. Greedy needs none."""
    if not token_filter.temperature:
        return None
    last = states[0, :, -network.config.hidden_size :]
    following = row.tokens.roll(-1)[:, None].to(states.device)
    parts = zip(last.split(_AT_ONCE), following.split(_AT_ONCE), strict=True)
    return torch.cat([token_filter(network.head.logits(x)).gather(1, ids)[:, 0] for x, ids in parts])


def _chances(network: Network, batch: DraftBatch, token_filter: TokenFilter, p: Tensor | None) -> np.ndarray:
    """Return (anchors, drafts): the chance that a draft is accepted, if all before it were."""
    backbone: Any = network.backbone
    logits, labels, ids = predict(network, batch).logits[0].float(), batch.labels[0], backbone.drafted_ids()
    if p is None:
        chances = ids[likeliest(logits)] == labels
    else:
        q = (token_filter(logits) * (ids == labels[..., None])).sum(-1)
        columns = batch.anchors[0, :, None] + torch.arange(labels.shape[1], device=labels.device)
        chances = (q / p[columns.clamp(max=len(p) - 1)]).nan_to_num(0).clamp(max=1)
    return (chances * batch.weight[0]).double().cpu().numpy()


def _count(row: PackedBatch, chances: np.ndarray) -> np.ndarray:
    """Follow the chance of being an anchor from token to token. `chances` has a row for each possible one."""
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
