"""The `sampling.*` settings: those of one request, those of an engine, and those of a whole job."""

import os
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BeforeValidator, Field, PositiveFloat

from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.compatibility import needs_time
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.errors import UserError
from bd3lm.models.config import RULE_INDEPENDENT_KEYS, ModelConfig
from bd3lm.samplers.constraints import Schema, grammar_of
from bd3lm.samplers.denoisers.base import DENOISERS, Denoiser
from bd3lm.samplers.prompts import ParsedPrompt, read_prompts
from bd3lm.samplers.rules.ancestral import Ancestral
from bd3lm.samplers.rules.base import RULES, RevealRule
from bd3lm.settings import AutoFlag, Count, Name, Natural, NonNegative, Settings, checked

MAX_LENGTH = 10_000_000
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
Stop = Annotated[Name, Field(min_length=1)]
_as_list = BeforeValidator(lambda value: list(value) if isinstance(value, tuple) else value)
_as_text = BeforeValidator(lambda value: str(value) if isinstance(value, os.PathLike) else value)


class _SamplingSection(Settings):
    section = "sampling"
    config_keys: ClassVar = {"seed": "seed", "encoding": "data.encoding"}

    def __init__(self, /, **values: Any) -> None:
        """None stands for the default, except that it turns the nucleus and top-k off."""
        if values.get("p_nucleus", "auto") is None:
            values["p_nucleus"] = 1.0
        unset = [name for name, value in values.items() if value is None and name in type(self).model_fields]
        unset = [name for name in unset if name != "top_k"]
        if unknown := sorted(values.keys() - type(self).model_fields.keys()):
            if unknown[0] in EngineSettings.model_fields:
                raise UserError(f"{unknown[0]} holds for all requests: give it to Engine.")
            usual = {"top_p": "p_nucleus", "max_tokens": "max_new_tokens", "n": "several requests"}
            hint = f" Use {usual[unknown[0]]}." if unknown[0] in usual else ""
            raise UserError(f"There is no setting sampling.{unknown[0]}.{hint}")
        super().__init__(**{name: value for name, value in values.items() if name not in unset})


class SamplingParams(_SamplingSection):
    """What may differ from one request to the next. Without a `seed`, one is drawn from torch's generator."""

    seed: Natural | None = None
    length: Length | None = None
    max_new_tokens: Length | None = None
    template: str | None = None
    inject_bos: bool = True
    temperature: NonNegative = 1.0
    top_k: Count | None = None
    p_nucleus: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = "auto"
    nucleus_rule: Literal["covering", "within"] = "covering"
    repetition_penalty: PositiveFloat | Literal["auto"] = "auto"
    regex: Name | None = None
    json_schema: Schema | None = None
    stop: Annotated[Stop | list[Stop] | None, _as_list] = None
    var_length: AutoFlag = "auto"
    entropy_threshold: NonNegative | Literal["auto"] = "auto"
    entropy_window: Length = 256
    max_attempts: Length = 10

    def model_post_init(self, context: Any) -> None:
        if self.template is not None and (self.length or self.max_new_tokens):
            raise UserError("sampling.template decides the length: unset sampling.length and max_new_tokens.")
        if self.regex is not None and self.json_schema is not None:
            raise UserError("Set sampling.regex or sampling.json_schema, not both.")
        if self.constraint_key:
            if self.var_length is False:
                raise UserError(f"{self.constraint_key} ends a sample with EOS: unset sampling.var_length.")
            grammar_of(self.regex, self.json_schema)

    @property
    def constraint_key(self) -> str | None:
        """The key that constrains the text, if one does."""
        names = (name for name in ("regex", "json_schema") if getattr(self, name) is not None)
        return next(map(self.key, names), None)

    def check_rule(self, rule: RevealRule, name: str, config: ModelConfig) -> None:
        if self.constraint_key and config.has_noise and not rule.from_the_left:
            raise UserError(
                f"{self.constraint_key} needs tokens from left to right, which sampling={name} "
                "does not give as it is set. Use ar, self_speculative, or ordered with order=leftmost."
            )


