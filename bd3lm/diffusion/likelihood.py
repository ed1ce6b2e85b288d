"""Likelihoods and their bounds, for each segment of a batch. All noisy passes share one clean pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Role
from bd3lm.diffusion.blocks import Blocks
from bd3lm.diffusion.compatibility import needs_time, refuse_self_conditioning
from bd3lm.diffusion.noise.base import Draw, Noise
from bd3lm.diffusion.noise.count import MaskCount
from bd3lm.diffusion.noise.schedules import LogLinear
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.diffusion.streams import Stream, Targets, noisy_stream, token_costs
from bd3lm.errors import NOT_FINITE, Diverged, UserError
from bd3lm.models.attention_mask import CLEAN
from bd3lm.models.config import ModelConfig
from bd3lm.models.kv_cache import CleanStreamCache
from bd3lm.models.network import Inputs
from bd3lm.settings import Count, Settings

if TYPE_CHECKING:
    from bd3lm.model import Model

MAX_EXACT_TOKENS = 8
_SCORING = 2  # Keeps these random numbers apart from training's.


class BatchScorer:
    """Scores one batch under any number of masked sets. The clean pass runs once, and all others share it.

    Attributes:
        leading: (total,) -log p of the tokens that the clean pass predicts, and 0 elsewhere.
        causal: for a joint model, the same of all counted tokens: the AR stream's costs.
    """

    @torch.no_grad()
    def __init__(self, model: "Model", batch: PackedBatch) -> None:
        config = model.config
        self.network, self.blocks, self.process = model.network, Blocks(batch, config), model.process
        self._positions = self._send(batch.position_ids.numpy()).view(-1, batch.row_length)
        self._cache = CleanStreamCache() if len(config.streams) == 2 else None
        self.predicted_from_clean, self._leading_missed = np.zeros((2, len(batch.tokens)))
        self.causal: np.ndarray | None = None
        if CLEAN in config.streams:
            blocks = self.blocks
            self._plan = self.network.plan(blocks.layout([CLEAN]))
            wanted = blocks.roles == Role.TEXT if config.clean_causal else blocks.predicted_from_clean
            results = self._predict(blocks.context_tokens(blocks.tokens), wanted, clean=True)
            self.predicted_from_clean, self._leading_missed = np.where(
                blocks.predicted_from_clean, results, 0
            )
            self.causal = results[0] if config.clean_causal else None
        if config.has_noise:
            self._plan = self.network.plan(self.blocks.layout(config.streams), batch.row_length)

    def _send(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.network.device)

    def _hidden(
        self, tokens: np.ndarray, wanted: np.ndarray, rate: np.ndarray | None, clean: bool = False
    ) -> Tensor:
        if rate is None and not clean:  # Only a drafter reads it then.
            rate = np.ones(len(tokens))
        inputs = Inputs(
            tokens=self._send(tokens).view_as(self._positions),
            positions=self._positions,
            mask_rate=None if rate is None else self._send(rate).view_as(self._positions),
            output_index=self._send(np.flatnonzero(wanted) - (clean or self.network.config.shifted)),
        )
        return self.network(inputs, plan=self._plan, cache=self._cache).hidden[0]

    @torch.no_grad()
    def _predict(
        self,
        tokens: np.ndarray,
        wanted: np.ndarray,
        rate: np.ndarray | None = None,
        clean: bool = False,
        priority: Callable[[Tensor], Tensor] | None = None,
    ) -> np.ndarray:
        """Return (2, total). The first row has each `wanted` token's -log p.

        The second has its `priority`, or without one, whether another token is likelier.
        """

        def measure(log_probs: Tensor, true: Tensor) -> Tensor:
            picked = log_probs.gather(1, true[:, None])[:, 0]
            return torch.stack(
                [-picked, priority(log_probs.exp()) if priority else picked < log_probs.amax(1)], 1
            )

        hidden, results = self._hidden(tokens, wanted, rate, clean), np.zeros((len(tokens), 2))
        results[wanted] = self.network.head.map(measure, hidden, self._send(self.blocks.tokens[wanted])).cpu()
        return results.T

    def _masking(self, masked: np.ndarray) -> np.ndarray:
        return self.blocks.with_noisy_tokens(
            np.where(masked, self.network.config.mask_id, self.blocks.tokens)
        )

    def costs(self, masked: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Return -log p of each `wanted` token when the `masked` ones are hidden, and 0 elsewhere."""
        return self._predict(self._masking(masked), wanted)[0]

    def ranked(self, masked: np.ndarray, priority: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Return (2, total): -log p and the priority of each `masked` token.

        The time is the share of masks.
        """
        blocks, config = self.blocks, self.network.config
        tokens = self._masking(masked)
        rate = (
            np.bincount(blocks.block, masked | (blocks.roles == Role.BLANK))[blocks.block] / config.block_size
        )
        return self._predict(tokens, masked, rate if config.time_conditioning else None, priority=priority)

    @torch.no_grad()
    def stream_costs(self, stream: Stream) -> np.ndarray:
        """Return weight * cost for each token that a noisy stream scores, and 0 elsewhere."""
        costs, at = np.zeros(len(stream.tokens)), stream.scored
        if at.any():
            values = self.blocks.tokens, stream.tokens, stream.weight, stream.rate.astype(np.float32)
            hidden = self._hidden(stream.tokens, at, stream.rate)
            targets = Targets(*(self._send(x[at]) for x in values))
            costs[at] = token_costs(self.network.head, self.process, hidden, targets).cpu()
        return stream.weight * costs

    def is_greedy(self) -> np.ndarray:
        """Mark the segments whose scored tokens are all the likeliest, when revealed from left to right."""
        blocks, missed = self.blocks, self._leading_missed.copy()
        ranks = blocks.order_within_block(np.arange(len(missed)))
        for rank in range(blocks.n_maskable.max()):
            masked = blocks.maskable & (ranks >= rank)
            rate = (np.maximum(blocks.n_maskable - rank, 0) / np.maximum(blocks.n_maskable, 1))[blocks.block]
            missed += self._predict(self._masking(masked), masked & (ranks == rank), rate)[1]
        return self.by_segment(missed) == 0

    def by_segment(self, values: np.ndarray) -> np.ndarray:
        """Sum a value of each token over each segment."""
        return np.bincount(self.blocks.segment, values, len(self.blocks.batch.cu_seqlens) - 1)

    def blocks_by_segment(self, values: np.ndarray) -> np.ndarray:
        """Sum a value of each block over each segment, and add the leading tokens' costs."""
        spread = self.predicted_from_clean.copy()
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
    nll_is_exact = False

    @abstractmethod
    def __call__(self, scorer: BatchScorer, seed: int, rows: Sequence[int]) -> Estimate: ...


class MonteCarlo(Estimator):
    """The loss under `noise`, stratified over each row's blocks."""

    def __init__(self, noise: Noise, draws: int) -> None:
        self.noise, self.draws = noise, draws

    def __call__(self, scorer: BatchScorer, seed: int, rows: Sequence[int]) -> Estimate:
        blocks, draws = scorer.blocks, []
        for draw in range(self.draws):
            rngs = _generators(seed, rows, draw)
            stream = noisy_stream(blocks, scorer.process, blocks.draw(self.noise, rngs), rngs)
            draws.append(scorer.by_segment(scorer.stream_costs(stream) + scorer.predicted_from_clean))
        return Estimate(np.stack(draws))


class Exact(Estimator):
    """Both recursions over a block's masked sets S, for all blocks at once:

    f(S) = mean over i in S of p_i(S) f(S - i), and e(S) = mean over i in S of -log p_i(S) + e(S - i).
    """

    is_random, nll_is_exact = False, True

    def __call__(self, scorer: BatchScorer, seed: int, rows: Sequence[int]) -> Estimate:
        blocks = scorer.blocks
        widest, count = int(blocks.n_maskable.max()), len(blocks.n_maskable)
        ranks = blocks.order_within_block(np.arange(len(blocks.tokens)))
        # Bit r of a set stands for a block's r-th maskable token. A block reads only its own subsets.
        log_f, e = np.zeros((2, 2**widest, count))
        for subset in range(1, 2**widest):
            members = [rank for rank in range(widest) if subset >> rank & 1]
            masked = blocks.maskable & np.isin(ranks, members)
            table = np.zeros((widest, count))
            table[ranks[masked], blocks.block[masked]] = scorer.costs(masked, masked)[masked]
            smaller = [subset ^ (1 << rank) for rank in members]
            log_f[subset] = np.logaddexp.reduce(log_f[smaller] - table[members]) - np.log(len(members))
            e[subset] = (e[smaller] + table[members]).mean(0)
        whole = 2**blocks.n_maskable - 1, np.arange(count)
        return Estimate(scorer.blocks_by_segment(e[whole])[None], scorer.blocks_by_segment(-log_f[whole]))


class Orders(Estimator):
    """-log of each block's mean likelihood over random orders: in expectation a bound on the NLL."""

    def __init__(self, orders: int) -> None:
        self.orders = orders

    def __call__(self, scorer: BatchScorer, seed: int, rows: Sequence[int]) -> Estimate:
        blocks = scorer.blocks
        costs = np.zeros((self.orders, len(blocks.n_maskable)))
        for order in range(self.orders):
            keys = [rng.random(blocks.batch.row_length) for rng in _generators(seed, rows, order)]
            ranks = blocks.order_within_block(np.concatenate(keys))
            for rank in range(blocks.n_maskable.max()):
                masked = blocks.maskable & (ranks >= rank)
                step = scorer.costs(masked, masked & (ranks == rank))
                costs[order] += np.bincount(blocks.block, step)
        nll = np.log(self.orders) - np.logaddexp.reduce(-costs)
        return Estimate(np.stack([scorer.blocks_by_segment(c) for c in costs]), scorer.blocks_by_segment(nll))


class Order(Protocol):
    """See `FixedOrder`, among the reveal rules."""

    def priority(self, probs: Tensor) -> Tensor: ...
    def pick(self, priority: Tensor) -> Tensor: ...


class Path(Estimator):
    """The NLL under a sampler whose `order` depends on the block alone: its one path is replayed."""

    nll_is_exact = True

    def __init__(self, order: Order, bound: Estimator) -> None:
        self.order, self.bound, self.is_random = order, bound, bound.is_random

    def __call__(self, scorer: BatchScorer, seed: int, rows: Sequence[int]) -> Estimate:
        blocks, costs = scorer.blocks, scorer.predicted_from_clean.copy()
        masked, ranks = blocks.maskable.copy(), blocks.order_within_block(np.arange(len(costs)))
        while len(at := np.flatnonzero(masked)):
            cost, priority = scorer.ranked(masked, self.order.priority)
            if np.isnan(priority).any():
                raise Diverged(NOT_FINITE)
            table = np.full((len(blocks.n_maskable), blocks.n_maskable.max()), np.inf, np.float32)
            table[blocks.block[at], ranks[at]] = priority[at]
            chosen = at[self.order.pick(torch.from_numpy(table)).numpy()[blocks.block[at], ranks[at]]]
            costs[chosen], masked[chosen] = cost[chosen], False
        return Estimate(self.bound(scorer, seed, rows).nelbo, scorer.by_segment(costs))


class _NearZero(Noise):
    """t = v^4, from 1e-10. Hybrid noise has 2% of its NELBO below `LogLinear`'s first rate.

    A token that is replaced at a small t costs about 1 / t. Under t = v^2 the variance would be infinite.
    """

    def draw(self, sizes: np.ndarray, quantiles: np.ndarray, rng: np.random.Generator) -> Draw:
        low = 1e-10**0.25
        root = low + (1 - low) * quantiles
        return Draw(4 * (1 - low) / root, root**4)


def nelbo_is_bound(config: ModelConfig) -> bool:
    """The NELBO can exceed the NLL where a block has several orders, has a time, or ends in EOS fill.

    It says nothing certain of a self-conditioned sampler, as it scores each pass as if it were the first.
    """
    if config.self_conditioning:
        return False
    filled = config.packing == "documents" and config.block_size > 1
    return config.maskable > 1 or needs_time(config) is not None or filled


class EstimatorSettings(Settings):
    section = "eval"

    estimator: Literal["mc", "exact", "orders", "path"] = "mc"
    num_draws: Count = 8
    num_orders: Count = 8

    def unused(self) -> dict[str, str]:
        if self.estimator == "orders":
            return {"eval.num_draws": "it is for eval.estimator=mc"}
        unused = {"eval.num_orders": "it is for eval.estimator=orders"}
        return unused | (
            {"eval.num_draws": "it is for eval.estimator=mc"} if self.estimator == "exact" else {}
        )

    def build(self, config: ModelConfig, order: Order | None = None) -> Estimator:
        """Build the estimator. `path` replays the `order`, and takes the NELBO from `mc`."""
        absorbing = is_absorbing(config)
        if self.estimator != "mc":
            refuse_self_conditioning(config, f"eval.estimator={self.estimator}")
        if self.estimator == "path":
            if not absorbing:
                raise UserError(
                    f"eval.estimator=path cannot serve process={config.process}. Use eval.estimator=mc."
                )
            assert order is not None
            return Path(order, EstimatorSettings(num_draws=self.num_draws).build(config))
        if obstacle := needs_time(config):
            if self.estimator != "mc":
                raise UserError(
                    f"eval.estimator={self.estimator} cannot serve {obstacle}. Use eval.estimator=mc."
                )
            return MonteCarlo(LogLinear() if absorbing else _NearZero(), self.num_draws)
        if self.estimator == "exact" and config.maskable > MAX_EXACT_TOKENS:
            raise UserError(
                f"eval.estimator=exact would take 2^{config.maskable} passes at block size "
                f"{config.block_size}; its limit is 2^{MAX_EXACT_TOKENS}. Use eval.estimator=orders or mc."
            )
        # With at most one mask a block, nothing is left to chance.
        if self.estimator == "exact" or config.maskable <= 1:
            return Exact()
        return MonteCarlo(MaskCount(), self.num_draws) if self.estimator == "mc" else Orders(self.num_orders)
