"""Likelihoods and their bounds, for each segment of a batch. All noisy passes share one clean pass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bd3lm.data.batch import PackedBatch
from bd3lm.diffusion.corruption import Blocks
from bd3lm.diffusion.noise.base import Noise, stratified
from bd3lm.diffusion.noise.count import Count
from bd3lm.diffusion.noise.schedules import LogLinear
from bd3lm.diffusion.objectives.base import Objective, objective_for
from bd3lm.errors import UserError, check_choice, check_int
from bd3lm.models.cache import SharedPass
from bd3lm.models.model import LanguageModel
from bd3lm.models.visibility import CLEAN, Layout

MAX_EXACT_TOKENS = 8
_SCORING = 2  # Keeps these random numbers apart from training's.


class Passes:
    """The model's log-probabilities for one batch, under any number of masked sets.

    Attributes:
        leading: (total,) -log p of the tokens that the clean pass predicts, and 0 elsewhere.
        leading_greedy: (total,) false where such a token is not the likeliest.
    """

    def __init__(self, model: LanguageModel, batch: PackedBatch) -> None:
        objective = objective_for(model.config)
        self.model, self.blocks = model, Blocks(batch, objective)
        self._positions = self._send(batch.position_ids.numpy()).view(-1, batch.row_length)
        self._cache = SharedPass() if len(objective.streams) == 2 else None
        processor = model.processor("scoring", objective.pattern)
        self.leading = np.zeros(len(batch.tokens))
        self.leading_greedy = np.ones(len(batch.tokens), dtype=bool)
        if CLEAN in objective.streams:
            self._plan = processor.plan(Layout.of(batch, objective.block_size, [CLEAN]))
            self.leading, self.leading_greedy = self._run(self.blocks.tokens, self.blocks.leading, None)
        if objective.has_noise:
            layout = Layout.of(batch, objective.block_size, objective.streams)
            self._plan = processor.plan(layout, batch.row_length)

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.model.device)

    @torch.no_grad()
    def _run(
        self, tokens: np.ndarray, wanted: np.ndarray, rate: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        backbone, shape = self.model.backbone, self._positions.shape
        at = np.flatnonzero(wanted)
        hidden = backbone(
            self._send(tokens).view(shape),
            self._positions,
            self._plan,
            None if rate is None else self._send(rate).view(shape),
            self._cache,
            self._send(at - self.blocks.objective.shifted),
        )
        log_probs, likeliest = backbone.head.log_probs(hidden, self._send(self.blocks.tokens[at]))
        costs, greedy = np.zeros(len(tokens)), np.ones(len(tokens), dtype=bool)
        costs[at], greedy[at] = -log_probs.cpu().numpy(), likeliest.cpu().numpy()
        return costs, greedy

    def costs(
        self, masked: np.ndarray, wanted: np.ndarray | None = None, rate: np.ndarray | None = None
    ) -> np.ndarray:
        """(total,) -log p of each `wanted` token, by default each masked one, and 0 elsewhere."""
        wanted = masked if wanted is None else wanted
        if not wanted.any():
            return np.zeros(len(masked))
        return self._run(self.blocks.noisy_tokens(masked), wanted, rate)[0]

    def is_greedy(self) -> np.ndarray:
        """(segments,) whether each scored token is the likeliest, when revealed from left to right."""
        blocks, greedy = self.blocks, self.leading_greedy.copy()
        ranks = blocks.ranks(np.arange(len(greedy)))
        for rank in range(blocks.sizes.max()):
            masked = blocks.maskable & (ranks >= rank)
            rate = (np.maximum(blocks.sizes - rank, 0) / np.maximum(blocks.sizes, 1))[blocks.block]
            greedy &= self._run(blocks.noisy_tokens(masked), masked & (ranks == rank), rate)[1]
        return self.by_segment(~greedy) == 0

    def by_segment(self, values: np.ndarray) -> np.ndarray:
        """Sums of a value that each token has."""
        return np.bincount(self.blocks.segment, values, len(self.blocks.batch.cu_seqlens) - 1)

    def blocks_by_segment(self, values: np.ndarray) -> np.ndarray:
        """Sums of a value that each block has, with the leading tokens' costs added."""
        spread = self.leading.copy()
        spread[self.blocks.first] += values
        return self.by_segment(spread)


class Estimate(NamedTuple):
    """In nats, for each segment: independent draws of the NELBO, (draws, segments), and the NLL."""

    nelbo: np.ndarray
    nll: np.ndarray | None = None


