"""`mode=tradeoff`: draws the quality of every sampler against its tokens a pass, and against time."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bd3lm import ranks
from bd3lm.errors import UserError
from bd3lm.evaluation import mauve, quality, tables, tradeoff
from bd3lm.evaluation.plots import image, samplers_plot
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.models.fast.timing import machine
from bd3lm.modes.sample import SampleMode
from bd3lm.modes.task_accuracy import TaskAccuracy
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.requests import make_requests
from bd3lm.storage import atomic, read_json, write_jsonl, write_metrics, write_text
from bd3lm.terminal import progress_bar, say

log = logging.getLogger(__name__)

_COLUMNS = (
    "tokens_per_nfe",
    "acceptance_length",
    "tokens_per_second",
    "reward",
    "gen_ppl",
    "mauve",
    "entropy",
    "repetition",
)


class TradeoffMode(SampleMode):
    """The rule that `sampling=` names joins those of the package."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.asked = job.read(tradeoff.TradeoffSettings)
        self.task_accuracy = TaskAccuracy.read(job, self.device, self.dtype)
        if self.task_accuracy:
            self.read_data(job)

    def check(self, initial: InitialModel) -> dict[str, str]:
        if ranks.world_size() > 1:
            raise UserError("mode=tradeoff times one device: set trainer.devices=1.")
        unused = self.task_accuracy.check(initial) if self.task_accuracy else super().check(initial)
        self._entries(self.task_accuracy.sampling(initial) if self.task_accuracy else self.sampling, initial)
        return unused | {"sampling.replay": "mode=tradeoff writes no replay"}

    def _entries(self, base: SamplerSettings, initial: InitialModel) -> list[tradeoff.Entry]:
        entries = tradeoff.entries(base, initial.config, self.device, self.asked)
        is_swept = self.asked.names and any(entry.sampling.reveal == base.reveal for entry in entries)
        if not entries or (self.rule_is_chosen and not is_swept and base.reveal not in self.asked.names):
            entries.append(tradeoff.Entry(f"{base.reveal}, as set", None, base))
        return entries

    def run(self, initial: InitialModel, folder: Path) -> None:
        model, base = self.load(initial).optimize_for_decoding(), self.sampling
        judge = self.judge and quality.Judge(self.judge, model.device)
        held_out = self.held_out(initial) if judge or self.task_accuracy else None
        accuracy = None
        if self.task_accuracy and held_out:
            accuracy, about_prompts = self.task_accuracy.build(
                initial, held_out, initial.trained_on, initial.source.seed
            )
            base, requests = accuracy.sampling, list(accuracy.problems.requests)
            base = self.sampling = base.for_count(len(requests))
        else:
            requests = make_requests(base, model.config, model.tokenizer, self.prompts)
            about_prompts = self.seen_prompts(initial)
        entries = self._entries(base, initial)
        with progress_bar(True) as bar:
            task = bar.add_task("Sampling", total=len(entries) * base.num_samples * len(requests), note="")
            samplings = [entry.sampling for entry in entries]
            results = tradeoff.benchmark(model, requests, samplings, lambda n: bar.advance(task, n))

        lines: list[dict[str, Any]] = []
        texts: list[dict[str, Any]] = []
        for entry, (samples, seconds) in zip(entries, results, strict=True):
            given = self.n_given(model, requests, dict(enumerate(samples)))
            label = {"sampler": entry.name, "level": entry.level}
            speed = (sum(len(sample.token_ids) for sample in samples) - given) / seconds
            lines.append(label | {"tokens_per_second": speed} | quality.sampling_metrics(samples, given))
            lines[-1] |= judge.of_samples(model.tokenizer, samples)[0] if judge else {}
            if judge and held_out and self.wants_mauve:
                lines[-1] |= mauve.score(judge, model.tokenizer, samples, requests, held_out)
            texts += [label | asdict(sample) for sample in samples]
            if accuracy:
                answers = accuracy.scored(dict(enumerate(samples)))
                lines[-1] |= accuracy.summary(answers)
                for text, answer in zip(texts[-len(samples) :], answers, strict=True):
                    text |= {key: answer[key] for key in answer if key not in ("prompt", "completion")}
            shown = "  ".join(
                f"{key} {lines[-1][key]:,.2f}" for key in _COLUMNS if lines[-1].get(key) is not None
            )
            say(f"{entry.name:<30}{'' if entry.level is None else entry.level:>5}  {shown}")
        record = {"machine": machine(self.device), "batch": base.batch_size, "judge": self.judge}
        record |= about_prompts | ({"data_hash": held_out.fingerprint()} if held_out else {})
        if judge and held_out:
            record |= judge.of_real_text(model.tokenizer, results[0][0], held_out)
        write_metrics(folder, {"samplers": lines} | record | self.lineage(initial) | self.provenance(initial))
        write_jsonl(folder / "samples.jsonl", texts)
        _write_table_and_plots(folder, lines, record)


def _write_table_and_plots(folder: Path, lines: Sequence[dict[str, Any]], record: dict[str, Any]) -> None:
    header = list(dict.fromkeys(key for line in lines for key in line))
    write_text(folder / "tradeoff.csv", tables.as_csv([header, *(map(line.get, header) for line in lines)]))
    has_errors = any(key.endswith("_stderr") for key in header)
    captions = {
        "tokens_per_nfe": "± one standard error" if has_errors else "",
        "tokens_per_second": f"Batch {record['batch']} on {record['machine']}",
    }
    for x, caption in captions.items():
        figure = samplers_plot(lines, x, record, caption)
        for kind in ("pdf", "png"):
            with atomic(folder / f"quality_by_{x}.{kind}") as scratch:
                scratch.write_bytes(image(figure, kind))


def compare(folder: Path, jobs: Sequence[Job]) -> None:
    """Put the results of several checkpoints, which lie under `folder`, into one table and one plot."""
    if (table := folder / "tradeoff.csv").exists() and not table.read_bytes().startswith(
        b"checkpoint,sampler"
    ):
        raise UserError(
            f"The comparison would replace {table}. Each checkpoint's results are in its subfolder."
        )
    results = {str(job.folder.relative_to(folder)): read_json(job.folder / "metrics.json") for job in jobs}
    if len({result["tokenizer_hash"] for result in results.values()}) > 1:
        log.warning("These checkpoints have different tokenizers, so their tokens a pass do not compare.")
    if len({result.get("data_hash") for result in results.values()}) > 1:
        log.warning("These checkpoints were scored on different held-out data. Name one set with data.valid.")
    lines = []
    for name, result in results.items():
        seen = {key: value for key, value in result.items() if key.endswith("seen_in_training")}
        lines += [{"checkpoint": name} | line | seen for line in result["samplers"]]
    _write_table_and_plots(folder, lines, next(iter(results.values())))


main = TradeoffMode.main
