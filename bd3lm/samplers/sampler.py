"""`BD3LMSampler`: checks the settings, and sets up the loop for a model."""

import inspect
import logging
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor

from bd3lm.data.files import read_prompts
from bd3lm.diffusion.objectives.base import objective_for
from bd3lm.errors import UserError, check_flag, check_int, check_number
from bd3lm.models.backbone import Backbone
from bd3lm.models.config import ModelConfig
from bd3lm.models.model import LanguageModel
from bd3lm.samplers.block import Block
from bd3lm.samplers.decoder import Decoder, padded
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.loop import Loop
from bd3lm.samplers.outputs import Sample, TextStream, TextUpdate, frames, to_sample
from bd3lm.samplers.requests import MAX_LENGTH, Request, make_request
from bd3lm.samplers.rows import Row, Stops, auto_entropy_threshold
from bd3lm.samplers.rules.base import RULES, RevealRule
from bd3lm.samplers.rules.planned import Ancestral

log = logging.getLogger(__name__)

MAX_SAMPLES = 10_000_000


class BD3LMSampler:
    """Samples from a BD3LM, MDLM or AR model. The arguments are the `sampling.*` keys.

    `reveal` is the value of `sampling` itself, and `rule_options` are that rule's own keys.
    """

    def __init__(
        self,
        *,
        reveal: str = "bd3lm",
        num_samples: int = 1,
        batch_size: int = 16,
        length: int | None = None,
        max_new_tokens: int | None = None,
        context_stride: int | None = None,
        prompt: str | None = None,
        prompts_file: str | None = None,
        template: str | None = None,
        inject_bos: bool = True,
        first_hitting: bool = True,
        num_steps: int = 1000,
        eps: float = 1e-5,
        kv_cache: bool = True,
        cuda_graph: bool | str = "auto",
        temperature: float = 1.0,
        top_k: int | None = None,
        p_nucleus: float = 0.9,
        nucleus_rule: str = "within",
        var_length: bool | str = "auto",
        entropy_threshold: float | str = "auto",
        entropy_window: int = 256,
        max_attempts: int = 10,
        **rule_options: Any,
    ) -> None:
        counts = {"batch_size": batch_size, "entropy_window": entropy_window, "max_attempts": max_attempts}
        sizes = {"length": length, "max_new_tokens": max_new_tokens, "context_stride": context_stride}
        for name, value in (counts | {k: v for k, v in sizes.items() if v is not None}).items():
            check_int(f"sampling.{name}", value, 1, MAX_LENGTH)
        check_flag("sampling.first_hitting", first_hitting)
        check_flag("sampling.kv_cache", kv_cache)
        check_flag("sampling.var_length", var_length, auto=True)
        check_flag("sampling.cuda_graph", cuda_graph, auto=True)
        if entropy_threshold != "auto":
            check_number("sampling.entropy_threshold", entropy_threshold, "[0, inf)")
        if prompt is not None and prompts_file is not None:
            raise UserError("Set sampling.prompt or sampling.prompts_file, not both.")
        if template is not None and (length or max_new_tokens):
            raise UserError("sampling.template decides the length: unset sampling.length and max_new_tokens.")
        if not first_hitting and reveal != "bd3lm":
            raise UserError(f"sampling.first_hitting=false goes with sampling=bd3lm, not {reveal}.")
        if unknown := rule_options.keys() - inspect.signature(RULES[reveal]).parameters.keys():
            raise UserError(f"sampling.{min(unknown)} is not a setting of sampling={reveal}.")
        ancestral = Ancestral(num_steps, eps)
        self._rule: RevealRule = RULES[reveal](**rule_options) if first_hitting else ancestral
        self._filter = TokenFilter(temperature, top_k, p_nucleus, nucleus_rule)
        self._prompts = (
            [prompt if prompt is not None else ""]
            if prompts_file is None
            else read_prompts(str(prompts_file))
        )
        self._num_samples, self._batch_size, self._inject_bos = num_samples, batch_size, inject_bos
        self._length, self._max_new_tokens, self._stride = length, max_new_tokens, context_stride
        self._template, self._kv_cache, self._cuda_graph = template, kv_cache, cuda_graph
        self._var_length, self._entropy_threshold = var_length, entropy_threshold
        self._entropy_window, self._max_attempts = entropy_window, max_attempts

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """From `config.sampling`, a mapping or a namespace. Keys that are not ours get a warning."""
        section = config["sampling"] if isinstance(config, Mapping) else config.sampling
        settings = dict(section if isinstance(section, Mapping) else vars(section))
        rule = RULES[settings.get("reveal", "bd3lm")]
        known = {*inspect.signature(cls).parameters, *inspect.signature(rule).parameters}
        if foreign := sorted(settings.keys() - known - {"replay"}):
            log.warning("BD3LMSampler does not use sampling.%s.", ", sampling.".join(foreign))
        return cls(**{key: value for key, value in settings.items() if key in known and value is not None})

    @overload
    def generate(
        self, model: LanguageModel, *, return_tensors: Literal[False] = False, **options: Any
    ) -> list[Sample]: ...
    @overload
    def generate(self, model: LanguageModel, *, return_tensors: Literal[True], **options: Any) -> Tensor: ...
    def generate(
        self, model: LanguageModel, *, return_tensors: bool = False, **options: Any
    ) -> list[Sample] | Tensor:
        """`num_samples` samples for each of the `prompts`, prompt after prompt.

        Args:
            return_tensors: return one tensor of whole rows, BOS and prompt included, padded with EOS.
            options: `num_samples`, `prompts`, `seed`, `num_steps`, `eps` and `inject_bos`. Without
                a seed, one is drawn from torch's global generator.
        """
        rows, events = self._start(model, **options)
        for _ in events:
            pass
        if return_tensors:
            whole = padded([row.tokens[: row.done] for row in rows], model.tokenizer.eos_id)
            return torch.from_numpy(whole).to(model.device)
        return [to_sample(row, model.tokenizer) for row in rows]

    def stream(self, model: LanguageModel, **options: Any) -> Iterator[TextUpdate]:
        """`generate`'s text, block by block. The updates of a batch's samples are interleaved."""
        text = TextStream(model.tokenizer)
        updates = (text.update(event) for event in self._start(model, **options)[1] if isinstance(event, Row))
        return (update for update in updates if update.text or update.withdrawn or update.sample)

    def steps(self, model: LanguageModel, **options: Any) -> Iterator[Tensor]:
        """`generate`'s whole rows after each reveal, with `model.config.mask_id` for what is to come."""
        rows, events = self._start(model, **options)
        return frames(events, rows, model.config.mask_id, model.tokenizer.eos_id)

    def _start(
        self,
        model: LanguageModel,
        *,
        num_samples: int | None = None,
        prompts: Sequence[str] | str | None = None,
        seed: int | None = None,
        num_steps: int | None = None,
        eps: float | None = None,
        inject_bos: bool | None = None,
        _share: slice = slice(None),
        _requests: Sequence[Request] | None = None,
    ) -> tuple[list[Row], Iterator[Block | Row]]:
        """Check everything; return the rows, and the events that finish them. A rank runs a `_share`."""
        config, objective, rule = model.config, objective_for(model.config), self._rule
        texts = (
            self._prompts
            if prompts is None
            else [prompts]
            if isinstance(prompts, str)
            else list(prompts) or [""]
        )
        count = self._num_samples if num_samples is None else num_samples
        bos = self._inject_bos if inject_bos is None else inject_bos
        seed = int(torch.randint(2**31, ())) if seed is None else seed
        check_int("sampling.num_samples", count, 1, MAX_SAMPLES // len(texts))
        check_flag("sampling.inject_bos", bos)
        check_int("seed", seed, 0)
        requests = _requests or [
            make_request(model, text, self._template, bos, self._length, self._max_new_tokens)
            for text in texts
        ]
        if objective.shifted and any(
            [*r.prefix, *r.template, config.mask_id][0] == config.mask_id for r in requests
        ):
            raise UserError(
                "This model predicts from the token before: give a prompt, or set sampling.inject_bos=true."
            )
        rows = [Row(index, requests[index // count]) for index in range(count * len(requests))[_share]]

        if isinstance(rule, Ancestral):
            rule = Ancestral(
                rule.num_steps if num_steps is None else num_steps, rule.eps if eps is None else eps
            )
        batch = min(self._batch_size, count * len(requests))
        rule = rule.resolve(objective, model.device, batch)
        stops, stride = (self._stops(model, objective.learns_to_stop), _resolve_stride(config, self._stride))
        size, longest = config.block_size, max(request.length for request in requests)
        capacity = min(config.length, math.ceil(longest / size) * size) + rule.copies * size
        use_cache = self._kv_cache and not config.one_block
        if self._cuda_graph is True and not (use_cache and model.device.type == "cuda"):
            raise UserError("sampling.cuda_graph=true needs a CUDA GPU and a model that uses the KV cache.")
        graph = self._cuda_graph if model.device.type == "cuda" else False
        processor = model.processor("decoding", "full" if rule.copies == 1 else "blocks")
        decoder = Decoder(_frozen(model.backbone), processor, size, batch, capacity, use_cache, graph)
        return rows, Loop(decoder, objective, rule, self._filter, stops, stride, seed).run(rows)

    def _stops(self, model: LanguageModel, learns_to_stop: bool) -> Stops:
        config, var_length, threshold = model.config, self._var_length, self._entropy_threshold
        if var_length == "auto":
            var_length = learns_to_stop and config.packing == "documents" and self._template is None
        if threshold == "auto":
            threshold = auto_entropy_threshold(config, self._entropy_window)
        return Stops(
            bool(var_length),
            model.tokenizer.eos_id,
            float(threshold),
            self._entropy_window,
            self._max_attempts,
        )


def _resolve_stride(config: ModelConfig, stride: int | None) -> int:
    unit = 1 if config.one_block else config.block_size
    if stride is None:
        return config.length // 2 // unit * unit
    if stride % unit or stride > config.length - unit:
        raise UserError(
            f"sampling.context_stride={stride} must be a multiple of {unit}, "
            f"and at most {config.length - unit}."
        )
    return stride


_TWINS: weakref.WeakKeyDictionary[Backbone, tuple[object, Backbone]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def _frozen(backbone: Backbone) -> Backbone:
    """The backbone's decoding twin. Packing its weights is slow, so it is kept until they change."""
    weights = list(backbone.parameters())
    # Writes through `.data` and fused optimisers leave the version as it was, hence the sums.
    sums = torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).tolist()
    state = ([(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights], sums)
    if backbone not in _TWINS or _TWINS[backbone][0] != state:
        _TWINS[backbone] = state, backbone.frozen()
    return _TWINS[backbone][1]
