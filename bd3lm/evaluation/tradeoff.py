"""Samplers side by side on one model: what each gains in passes and in time, and what it costs in quality."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from bd3lm.diffusion.objectives.dflash import drafts_per_block
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.outputs import Sample, to_sample
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.requests import Request
from bd3lm.samplers.rules.editing import can_edit
from bd3lm.samplers.sampler import make_sequences
from bd3lm.settings import Settings

if TYPE_CHECKING:
    from bd3lm.model import Model


SamplerName = Literal[
    "ar", "drafter", "self_speculative", "first-hitting", "ancestral", "speculative", "remasking", "ordered",
    "confidence", "editing", "entropy_bounded",
]  # fmt: skip


class TradeoffSettings(Settings):
    section = "tradeoff"

    samplers: SamplerName | list[SamplerName] | None = None
    levels: list[int | float] | None = None

    def model_post_init(self, context: Any) -> None:
        if self.levels and not self.samplers:
            raise UserError("tradeoff.levels mean another thing to each rule. Name one in tradeoff.samplers.")

    @property
    def names(self) -> list[SamplerName]:
        return [self.samplers] if isinstance(self.samplers, str) else self.samplers or []


_ALL = TradeoffSettings()


class Entry(NamedTuple):
    """A point of the plot: the `name` of its curve, and its `level` along that."""

    name: str
    level: Any
    sampling: SamplerSettings


def _sweeps(config: ModelConfig) -> Iterator[tuple[str, dict[str, Any], str, Sequence[Any]]]:
    """Yield each curve's name, its settings, and the option that varies along it with its values."""
    size, absorbing = config.maskable, is_absorbing(config)
    drafts = [depth for depth in (1, 2, 3, 7, 15) if depth < size][-3:]
    yield "ar", {"reveal": "ar"}, "", [None]
    if config.target is not None:
        most = drafts_per_block(config)
        yield "drafter", {"reveal": "drafter"}, "draft_length", [*(n for n in (1, 3, 7) if n < most), most]
        return
    yield "self_speculative", {"reveal": "self_speculative", "one_pass": True}, "draft_length", drafts
    yield (
        "self_speculative, two passes",
        {"reveal": "self_speculative", "one_pass": False},
        "draft_length",
        drafts,
    )
    if config.base_is_frozen or not config.has_noise:  # A drafter's own text is of no use.
        return
    yield "first-hitting", {"reveal": "bd3lm"}, "", ([None] if absorbing else [])
    steps = sorted({max(size // share, 1) for share in (1, 2, 4)} | ({4 * size} if not absorbing else set()))
    yield "ancestral", {"reveal": "bd3lm", "first_hitting": False}, "num_steps", steps[-4:]
    yield (
        "speculative",
        {"reveal": "speculative"},
        "draft_length",
        [depth for depth in (1, 3) if depth < size],
    )
    yield "remasking", {"reveal": "remasking"}, "num_steps", [min(size * share, 1000) for share in (2, 8)]
    for order in ("leftmost", "top_probability", "margin"):
        yield f"ordered, {order}", {"reveal": "ordered", "order": order}, "", [None]
    yield "confidence", {"reveal": "confidence"}, "confidence_threshold", [0.9, 0.3, 0.03]
    if can_edit(config):
        yield "editing", {"reveal": "editing"}, "confidence_threshold", [0.9, 0.3, 0.03]
    yield "entropy_bounded", {"reveal": "entropy_bounded"}, "entropy_budget", [0.5, 3.0, 6.0]


def entries(
    base: SamplerSettings, config: ModelConfig, device: torch.device, asked: TradeoffSettings = _ALL
) -> list[Entry]:
    """List the package's rules that can serve this model, with `base`'s filters and stops.

    A rule that `asked` names has `base`'s options too, if it is `base`'s rule.
    """
    found = []
    for name, settings, option, levels in _sweeps(config):
        if asked.names and name.partition(",")[0] not in asked.names:
            continue
        keeps_options = asked.names and settings["reveal"] == base.reveal
        own = dict(base.parts()[1]) | (base.options if keeps_options else {})
        for level in asked.levels if option and asked.levels else levels:
            values = settings | ({option: level} if option else {})
            options = {key: values.pop(key) for key in values.keys() - SamplerSettings.model_fields.keys()}
            sampling = base.model_copy(update={"first_hitting": True, "options": own | options} | values)
            try:
                sampling.parts()
            except UserError as error:
                raise UserError(f"tradeoff.levels cannot serve {name}: {error}") from None
            with contextlib.suppress(UserError):
                sampling.rule_for(config, device)
                found.append(Entry(name, level, sampling))
    if asked.names and not found:
        raise UserError(f"None of tradeoff.samplers={asked.samplers} can serve this model.")
    return found


def benchmark(
    model: "Model",
    requests: Sequence[Request],
    samplings: Sequence[SamplerSettings],
    advance: Callable[[int], object],
) -> list[tuple[list[Sample], float]]:
    """Return each sampler's samples and seconds. They alternate by batch, so that noise hits all alike."""
    total, size = samplings[0].num_samples * len(requests), samplings[0].batch_size
    samples: list[list[Sample]] = [[] for _ in samplings]
    seconds = [0.0] * len(samplings)
    for first in range(0, total, size):
        for number, sampling in enumerate(samplings):
            indices = range(first, min(first + size, total))
            engine = Engine(model, sampling)
            # Kernels are set up on first use, and graphs for each new shape, so a batch first runs untimed.
            if sampling.uses_graphs(engine.config, model.device):
                deque(engine.run(make_sequences(sampling, requests, indices)), maxlen=0)
            elif first == 0:
                warm_up = Engine(model, sampling).run(make_sequences(sampling, requests, indices))
                deque(itertools.islice(warm_up, 8), maxlen=0)
            sequences, start = make_sequences(sampling, requests, indices), time.perf_counter()
            deque(engine.run(sequences), maxlen=0)
            seconds[number] += time.perf_counter() - start
            samples[number] += [to_sample(sequence, model.tokenizer) for sequence in sequences]
            advance(len(sequences))
    return list(zip(samples, seconds, strict=True))
