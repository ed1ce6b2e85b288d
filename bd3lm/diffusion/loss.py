"""The training loss of any objective."""

from torch import Tensor, nn

from bd3lm.diffusion.corruption import NoisedBatch
from bd3lm.diffusion.objectives.base import objective_for
from bd3lm.models.model import LanguageModel


class DiffusionLoss(nn.Module):
    """sum of weight * -log p(target). It reads nothing back from the device.

    One module holds backbone and head, so that FSDP has the head's weights gathered for the loss.
    With `static`, the layers see the same shapes in every batch.
    """

    def __init__(self, model: LanguageModel, static: bool = False) -> None:
        super().__init__()
        self.model, self.static = model, static
        self.pattern = objective_for(model.config).pattern

    def forward(self, batch: NoisedBatch) -> Tensor:
        backbone = self.model.backbone
        plan = self.model.processor("training", self.pattern, self.static).plan(batch.layout, batch.read)
        inputs = batch.tokens, batch.positions, plan, batch.mask_rate
        hidden = backbone(*inputs)[batch.rows] if self.static else backbone(*inputs, rows=batch.rows)
        return backbone.head.loss(hidden, batch.targets, batch.weights)
