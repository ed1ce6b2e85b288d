"""GRPO, with the policy gradient of what the sampler really did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from bd3lm.data.batch import PackedBatch, Segment
from bd3lm.diffusion.blocks import Blocks
from bd3lm.diffusion.noise.count import MaskCount
from bd3lm.diffusion.objectives.bd3lm import Objective
from bd3lm.diffusion.streams import NoisedBatch, Stream
from bd3lm.models.network import Network
from bd3lm.settings import Count, NonNegative, Settings


class Rollout(NamedTuple):
    """A prompt and all that was drawn after it. Tokens with the same `reveal_steps` came from one pass."""

    segment: Segment
    reveal_steps: np.ndarray


@dataclass(kw_only=True)
class RolloutBatch(NoisedBatch):
    """A pass that replays rollouts, one in each row.

    Attributes:
        advantages: (rows,).
        reference, old: each scored token's log-probability under the starting weights, and under those
            that drew it. The first update on the batch fills them in.
    """

    advantages: Tensor
    reference: Tensor | None = None
    old: Tensor | None = None


class GRPOSettings(Settings):
    """The `trace` estimator replays the sampler's passes, and is exact. The other two are biased."""

    section = "rl"

    estimator: Literal["trace", "elbo", "one_step"] = "trace"
    group_size: Annotated[int, Field(ge=2)] = 8
    clip: NonNegative = 0.2
    kl: NonNegative = 0.01
    updates: Count = 1

    def unused(self) -> dict[str, str]:
        return {"rl.clip": "with rl.updates=1 every ratio is 1"} if self.updates == 1 else {}

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """Subtract from each reward the mean of the others in its group."""
        groups = rewards.reshape(-1, self.group_size)
        groups = groups - groups[:, :1]  # So that ties give 0, not a rounding for Adam to scale up.
        return ((groups - groups.mean(1, keepdims=True)) * self.group_size / (self.group_size - 1)).ravel()


class GRPO(GRPOSettings, Objective):
    """The loss sums over tokens, and averages over rollouts:  -min(r A, clip(r) A) + kl * (e^d - d - 1).

    A is the rollout's advantage. r is a token's probability over its old one, and d is the log of the
    reference's probability over the present one. `temperature` is that of the sampler.
    """

    temperature: float = 1.0

    def frozen_networks(self, load: Callable[..., Network]) -> dict[str, Network]:
        return {"reference": load()}

    def replay(
        self,
        rollouts: Sequence[Rollout],
        advantages: np.ndarray,
        rngs: Sequence[np.random.Generator],
        total: int,
    ) -> RolloutBatch:
        """Return the inputs that replay the rollouts. Weights are divided by the step's `total`."""
        config = self.config.causal() if self.config.is_causal else self.config
        width = max(len(each.reveal_steps) for each in rollouts)
        blocks = Blocks(PackedBatch.from_rows([[each.segment] for each in rollouts], width, 0), config)
        ones, zeros = np.ones(len(blocks.tokens)), np.zeros(len(blocks.tokens))

        def noisy(masked: np.ndarray, scored: np.ndarray, weight: np.ndarray = ones) -> Stream:
            tokens = blocks.with_noisy_tokens(np.where(masked, config.mask_id, blocks.tokens))
            return Stream(tokens, scored, weight, zeros, config.shifted)

        streams = []
        if not config.one_block:
            streams.append(
                Stream(blocks.tokens, blocks.predicted_from_clean, ones, zeros, config.shifted, clean=True)
            )
        if config.has_noise and self.estimator == "trace":  # One noisy stream for each pass of a block.
            steps = [np.pad(each.reveal_steps, (0, width - len(each.reveal_steps))) for each in rollouts]
            ranks = _ranks(blocks, np.concatenate(steps))
            streams += [noisy(ranks >= rank, ranks == rank) for rank in range(max(ranks.max(), 0) + 1)]
        elif config.has_noise and self.estimator == "elbo":
            draw = blocks.draw(MaskCount(), rngs)
            streams.append(noisy(draw.hit, draw.hit, draw.weight))
        elif config.has_noise:
            streams.append(noisy(blocks.maskable, blocks.maskable))
        batch = replace(
            NoisedBatch.from_streams(blocks, streams, total), token_fraction=len(rollouts) / total
        )
        return RolloutBatch(**vars(batch), advantages=torch.from_numpy(advantages).float())

    def log_probs(self, network: Network, batch: NoisedBatch) -> Tensor:
        """Return each scored token's log-probability at the sampler's temperature, (n,)."""

        def picked(log_probs: Tensor, tokens: Tensor) -> Tensor:
            if self.temperature != 1:
                log_probs = (log_probs / self.temperature).log_softmax(-1)
            return log_probs.gather(1, tokens[:, None])[:, 0]

        return network.head.map(picked, torch.cat(network(batch).hidden), batch.all_targets.clean)

    def forward(self, network: Network, batch: Any, **frozen: Network) -> dict[str, Tensor]:
        now, weight = self.log_probs(network, batch), batch.all_targets.weight
        if batch.old is None:
            batch.old, batch.reference = now.detach(), self.log_probs(frozen["reference"], batch).detach()
        # Padding has no weight, and may be so unlikely that its ratios overflow.
        now, old, reference = (x.where(weight > 0, 0) for x in (now, batch.old, batch.reference))
        advantage, ratio = batch.advantages[batch.output_index // batch.n_outputs], (now - old).exp()
        free, clipped = ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage
        kl = (weight * ((reference - now).expm1() - (reference - now))).sum()
        return {
            "loss": self.kl * kl - (weight * torch.where(clipped < free, clipped, free)).sum(),
            "kl": kl,
            "clipped": (weight * (clipped < free)).sum(),
            "scored": weight.sum(),
        }


def _ranks(blocks: Blocks, reveal_steps: np.ndarray) -> np.ndarray:
    """Number the passes of each block from 0, and give each maskable token its own. Others get -1."""
    block, ranks = blocks.block[blocks.maskable], np.full(len(reveal_steps), -1)
    passes, own = np.unique(
        block * (reveal_steps.max() + 1) + reveal_steps[blocks.maskable], return_inverse=True
    )
    ranks[blocks.maskable] = own - np.searchsorted(passes, block * (reveal_steps.max() + 1))
    return ranks
