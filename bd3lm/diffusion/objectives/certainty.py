"""Certainty forcing (dParallel, arXiv:2509.26488): the model learns to be sure wherever it is right.

    loss = mean over the masks of -log p(x_i)
         + entropy_weight * mean over the masks that are predicted rightly of H(softmax(logits / T))

T is the temperature. More masks then pass the threshold of `sampling=confidence` in each pass.
"""

import torch
from pydantic import PositiveFloat
from torch import Tensor

from bd3lm.diffusion.objectives.refinement import Refinement
from bd3lm.diffusion.streams import NoisedBatch
from bd3lm.models.network import Network
from bd3lm.registry import register
from bd3lm.settings import NonNegative


@register("certainty")
class Certainty(Refinement):
    entropy_weight: NonNegative = 2.0
    temperature: PositiveFloat = 0.5

    def forward(self, network: Network, batch: NoisedBatch, **frozen: Network) -> dict[str, Tensor]:
        def measure(log_probs: Tensor, clean: Tensor) -> Tensor:
            cost = -log_probs.gather(1, clean[:, None])[:, 0]
            sharp = (log_probs / self.temperature).log_softmax(1)
            entropy = -(sharp.exp() * sharp.where(sharp.isfinite(), 0)).sum(1)  # MASK's column is -inf.
            return torch.stack([cost, entropy, log_probs.argmax(1) == clean], 1)

        clean, weight = batch.all_targets.clean, batch.all_targets.weight  # (n,) each
        cost, entropy, is_right = network.head.map(measure, torch.cat(network(batch).hidden), clean).unbind(1)

        # The mean entropy is taken within each row, so that it does not depend on how a step is split up.
        def sum_by_row(values: Tensor) -> Tensor:
            return values.new_zeros(len(batch.tokens)).index_add(0, batch.target_rows, values)

        right = weight * is_right.detach()
        mean_entropy = sum_by_row(right * entropy) / sum_by_row(right).clamp(min=1e-30)
        cross_entropy, penalty = (weight * cost).sum(), (sum_by_row(weight) * mean_entropy).sum()
        loss = cross_entropy + self.entropy_weight * penalty
        return {"loss": loss, "cross_entropy": cross_entropy, "entropy": penalty}

    def default_noise(self, has_prompts: bool) -> str:
        return "halves"

    def default_rule(self) -> str:
        return "confidence"
