"""`mode=sample`: generates, shows the text as it comes, and measures it."""

import logging
import time
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from bd3lm import ranks
from bd3lm.data.store import TokenStore
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import check_flag
from bd3lm.evaluation import quality
from bd3lm.evaluation.replay import Replay
from bd3lm.modes import inputs
from bd3lm.modes.blueprint import load_model
from bd3lm.modes.job import Job
from bd3lm.samplers.outputs import Sample, TextStream, TextUpdate
from bd3lm.samplers.rows import Row
from bd3lm.samplers.sampler import BD3LMSampler
from bd3lm.storage import write_json, write_jsonl, write_text
from bd3lm.terminal import say

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    sampler = BD3LMSampler.from_config(job.config)
    check_flag("sampling.replay", job["sampling.replay"])
    model, checkpoint = load_model(job)
    rows, events = sampler._start(model, seed=job["seed"], _share=ranks.share())
    judge = held_out = None
    if job["eval.judge"] is not None:
        judge = quality.Judge(str(job["eval.judge"]), model.device)
        inputs.warn_of_default_data(job, checkpoint)
        held_out = inputs.corpus(job).validation(model.tokenizer)

    leads = ranks.rank() == 0
    stream, printer = TextStream(model.tokenizer), _Printer(rows if leads else [])
    replay = Replay(model, rows) if leads and job["sampling.replay"] else None
    finished: dict[int, Sample] = {}
    started = time.perf_counter()
    for event in events:
        if isinstance(event, Row):
            update = stream.update(event)
            printer.show(update)
            finished |= {update.index: update.sample} if update.sample else {}
        elif replay is not None:
            replay.observe(event)
    seconds = max(ranks.gather(time.perf_counter() - started))
    samples = [
        sample for _, sample in sorted(pair for part in ranks.gather(finished) for pair in part.items())
    ]
    if leads:
        for index, sample in enumerate(samples):
            if index not in finished:
                say(f"--- sample {index}", "bold")
                say(sample.prompt + sample.text)
        write_jsonl(job.folder / "samples.jsonl", map(asdict, samples))
    if replay is not None:
        write_text(job.folder / "replay.html", replay.page())

    given = [token != model.config.mask_id for row in rows[:1] for token in row.request.template]
    figures: dict[str, Any] = {"tokens_per_second": quality.generated_tokens(samples, given) / seconds}
    figures |= quality.sampling_figures(samples, given)
    if judge is not None and held_out is not None:
        figures |= _judged(judge, model.tokenizer, samples, held_out)
    if leads:
        say("  ".join(f"{key} {value:,.3f}" for key, value in figures.items() if value is not None), "bold")
        if held_out is not None:
            figures |= {"judge": job["eval.judge"], "data_hash": held_out.fingerprint()}
        write_json(
            job.folder / "metrics.json",
            figures
            | {"samples": len(samples), "weights": str(checkpoint or job["model.name_or_path"])}
            | inputs.provenance(job, model.config, model.tokenizer),
        )


def _judged(
    judge: quality.Judge, tokenizer: Tokenizer, samples: list[Sample], held_out: TokenStore
) -> dict[str, Any]:
    def perplexity(texts: list[tuple[str, list[int]]]) -> dict[str, Any]:
        scores = [judge.score_tokens(tokenizer, *text) for text in texts[ranks.share()]]
        return quality.generative_perplexity([score for part in ranks.gather(scores) for score in part])

    real = quality.real_texts(held_out, samples, tokenizer.eos_id)
    reference = perplexity([("", ids) for ids in real]) | quality.diversity(real)
    return perplexity([(s.prompt, s.token_ids) for s in samples]) | {
        f"reference_{k}": v for k, v in reference.items()
    }


class _Printer:
    """Shows one sample at a time, live. The updates of later ones wait for their turn."""

    def __init__(self, rows: list[Row]) -> None:
        self.queue = rows[::-1]
        self.waiting: dict[int, list[TextUpdate]] = defaultdict(list)
        self.opened = False

    def show(self, update: TextUpdate) -> None:
        if self.queue:
            self.waiting[update.index].append(update)
        while self.queue and (updates := self.waiting.pop(self.queue[-1].index, [])):
            if not self.opened:
                say(f"--- sample {self.queue[-1].index}", "bold")
                say(self.queue[-1].request.prompt, "dim", end="")
            text = ""
            for due in updates:
                if due.withdrawn:
                    say(text, end="")
                    say(f"\n[withdrawn: the last {len(due.withdrawn)} characters]", "yellow")
                text = due.text if due.withdrawn else text + due.text
            self.opened = updates[-1].sample is None
            say(text, end="" if self.opened else "\n")
            if not self.opened:
                self.queue.pop()