class EngineSettings(_SamplingSection):
    """What holds for all requests of an engine.

    Attributes:
        reveal: the name of the reveal rule, which the command line chooses with `sampling=`.
        options: the other `sampling.*` keys, which belong to the rule or to the `denoiser`.
    """

    reveal: str = "bd3lm"
    denoiser: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    batch_size: Length = 16
    first_hitting: bool = True
    window: Length | None = None
    ar_first: bool = False
    guidance: NonNegative = 1.0
    context_stride: Length | None = None
    kv_cache: bool = True
    cuda_graph: AutoFlag = "auto"
    compile: AutoFlag = "auto"

    def model_post_init(self, context: Any) -> None:
        if not self.first_hitting and self.reveal != "bd3lm":
            raise UserError(f"sampling.first_hitting=false goes with sampling=bd3lm, not {self.reveal}.")
        self.parts()

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Take our own keys together with the rule's and the denoiser's, as Python callers give them."""
        own = {name: value for name, value in keywords.items() if name in cls.model_fields}
        options = {name: value for name, value in keywords.items() if name not in own and value is not None}
        settings = cls(**own, options=options)
        if misplaced := options.keys() & SamplingParams.model_fields.keys() & set(settings.unknown_options()):
            raise UserError(f"{min(misplaced)} belongs to a request: give it to SamplingParams.")
        # Whether the ancestral sampler runs depends on the model, so its two keys are always taken.
        if unknown := set(settings.unknown_options()) - {"num_steps", "eps"}:
            raise UserError(f"sampling.{min(unknown)} is not a setting of sampling={settings.reveal}.")
        return settings

    def with_default_rule(self, config: ModelConfig) -> Self:
        """Take the objective's own rule, unless one has been named."""
        if "reveal" in self.model_fields_set or not self.first_hitting:
            return self
        return self.model_copy(update={"reveal": build_objective(config).default_rule() or self.reveal})

    def parts(self, absorbing: bool = True) -> tuple[RevealRule, Settings]:
        """Build the rule and the denoiser's options. Each gets every key that it declares, ours included."""
        ancestral = self.reveal == "bd3lm" and not (self.first_hitting and absorbing)
        rule = Ancestral if ancestral else RULES[self.reveal]
        denoiser = Denoiser if self.denoiser is None else DENOISERS[self.denoiser]
        values = {name: value for name, value in self if name != "seed"} | self.options

        def build(kind: Any) -> Any:
            return kind(**{name: values[name] for name in kind.model_fields if name in values})

        return build(rule), build(denoiser.Options)

    def resolved_options(self, absorbing: bool = True) -> dict[str, Any]:
        return {name: value for part in self.parts(absorbing) for name, value in part}

    def unknown_options(self, absorbing: bool = True) -> list[str]:
        return sorted(self.options.keys() - self.resolved_options(absorbing).keys())

    def rule_for(self, config: ModelConfig, device: torch.device) -> RevealRule:
        """Return the rule for a model. Settings that the model or the device cannot serve are refused."""
        rule = self.parts(is_absorbing(config))[0]
        if rule.needs_masks and not is_absorbing(config):
            raise UserError(
                f"sampling={self.reveal} reveals masks, so it cannot serve process={config.process}."
            )
        if rule.speculates and self.denoiser and DENOISERS[self.denoiser].speculate is Denoiser.speculate:
            raise UserError(
                f"sampling.denoiser={self.denoiser} has no `speculate`, so sampling={self.reveal} would "
                "pass it by. Use sampling=ar."
            )
        if self.window and not rule.causal and (obstacle := needs_time(config)):
            raise UserError(f"sampling.window cannot serve {obstacle}, where a whole block has one time.")
        if self.ar_first and not config.is_causal:
            raise UserError("sampling.ar_first=true needs a model with an AR stream: algo=joint.")
        rule = rule.resolve(config)
        if rule.backbone_inputs and not self.kv_cache:
            raise UserError("A drafter reads the target's states from the cache: leave sampling.kv_cache on.")
        config = config.causal() if rule.causal else config
        for name in ("cuda_graph", "compile"):
            if getattr(self, name) is True and not self.uses_graphs(config, device):
                raise UserError(
                    f"sampling.{name}=true needs a CUDA GPU, and sampling.cuda_graph and kv_cache left on."
                )
        self.stride_for(config)
        return rule

    def stride_for(self, config: ModelConfig) -> int:
        """Return how many tokens are dropped when the context is full."""
        unit = 1 if config.one_block else config.block_size
        stride = self.context_stride or config.length // 2 // unit * unit
        if stride % unit or stride > config.length - unit:
            raise UserError(
                f"sampling.context_stride={stride} must be a multiple of {unit}, "
                f"and at most {config.length - unit}."
            )
        return stride

    def uses_graphs(self, config: ModelConfig, device: torch.device) -> bool:
        """CUDA graphs need the cache. Without it, each block of a text would have a shape of its own."""
        return device.type == "cuda" and bool(self.cuda_graph) and (self.kv_cache or config.one_block)


