"""Checks that the parts which a configuration names exist, take their options, and go together."""

from dataclasses import replace

from bd3lm.diffusion.noise.base import build_noise
from bd3lm.diffusion.objectives.bd3lm import OBJECTIVES, build_objective
from bd3lm.diffusion.processes.base import build_process, is_absorbing
from bd3lm.errors import UserError
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig


def with_all_options(config: ModelConfig) -> ModelConfig:
    """Check `config` and write out every option, so that a later change of a default alters no checkpoint."""
    config = replace(config, clean_causal=OBJECTIVES[config.algo].clean_causal)
    BACKBONES[config.backbone].check(config)
    objective, process, noise = build_objective(config), build_process(config), build_noise(config)
    backbone = BACKBONES.options(config.backbone, config.backbone_options)
    if config.block_size != objective.resolve_block_size(config.block_size, config.length):
        raise UserError(f"algo={config.algo} cannot have block_size={config.block_size}.")
    if not (config.has_noise or process.absorbing):
        raise UserError(f"This model has no noise, so process={config.process} is idle. Use process=masked.")
    algo = OBJECTIVES.options(config.algo, config.algo_options, config=config)
    parts = {"algo": algo, "process": process, "noise": noise, "backbone": backbone}
    return replace(config, **{f"{key}_options": part.model_dump(mode="json") for key, part in parts.items()})


def needs_time(config: ModelConfig) -> str | None:
    """Return the setting, if there is one, that needs a time t and not just a number of masks."""
    if not is_absorbing(config):
        return f"process={config.process}"
    return "algo.time_conditioning=true" if config.time_conditioning else None


def refuse_self_conditioning(config: ModelConfig, what: str) -> None:
    """Refuse a method that takes a prediction to depend on the visible tokens alone."""
    if config.self_conditioning:
        raise UserError(
            f"{what} takes a prediction to depend on the visible tokens alone, and this model's depend on "
            "earlier passes too. For the network without that, set algo.self_conditioning=false."
        )


def with_noise(config: ModelConfig, name: str, options: dict[str, object], has_prompts: bool) -> ModelConfig:
    """Return the config for training with that noise. `has_prompts` says whether the data has prompts."""
    name = build_objective(config).default_noise(has_prompts) if name == "auto" else name
    config = with_all_options(replace(config, noise=name, noise_options=options))
    if needs_time(config) and not build_noise(config).has_time:
        raise UserError(
            f"noise={name} has no time, so {needs_time(config)} needs another: try noise=loglinear."
        )
    build_objective(config).check_training()
    return config
