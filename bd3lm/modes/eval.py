"""`mode=eval`: scores the validation data."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from bd3lm import ranks
from bd3lm.data.mixture import Mixture
from bd3lm.data.sources import DataSettings
from bd3lm.diffusion.likelihood import EstimatorSettings, nelbo_is_bound
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.diffusion.processes.base import is_absorbing
from bd3lm.errors import UserError
from bd3lm.evaluation.scores import Scores, score_rows, warn_of_fill
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.models.config import ModelConfig
from bd3lm.modes.base import Mode, over_batches, seen_in_training
from bd3lm.modes.task_accuracy import TaskAccuracy
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.rules.ordered import fixed_order
from bd3lm.settings import Count
from bd3lm.storage import write_jsonl, write_metrics
from bd3lm.terminal import say


class EvalMode(Mode):
    precise = True
    data: DataSettings

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.mode == "eval" and job.value("eval.judge", object) is not None:
            raise UserError("eval.judge scores samples: use it with mode=sample.")
        if job.mode == "eval" and job.value("eval.mauve", object) is True:
            raise UserError("eval.mauve scores samples: use it with mode=sample.")
        self.estimation = job.read(EstimatorSettings)
        self.order, self.sampler = None, {}
        if self.estimation.estimator == "path":
            reveal = (
                job.value("sampling.reveal", str) if "sampling.reveal" in job.explicit_keys else "ordered"
            )
            self.order = fixed_order(reveal, job.options("sampling"))
            self.sampler = {"sampler": reveal, "options": dict(self.order)}
        self.read_data(job)
        self.batch_size = job.value("loader.eval_batch_size", Count)
        self.task_accuracy = TaskAccuracy.read(job, self.device, self.dtype)
        self._other_modes = job.config["then"] or ()

    def check(self, initial: InitialModel) -> dict[str, str]:
        if initial.config.target is not None:
            raise UserError(
                "mode=eval would score the target, and not its drafter. mode=sample gives the acceptance "
                "length, and model=pretrained algo=ar scores the target."
            )
        initial.check_attention("scoring", initial.config.pattern, self.device, self.dtype)
        self.require_memory(initial, floats=4)
        is_random = self.estimation.build(initial.config, self.order).is_random
        unused = (
            {} if is_random else dict.fromkeys(["eval.num_draws", "eval.num_orders"], "the result is exact")
        )
        return unused | (self.task_accuracy.check(initial, self._other_modes) if self.task_accuracy else {})

    def run(self, initial: InitialModel, folder: Path) -> None:
        store = self.held_out(initial)
        if initial.config.foreign and initial.packing.packing is None and not store.has_prompts:
            # Another group's model never learned our EOS fill, and wrapped text has none.
            initial = replace(initial, config=replace(initial.config, packing="wrap"))
        model, config, seed = self.load(initial), initial.config, initial.source.seed
        objective = build_objective(config)
        estimator = self.estimation.build(config, self.order)
        name = self.estimation.estimator
        rows = self.packed_validation(store, initial)
        accuracy, about_task = None, dict[str, Any]()
        if self.task_accuracy:
            accuracy, about_task = self.task_accuracy.build(initial, store, initial.trained_on, seed)
        warn_of_fill(config)
        parts = over_batches(
            "Eval", rows, self.batch_size, lambda numbers: score_rows(model, rows, numbers, estimator, seed)
        )
        answers = (
            accuracy.answer(model.optimize_for_decoding(), range(len(accuracy.problems))) if accuracy else []
        )
        if ranks.rank():
            return
        scores = replace(Scores.join(parts), nll=None) if name == "mc" else Scores.join(parts)
        metrics = scores.summary()
        bits = metrics["nelbo"] * metrics["tokens"] / math.log(2)
        metrics["bits_per_byte"] = bits / rows.scored_bytes if rows.scored_bytes else None
        metrics |= scores.by_part(rows.parts, ("nelbo", "ppl", "nll", "ar_nll"))
        metrics |= accuracy.summary(answers) if accuracy else {}
        # The sampler would end a document with any tokens after its EOS, not with the fill alone.
        filled = config.packing == "documents" and objective.eos_multiple(store.has_prompts) > 1
        bounds = []
        if nelbo_is_bound(config):
            bounds += ["nelbo", "ppl"] if store.meta.get("lost") else ["nelbo", "ppl", "bits_per_byte"]
        if scores.nll is not None and (filled or not estimator.nll_is_exact):
            bounds += ["nll", "nll_ppl"]
        bounds += [f"{key}_{part}" for key in bounds for part in rows.parts if f"{key}_{part}" in metrics]
        record = about_task | {
            "documents": len(store),
            "upper_bounds": " ".join(bounds),
            "estimator": name,
            "data_hash": store.fingerprint(),
        }
        record |= seen_in_training(initial.trained_on, initial.trained_on.has_seen(store))
        record |= {"draws": len(scores.nelbo)} if estimator.is_random else {}
        if accuracy:  # The `path` estimator has a sampler too, which may be another.
            record |= _sampler_of(accuracy.sampling, config, prefix="answer_" if self.sampler else "")
        write_metrics(
            folder, metrics | record | self.sampler | self.lineage(initial) | self.provenance(initial)
        )
        documents = scores.by_owner(rows.units)
        if isinstance(rows, Mixture):
            documents = [
                line | {"set": name} for line, name in zip(documents, rows.unit_names(), strict=True)
            ]
        write_jsonl(folder / "documents.jsonl", documents)
        (folder / "completions.jsonl").unlink(missing_ok=True)  # It would be an earlier job's.
        if answers:
            write_jsonl(folder / "completions.jsonl", answers)

        counts = f"{len(store):,} documents, {metrics.pop('tokens'):,} tokens"
        counts += f", {metrics.pop('prompts'):,} prompts" if accuracy else ""
        say(f"data={self.data.name}, {config.packing} packing, {name}: {counts}")
        width = max(16, *map(len, metrics))
        for key, value in metrics.items():
            if value is not None:
                say(f"  {key:<{width}}{value:12.4f}{('  (upper bound)' if key in bounds else '')}")
        seen = record["seen_in_training"]
        say(f"  {'seen_in_training':<{width}}{'unknown' if seen is None else seen:>12}")
        if config.packing == "documents" and not (filled or objective.learns_length):
            say("These figures are conditional on each document's length.")
        if config.self_conditioning:
            say("The likelihoods are the network's without self-conditioning, and so not its sampler's.")


def _sampler_of(sampling: SamplerSettings, config: ModelConfig, prefix: str) -> dict[str, Any]:
    options = sampling.resolved_options(is_absorbing(config))
    settings = {"sampler": sampling.reveal, "options": options, "temperature": sampling.temperature}
    return {prefix + name: value for name, value in settings.items()}


main = EvalMode.main
