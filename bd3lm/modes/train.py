"""`mode=train`: trains or resumes, then exports the EMA."""

import importlib
import logging
import math
from dataclasses import asdict, replace
from typing import Any

from bd3lm import ranks
from bd3lm.checkpoints.folder import write_folder
from bd3lm.checkpoints.training_state import describe_state, latest_state
from bd3lm.data.statistics import entropy_floors, sample_stream, token_entropy
from bd3lm.diffusion.noise.clipped import Clipped
from bd3lm.diffusion.objectives.base import objective_for
from bd3lm.errors import UserError
from bd3lm.evaluation.plots import loss_plot, read_curves
from bd3lm.evaluation.runs import flatten
from bd3lm.models.config import ModelConfig
from bd3lm.models.lora import LoRA
from bd3lm.modes import inputs
from bd3lm.modes import train_settings as settings
from bd3lm.modes.blueprint import describe
from bd3lm.modes.job import Job
from bd3lm.storage import atomic, write_json
from bd3lm.training import trainer
from bd3lm.training.datamodule import BatchSizes, PackedDataModule, Steps
from bd3lm.training.module import DiffusionModule
from bd3lm.training.monitor import Monitor
from bd3lm.training.saver import Saver

log = logging.getLogger(__name__)

# Settings that shape the result, and that may still change on the way.
_RECIPE = ("optim.", "noise.", "lr_scheduler.", "training.ema", "trainer.gradient_clip_val")


def run(job: Job) -> None:
    device, dtype = inputs.hardware(job)
    plan, corpus = describe(job), inputs.corpus(job)
    settings.check(job, plan, device, dtype)
    recipe = settings.recipe(job, plan.config, device, dtype)
    sampler = settings.preview_sampler(job, plan.config)
    _, state = latest_state(job.folder / "checkpoints") or (None, None)
    if state is None and (job.folder / "model").exists():
        raise UserError(f"Training would replace {job.folder / 'model'}. Use another hydra.run.dir.")
    per_step = job["loader.global_batch_size"]
    per_step = state["run"]["global_batch_size"] if state and per_step is None else per_step
    sizes = BatchSizes.resolve(job["loader.batch_size"], per_step, ranks.world_size())

    plan, tokenizer = plan.with_tokenizer(corpus)
    train, valid = corpus.splits(tokenizer)
    stream = sample_stream(train, tokenizer.eos_id)
    config = replace(
        plan.config,
        noise=settings.noise_name(job, plan.config, train.has_prompts),
        chat=train.meta["chat"],
        entropy_floors=entropy_floors(stream),
    )
    objective, noise = objective_for(config), settings.noise(job, config, config.noise)
    rows, unigram = objective.pack(train, tokenizer), token_entropy(stream)
    log.info(
        "Data: %s documents and %s held out; %s tokens in %s rows (%s packing, efficiency %.1f%%). "
        "Unigram entropy: %.3f nats.",
        *(f"{count:,}" for count in (len(train), len(valid), int(rows.counts.sum()), len(rows))),
        *(config.packing, 100 * rows.efficiency, unigram),
    )
    identity = {
        "train_data_hash": train.fingerprint(),
        "data_hash": valid.fingerprint(),
        "tokenizer_hash": tokenizer.fingerprint(),
        "seed": job["seed"],
        "weights": str(job["checkpoint"] or job["model.name_or_path"] or "random"),
        "global_batch_size": sizes.per_step,
        "optim": job["optim._target_"],
        "recipe": {key: value for key, value in flatten(job.config).items() if key.startswith(_RECIPE)},
    }
    start, stop = state["global_step"] if state else 0, job["trainer.max_steps"]
    if state:
        _check_resume(job, state, identity, config, recipe.lora)
        log.info("Resuming from step %d.", start)
        if state["interval"] and isinstance(noise, Clipped) and noise.search:
            noise = replace(noise, low=state["interval"][0], high=state["interval"][1])
    if start < stop:
        data = PackedDataModule(
            Steps(rows, objective, sizes, job["seed"]),
            noise,
            range(start, stop),
            objective.pack(valid, tokenizer),
            job["loader.eval_batch_size"],
            job["trainer.limit_val_batches"],
            2 * (device.type == "cuda") if job["loader.num_workers"] == "auto" else job["loader.num_workers"],
        )
        monitor = Monitor(sampler, job["trainer.log_every_n_steps"], job["trainer.enable_progress_bar"])
        best = state["best_val_nelbo"] if state else math.inf
        saver = Saver(job.folder / "checkpoints", job["checkpointing.every_n_steps"], identity, monitor, best)
        loggers = trainer.make_loggers(
            job.folder, job["logging.tensorboard"], job["logging.wandb_project"], job.config
        )
        module = DiffusionModule(replace(plan, config=config).build(), data, recipe, state)
        count = sum(p.numel() for p in module.parameters() if p.requires_grad)
        log.info(
            "Training %s parameters for %d steps of %d rows, with noise=%s, on %d %s.",
            f"{count:,}",
            stop,
            sizes.per_step,
            config.noise,
            ranks.world_size(),
            device.type,
        )
        trainer.fit(module, data, job["trainer"], job["strategy"], device, dtype, loggers, [monitor, saver])
        del module, data, state
    if ranks.rank() == 0:
        _export(job, {"unigram_entropy": unigram, "packing_efficiency": rows.efficiency})
    ranks.maximum(0)
    for mode in settings.follow_ups(job):
        model = job["model"] | {"name_or_path": None}
        changed = job.config | {"mode": mode, "checkpoint": str(job.folder / "model"), "model": model}
        importlib.import_module(f"bd3lm.modes.{mode}").run(Job(changed, ["data"], job.folder / mode))


