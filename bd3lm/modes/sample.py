"""`mode=sample`: generates, shows the text as it comes, and measures it."""

import hashlib
import logging
import re
import time
from collections.abc import Container, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bd3lm import ranks
from bd3lm.data.passages import prompt_hash
from bd3lm.data.record import among
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.evaluation import mauve, quality
from bd3lm.evaluation.replay import SAMPLES, Replay
from bd3lm.evaluation.runs import TRAINING_MODES
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.model import Model
from bd3lm.models.weights import fingerprint
from bd3lm.modes.base import Mode, seen_in_training
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.outputs import Sample, TextStream
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.partial_results import PartialResults
from bd3lm.samplers.printer import Printer
from bd3lm.samplers.prompts import parse_prompt
from bd3lm.samplers.requests import Request, make_requests
from bd3lm.samplers.sampler import make_sequences
from bd3lm.samplers.sequence import Sequence
from bd3lm.settings import Name
from bd3lm.storage import write_jsonl, write_metrics, write_text
from bd3lm.terminal import say

log = logging.getLogger(__name__)


def read_sampling(job: Job) -> SamplerSettings:
    options = job.options("sampling", "num_steps", "eps")
    given = {name: value for name, value in options.items() if value is not None}
    return job.read(SamplerSettings, options=given, stop=_unescaped(job.value("sampling.stop", object)))


def for_prompts_of_data(
    asked: SamplerSettings, explicit_keys: Container[str], defaults: Mapping[str, Any]
) -> SamplerSettings:
    """Return the settings for answering the data's prompts, with `defaults` for what the user has not set."""
    changes = {key: value for key, value in defaults.items() if key not in explicit_keys}
    # Naming a file keeps the defaults that are meant for a job with prompts.
    return asked.model_copy(update=changes | {"prompt": None, "prompts_file": "data", "template": None})


def _unescaped(stop: Any) -> Any:
    r"""A shell and Hydra both leave \n as it is typed."""
    if isinstance(stop, list):
        return list(map(_unescaped, stop))
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    return re.sub(r"\\([nt\\])", lambda match: escapes[match[1]], stop) if isinstance(stop, str) else stop


