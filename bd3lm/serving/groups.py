"""From the body of an HTTP request to a `RequestGroup`. All that can be refused is refused here."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

from bd3lm.data.encoder import Encoder
from bd3lm.errors import UserError
from bd3lm.model import Model
from bd3lm.samplers.params import EngineSettings, SamplerSettings, SamplingParams
from bd3lm.samplers.requests import GAP, Request, RequestBuilder, check_first_token
from bd3lm.samplers.rules.base import RevealRule
from bd3lm.samplers.rules.editing import can_edit
from bd3lm.serving.protocol import ApiError, Body, ChatBody, CompletionBody
from bd3lm.serving.settings import ServeSettings

THRESHOLDS = "confidence_threshold", "entropy_budget"
_RULES = "bd3lm", "confidence", "entropy_bounded", "ordered", "editing", "renoising", "ar", "self_speculative"
_COMPLETION_TOKENS = 16  # OpenAI's default.


@dataclass(frozen=True)
class RequestGroup:
    """The choices of one answer: `n` for each of the `requests`, on an engine with these `settings`."""

    requests: list[Request]
    n: int
    seed: int
    settings: EngineSettings
    streams: bool
    watches: bool

    @property
    def size(self) -> int:
        return len(self.requests) * self.n


class GroupBuilder:
    """`sampling` has the defaults for what a request leaves out."""

    def __init__(self, model: Model, sampling: SamplerSettings, limits: ServeSettings, name: str) -> None:
        self.model, self.limits, self.name = model, limits, name
        self.default = EngineSettings(**{key: getattr(sampling, key) for key in EngineSettings.model_fields})
        self._params = {key: getattr(sampling, key) for key in SamplingParams.model_fields}
        self._encoder = Encoder(model.tokenizer, model.config.parse_special)
        self.rules = {sampling.reveal: self.default} | self._other_rules()

    def _other_rules(self) -> dict[str, EngineSettings]:
        """Return the settings of each further rule that can serve the model. They capture no CUDA graphs."""
        config, found = self.model.config, {}
        for name in _RULES:
            is_pointless = (name == "editing" and not can_edit(config)) or (
                name != "ar" and not config.has_noise
            )
            if is_pointless or name == self.default.reveal:
                continue
            changes: dict[str, Any] = {
                "reveal": name,
                "options": {},
                "first_hitting": True,
                "cuda_graph": False,
                "compile": False,
            }
            try:
                settings = EngineSettings(**dict(self.default) | changes)
                self._rule(settings)
            except UserError:
                continue
            found[name] = settings
        return found

    def _rule(self, settings: EngineSettings) -> RevealRule:
        return settings.rule_for(self.model.config, self.model.device)

    def description(self) -> dict[str, Any]:
        """Return what `/v1/models` says besides OpenAI's fields."""
        thresholds = {
            name: {key: value for key, value in self._rule(settings) if key in THRESHOLDS}
            for name, settings in self.rules.items()
        }
        limits = {key: value for key, value in self.limits if key.startswith("max_")}
        limits["context_length"] = self._room(self.default, 0)
        config = self.model.config
        return {
            "chat": config.chat,
            "temperature": self._params["temperature"],
            "rules": thresholds,
            **limits,
        }

    def _room(self, settings: EngineSettings, prompt: int) -> int:
        """Return how many tokens can follow a prompt before the context would slide and lose its start."""
        config = self.model.config.causal() if self._rule(settings).causal else self.model.config
        room = config.length - prompt
        return room - room % config.block_size if config.aligns_to_prompt else room

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name):
            raise ApiError(404, f"This server has only the model {self.name}.", "model", "model_not_found")

    def build(self, body: Body) -> RequestGroup:
        self.check_name(body.model)
        prompts = body.prompts() if isinstance(body, CompletionBody) else []
        if (body.n or 1) * max(len(prompts), 1) > self.limits.max_choices:
            raise ApiError(400, f"n, times the prompts, may be at most {self.limits.max_choices}.", "n")
        try:
            params = self._sampling_params(body)
            settings = self._engine_settings(body, params)
            params.check_rule(self._rule(settings), settings.reveal, self.model.config)
            if isinstance(body, ChatBody):
                requests = [self._request(body.conversation(), body, params, settings)]
            else:
                requests = [self._request(prompt, body, params, settings) for prompt in prompts]
        except UserError as error:
            raise ApiError.of(error) from None
        seed = secrets.randbits(63) if body.seed is None else body.seed % 2**64
        return RequestGroup(requests, body.n or 1, seed, settings, bool(body.stream), bool(body.watch))

    def _sampling_params(self, body: Body) -> SamplingParams:
        template, most = getattr(body, "template", None), self.limits.max_new_tokens
        gaps = sum(map(int, GAP.findall(template or "")))
        if max(body.new_tokens() or 0, gaps) > most:
            raise ApiError(
                400, f"This server writes at most {most} tokens.", "template" if gaps else "max_tokens"
            )
        if template is not None and (body.new_tokens() or body.stop):
            raise ApiError(400, "A template decides the length: leave out max_tokens and stop.", "template")
        given = body.model_dump(
            include={"temperature", "stop", "top_k", "repetition_penalty"}, exclude_none=True
        )
        given["max_new_tokens"] = body.new_tokens() or self._params["max_new_tokens"]
        if body.top_p is not None:
            given["p_nucleus"] = max(body.top_p, 1e-12)  # At 0 only the likeliest token is left.
        if template is not None:
            given |= {"template": template, "max_new_tokens": None}
        if body.response_format and (schema := body.response_format.definition()) is not None:
            given |= {"json_schema": schema, "regex": None, "var_length": True}
        return SamplingParams(**self._params | given)

    def _engine_settings(self, body: Body, params: SamplingParams) -> EngineSettings:
        name = body.reveal or self.default.reveal
        if params.constraint_key and not body.reveal and not self._rule(self.default).from_the_left:
            # A grammar reads from the left.
            name = next((each for each in ("ar", "ordered") if each in self.rules), name)
        if name not in self.rules:
            raise ApiError(400, f"reveal must be one of {', '.join(self.rules)}.", "reveal")
        settings, asked = self.rules[name], body.model_dump(include=set(THRESHOLDS), exclude_none=True)
        own = dict(self._rule(settings))
        if unknown := asked.keys() - own.keys():
            raise ApiError(400, f"reveal={name} takes no {min(unknown)}.", min(unknown))
        if changed := {key: value for key, value in asked.items() if value != own[key]}:
            options = settings.options | changed
            settings = settings.model_copy(update={"options": options, "cuda_graph": False, "compile": False})
        return settings

    def _request(self, prompt: Any, body: Body, params: SamplingParams, settings: EngineSettings) -> Request:
        """Only messages go through the chat template, and ids are taken as they are."""
        is_chat = isinstance(body, ChatBody)
        config, most = replace(self.model.config, chat=is_chat), self.limits.max_new_tokens
        inject_bos = not prompt or (params.inject_bos and isinstance(prompt, str))
        new = params.max_new_tokens or (most if is_chat else _COMPLETION_TOKENS)
        changes = {"inject_bos": inject_bos, "max_new_tokens": min(new, most)}
        builder = RequestBuilder(
            params.model_copy(update=changes), config, self.model.tokenizer, encoder=self._encoder
        )
        request = builder.from_prompt(prompt)
        check_first_token(request, config, settings)
        n_prompt, param = len(request.prefix), "messages" if is_chat else "prompt"
        given = n_prompt + sum(token != config.mask_id for token in request.template)
        if given > (longest := self.limits.max_prompt_tokens):
            message = f"The prompt has {given} tokens, and this server takes at most {longest}."
            raise ApiError(400, message, param, "context_length_exceeded")
        room, needed = self._room(settings, n_prompt), len(request.template) or body.new_tokens() or 1
        if needed > room:
            message = (
                f"After {n_prompt} tokens of prompt the context has room for {max(room, 0)}, not {needed}."
            )
            raise ApiError(400, message, param, "context_length_exceeded")
        return replace(request, length=min(request.length, n_prompt + room))
