"""Training's settings as objects, each checked before any heavy work."""

import functools
import logging

import torch
from hydra.utils import get_class

from bd3lm.diffusion.likelihood import make_estimator
from bd3lm.diffusion.noise.base import NOISES, Noise
from bd3lm.diffusion.objectives.base import objective_for
from bd3lm.errors import UserError, check_choice, check_flag, check_int, first_line
from bd3lm.evaluation.quality import Judge
from bd3lm.evaluation.runs import FOLLOW_UPS
from bd3lm.models.attention.processor import AttentionProcessor
from bd3lm.models.config import ModelConfig
from bd3lm.models.lora import LoRA
from bd3lm.modes.blueprint import Blueprint
from bd3lm.modes.job import Job
from bd3lm.samplers.sampler import BD3LMSampler
from bd3lm.training import trainer
from bd3lm.training.compiling import should_compile
from bd3lm.training.module import Recipe
from bd3lm.training.optimizers import LearningRate

log = logging.getLogger(__name__)


def check(job: Job, plan: Blueprint, device: torch.device, dtype: torch.dtype) -> None:
    config, objective = plan.config, objective_for(plan.config)
    trainer.check_arguments(job["trainer"])
    noise(job, config, noise_name(job, config))
    head_dim = config.hidden_size // config.n_heads
    AttentionProcessor(job["model.attn_backend"], "training", objective.pattern, device, dtype, head_dim)
    if "eval" in follow_ups(job):
        make_estimator(job["eval.estimator"], objective, job["eval.num_draws"], job["eval.num_orders"])
    if "embed" in follow_ups(job):
        check_choice("embed.pooling", job["embed.pooling"], ("mean", "first")[: 1 + (config.block_size > 1)])
    if "sample" in follow_ups(job) and job["eval.judge"] is not None:
        Judge(str(job["eval.judge"]), torch.device("cpu"))
    check_flag("logging.tensorboard", job["logging.tensorboard"])
    check_flag("trainer.enable_progress_bar", job["trainer.enable_progress_bar"])
    another_model = config.transformer is not None or config.hidden_size != job["model.hidden_size"]
    if plan.saved is not None and another_model and not {"model", "optim.lr"} & set(job.chosen):
        log.warning(
            "optim.lr=%s is model=micro's, and may ruin this checkpoint. Set optim.lr, or name its model=.",
            job["optim.lr"],
        )


def follow_ups(job: Job) -> list[str]:
    modes = job["then"] if isinstance(job["then"], list) else [job["then"]]
    for mode in modes:
        check_choice("then", mode, FOLLOW_UPS)
    return modes


def noise_name(job: Job, config: ModelConfig, pairs: bool = False) -> str:
    """`auto` is the biased `clipped` only for the kind of model on which it was measured to win."""
    if job["noise.name"] != "auto":
        return str(job["noise.name"])
    if config.transformer is None and not pairs and 4 <= config.block_size < config.length:
        return "clipped"
    return "loglinear" if config.time_conditioning else "count"


def noise(job: Job, config: ModelConfig, name: str) -> Noise:
    options = {key: value for key, value in job["noise"].items() if key != "name"}
    try:
        chosen = NOISES[name](**options)
    except TypeError as error:
        raise UserError(f"noise={name} does not take these settings: {', '.join(options)}.") from error
    if config.time_conditioning and not chosen.has_time:
        raise UserError(
            f"noise={name} has no time, so algo.time_conditioning=true needs another: try noise=loglinear."
        )
    return chosen


def recipe(job: Job, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Recipe:
    options = dict(job["optim"])
    try:
        optimizer = functools.partial(get_class(options.pop("_target_")), **options)
        optimizer([torch.zeros(1, requires_grad=True)])
    except (TypeError, ImportError) as error:
        raise UserError(f"optim has a setting that cannot be used: {first_line(error)}") from error
    rank, alpha = job["model.lora.rank"], job["model.lora.alpha"]
    return Recipe(
        optimizer,
        LearningRate(
            job["trainer.max_steps"], job["lr_scheduler.warmup_steps"], job["lr_scheduler.decay_fraction"]
        ),
        clip=job["trainer.gradient_clip_val"] or 0.0,
        ema_decay=job["training.ema"],
        val_draws=job["validation.num_draws"],
        compile=should_compile(job["training.compile"], config, job["model.attn_backend"], device, dtype),
        activation_checkpointing=job["training.activation_checkpointing"],
        lora=LoRA(rank, 2 * rank if alpha is None else alpha) if rank else None,
    )


def preview_sampler(job: Job, config: ModelConfig) -> BD3LMSampler | None:
    BD3LMSampler.from_config(job.config)  # Its mistakes should not wait for the end of training.
    count = job["validation.num_samples"]
    check_int("validation.num_samples", count, 0)
    # MDLM fills a whole row for any length, which is too slow for a glance at long ones.
    ancestral = config.block_size > 128
    sampler = BD3LMSampler(
        num_samples=count, length=min(config.length, 48), first_hitting=not ancestral, num_steps=64
    )
    return sampler if count else None