class SamplerSettings(SamplingParams, EngineSettings):
    """All `sampling.*` keys: `num_samples` requests for each prompt, on one engine."""

    num_samples: Length = 1
    prompt: str | None = None
    prompts_file: Annotated[Name | None, _as_text] = None
    encoding: str | None = None

    def model_post_init(self, context: Any) -> None:
        if self.prompt is not None and self.prompts_file is not None:
            raise UserError("Set sampling.prompt or sampling.prompts_file, not both.")
        SamplingParams.model_post_init(self, context)
        EngineSettings.model_post_init(self, context)

    def rule_for(self, config: ModelConfig, device: torch.device) -> RevealRule:
        rule = super().rule_for(config, device)
        self.check_rule(rule, self.reveal, config)
        return rule

    def prompts(self) -> list[ParsedPrompt]:
        if self.prompts_file is None:
            return [ParsedPrompt(self.prompt or "")]
        return read_prompts(self.prompts_file, self.encoding)

    def for_count(self, n_prompts: int) -> Self:
        """Check the number of samples, and keep the batch no larger than that."""
        checked("sampling.num_samples", self.num_samples, Annotated[int, Field(le=MAX_LENGTH // n_prompts)])
        return self.model_copy(update={"batch_size": min(self.batch_size, self.num_samples * n_prompts)})

    def with_model_defaults(
        self, config: ModelConfig, tokenizer: Tokenizer | None, explicit: Collection[str]
    ) -> "SamplerSettings":
        """Take the settings that the model comes with, except for the keys that the user has set."""
        own: dict[Any, Any] = dict(config.sampler)
        objective = build_objective(config)
        if reveal := objective.default_rule():
            own["reveal"] = reveal
        cannot_serve = "reveal" in own and RULES[own["reveal"]].needs_masks and needs_time(config)
        if "reveal" in explicit or not self.first_hitting or cannot_serve:
            own = {name: value for name, value in own.items() if name in RULE_INDEPENDENT_KEYS}
        own |= objective.sampling_defaults(tokenizer) if tokenizer else {}
        does_not_apply = {
            "max_new_tokens": self.length or self.template is not None,
            "inject_bos": not self.prompt and self.prompts_file is None,  # A text must start from something.
            "window": needs_time(config),
            "ar_first": not config.clean_causal,
        }
        own = {
            name: value for name, value in own.items() if not (name in explicit or does_not_apply.get(name))
        }
        options = {name: own.pop(name) for name in own.keys() - SamplerSettings.model_fields.keys()}
        own["options"] = options | self.options
        return SamplerSettings(**dict(self) | own)

    def unused_with(self, config: ModelConfig) -> dict[str, str]:
        """Return the keys that have no effect on this model, each with the reason."""
        rule = "first-hitting" if self.reveal == "bd3lm" and self.first_hitting else f"sampling={self.reveal}"
        unused = dict.fromkeys(self.unknown_options(is_absorbing(config)), f"{rule} does not take it")
        if not (config.has_noise or config.target or RULES[self.reveal].causal):
            unused |= dict.fromkeys(
                ["reveal", "first_hitting", *dict(self.parts()[0])], "this model has no masks"
            )
        if RULES[self.reveal].causal:
            unused |= dict.fromkeys(["window", "ar_first"], f"{rule} goes from the left")
        if config.one_block:
            unused["kv_cache"] = "a model of one block has no cache"
        if self.template is not None:
            unused["stop"] = "sampling.template decides the end"
        if self.max_new_tokens:
            unused["length"] = "sampling.max_new_tokens is set"
        if self.p_nucleus == 1:
            unused["nucleus_rule"] = "sampling.p_nucleus is 1"
        if self.entropy_threshold == 0:
            unused |= dict.fromkeys(["entropy_window", "max_attempts"], "sampling.entropy_threshold is 0")
        return {self.key(name): reason for name, reason in unused.items()}
