"""`mode=eval`: scores the validation data."""

import math
from dataclasses import replace

from bd3lm import ranks
from bd3lm.diffusion.likelihood import make_estimator
from bd3lm.diffusion.objectives.base import objective_for
from bd3lm.errors import UserError
from bd3lm.evaluation.scores import Scores, score_rows
from bd3lm.modes import inputs
from bd3lm.modes.blueprint import load_model
from bd3lm.modes.job import Job
from bd3lm.storage import write_json, write_jsonl
from bd3lm.terminal import say


def run(job: Job) -> None:
    if job["eval.judge"] is not None and not job["then"]:
        raise UserError("eval.judge scores samples: use it with mode=sample.")
    corpus = inputs.corpus(job)
    model, checkpoint = load_model(job)
    objective, name = objective_for(model.config), job["eval.estimator"]
    estimator = make_estimator(name, objective, job["eval.num_draws"], job["eval.num_orders"])
    inputs.warn_of_default_data(job, checkpoint)
    store = corpus.validation(model.tokenizer)
    rows = objective.pack(store, model.tokenizer)
    scores = Scores.join(
        inputs.over_batches(
            job, rows, lambda numbers: score_rows(model, rows, numbers, estimator, job["seed"])
        )
    )
    if ranks.rank():
        return
    if name == "mc":
        scores = replace(scores, nll=None)
    figures = scores.summary()
    if not math.isfinite(figures["nelbo"]):
        raise UserError("The model gives NaN or infinite scores. If trainer.precision is bf16, try 32.")
    figures["bits_per_byte"] = figures["nelbo"] * figures["tokens"] / rows.scored_bytes / math.log(2)
    filled = model.config.packing == "documents" and objective.fill(store.has_prompts) > 1
    # The sampler would end a document with any tokens after its EOS, not with the fill alone.
    bounds = ["nelbo", "ppl", "bits_per_byte"] * (
        estimator.is_random or objective.block_size - objective.shifted > 1 or filled
    )
    bounds += ["nll", "nll_ppl"] * (scores.nll is not None and (estimator.is_random or filled))
    record = {
        "documents": len(store),
        "upper_bounds": " ".join(bounds),
        "estimator": name,
        "data_hash": store.fingerprint(),
    }
    record["weights"] = str(checkpoint or job["model.name_or_path"])
    record |= {"draws": len(scores.nelbo)} if estimator.is_random else {}
    write_jsonl(job.folder / "documents.jsonl", scores.by_owner(rows.units))
    write_json(
        job.folder / "metrics.json", figures | record | inputs.provenance(job, model.config, model.tokenizer)
    )
    say(
        f"data={job['data.name']}, {model.config.packing} packing, {name}: "
        f"{len(store):,} documents, {figures.pop('tokens'):,} tokens"
    )
    for key, value in figures.items():
        if value is not None:
            say(f"  {key:<16}{value:12.4f}{'  (upper bound)' * (key in bounds)}")
    if model.config.packing == "documents" and not (filled or objective.learns_to_stop):
        say("These figures are conditional on each document's length.")
