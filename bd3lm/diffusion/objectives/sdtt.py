"""Self-distillation through time (SDTT, arXiv:2410.21035): a student's step stands for two of a teacher.

    loss = sum over the masks i of KL(student_i || target_i)

The teacher takes two ancestral steps of size dt. A mask's target is the teacher's distribution at the first
step if that revealed it, and else at the second. All noisy blocks step at once, and the clean stream stays.
After each round the student becomes the teacher, and dt doubles.
"""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from bd3lm.diffusion.objectives.refinement import Refinement
from bd3lm.diffusion.streams import NoisedBatch
from bd3lm.errors import UserError
from bd3lm.models.network import Network
from bd3lm.registry import register
from bd3lm.settings import Count

log = logging.getLogger(__name__)


@register("sdtt")
class SDTT(Refinement):
    """The last round lasts until the run ends.

    Attributes:
        teacher_steps: the ancestral steps in a block that the first teacher takes. `auto` is the block size.
        student_steps: those that the last student is to take.
        round_length: the optimiser steps of a round.
    """

    teacher_steps: Count | Literal["auto"] = "auto"
    student_steps: Count = 2
    round_length: Count = 250

    @property
    def _rounds(self) -> int:
        """Count the halvings from the teacher's steps, rounded up, to the student's."""
        first = self.config.block_size if self.teacher_steps == "auto" else self.teacher_steps
        return math.ceil(math.log2(first / self.student_steps))

    def _student_steps_at(self, step: int) -> int:
        return self.student_steps * 2 ** max(self._rounds - 1 - step // self.round_length, 0)

    def frozen_networks(self, load: Callable[..., Network]) -> dict[str, Network]:
        return {"teacher": load()}

    def renewed_at(self, step: int) -> Collection[str]:
        finished, within = divmod(step, self.round_length)
        return ["teacher"] if within == 0 and 0 < finished < self._rounds else []

    def forward(self, network: Network, batch: NoisedBatch, **frozen: Any) -> dict[str, Tensor]:
        teacher = frozen["teacher"]

        def divergence(log_q: Tensor, target_states: Tensor) -> Tensor:
            with torch.no_grad():
                log_p = teacher.head.log_probs(target_states)
            return (log_q.exp() * (log_q - log_p).where(log_q.isfinite(), 0)).sum(1)  # MASK's column is -inf.

        target_states = self._two_steps(teacher, batch, dt=0.5 / self._student_steps_at(batch.step))
        costs = network.head.map(divergence, torch.cat(network(batch).hidden), target_states)
        return {"loss": (batch.all_targets.weight * costs).sum()}

    @torch.no_grad()
    def _two_steps(self, teacher: Network, batch: NoisedBatch, dt: float) -> Tensor:
        """Return the teacher's states, (n, hidden size), that give each scored token's target."""

        def draw(log_probs: Tensor, uniform: Tensor) -> Tensor:
            cumulative = log_probs.double().exp().cumsum(1)
            return (cumulative <= uniform[:, None] * cumulative[:, -1:]).sum(1)

        targets, first = batch.all_targets, torch.cat(teacher(batch).hidden)
        to_reveal, to_draw = torch.rand(2, len(first), dtype=torch.float64, device=first.device)
        # From the rate t to t - dt, a mask is revealed with the probability dt / t.
        revealed = (targets.noisy == self.config.mask_id) & (to_reveal * targets.rate < dt)
        stepped = batch.showing(teacher.head.map(draw, first, to_draw), where=revealed)
        assert batch.mask_rate is not None
        stepped = replace(stepped, mask_rate=(batch.mask_rate - dt).clamp(min=0))
        return torch.where(revealed[:, None], first, torch.cat(teacher(stepped).hidden))

    def conclude(self, steps: int) -> dict[str, Any]:
        reached = self._student_steps_at(steps - 1)
        if reached != self.student_steps:
            log.warning(
                f"The run has ended before its last round, which starts after "
                f"{(self._rounds - 1) * self.round_length} steps. Train on, or lower algo.round_length."
            )
        log.info(f"Sample this student with sampling.first_hitting=false sampling.num_steps={reached}.")
        return {"student_steps": reached}

    def default_noise(self, has_prompts: bool) -> str:
        return "loglinear"

    def check_training(self) -> None:
        if self._rounds < 1:
            raise UserError(
                f"algo.student_steps={self.student_steps} leaves nothing to distil. It must be below "
                "algo.teacher_steps, which is the block size unless you set it."
            )
        if self.config.self_conditioning:
            raise UserError(
                "algo=sdtt distils steps that depend on the tokens alone: set algo.self_conditioning=false."
            )
