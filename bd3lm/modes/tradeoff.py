"""`mode=tradeoff`: draws the quality of every sampler against its tokens a pass, and against time."""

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
from bd3lm.samplers.requests import make_requests
from bd3lm.storage import atomic, write_jsonl, write_metrics, write_text
from bd3lm.terminal import progress_bar, say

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
        self.task_accuracy = TaskAccuracy.read(job, self.device, self.dtype)
        if self.task_accuracy:
            self.read_data(job)

    def check(self, initial: InitialModel) -> dict[str, str]:
        if ranks.world_size() > 1:
            raise UserError("mode=tradeoff times one device: set trainer.devices=1.")
        unused = self.task_accuracy.check(initial) if self.task_accuracy else super().check(initial)
        return unused | {"sampling.replay": "mode=tradeoff writes no replay"}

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
        entries = tradeoff.entries(base, model.config, self.device)
        if self.rule_is_chosen or not entries:
            entries.append(tradeoff.Entry(f"{base.reveal}, as set", None, base))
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
        record |= about_prompts
        if judge and held_out:
            record |= judge.of_real_text(model.tokenizer, results[0][0], held_out)
        write_metrics(folder, {"samplers": lines} | record | self.lineage(initial) | self.provenance(initial))
        header = list(dict.fromkeys(key for line in lines for key in line))
        write_text(
            folder / "tradeoff.csv", tables.as_csv([header, *(map(line.get, header) for line in lines)])
        )
        write_jsonl(folder / "samples.jsonl", texts)
        captions = {
            "tokens_per_nfe": ("± one standard error" if judge or accuracy else ""),
            "tokens_per_second": "Batch {batch} on {machine}",
        }
        for x, caption in captions.items():
            figure = samplers_plot(lines, x, record, caption.format(**record))
            for kind in ("pdf", "png"):
                with atomic(folder / f"quality_by_{x}.{kind}") as scratch:
                    scratch.write_bytes(image(figure, kind))


main = TradeoffMode.main
