"""The LightningModule: one optimiser step over several micro-batches, the EMA, and validation."""

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import lightning
import numpy as np
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from bd3lm import ranks
from bd3lm.checkpoints.record_file import as_state
from bd3lm.checkpoints.training_state import FORMAT_VERSION
from bd3lm.data.record import TrainingRecord
from bd3lm.diffusion.likelihood import EstimatorSettings
from bd3lm.diffusion.objectives.bd3lm import Objective, check_nothing_else_learns, run_objective
from bd3lm.diffusion.streams import NoisedBatch
from bd3lm.evaluation.interval_search import candidate_scores, lowest_variance_noise
from bd3lm.evaluation.names import higher_is_better
from bd3lm.evaluation.scores import Scores, score_rows
from bd3lm.model import Model
from bd3lm.models.experts import EXPERT_LOAD
from bd3lm.models.fast.compiling import compile_layers
from bd3lm.models.lora import LoRA, frozen_matrices
from bd3lm.models.network import Network, Output
from bd3lm.models.weights import LazyTensors, WeightLoader, named_weights
from bd3lm.ranks import full_tensor, placed_like
from bd3lm.settings import AutoFlag, BelowOne, Count, Natural, NonNegative, Settings, Share
from bd3lm.training.datamodule import PackedDataModule, StepBatch
from bd3lm.training.ema import EMAModel
from bd3lm.training.gathering import gathered
from bd3lm.training.optimizer_setup import OptimizerSettings, OptimizerState
from bd3lm.training.renewal import Renewal

MONITORABLE = "val_nelbo", "val_ar_nll", "val_reward", "val_acceptance_length"  # Callbacks see these.
_DROPOUT = 4  # Part of the seed, so that each use of randomness has its own generator.


class TrainingSettings(Settings):
    section = "training"
    config_keys: ClassVar = {
        "clip": "trainer.gradient_clip_val",
        "monitor": "checkpointing.monitor",
        "val_draws": "validation.num_draws",
        "warmup_steps": "lr_scheduler.warmup_steps",
        "decay_fraction": "lr_scheduler.decay_fraction",
    }

    clip: NonNegative | Literal[False] | None
    ema: BelowOne
    warmup_steps: Natural
    decay_fraction: Share
    val_draws: Count
    compile: AutoFlag
    activation_checkpointing: bool
    monitor: str = "auto"

    def compiles_on(self, device: torch.device) -> bool:
        return device.type == "cuda" if self.compile == "auto" else self.compile

    def ema_decay(self, step: int) -> float:
        """The decay warms up, so that the EMA soon forgets the starting weights."""
        return min(self.ema, (step + 2) / (step + 11))

    def lr_factor(self, step: int, max_steps: int) -> float:
        """The learning rate warms up linearly, stays flat, and decays linearly over the last share."""
        warmup = (step + 1) / max(self.warmup_steps, 1)
        decay = (max_steps - step) / max(self.decay_fraction * max_steps, 1)
        return min(1.0, warmup, decay)


class ObjectiveModule(nn.Module):
    """Runs the objective. It is FSDP's outer unit, so the head's weights stay gathered for the loss.

    The `frozen` networks are no submodules, which keeps them out of the optimiser, the EMA and checkpoints.
    `flops` adds up the passes that the objective has run on this rank.
    """

    def __init__(self, model: Model, objective: Objective, frozen: dict[str, Network]) -> None:
        super().__init__()
        self.model, self.objective, self.frozen = model, objective, frozen
        self.flops = 0

    def forward(self, batch: NoisedBatch) -> dict[str, Tensor]:
        def count(network: Network, args: tuple[Any, ...], kwargs: dict[str, Any], output: Output) -> None:
            self.flops += network.flops(args[0] if args else kwargs["batch"], output)

        with contextlib.ExitStack() as hooks:
            for network in {self.model.network, *self.frozen.values()}:
                hooks.enter_context(network.register_forward_hook(count, with_kwargs=True))
            return run_objective(self.objective, self.model.network, batch, self.frozen)


