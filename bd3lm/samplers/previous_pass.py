"""Self-conditioning while a block is decoded: each pass is given what the one before it predicted."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from bd3lm.samplers.engine import Engine


class PreviousPass:
    """It lasts for one block, whose first pass is given zeros."""

    def __init__(self, engine: "Engine", rows: int, size: int) -> None:
        self._engine, self._network = engine, engine.model.network
        table = self._network.backbone.embedding_table
        self._expected = table.new_zeros(rows, size, table.shape[1])
        self._everywhere = torch.arange(size, device=table.device).expand(rows, size)

    def predict(
        self,
        tokens: Tensor,
        wanted: Tensor,
        rate: Tensor,
        is_open: Tensor,
        active: Tensor,
        temperature: float,
    ) -> Tensor:
        """As `Denoiser.predict`. `is_open`, (rows, block size), marks the positions that are to be filled in.

        A row that is not `active` keeps its prediction, so that it does not depend on the other rows' passes.
        """
        engine = self._engine
        is_unknown = is_open & (tokens == engine.config.mask_id) if engine.process.absorbing else is_open
        previous = self._expected * is_unknown[..., None]
        try:
            for runner in engine.runners:
                runner.previous = previous
            logits = engine.denoiser.predict(tokens, self._everywhere, rate)
        finally:
            for runner in engine.runners:
                runner.previous = None
        expected = self._network.expected_embedding(logits / temperature) * is_unknown[..., None]
        self._expected = expected.where(active[:, None, None], self._expected)
        return logits.take_along_dim(wanted[..., None], 1)
