"""What a user may change about a model that exists already. The rest is refused."""

import logging
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.diffusion.compatibility import with_all_options
from bd3lm.diffusion.objectives.bd3lm import OBJECTIVES
from bd3lm.diffusion.processes.base import PROCESSES
from bd3lm.errors import UserError
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.settings import AutoFlag, BelowOne, Count, NonNegative, Settings

log = logging.getLogger(__name__)

SIZES = ("hidden_size", "n_blocks", "n_heads", "cond_dim")


def _check_can_refine(algo: str, config: ModelConfig, source: object, learns: bool) -> None:
    """Refuse a checkpoint that an objective which `refines` cannot serve."""
    if not learns and algo != config.algo:
        raise UserError(f"{source} has not been trained with algo={algo}. Leave it out, or use mode=train.")
    if config.is_causal:
        raise UserError(
            f"algo={algo} would not keep the AR stream of {source}, which has algo={config.algo}. "
            "Start from a model of algo=bd3lm or mdlm."
        )


def _shift_under(algo: str, config: ModelConfig, source: object, learns: bool) -> bool:
    """Return whether the model is shifted under `algo`. It refuses one that the weights cannot serve."""
    trained, asked = OBJECTIVES[config.algo], OBJECTIVES[algo]
    if asked.clean_causal == config.clean_causal:
        if asked.always_shifted == trained.always_shifted or BACKBONES[config.backbone].pretrained:
            return config.shifted or asked.always_shifted
    elif asked.always_shifted:  # A joint model's clean stream is such a model already.
        return True
    elif learns:
        return config.shifted and not asked.clean_causal
    raise UserError(f"algo={algo} contradicts {source}, which was trained with algo={config.algo}.")


