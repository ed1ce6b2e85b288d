"""Training's settings as objects, with the optimiser and the callbacks that `_target_` names."""

from typing import Any

import hydra.utils
import lightning
import torch
from hydra.errors import InstantiationException

from bd3lm.errors import UserError, first_line
from bd3lm.jobs import keys
from bd3lm.jobs.compose import rate_in_mode
from bd3lm.jobs.job import Job
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.models.lora import LoRA
from bd3lm.training.callbacks.budgets import FlopsBudget, TimeBudget
from bd3lm.training.datamodule import LoaderSettings
from bd3lm.training.fit import TrainingRun
from bd3lm.training.lightning_setup import UNBOUNDED, TrainerSettings, keep_freed_memory
from bd3lm.training.loggers import Loggers, LogSettings
from bd3lm.training.module import TrainingSettings
from bd3lm.training.optimizer_setup import OptimizerSettings


def read_training(job: Job, device: torch.device, dtype: torch.dtype) -> TrainingRun:
    trainer, lora = job.read(TrainerSettings, arguments=job.options("trainer")), job.read(LoRA)
    saves_memory = trainer.strategy == "fsdp" or lora.merges
    if job.owns_process and device.type == "cpu" and not saves_memory:
        keep_freed_memory()
    budget: TimeBudget | FlopsBudget | None = None
    if trainer.time_budget:
        budget = TimeBudget(trainer.time_budget)
    elif trainer.flops_budget:
        budget = FlopsBudget(trainer.flops_budget)
    if budget and "trainer.max_steps" not in job.explicit_keys:
        trainer = trainer.model_copy(update={"max_steps": UNBOUNDED})
    return TrainingRun(
        loader=job.read(LoaderSettings),
        settings=job.read(TrainingSettings),
        optim=read_optimizer(job),
        lora=lora,
        trainer=trainer,
        callbacks=_callbacks(job),
        budget=budget,
        device=device,
        dtype=dtype,
        folder=job.folder,
        record=job.record(),
        logs=Loggers(job.read(LogSettings), job.folder, job.config),
    )


def _instantiate(key: str, node: Any) -> Any:
    try:
        return hydra.utils.instantiate(node, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        is_library = str(node["_target_"]).startswith(("lightning.", "torch."))
        if not isinstance(cause, (ImportError, TypeError, ValueError) if is_library else ImportError):
            raise  # The user's own class gets its traceback.
        advice = (
            " If the class is your own, name its file in imports=[...]."
            if isinstance(cause, ImportError)
            else ""
        )
        raise UserError(f"{key} cannot be made: {first_line(cause)}{advice}") from error


def take_optimizer_for(job: Job, config: ModelConfig) -> None:
    """Give a job on a checkpoint the optimiser and the rate of the `model=` that is most like it."""
    presets = (keys.packaged(f"model/{name}") for name in ("micro", "tiny", "small"))
    fitting = (preset for preset in presets if preset["model.hidden_size"] >= config.hidden_size)
    preset = next(fitting, keys.packaged("model/medium"))
    rates = {kind: preset[f"model.default_lr.{kind}"] for kind in ("muon", "adamw")}
    optim = job.config["optim"]
    if BACKBONES[config.backbone].pretrained:
        # As in model/pretrained.yaml.
        rates = dict.fromkeys(rates, 1e-3 if config.base_is_frozen else 1e-4)
        if "optim._target_" not in job.explicit_keys:
            adamw = {key.removeprefix("optim."): value for key, value in keys.packaged("optim/adamw").items()}
            typed = {name: value for name, value in optim.items() if f"optim.{name}" in job.explicit_keys}
            optim = job.config["optim"] = adamw | typed
    if "optim.lr" not in job.explicit_keys:
        kind = "muon" if optim["_target_"] == keys.packaged("optim/muon")["optim._target_"] else "adamw"
        optim["lr"] = rate_in_mode(job.mode, rates[kind])


def read_optimizer(job: Job) -> OptimizerSettings:
    arguments = job.options("optim")
    target = arguments.pop("_target_", None)
    kind = _instantiate("optim", {"_target_": target, "_partial_": True}).func
    return job.read(OptimizerSettings, target=target, kind=kind, arguments=arguments)


def _callbacks(job: Job) -> list[lightning.Callback]:
    """Build the callbacks of the config, where null switches one off, and add those given to `bd3lm.run`."""
    nodes = {name: node for name, node in job.options("callbacks").items() if node is not None}
    for name, node in nodes.items():
        if not (isinstance(node, dict) and "_target_" in node):
            raise UserError(f"callbacks.{name} needs a _target_, which names a Lightning callback.")
    made = [*(_instantiate(f"callbacks.{name}", node) for name, node in nodes.items()), *job.callbacks]
    if foreign := [each for each in made if not isinstance(each, lightning.Callback)]:
        raise UserError(f"callbacks: {foreign[0]!r} is not an instance of lightning.Callback.")
    return made
