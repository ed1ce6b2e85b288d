"""`BD3LMSampler`: many samples with the same settings. It is a loop over an `Engine`."""

import logging
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch
from torch import Tensor

from bd3lm.samplers.block import Block
from bd3lm.samplers.denoisers.base import DENOISERS
from bd3lm.samplers.engine import Engine, current_autocast, seed_or_random
from bd3lm.samplers.outputs import Sample, TextStream, TextUpdate, frames, to_sample
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.prompts import Prompt
from bd3lm.samplers.requests import LogitsProcessor, Request, make_requests
from bd3lm.samplers.rules.ancestral import Ancestral
from bd3lm.samplers.rules.base import RULES
from bd3lm.samplers.sequence import Sequence, padded
from bd3lm.settings import Settings

if TYPE_CHECKING:
    from bd3lm.model import Model

log = logging.getLogger(__name__)


def make_sequences(
    settings: SamplerSettings, requests: abc.Sequence[Request], indices: Iterable[int] | None = None
) -> list[Sequence]:
    """Number `num_samples` sequences for each request, and return those with the `indices`, or all."""
    seed, each = seed_or_random(settings.seed), settings.num_samples
    indices = range(each * len(requests)) if indices is None else indices
    return [Sequence(index, requests[index // each], seed, sample_number=index) for index in indices]


class BD3LMSampler:
    """Samples from a BD3LM, MDLM or AR model. The keywords are the `sampling.*` keys.

    `reveal` is the value of `sampling` itself. Without it the rule is `bd3lm`, or the one that uses
    the model's drafter. `encoding` is that of the `prompts_file`.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = SamplerSettings.from_keywords(settings)
        self._prompts = self.settings.prompts()
        self._last: tuple[object, Engine] | None = None  # On a GPU its graphs are worth keeping.

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Take the settings from `config.sampling`, a mapping or a namespace. Other keys get a warning."""
        section = config["sampling"] if isinstance(config, Mapping) else config.sampling
        values = dict(section if isinstance(section, Mapping) else vars(section))
        settings = {
            key: value for key, value in values.items() if value is not None or key in ("p_nucleus", "top_k")
        }
        named = {*SamplerSettings.model_fields, "num_steps", "eps"} - {"options"}
        parts: list[type[Settings]] = [RULES[settings.get("reveal", "bd3lm")]]
        parts += [DENOISERS[settings["denoiser"]].Options] if "denoiser" in settings else []
        own = {name for part in parts for name in part.model_fields}
        if foreign := sorted(settings.keys() - {*named, *own, "replay"}):
            log.warning("BD3LMSampler does not use sampling.%s.", ", sampling.".join(foreign))
        # Every config holds the ancestral sampler's defaults, which are no reason for a warning.
        idle = {name for name, value in Ancestral() if settings.get(name) == value} - own
        return cls(**{key: settings[key] for key in settings.keys() & {*named, *own} - idle})

    @overload
    def generate(
        self, model: "Model", *, return_tensors: Literal[False] = False, **options: Any
    ) -> list[Sample]: ...

    @overload
    def generate(self, model: "Model", *, return_tensors: Literal[True], **options: Any) -> Tensor: ...

    def generate(
        self, model: "Model", *, return_tensors: bool = False, **options: Any
    ) -> list[Sample] | Tensor:
        """Return `num_samples` samples for each of the `prompts`, prompt after prompt.

        Args:
            return_tensors: return one tensor of whole rows, BOS and prompt included, padded with EOS.
            options: `num_samples`, `prompts`, `seed`, `num_steps`, `eps`, `inject_bos` and
                `logits_processor`. Without a seed, one is drawn from torch's global generator.
        """
        sequences, events = self._start(model, **options)
        for _ in events:
            pass
        if return_tensors:
            whole = padded([each.tokens[: each.n_final] for each in sequences], model.tokenizer.eos_id)
            return torch.from_numpy(whole).to(model.device)
        return [to_sample(sequence, model.tokenizer) for sequence in sequences]

    def stream(self, model: "Model", **options: Any) -> Iterator[TextUpdate]:
        """Yield `generate`'s text, block by block. The updates of a batch's samples are interleaved."""
        text, events = TextStream(model.tokenizer), self._start(model, **options)[1]
        updates = (text.update(event) for event in events if isinstance(event, Sequence))
        return (update for update in updates if update.text or update.withdrawn or update.sample)

    def steps(self, model: "Model", **options: Any) -> Iterator[Tensor]:
        """Yield `generate`'s whole rows after each pass, with `model.config.mask_id` for what is to come."""
        sequences, events = self._start(model, **options)
        return frames(events, sequences, model.config.mask_id, model.tokenizer.eos_id)

    def _start(
        self,
        model: "Model",
        *,
        num_samples: int | None = None,
        prompts: abc.Sequence[Prompt] | str | None = None,
        seed: int | None = None,
        num_steps: int | None = None,
        eps: float | None = None,
        inject_bos: bool | None = None,
        logits_processor: LogitsProcessor | abc.Sequence[LogitsProcessor] | None = None,
    ) -> tuple[list[Sequence], Iterator[Block | Sequence]]:
        settings = self.settings.with_default_rule(model.config)
        changes = _given(num_samples=num_samples, inject_bos=inject_bos, seed=seed)
        changes["options"] = settings.options | _given(num_steps=num_steps, eps=eps)
        listed: abc.Sequence[Any] = self._prompts
        if prompts is not None:
            listed = [prompts] if isinstance(prompts, str) else list(prompts) or [""]
        given = {name: getattr(settings, name) for name in settings.model_fields_set}
        settings = SamplerSettings(**given | changes).for_count(len(listed))
        for name, reason in settings.unused_with(model.config).items():
            if name.removeprefix("sampling.") in settings.options:
                log.warning("%s has no effect: %s.", name, reason)
        requests = make_requests(settings, model.config, model.tokenizer, listed, logits_processor)
        key = settings.model_dump(exclude={"seed"}), model.device, model.dtype, current_autocast(model.device)
        (last_key, engine), self._last = self._last or (None, None), None
        if engine is None or engine.model is not model or last_key != key:
            engine = Engine(model, settings)
        engine.warn_about(requests)
        sequences = make_sequences(settings, requests)

        def events() -> Iterator[Block | Sequence]:
            yield from engine.run(sequences)
            if settings.uses_graphs(engine.config, model.device):
                self._last = key, engine

        return sequences, events()


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