class ModelOverrides(Settings):
    """The settings that a checkpoint holds too. None means "from the checkpoint"."""

    section = "model"
    config_keys: ClassVar = {
        "block_size": "block_size",
        "algo": "algo.name",
        "time_conditioning": "algo.time_conditioning",
        "self_conditioning": "algo.self_conditioning",
        "process": "process.name",
    }

    algo: str | None = None
    block_size: Count | None = None
    time_conditioning: AutoFlag | None = None
    self_conditioning: bool | None = None
    shifted: AutoFlag | None = None
    chat: AutoFlag | None = None
    process: str | None = None
    backbone: str | None = None
    length: Annotated[int, Field(ge=2)] | None = None
    dropout: BelowOne | None = None
    router_loss_weight: NonNegative | None = None
    hidden_size: Count | None = None
    n_blocks: Count | None = None
    n_heads: Count | None = None
    cond_dim: Count | None = None
    algo_options: dict[str, Any] = Field(default_factory=dict)
    process_options: dict[str, Any] = Field(default_factory=dict)
    backbone_options: dict[str, Any] = Field(default_factory=dict)

    def refuse_contradictions(self, actual: dict[str, Any], source: object, *names: str) -> None:
        for name in names:
            if (asked := getattr(self, name)) not in (None, "auto", actual[name]):
                raise UserError(
                    f"{self.key(name)}={asked} contradicts {source}, which has {actual[name]}. Leave it out."
                )

    def shift(self, algo: str, usual: bool) -> bool:
        """Return `model.shifted`, where `algo` leaves a choice."""
        if not isinstance(self.shifted, bool):
            return usual
        if self.shifted != usual and (OBJECTIVES[algo].always_shifted or OBJECTIVES[algo].clean_causal):
            raise UserError(
                f"model.shifted={str(self.shifted).lower()} cannot go with algo={algo}. Leave it out."
            )
        return self.shifted

    def takes_time(self, algo: str, process: str, backbone: str) -> bool:
        """Resolve `algo.time_conditioning`.

        Masks show the time, but under other noise the network must be told.
        """
        if isinstance(self.time_conditioning, bool):
            return self.time_conditioning
        has_noise = not OBJECTIVES[algo].always_shifted
        return has_noise and not (PROCESSES[process].absorbing or BACKBONES[backbone].pretrained)

    def _self_conditions(self, config: ModelConfig, algo: str) -> bool:
        """A model keeps its self-conditioning, unless `algo` takes its masks away."""
        if self.self_conditioning is not None:
            return self.self_conditioning
        return config.self_conditioning and not OBJECTIVES[algo].always_shifted

    def new(self, **facts: Any) -> ModelConfig:
        """Build the config of a new model. `facts` win over the settings."""
        values = {name: value for name, value in self if value is not None and name != "shifted"} | facts
        values["chat"] = self.chat is True
        if missing := [
            name for name in ("length", "block_size", "algo", *SIZES[:3]) if values.get(name) is None
        ]:
            raise UserError(f"A new model needs {self.key(missing[0])}.")
        objective = OBJECTIVES[values["algo"]]
        if objective.refines:
            raise UserError(
                f"algo={values['algo']} trains on from a diffusion model. Name one with checkpoint=."
            )
        values["block_size"] = objective.resolve_block_size(values["block_size"], values["length"])
        if values["block_size"] < values["length"]:  # A new model's blocks count from the start of the text.
            values["grid"] = "start"
        usual = objective.always_shifted or (facts.get("shifted", False) and not objective.clean_causal)
        values["shifted"] = self.shift(values["algo"], usual)
        process = values.get("process", "masked")
        values["time_conditioning"] = self.takes_time(values["algo"], process, values["backbone"])
        return with_all_options(ModelConfig(**values))

    def applied(self, saved: Checkpoint, default_block: int, learns: bool) -> ModelConfig:
        """Return the checkpoint's config with these changes.

        Only a job that `learns` can change its process or shift.
        """
        config, source, default_block = saved.config, saved.path, saved.usual_block or default_block
        self.refuse_contradictions(vars(config), source, "backbone", *SIZES)
        process, takes_time = self.process or config.process, config.time_conditioning
        if learns and process != config.process:
            takes_time = takes_time or self.takes_time(self.algo or config.algo, process, config.backbone)
        self.refuse_contradictions({"time_conditioning": takes_time}, source, "time_conditioning")
        trained, length = OBJECTIVES[config.algo], self.length or config.length
        algo, asked = self.algo or config.algo, self.block_size
        if config.target is not None:  # The block size is the drafter's.
            config, asked = replace(config, draft_block=asked or config.draft_block), None
        if (
            self.algo is None
            and config.one_block
            and asked
            and trained.resolve_block_size(asked, length) != asked
        ):
            algo = "bd3lm"  # Blocks were asked of a model that has none.
        if OBJECTIVES[algo].refines:
            _check_can_refine(algo, config, source, learns)
        usual = _shift_under(algo, config, source, learns)
        if (shifted := self.shift(algo, usual)) != usual and not learns:
            raise UserError(f"model.shifted={str(shifted).lower()} contradicts {source}. Leave it out.")
        own = algo == config.algo or trained.resolve_block_size(default_block, length) == default_block
        usual_size = config.block_size if own else default_block
        if OBJECTIVES[algo].refines:
            usual_size = length if config.one_block else config.block_size
        size = OBJECTIVES[algo].resolve_block_size(asked or usual_size, length)
        if asked not in (None, size):
            raise UserError(f"block_size={asked} cannot apply to {source} under algo={algo}. Leave it out.")
        changed = replace(
            config,
            algo=algo,
            algo_options=(config.algo_options if algo == config.algo else {}) | self.algo_options,
            process=process,
            time_conditioning=takes_time,
            self_conditioning=self._self_conditions(config, algo),
            process_options=(config.process_options if process == config.process else {})
            | self.process_options,
            backbone_options=config.backbone_options | self.backbone_options,
            block_size=size,
            shifted=shifted,
            grid="start" if shifted and 1 < size < length else config.grid,
            chat=self.chat if isinstance(self.chat, bool) else config.chat,
            length=length,
            dropout=config.dropout if self.dropout is None else self.dropout,
        )
        if self.router_loss_weight is not None:
            changed = replace(changed, router_loss_weight=self.router_loss_weight)
        changed = with_all_options(changed)
        for name in ("backbone_options", *(() if learns else ("process", "process_options"))):
            if (new := getattr(changed, name)) != (old := getattr(config, name)):
                raise UserError(f"{name}={new} contradicts {source}, which has {old}. Leave it out.")
        reported = "algo", "algo_options", "self_conditioning", "block_size", "length", "dropout"
        for name in (*reported, "process", "process_options"):
            if (new := getattr(changed, name)) != (old := getattr(config, name)):
                log.info("Using %s=%s; the checkpoint has %s.", name, new, old)
        if guesses := [
            f"{self.key(name).removesuffix('.name')}={str(getattr(changed, name)).lower()}"
            for name in saved.assumed
            if getattr(self, name) in (None, "auto") and not (name == "block_size" and changed.one_block)
        ]:
            log.warning(
                "%s does not record all its settings. Assuming %s; set what is wrong.",
                source,
                " ".join(guesses),
            )
        return changed