class DiffusionModule(lightning.LightningModule):
    """Validation runs on a model that is built from the EMA, so the live weights are never swapped out.

    Args:
        loader: has the starting weights. They are loaded once it is known how the model is sharded.
        resume: the run's last checkpoint, or an empty dict.
        gathers_ema: whether callbacks get the whole EMA. If not, FSDP gathers it one layer at a time.
    """

    main_metric, saves_before_validation, draws_noise = "val_nelbo", False, True

    def __init__(
        self,
        loss: ObjectiveModule,
        loader: WeightLoader,
        data: PackedDataModule,
        settings: TrainingSettings,
        optim: OptimizerSettings,
        lora: LoRA,
        resume: dict[str, Any],
        gathers_ema: bool,
        trained_on: TrainingRecord,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.loss, self.data, self.settings, self.optim, self.lora = loss.train(), data, settings, optim, lora
        lora.attach(self.model.backbone)
        self._loader: WeightLoader | None = loader
        if resume:
            # A drafter's checkpoint lacks its target.
            frozen = LazyTensors.mapped(loader.weights if self.model.config.target else {})
            self._loader = WeightLoader(self.model, frozen | resume["state_dict"], "The checkpoint")
        self._resume, self._gathers_ema, self._trained_on = resume, gathers_ema, trained_on
        # A checkpoint may lack the totals. They then stay unknown.
        self._earlier_totals: dict[str, int] | None = resume.get("totals") if resume else {}
        self._tokens = Counter[str]()
        self.results: dict[str, Any] = {}  # Those of the last validation.
        self._ema_model: EMAModel | None = None
        self._scores: list[Scores] = []

    @property
    def model(self) -> Model:
        return self.loss.model

    def training_step(self, batch: StepBatch) -> dict[str, Tensor]:
        self.loss.objective = self.data.steps.stage_at(batch.step).objective
        self._renewal.renew(self.loss.objective.renewed_at(batch.step))
        self._tokens.update({f"train_tokens_{name}": n for name, n in batch.tokens_by_part.items()})
        self._tokens["train_tokens"] += batch.tokens
        return self._update(batch, self.optimizers().step)  # type: ignore[union-attr]

    def totals(self) -> dict[str, int]:
        """Return the tokens and the FLOPs of the run so far. Every rank must call it."""
        if self._earlier_totals is None:
            return {}
        totals = Counter(self._earlier_totals)
        totals.update(self._tokens, train_flops=sum(ranks.gather(self.loss.flops)))
        return dict(totals)

    def _update(self, batch: StepBatch, optimizer_step: Callable[..., Any]) -> dict[str, Tensor]:
        """Compute the gradients, take the optimiser's step, and move the EMA."""
        metrics = self._gradients(batch)
        for group, peak in zip(self.optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak * self.settings.lr_factor(batch.step, self.trainer.max_steps)
        ready = [metrics]

        def closure() -> Tensor:  # The first call gets the loss above. L-BFGS calls again, for a new one.
            return (ready.pop() if ready else self._gradients(batch))["train_loss"]

        optimizer_step(closure)
        self.optimizer.zero_grad()
        if self.settings.ema:
            decay = self.settings.ema_decay(batch.step)
            with torch.no_grad():
                torch._foreach_lerp_(list(self.ema.values()), list(self.trained.values()), 1 - decay)
        return metrics

    def _gradients(self, batch: StepBatch) -> dict[str, Tensor]:
        """Set the clipped gradients. Return the objective's entries, summed over micro-batches and ranks."""
        strategy, micro_batch_values, loads = self.trainer.strategy, [], []
        self.optimizer.zero_grad()
        for number, micro_batch in enumerate(batch.micro_batches, start=1):
            # Seed dropout from the step, so that resuming needs no generator's state.
            seed_parts = [self.data.steps.seed, _DROPOUT, batch.step, ranks.rank(), number]
            torch.manual_seed(int(np.random.SeedSequence(seed_parts).generate_state(1)[0]))
            no_sync: Any = contextlib.nullcontext()
            if number < len(batch.micro_batches) and isinstance(strategy, ParallelStrategy):
                no_sync = strategy.block_backward_sync()
            with no_sync:
                entries = self.loss(micro_batch)
                with torch.autocast(self.device.type, enabled=False):
                    # The loss is divided by the tokens of all ranks, and DDP divides by the ranks once more.
                    self.manual_backward(entries["loss"] * ranks.world_size())
            if EXPERT_LOAD in entries:
                loads.append(entries.pop(EXPERT_LOAD))
            micro_batch_values.append(torch.stack([value.detach().float() for value in entries.values()]))
            torch.clear_autocast_cache()  # Under FSDP, a cast kept from this pass would be stale in the next.
        if batch.step == self.data.step_range.start:
            check_nothing_else_learns(self.loss.objective)
        norm = torch.nn.utils.clip_grad_norm_(
            self.trained.values(), self.settings.clip or torch.inf, foreach=True
        )
        totals = strategy.reduce(torch.stack(micro_batch_values).sum(0), reduce_op="sum")
        metrics = {f"train_{name}": total for name, total in zip(entries, totals, strict=True)}
        if loads:
            metrics[EXPERT_LOAD] = strategy.reduce(torch.stack(loads).sum(0), reduce_op="sum")
        return metrics | {"grad_norm": full_tensor(norm)}

    def configure_model(self) -> None:
        layer: Any
        layers = list(dict.fromkeys(self.model.backbone.layers))  # A shared layer is listed for each use.
        if self.settings.compiles_on(self.trainer.strategy.root_device):
            compile_layers(self.model.network)
        # Compile first, then checkpoint. In the other order, torch.compile skips transformers' layers.
        if self.settings.activation_checkpointing:
            for layer in layers:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        loader, self._loader = self._loader, None
        assert loader is not None
        device, rounded = self.trainer.strategy.root_device, self._kept_in_bfloat16(loader)
        exact = set(self.loss.parameters()) - rounded
        for unit in [*layers, self.loss]:  # Each is sharded before the next is read.
            loader.load_weights(unit, device, torch.bfloat16, skip=exact.union(unit.buffers()))
            loader.load_weights(unit, device)
            if isinstance(self.trainer.strategy, ModelParallelStrategy):
                fully_shard(unit, mesh=self.trainer.strategy.device_mesh["data_parallel"])

    def _kept_in_bfloat16(self, loader: WeightLoader) -> set[Tensor]:
        """Return the frozen weights that need no float32. A drafter's model must stay exactly as it is."""
        if self.trainer.precision != "bf16-mixed":
            return set()
        frozen = frozen_matrices(self.model.backbone)
        if self.lora.merges:
            return frozen
        is_lossless = self.model.config.drafter and all(
            loader.is_stored_as(x, torch.bfloat16) for x in frozen
        )
        return frozen if is_lossless else set()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = self.optim.build(self.model.backbone)
        self._peak_lrs = [group["lr"] for group in self.optimizer.param_groups]
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.ema: dict[str, Tensor] = dict(self.trained)
        if self.settings.ema:  # With a decay of 0, `ema` stays the live weights.
            self.ema = {name: parameter.detach().clone() for name, parameter in self.trained.items()}
        self._optimizer_state = OptimizerState(self.optimizer, self.trained)
        self._renewal = Renewal(self.model, self.trained, self.lora, self.loss.frozen)
        if self._resume:
            self._optimizer_state.restore(self._resume)
            self._renewal.restore(self._resume.get("renewed", {}))
            if self.settings.ema:
                for name, average in self.ema.items():
                    average.copy_(placed_like(self._resume["ema"][name], average))
            self._resume.clear()  # Free the checkpoint's tensors.
        return self.optimizer

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.trainer.strategy, ModelParallelStrategy)

    @property
    def has_whole_ema(self) -> bool:
        return self._ema_model is not None and not self._ema_model.by_layer

    @property
    def average(self) -> Model:
        """The EMA as a whole model, on every rank, while a validation lasts."""
        if self._ema_model is None or not self.has_whole_ema:
            raise RuntimeError("`average` exists from on_validation_epoch_start to on_validation_end.")
        return self._ema_model.model

    @property
    def _sampling_backend(self) -> str:
        return "sdpa" if self.model.network.attn_backend == "sdpa" else "auto"  # flex could not sample.

    def monitored_value(self) -> float:
        """The best checkpoint is the one at which this is lowest."""
        name = self.main_metric if self.settings.monitor == "auto" else self.settings.monitor
        return -self.results[name] if higher_is_better(name) else self.results[name]

    def summary_metrics(self) -> dict[str, str]:
        """Return what is shown of the last validation."""
        digits = {"val_nelbo": ".4f", "val_ppl": ".2f", "val_ar_nll": ".4g", "val_reward": ".4f"}
        digits |= {
            f"val_{kind}_{name}": ".4f" for kind in ("nelbo", "reward") for name in self.data.valid.parts
        }
        return {name: format(self.results[name], digits[name]) for name in digits if name in self.results}

    def on_validation_start(self) -> None:
        by_layer = self.is_sharded and not self._gathers_ema
        self._ema_model = EMAModel(self.model, self.ema, self.lora, self._sampling_backend, by_layer)
        self._scores = []

    def validation_step(self, rows: Tensor) -> None:
        assert self._ema_model is not None
        with self._ema_model.synchronized():
            if len(rows):
                estimator = EstimatorSettings(num_draws=self.settings.val_draws).build(self.model.config)
                # One seed for every run: validations then differ by their weights, not by their noise.
                self._scores.append(
                    score_rows(self._ema_model.model, self.data.valid, rows.tolist(), estimator, seed=0)
                )

    def validation_results(self) -> dict[str, Any]:
        scored = Scores.join([part for parts in ranks.gather(self._scores) for part in parts])
        kept = "nelbo", "nelbo_stderr", "ppl", "tokens", "ar_nll", "ar_nll_stderr", "ar_ppl"
        metrics = {key: value for key, value in scored.summary().items() if key in kept}
        metrics |= scored.by_part(self.data.valid.parts, ("nelbo", "ppl", "ar_nll"))
        return {f"val_{key}": value for key, value in metrics.items()}

    def on_validation_epoch_end(self) -> None:
        self.results = self.validation_results()
        for key in sorted(self.results.keys() & MONITORABLE):
            self.log(key, self.results[key], logger=False, sync_dist=True)
        if self.draws_noise and self.data.noise.candidates():
            average = self._ema_model
            assert average is not None
            with self.trainer.precision_plugin.val_step_context(), average.synchronized():
                scores = candidate_scores(
                    average.model, self.data.valid, self.data.noise, self.data.eval_batch_size
                )
            self.data.noise = best = lowest_variance_noise(self.data.noise, scores)
            self.results |= {f"noise_{name}": getattr(best, name) for name in best.search_fields}

    def on_validation_end(self) -> None:
        self._ema_model = None
        gc.collect()  # Its hooks form a reference cycle.

    def checkpoint_tensors(self) -> dict[str, Any]:
        """Return a checkpoint's weights and optimiser, as this rank has them."""
        tensors = {"state_dict": named_weights(self.model), "ema": self.ema, **self._optimizer_state.save()}
        return tensors | ({"renewed": self._renewal.snapshots} if self._renewal.snapshots else {})

    def checkpoint_metadata(self) -> dict[str, Any]:
        """Return the rest of a checkpoint."""
        return {
            "format_version": FORMAT_VERSION,
            "global_step": self.global_step,
            "model_config": asdict(self.model.config),
            "tokenizer": self.model.tokenizer.files,
            "lora": self.lora.record(),
            "lr": self.optimizer.param_groups[0]["lr"],
            **as_state(self._trained_on),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add our entries to the files of a user's `ModelCheckpoint`, so that `checkpoint=` loads them."""
        checkpoint.update(gathered(self.checkpoint_tensors()) | self.checkpoint_metadata())