def _generators(seed: int, rows: Sequence[int], draw: int) -> list[np.random.Generator]:
    return [np.random.default_rng([seed, _SCORING, row, draw]) for row in rows]


class Estimator(ABC):
    """Its random numbers depend on the seed and a row's number, never on the batch."""

    is_random = True

    @abstractmethod
    def __call__(self, passes: Passes, seed: int, rows: Sequence[int]) -> Estimate: ...


class MonteCarlo(Estimator):
    """The loss under `noise`, stratified over each row's blocks."""

    def __init__(self, noise: Noise, draws: int) -> None:
        check_int("eval.num_draws", draws)
        self.noise, self.draws = noise, draws

    def __call__(self, passes: Passes, seed: int, rows: Sequence[int]) -> Estimate:
        blocks, draws = passes.blocks, []
        for draw in range(self.draws):
            rngs = _generators(seed, rows, draw)
            quantiles = [stratified(len(blocks.real_blocks(row)), rng) for row, rng in enumerate(rngs)]
            masked, weight, rate = blocks.corrupt(self.noise, quantiles, rngs)
            draws.append(passes.by_segment(weight * passes.costs(masked, rate=rate) + passes.leading))
        return Estimate(np.stack(draws))


class Exact(Estimator):
    """Both recursions over a block's masked sets S, for all blocks at once:

    f(S) = mean over i in S of p_i(S) f(S - i), and e(S) = mean over i in S of -log p_i(S) + e(S - i).
    """

    is_random = False

    def __call__(self, passes: Passes, seed: int, rows: Sequence[int]) -> Estimate:
        blocks = passes.blocks
        widest, count = int(blocks.sizes.max()), len(blocks.sizes)
        ranks = blocks.ranks(np.arange(len(blocks.tokens)))
        # Bit r of a set stands for a block's r-th maskable token. A block reads only its own subsets.
        log_f, e = np.zeros((2, 2**widest, count))
        for subset in range(1, 2**widest):
            members = [rank for rank in range(widest) if subset >> rank & 1]
            masked = blocks.maskable & np.isin(ranks, members)
            table = np.zeros((widest, count))
            table[ranks[masked], blocks.block[masked]] = passes.costs(masked)[masked]
            smaller = [subset ^ (1 << rank) for rank in members]
            log_f[subset] = np.logaddexp.reduce(log_f[smaller] - table[members]) - np.log(len(members))
            e[subset] = (e[smaller] + table[members]).mean(0)
        whole = 2**blocks.sizes - 1, np.arange(count)
        return Estimate(passes.blocks_by_segment(e[whole])[None], passes.blocks_by_segment(-log_f[whole]))


class Orders(Estimator):
    """-log of each block's mean likelihood over random orders: in expectation a bound on the NLL."""

    def __init__(self, orders: int) -> None:
        check_int("eval.num_orders", orders)
        self.orders = orders

    def __call__(self, passes: Passes, seed: int, rows: Sequence[int]) -> Estimate:
        blocks = passes.blocks
        costs = np.zeros((self.orders, len(blocks.sizes)))
        for order in range(self.orders):
            keys = [rng.random(blocks.batch.row_length) for rng in _generators(seed, rows, order)]
            ranks = blocks.ranks(np.concatenate(keys))
            for rank in range(blocks.sizes.max()):
                masked = blocks.maskable & (ranks >= rank)
                step = passes.costs(masked, masked & (ranks == rank))
                costs[order] += np.bincount(blocks.block, step)
        nll = np.log(self.orders) - np.logaddexp.reduce(-costs)
        return Estimate(np.stack([passes.blocks_by_segment(c) for c in costs]), passes.blocks_by_segment(nll))


def make_estimator(name: str, objective: Objective, draws: int, orders: int = 1) -> Estimator:
    check_choice("eval.estimator", name, ("mc", "exact", "orders"))
    timed, maskable = objective.config.time_conditioning, objective.block_size - objective.shifted
    if timed and name != "mc":
        raise UserError(
            f"eval.estimator={name} needs a model without time conditioning. Use eval.estimator=mc."
        )
    if name == "exact" and maskable > MAX_EXACT_TOKENS:
        raise UserError(
            f"eval.estimator=exact would take 2^{maskable} passes at block size {objective.block_size}; "
            f"its limit is 2^{MAX_EXACT_TOKENS}. Use eval.estimator=orders or mc."
        )
    chosen = {"mc": MonteCarlo(LogLinear() if timed else Count(), draws), "orders": Orders(orders)}
    # With at most one mask a block, nothing is left to chance.
    return Exact() if name == "exact" or (maskable <= 1 and not timed) else chosen[name]