class SampleMode(Mode):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.sampling = self._asked = read_sampling(job)
        self._explicit_keys = job.explicit_names("sampling")
        self.rule_is_chosen = "sampling.reveal" in job.explicit_keys or not self.sampling.first_hitting
        self.prompts, self.replays = self.sampling.prompts(), job.value("sampling.replay", bool)
        self.judge = job.value("eval.judge", Name | None)
        self.wants_mauve = job.value("eval.mauve", bool)
        if self.wants_mauve:
            mauve.check(self.judge, self.sampling.num_samples * len(self.prompts))
        if self.judge is not None:
            self.read_data(job)
            if job.mode in TRAINING_MODES:  # A judge that does not load should not wait for their end.
                quality.Judge(self.judge, torch.device("cpu"))
        if self.sampling.prompts_file is not None:
            job.uses("data.encoding")

    def check(self, initial: InitialModel) -> dict[str, str]:
        config = initial.config
        self.sampling = self._asked.with_model_defaults(
            config, initial.tokenizer, self._explicit_keys
        ).for_count(len(self.prompts))
        rule = self.sampling.rule_for(config, self.device)
        initial.check_attention("decoding", rule.pattern_for(config), self.device, self.dtype)
        if initial.tokenizer is not None:
            make_requests(self.sampling, config, initial.tokenizer, self.prompts)
        return self.sampling.unused_with(config)

    def run(self, initial: InitialModel, folder: Path) -> None:
        model = self.load(initial)
        requests = make_requests(self.sampling, model.config, model.tokenizer, self.prompts)
        judge = self.judge and quality.Judge(self.judge, model.device)
        held_out = self.held_out(initial) if judge else None
        self.announce_defaults(initial)
        asked = [(each.prompt, each.prefix, each.template, each.length) for each in requests]
        decisive = repr([self.sampling, asked, model.config, self.dtype, fingerprint(model)])
        partial_results = PartialResults(folder, hashlib.sha256(decisive.encode()).hexdigest()[:16])
        engine = Engine(model.optimize_for_decoding(), self.sampling)
        engine.warn_about(requests)
        samples, speed, replay = self.draw(engine, requests, partial_results)
        metrics: dict[str, Any] = {"tokens_per_second": speed}
        metrics |= quality.sampling_metrics(samples, self.n_given(model, requests, dict(enumerate(samples))))
        record = {
            "samples": len(samples),
            "sampler": self.sampling.reveal,
            "options": self.sampling.resolved_options(is_absorbing(model.config)) | dict(engine.rule),
            **self.lineage(initial),
            "temperature": self.sampling.temperature,
            "window": self.sampling.window,
            "p_nucleus": requests[0].token_filter.p_nucleus,
            "var_length": any(each.stops.var_length for each in requests),
            "entropy_threshold": min(each.stops.entropy_threshold for each in requests),
        }
        del engine  # The judge may need its memory.
        record |= self.seen_prompts(initial)
        lines = list(map(asdict, samples))
        if judge and held_out:
            judged, each = judge.of_samples(model.tokenizer, samples)
            metrics |= judged | judge.of_real_text(model.tokenizer, samples, held_out)
            metrics |= (
                mauve.score(judge, model.tokenizer, samples, requests, held_out) if self.wants_mauve else {}
            )
            record |= {"judge": self.judge, "data_hash": held_out.fingerprint()}
            record["reference_seen_in_training"] = initial.trained_on.count(
                initial.trained_on.has_seen(held_out)
            )
            lines = [line | {"gen_ppl": value} for line, value in zip(lines, each, strict=True)]
        if ranks.rank() == 0:
            say(
                "  ".join(f"{key} {value:,.3f}" for key, value in metrics.items() if value is not None),
                "bold",
            )
            write_metrics(folder, metrics | record | self.provenance(initial))
            write_jsonl(folder / "samples.jsonl", lines)
            (folder / "replay.html").unlink(missing_ok=True)  # It would show earlier samples.
            if replay is not None:
                write_text(folder / "replay.html", replay.page())
            partial_results.remove()

    def seen_prompts(self, initial: InitialModel) -> dict[str, int | None]:
        """Count the prompts that the model has learned to answer."""
        asked = (parse_prompt(prompt).content for prompt in self.prompts)
        hashes = [prompt_hash(each if isinstance(each, str) else each.messages) for each in asked]
        seen = among(np.array(hashes, np.uint64), initial.trained_on.prompts)
        return seen_in_training(initial.trained_on, seen, "prompts")

    def announce_defaults(self, initial: InitialModel) -> None:
        now, asked = (dict(each) | each.options for each in (self.sampling, self._asked))
        keys = dict.fromkeys([*initial.config.sampler, "temperature", "top_k"])
        if changed := [f"sampling.{key}={now[key]}" for key in keys if now.get(key) != asked.get(key)]:
            log.info("This model comes with %s.", " ".join(changed).replace(".reveal", "").lower())

    def n_given(self, model: Model, requests: list[Request], samples: dict[int, Sample]) -> int:
        """Count the samples' tokens that their templates gave."""
        templates = (
            requests[index // self.sampling.num_samples].template[: len(sample.token_ids)]
            for index, sample in samples.items()
        )
        return sum(token != model.config.mask_id for template in templates for token in template)

    def draw(
        self, engine: Engine, requests: list[Request], partial_results: PartialResults
    ) -> tuple[list[Sample], float | None, Replay | None]:
        """Return all samples, the tokens per second of those that were drawn now, and the replay."""
        leads, total = ranks.rank() == 0, self.sampling.num_samples * len(requests)
        # A replay needs to watch its samples being drawn.
        earlier = {
            i: s
            for i, s in ranks.gather(partial_results.read())[0].items()
            if not (self.replays and i < SAMPLES)
        }
        if earlier:
            log.info("Going on after %d finished samples.", len(earlier))
        wanted = [index for index in range(total) if index not in earlier]
        model, sequences = engine.model, make_sequences(self.sampling, requests, wanted[ranks.share()])
        stream, printer = TextStream(model.tokenizer), Printer(sequences if leads else [])
        replay = Replay(model, sequences) if leads and self.replays else None
        mine: dict[int, Sample] = {}
        started = time.perf_counter()
        for event in engine.run(sequences):
            if isinstance(event, Sequence):
                printer.show(update := stream.update(event))
                if update.sample:
                    mine[update.index] = update.sample
                    partial_results.add(update.index, update.sample)
            elif replay is not None:
                replay.observe(event)
        seconds = max(ranks.gather(time.perf_counter() - started))
        new = {index: sample for part in ranks.gather(mine) for index, sample in part.items()}
        for index in sorted(new.keys() - mine.keys()) if leads else ():
            say(f"--- sample {index}", "bold")
            say(new[index].prompt + new[index].text)
        generated = sum(len(sample.token_ids) for sample in new.values()) - self.n_given(model, requests, new)
        speed = generated / seconds if new else None
        return [sample for _, sample in sorted((earlier | new).items())], speed, replay


main = SampleMode.main
