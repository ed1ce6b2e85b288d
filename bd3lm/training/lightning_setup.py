"""Lightning's Trainer, set up for our module."""

import contextlib
import ctypes
import inspect
import logging
import os
import platform
import signal
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from pydantic import PositiveFloat
from torch.nn.parallel import DistributedDataParallel

from bd3lm import ranks
from bd3lm.errors import STOP_SIGNALS, UnknownSetting, UserError, first_line
from bd3lm.models.fast.compiling import naming_switch
from bd3lm.settings import Count, Natural, Settings
from bd3lm.training.module import DiffusionModule

UNBOUNDED = 10**9  # `max_steps`, while a budget has yet to choose it.
# Lightning's arguments that would be ignored, or break a promise, with what to use in their place.
_REPLACED = {
    "strategy": "strategy",
    "accumulate_grad_batches": "loader.global_batch_size",
    "num_sanity_val_steps": "a small trainer.val_check_interval",
    "enable_checkpointing": "checkpointing.every_n_steps",
    "check_val_every_n_epoch": "trainer.val_check_interval",
    "gradient_clip_algorithm": "trainer.gradient_clip_val, which clips the norm",
    "default_root_dir": "hydra.run.dir",
    "logger": "logging.*",
    "callbacks": "+callbacks.<name>._target_",
    **dict.fromkeys(
        ("max_epochs", "min_epochs", "min_steps", "limit_train_batches", "fast_dev_run", "overfit_batches"),
        "trainer.max_steps",
    ),
}
_FIXED: dict[str, Any] = {
    "max_epochs": 1,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": 0,
    "enable_checkpointing": False,
    "use_distributed_sampler": False,
    "inference_mode": False,
}


class TrainerSettings(Settings):
    """`arguments` are the keys that the user added for Lightning."""

    section = "trainer"
    config_keys: ClassVar = {
        "strategy": "strategy",
        "time_budget": "training.time_budget",
        "flops_budget": "training.flops_budget",
        "save_every": "checkpointing.every_n_steps",
        "shown_samples": "validation.num_samples",
        "keep_every": "checkpointing.keep_every_n_steps",
    }

    max_steps: Count
    val_check_interval: Count
    log_every_n_steps: Count
    enable_progress_bar: bool
    arguments: dict[str, Any]
    strategy: Literal["auto", "ddp", "fsdp"]
    time_budget: PositiveFloat | None
    flops_budget: PositiveFloat | None = None
    save_every: Count
    shown_samples: Natural
    keep_every: Count | None = None

    def model_post_init(self, context: Any) -> None:
        if self.time_budget and self.flops_budget:
            raise UserError("Set training.time_budget or training.flops_budget, not both.")
        for key, value in self.arguments.items():
            if key in _FIXED and value == _FIXED[key] and key != "max_epochs":
                continue
            if key in _REPLACED:
                raise UserError(f"trainer.{key} is not supported: use {_REPLACED[key]}.")
            if key in (*_FIXED, "plugins") or key not in inspect.signature(lightning.Trainer).parameters:
                raise UnknownSetting(
                    f"trainer.{key}", "is not an argument of Lightning's Trainer that can be set here"
                )

    def unused(self) -> dict[str, str]:
        return {"strategy": "there is one device"} if ranks.world_size() == 1 else {}


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step would fault its activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


class _DDP(DDPStrategy):
    """Lightning builds DDP on a side stream, on which the gradients would then accumulate."""

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        devices = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, devices, gradient_as_bucket_view=True, broadcast_buffers=False)


def run_trainer(
    module: DiffusionModule,
    settings: TrainerSettings,
    device: torch.device,
    dtype: torch.dtype,
    loggers: list[Logger],
    callbacks: Sequence[lightning.Callback],
) -> None:
    """Run the steps of the module's data. The processes of all ranks exist already; Lightning starts none."""
    data, world = module.data, ranks.world_size()
    local = int(os.environ["LOCAL_WORLD_SIZE"]) if world > 1 else 1
    parallel: Any = "auto"
    if world > 1 and settings.strategy == "fsdp":
        parallel = ModelParallelStrategy(
            data_parallel_size=world, tensor_parallel_size=1, save_distributed_checkpoint=False
        )
    elif world > 1:
        parallel = _DDP()
    passed: dict[str, Any] = {"enable_model_summary": False} | settings.arguments | _FIXED
    passed["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        for log in map(
            logging.getLogger,
            ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"),
        ):
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.WARNING)
        for number in STOP_SIGNALS:
            undo.callback(signal.signal, number, signal.getsignal(number))
        if module.settings.compiles_on(device):
            undo.enter_context(naming_switch("training.compile=false"))
            # A layer is a small graph already, and need not be cut at DDP's buckets.
            undo.enter_context(torch._dynamo.config.patch(optimize_ddp=False))
        # Advice on workers, intervals and hardware that does not apply to these loaders.
        warnings.filterwarnings("ignore", category=lightning.fabric.utilities.warnings.PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        try:
            trainer = lightning.Trainer(
                accelerator=device.type,
                devices=[device.index] if device.type == "cuda" and world == 1 else local,
                num_nodes=world // local,
                strategy=parallel,
                precision="bf16-mixed" if dtype == torch.bfloat16 else "32-true",
                plugins=[TorchElasticEnvironment() if world > 1 else LightningEnvironment()],
                logger=loggers,
                callbacks=list(callbacks),
                enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
                max_steps=data.step_range.stop,
                val_check_interval=settings.val_check_interval,
                log_every_n_steps=settings.log_every_n_steps,
                **passed,
            )
        except (MisconfigurationException, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"Lightning refuses a trainer.* setting: {first_line(error)}") from error
        # Our checkpoints hold no loop state: these counters are all that a resume needs of it.
        loop = trainer.fit_loop.epoch_loop
        loop.manual_optimization.optim_step_progress.total.completed = data.step_range.start
        loop.batch_progress.total.ready = data.step_range.start
        loop._batches_that_stepped = data.step_range.start + 1  # Callbacks' logs then count as ours do.
        trainer.fit(module, datamodule=data)
