"""Lightning's Trainer, set up for our module."""

import ctypes
import hashlib
import importlib.util
import inspect
import logging
import os
import platform
import signal
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from bd3lm import ranks
from bd3lm.errors import STOP_SIGNALS, UserError, check_int, first_line
from bd3lm.training.datamodule import PackedDataModule
from bd3lm.training.module import DiffusionModule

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
    "enable_progress_bar": False,
    "use_distributed_sampler": False,
    "inference_mode": False,
}
_OURS = (
    "accelerator",
    "devices",
    "num_nodes",
    "precision",
    "gradient_clip_val",
    "limit_val_batches",
    "enable_progress_bar",
)


def check_arguments(arguments: Mapping[str, Any]) -> None:
    check_int("trainer.val_check_interval", arguments["val_check_interval"])
    check_int("trainer.log_every_n_steps", arguments["log_every_n_steps"])
    for key, value in arguments.items():
        if key in _OURS or (key in _FIXED and value == _FIXED[key] and key != "max_epochs"):
            continue
        if key in _REPLACED:
            raise UserError(f"trainer.{key} is not supported: use {_REPLACED[key]}.")
        if (
            key in _FIXED
            or key in ("callbacks", "plugins")
            or key not in inspect.signature(lightning.Trainer).parameters
        ):
            raise UserError(f"trainer.{key} is not an argument of Lightning's Trainer that can be set here.")


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step would fault its activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def make_loggers(
    folder: Path, tensorboard: bool, wandb_project: str | None, config: dict[str, Any]
) -> list[Logger]:
    loggers: list[Logger] = [CSVLogger(folder, name="logs")]  # A new version_N for each resume.
    if tensorboard:
        loggers.append(TensorBoardLogger(folder, name="tensorboard", version="", default_hp_metric=False))
    if wandb_project is not None:
        if importlib.util.find_spec("wandb") is None:
            raise UserError("logging.wandb_project needs wandb: install bd3lm with the `wandb` extra.")
        identity = hashlib.sha256(str(folder.resolve()).encode()).hexdigest()[:16]
        loggers.append(WandbLogger(save_dir=folder, project=wandb_project, id=identity, config=config))
    return loggers


def fit(
    module: DiffusionModule,
    data: PackedDataModule,
    arguments: Mapping[str, Any],
    strategy: str,
    device: torch.device,
    dtype: torch.dtype,
    loggers: list[Logger],
    callbacks: Sequence[lightning.Callback],
) -> None:
    """Run `data.step_range`. The processes of all ranks exist already; Lightning starts none."""
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if device.type == "cpu":
        keep_freed_memory()
    world = ranks.world_size()
    local = int(os.environ["LOCAL_WORLD_SIZE"]) if world > 1 else 1
    parallel: Any = "auto"
    if world > 1 and strategy == "fsdp":
        parallel = ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1)
    elif world > 1:
        parallel = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)
    passed: dict[str, Any] = (
        {"enable_model_summary": False} | {k: v for k, v in arguments.items() if k not in _OURS} | _FIXED
    )
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    with warnings.catch_warnings():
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
                **passed,
            )
        except (
            lightning.fabric.utilities.exceptions.MisconfigurationException,
            AttributeError,
            TypeError,
            ValueError,
        ) as error:
            raise UserError(f"Lightning refuses a trainer.* setting: {first_line(error)}") from error
        # Our checkpoints hold no loop state: these two counters are all that a resume needs of it.
        loop = trainer.fit_loop.epoch_loop
        loop.manual_optimization.optim_step_progress.total.completed = data.step_range.start
        loop.batch_progress.total.ready = data.step_range.start
        try:
            trainer.fit(module, datamodule=data)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for logger in loggers:
                if isinstance(logger, WandbLogger):  # Or a sweep's next job would log into this run.
                    logger.experiment.finish()