def _export(job: Job, extras: dict[str, Any]) -> None:
    """From the last checkpoint, so a job that was killed here can finish when it is run again."""
    latest = latest_state(job.folder / "checkpoints")
    assert latest is not None
    path, state = latest
    saved = describe_state(state, path)
    tokenizer = saved.resolve_tokenizer()
    write_folder(saved.build(saved.config, tokenizer), job.folder / "model")
    with atomic(job.folder / "loss.png") as scratch:
        scratch.write_bytes(loss_plot({"": read_curves(job.folder)}))
    hashes = {key: state["run"][key] for key in ("data_hash", "train_data_hash")}
    extras["noise"] = saved.config.noise
    bounds = {"upper_bounds": "val_nelbo val_ppl" if saved.config.block_size > 1 else ""}
    write_json(
        job.folder / "metrics.json",
        state["metrics"] | extras | bounds | hashes | inputs.provenance(job, saved.config, tokenizer),
    )
    log.info(
        "val_nelbo %.4f, against a unigram entropy of %.4f.",
        state["metrics"]["val_nelbo"],
        extras["unigram_entropy"],
    )


def _check_resume(
    job: Job, state: dict[str, Any], identity: dict[str, Any], config: ModelConfig, lora: LoRA | None
) -> None:
    # transformers may write the same model's settings anew; its tensors are checked when they load.
    free = ("noise", "entropy_floors", "transformer", "recipe", "weights")
    before = state["run"] | state["model_config"] | {"lora": state["lora"]}
    now = identity | asdict(config) | {"lora": lora and asdict(lora)}
    names = {
        "train_data_hash": "the training data",
        "data_hash": "the validation data",
        "tokenizer_hash": "the tokenizer",
    }
    for key, value in now.items():
        if key not in free and before.get(key, value) != value:
            raise UserError(
                f"Cannot resume {job.folder}: {names.get(key, key)} has changed, "
                f"from {before[key]} to {value}. "
                "Undo that, or use another hydra.run.dir (checkpoint= keeps the weights)."
            )
    step, stop = state["global_step"], job["trainer.max_steps"]
    if step > stop or (step == stop and not state["metrics"]):
        raise UserError(
            f"{job.folder} is at step {step} already. "
            f"Raise trainer.max_steps={stop}, or use another hydra.run.dir."
        )
    old, new = (run["recipe"] | {"the starting weights": run["weights"]} for run in (state["run"], identity))
    if changes := [
        f"{key} from {old[key]} to {new[key]}" for key in old if new.get(key, old[key]) != old[key]
    ]:
        if step == stop:  # Its figures would be filed under settings that did not give them.
            raise UserError(
                f"{job.folder} has finished, and this command changes {changes[0]}. "
                "Use another hydra.run.dir."
            )
        log.warning("This resumes step %d with changes: %s.", step, "; ".join(changes))
