"""A drafter in the usual trainer: no checkpoint holds the target, and validation counts accepted drafts."""

import copy
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm import ranks
from bd3lm.checkpoints.targets import DRAFTER, without_target
from bd3lm.errors import UserError
from bd3lm.evaluation.acceptance import expected_rounds
from bd3lm.evaluation.scores import ratio_stderr
from bd3lm.model import Model
from bd3lm.samplers.filters import TokenFilter
from bd3lm.training.datamodule import StepBatch
from bd3lm.training.drafter.states import StateCache
from bd3lm.training.module import DiffusionModule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DrafterSetup:
    """`token_filter` is the one that the answers were drawn with, and `dtype` the run's precision."""

    token_filter: TokenFilter
    dtype: torch.dtype
    cache_dir: Path
    cache_gigabytes: float


class DrafterModule(DiffusionModule):
    main_metric, draws_noise = "val_acceptance_length", False

    def __init__(self, setup: DrafterSetup, *args: Any) -> None:
        super().__init__(*args)
        self.drafting = setup
        self.states = StateCache(
            setup.cache_dir, self.model.network, setup.dtype, setup.cache_gigabytes * 1e9
        )
        self._average: Model | None = None
        self._counts: list[tuple[int, np.ndarray]] = []
        if setup.cache_gigabytes:
            log.info(
                f"Up to {setup.cache_gigabytes:g} GB of the target's states are kept in {self.states.folder}."
            )

    def configure_model(self) -> None:
        assert self._loader is not None
        device, backbone = self.trainer.strategy.root_device, self.model.backbone
        self._loader.load_weights(backbone.get_submodule("lm"), device, self.drafting.dtype)  # It is frozen.
        super().configure_model()

    def training_step(self, batch: StepBatch) -> dict[str, Tensor]:
        parts: list[Any] = batch.micro_batches
        filled = [replace(part, states=self.states.of(part)) for part in parts]
        return super().training_step(replace(batch, micro_batches=filled))

    def checkpoint_tensors(self) -> dict[str, Any]:
        tensors = super().checkpoint_tensors()
        return tensors | {"state_dict": dict(without_target(tensors["state_dict"], self.model.config))}

    def summary_metrics(self) -> dict[str, str]:
        return {"val_acceptance_length": f"{self.results['val_acceptance_length']:.3f}"}

    @property
    def average(self) -> Model:
        return self._average or super().average

    def on_validation_start(self) -> None:
        """The EMA's model has the very same target, and a drafter of its own."""
        model: Any = self.model
        backbone = copy.copy(model.backbone)
        backbone._modules = backbone._modules | {"drafter": copy.deepcopy(backbone.drafter)}
        weights = {name.removeprefix(DRAFTER): value for name, value in self.ema.items()}
        backbone.drafter.load_state_dict(weights, strict=False)
        self._average, self._counts = (
            Model(model.config, model.tokenizer, model.network.attn_backend, backbone),
            [],
        )

    def validation_step(self, rows: Tensor) -> None:
        network, token_filter = self.average.network, self.drafting.token_filter
        for number in rows.tolist():
            counts = expected_rounds(network, self.data.valid.batch([number]), token_filter, self.states.of)
            self._counts.append((number, counts))

    def validation_results(self) -> dict[str, Any]:
        by_row = dict(item for part in ranks.gather(self._counts) for item in part)
        rounds, accepted = np.concatenate([by_row[number] for number in sorted(by_row)]).T
        if not len(rounds):
            raise UserError("No held-out answer has two tokens, so there is nothing to draft.")
        return {
            "val_acceptance_length": 1 + float(accepted.sum() / rounds.sum()),
            "val_acceptance_length_stderr": ratio_stderr(accepted, rounds),
        }

    def on_validation_end(self) -> None:
        self._average = None
