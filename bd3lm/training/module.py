"""The LightningModule: one optimiser step over several passes, the EMA, and validation."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from bd3lm import ranks
from bd3lm.checkpoints.saved import Saved
from bd3lm.diffusion.likelihood import make_estimator
from bd3lm.diffusion.loss import DiffusionLoss
from bd3lm.diffusion.noise.clipped import Clipped
from bd3lm.diffusion.objectives.base import objective_for
from bd3lm.errors import check_flag, check_int, check_number
from bd3lm.evaluation.interval_search import steadiest_interval
from bd3lm.evaluation.scores import Scores, score_rows
from bd3lm.models.lora import LoRA
from bd3lm.models.model import LanguageModel
from bd3lm.training.compiling import compile_layers
from bd3lm.training.datamodule import PackedDataModule, StepBatch
from bd3lm.training.optimizers import LearningRate, parameter_groups
from bd3lm.training.sharding import placed_like, whole

_DROPOUT = 4


@dataclass(frozen=True)
class Recipe:
    optimizer: Callable[[Any], torch.optim.Optimizer]
    learning_rate: LearningRate
    clip: float = 1.0
    ema_decay: float = 0.9999
    val_draws: int = 2
    compile: bool = False
    activation_checkpointing: bool = False
    lora: LoRA | None = None

    def __post_init__(self) -> None:
        check_number("trainer.gradient_clip_val", self.clip, "[0, inf)")
        check_number("training.ema", self.ema_decay, "[0, 1)")
        check_int("validation.num_draws", self.val_draws)
        check_flag("training.activation_checkpointing", self.activation_checkpointing)


class DiffusionModule(lightning.LightningModule):
    """Validation runs on a model built from the EMA, so the live weights are never swapped out.

    Attributes:
        average: that model, while a validation lasts.
        results: the last validation's figures.
    """

    def __init__(
        self,
        model: LanguageModel,
        data: PackedDataModule,
        recipe: Recipe,
        resume: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.data, self.recipe, self._resume = data, recipe, resume
        self.loss = DiffusionLoss(model.train(), static=recipe.compile)
        if recipe.lora is not None:
            recipe.lora.attach(model.backbone)
        if resume is not None:
            model.load_weights(resume["state_dict"], "The checkpoint")
        self.results: dict[str, Any] = {}
        self._held: dict[str, LanguageModel] = {}  # In a dict, so that it is no submodule.
        self._scores: list[Scores] = []

    @property
    def model(self) -> LanguageModel:
        return self.loss.model

    @property
    def average(self) -> LanguageModel:
        return self._held["average"]

    def configure_model(self) -> None:
        layer: Any
        for layer in self.model.backbone.layers:
            if self.recipe.activation_checkpointing:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        if self.recipe.compile:
            compile_layers(self.model.backbone)
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            mesh = self.trainer.strategy.device_mesh["data_parallel"]
            for unit in [*self.model.backbone.layers, self.loss]:
                fully_shard(unit, mesh=mesh)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = self.recipe.optimizer(parameter_groups(self.model.backbone))
        self._peak_rate = self.optimizer.defaults["lr"]
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.ema = {name: parameter.detach().clone() for name, parameter in self.trained.items()}
        if self._resume is not None:
            for name, parameter in self.trained.items():
                self.ema[name].copy_(placed_like(self._resume["ema"][name], parameter))
                self.optimizer.state[parameter] = {
                    key: (placed_like(value, parameter) if value.ndim else value.to(parameter.device)).clone()
                    for key, value in self._resume["optimizer"][name].items()
                }
            self._resume = None
        return self.optimizer

    def training_step(self, batch: StepBatch) -> dict[str, Tensor]:
        strategy, total = self.trainer.strategy, torch.zeros((), device=self.device)
        for number, part in enumerate(batch.passes, start=1):
            # Dropout follows from the step as well, so a resume needs no generator's state.
            entropy = [self.data.steps.seed, _DROPOUT, batch.step, ranks.rank(), number]
            torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            quiet: Any = contextlib.nullcontext()
            if number < len(batch.passes) and isinstance(strategy, ParallelStrategy):
                quiet = strategy.block_backward_sync()
            with quiet:
                loss = self.loss(part)
                with torch.autocast(self.device.type, enabled=False):
                    # The loss is already a share of the global batch's, and ranks average gradients.
                    self.manual_backward(loss * ranks.world_size())
            total += loss.detach()
            torch.clear_autocast_cache()  # Under FSDP, a cast kept from this pass would be stale in the next.
        norm = torch.nn.utils.clip_grad_norm_(
            self.trained.values(), self.recipe.clip or torch.inf, foreach=True
        )
        for group in self.optimizer.param_groups:
            group["lr"] = self._peak_rate * self.recipe.learning_rate.factor(batch.step)
        self.optimizers().step()  # type: ignore[union-attr]
        self.optimizer.zero_grad()
        decay = min(self.recipe.ema_decay, (batch.step + 2) / (batch.step + 11))
        with torch.no_grad():
            torch._foreach_lerp_(list(self.ema.values()), list(self.trained.values()), 1 - decay)
        return {"train_loss": total, "grad_norm": whole(norm)}

    def on_validation_start(self) -> None:
        weights = {name: whole(tensor) for name, tensor in (self.model.weights() | self.ema).items()}
        config, tokenizer = self.model.config, self.model.tokenizer
        saved = Saved(Path("The EMA"), config, tokenizer, lambda: weights, self.recipe.lora)
        self._held["average"] = saved.build(config, tokenizer, self.model.attn_backend).to(self.device)
        self._scores = []

    def validation_step(self, rows: list[int]) -> None:
        if rows:
            estimator = make_estimator("mc", objective_for(self.model.config), self.recipe.val_draws)
            # One seed for every run: validations then differ by their weights, not by their noise.
            self._scores.append(score_rows(self.average, self.data.valid, rows, estimator, seed=0))

    def on_validation_epoch_end(self) -> None:
        figures = Scores.join([part for parts in ranks.gather(self._scores) for part in parts]).summary()
        self.results = {f"val_{key}": figures[key] for key in ("nelbo", "nelbo_stderr", "ppl", "tokens")}
        self.log("val_nelbo", figures["nelbo"], logger=False, sync_dist=True)
        noise = self.data.noise
        if isinstance(noise, Clipped) and noise.search:
            with self.trainer.precision_plugin.val_step_context():
                best = steadiest_interval(self.average, self.data.valid, noise, self.data.eval_batch_size)
            self.data.noise = best
            self.results.update(noise_low=best.low, noise_high=best.high)

    def on_validation_end(self) -> None:
        self._held.clear()

    def whole_state(self) -> dict[str, Any]:
        """A checkpoint's model and optimiser. Every rank must call it; rank 0 gets the tensors."""

        def fetch(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
            return {name: tensor.cpu() for name, tensor in gathered if ranks.rank() == 0}

        return {
            "global_step": self.global_step,
            "model_config": asdict(self.model.config),
            "tokenizer": self.model.tokenizer.files,
            "lora": asdict(self.recipe.lora) if self.recipe.lora else None,
            "state_dict": fetch(self.model.weights()),
            "ema": fetch(self.ema),
            "optimizer": {name: fetch(self.optimizer.state[p]) for name, p in self.trained.items()},
            "lr": self.optimizer.param_groups[0]["lr"],
        }
