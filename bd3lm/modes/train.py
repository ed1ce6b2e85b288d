"""`mode=train`: trains or resumes, exports the EMA, and runs the modes of `then=` on it."""

import copy
import functools
import gc
import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bd3lm import ranks
from bd3lm.checkpoints import migrations
from bd3lm.checkpoints.history import History
from bd3lm.checkpoints.loading import find, note_run
from bd3lm.checkpoints.lora_files import write_adapter
from bd3lm.checkpoints.record_file import record_of_state
from bd3lm.checkpoints.training_state import describe_state, export, latest_state, read_metadata
from bd3lm.data.mixture import Mixture
from bd3lm.data.packing import PackedDataset
from bd3lm.data.sources import DataSettings
from bd3lm.data.statistics import entropy_floors, is_alphabet, sample_stream, token_entropy
from bd3lm.data.token_store import TokenStore
from bd3lm.diffusion.compatibility import with_noise
from bd3lm.diffusion.likelihood import nelbo_is_bound
from bd3lm.diffusion.noise.base import build_noise
from bd3lm.diffusion.objectives.bd3lm import Objective, build_objective
from bd3lm.errors import UserError, not_one_of
from bd3lm.evaluation.plots import CURVES, image, run_plot
from bd3lm.evaluation.runs import INCIDENTAL, FollowUp
from bd3lm.evaluation.tasks.accuracy import Accuracy
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.instantiate import read_optimizer, read_training, take_optimizer_for
from bd3lm.jobs.job import Job
from bd3lm.jobs.resume import keep_defaults_of_run
from bd3lm.jobs.run_folder import archive
from bd3lm.memory import memory_limit, require
from bd3lm.modes import mixing
from bd3lm.modes.base import Mode, naming_held_out_data, pack, packed, seen_in_training
from bd3lm.modes.embed import EmbedMode
from bd3lm.modes.eval import EvalMode
from bd3lm.modes.sample import SampleMode, read_sampling
from bd3lm.modes.task_accuracy import TaskAccuracy
from bd3lm.modes.tradeoff import TradeoffMode
from bd3lm.settings import BelowOne, flatten
from bd3lm.storage import atomic, read_json, read_jsonl, write_metrics
from bd3lm.training.answering import Answering, AnsweringModule
from bd3lm.training.datamodule import TrainingStage
from bd3lm.training.fit import Task
from bd3lm.training.loggers import Loggers
from bd3lm.training.schedule import BlockSizeSchedule

log = logging.getLogger(__name__)

_FOLLOW_UPS: dict[str, type[EvalMode | SampleMode | EmbedMode]] = {
    "eval": EvalMode,
    "sample": SampleMode,
    "embed": EmbedMode,
}
_FOLLOW_UPS["tradeoff"] = TradeoffMode


class TrainMode(Mode):
    learns, main_metric = True, "val_nelbo"
    data: DataSettings
    task_accuracy: TaskAccuracy | None = None
    schedule: BlockSizeSchedule = BlockSizeSchedule()
    mixture: Mixture | None = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.started = read_metadata(job.folder / "checkpoints")
        keep_defaults_of_run(job, self.started)
        self.read_data(job)
        self.training = read_training(job, self.device, self.dtype)
        noise = job.value("noise.name", str)
        if noise == "auto" and self.started:  # It may have stood for another when the run began.
            noise = self.started["model_config"]["noise"]
        self.noise = noise, job.options("noise")
        self.prompt_dropout = job.value("training.prompt_dropout", BelowOne)
        self.read_own_settings(job)
        then = job.value("then", FollowUp | list[FollowUp] | None) or []
        names = [then] if isinstance(then, str) else then
        self.follow_ups = {name: _FOLLOW_UPS[name](job) for name in names}
        if {"sample", "tradeoff"}.isdisjoint(names):
            # A mistake in sampling.* is refused all the same, without counting as use.
            read_sampling(copy.deepcopy(replace(job, callbacks=())))

    def read_own_settings(self, job: Job) -> None:
        """Read the settings of `mode=train` that `mode=rl` and a drafter do not share."""
        self.task_accuracy = TaskAccuracy.read(job, self.device, self.dtype)
        self.schedule = job.read(BlockSizeSchedule)

    @staticmethod
    def refuse(job: Job, what: str, *keys: str) -> None:
        if given := [key for key in keys if job.value(key, object) is not None]:
            raise UserError(f"{what} does not take {given[0]}.")

    def check_monitor(self, *figures: str) -> None:
        choices = ["auto", *figures, *(f"{each}_{name}" for each in figures for name in self.data.named_sets)]
        if (monitor := self.training.settings.monitor) not in choices:
            advice = "" if "val_reward" in figures else " val_reward needs eval.reward."
            raise not_one_of("checkpointing.monitor", monitor, choices, advice)

    def adapt(self, job: Job, initial: InitialModel) -> None:
        if initial.saved and not self.started and "model.name" not in job.explicit_keys:
            take_optimizer_for(job, initial.config)
            self.training = replace(self.training, optim=read_optimizer(job))

    def check(self, initial: InitialModel) -> dict[str, str]:
        config = with_noise(initial.config, *self.noise, has_prompts=self.data.prompt_field is not None)
        streams = 0
        for each in (config, *self.schedule.configs(config).values()):
            has_second_stream = each.has_noise and build_noise(each).has_second_stream()
            initial.check_attention(
                "training", "blocks" if has_second_stream else each.pattern, self.device, self.dtype
            )
            streams = max(streams, len(each.streams) + has_second_stream)
        figures = [self.main_metric, *(["val_ar_nll"] if config.clean_causal else [])]
        self.check_monitor(*figures, *(["val_reward"] if self.task_accuracy else []))
        self.training.lora.check(config)
        if self.prompt_dropout and config.base_is_frozen:
            raise UserError(
                "A drafter learns from a model that stays as it is: unset training.prompt_dropout."
            )
        self._require_memory(initial, streams)
        unused = {} if config.has_noise else {"noise": "this model has no masks"}
        unused |= build_objective(config).unused()
        if self.task_accuracy:
            unused |= self.task_accuracy.check(replace(initial, config=config), self.follow_ups)
        for mode in self.follow_ups.values():
            unused |= mode.check(replace(initial, config=config))
        return unused

    def _require_memory(self, initial: InitialModel, streams: int) -> None:
        training, config = self.training, initial.config
        step = training.loader.rows_per_step()
        mine, layer = step // ranks.world_size(), 1 if training.settings.activation_checkpointing else 8
        copies = 1 if training.trainer.strategy == "fsdp" else 3  # With the gradients and the EMA.
        floats = streams * (8 + config.n_blocks * layer)
        self.require_memory(initial, floats, min(training.loader.batch_size, mine), copies)
        require(mine * config.length * 16, memory_limit(), f"The rows of loader.global_batch_size={step}")

    def run(self, initial: InitialModel, folder: Path) -> None:
        initial = self.prepared(initial)
        for mode in self.follow_ups.values():  # Prompts can be checked only now that there is a tokenizer.
            mode.check(initial)
        if ranks.rank() == 0:
            note_run(Path("outputs"), folder)
        with (logs := self.training.logs).opened():
            self.train(initial, folder)
            ranks.barrier()
            for name, mode in self.follow_ups.items():
                trained = initial.of(find(folder / "model")[0])
                mode.run(trained, folder / name)
                if ranks.rank() == 0:
                    _log_results(logs, folder / name, trained.history.step or 0)

    def prepared(self, initial: InitialModel) -> InitialModel:
        """Give the model its tokenizer."""
        if not self.started:
            return initial.with_tokenizer(self.corpus)[0]
        self.corpus.other_cache = functools.partial(migrations.earlier_token_cache, self.started["run"])
        return initial.with_tokenizer_of(self.started)

    def identity(self, initial: InitialModel) -> dict[str, Any]:
        """Return what a run started from, besides its data."""
        assert initial.tokenizer is not None
        weights = self.data.weights
        return {
            "tokenizer_hash": initial.tokenizer.fingerprint(),
            "keep_overlap": self.data.keep_overlap,
            "data_weights": weights and [round(weight / sum(weights), 12) for weight in weights],
            "cache_version": self.started.get("run", {}).get("cache_version"),
            "seed": initial.source.seed,
            "weights": initial.source.checkpoint or initial.source.name_or_path or "random",
            "start_hash": self.started["run"].get("start_hash")
            if self.started
            else _training_hash(initial.history),
        }

    def train(self, initial: InitialModel, folder: Path) -> None:
        tokenizer = initial.tokenizer
        assert tokenizer is not None
        if self.started:
            record = record_of_state(self.started, folder)
        else:
            record = initial.record_to_extend(build_objective(initial.config))
        with naming_held_out_data(initial):
            train, valid = self.corpus.splits(initial.encoder, record)
        train = mixing.without_zero_weights(train, self.data)
        record = record.with_documents(train)
        seen = seen_in_training(record, record.has_seen(valid))
        initial = initial.for_prompts() if train.has_prompts else initial
        initial = self.fitted_to_data(initial, train)
        config, rows = initial.config, packed(train, initial, show=True, weights=self.data.weights_by_name)
        unigram = token_entropy(sample_stream(train, tokenizer.eos_id))
        cut = int((train.index["length"] + 2 > config.length).sum())
        log.info(
            f"Data: {len(train):,} documents and {len(valid):,} held out; {rows.counts.sum():,} tokens in "
            f"{len(rows):,} rows ({config.packing} packing, efficiency {rows.efficiency:.1%}). "
            f"Documents longer than a row: {cut:,}. Unigram entropy: {unigram:.3f} nats."
        )
        if isinstance(rows, Mixture):
            self.mixture, earlier = rows, self.started.get("run", {}).get("global_batch_size")
            mixing.announce(rows, self.data, self.training.loader.rows_per_step(earlier))
        hashes = {"train_data_hash": self.data_hash(train), "data_hash": self.data_hash(valid)}
        task = Task(
            objective=build_objective(initial.config),
            build=initial.build_empty,
            start=lambda: self.load(initial, torch.float32),
            train=rows,
            valid=self.packed_validation(valid, initial),
            trained_on=record,
            identity=hashes | self.identity(initial),
            provenance=self.provenance(initial),
            schedule=self._stages(initial, train, rows),
        )
        if self.task_accuracy:
            # One seed for every run: validations then differ by their weights, not by their draws.
            task = self._answering(task, *self.task_accuracy.build(initial, valid, record, seed=0), folder)
        self.fit(task)
        metrics = {"unigram_entropy": unigram, "packing_efficiency": rows.efficiency}
        self.finish(initial, folder, seen | metrics | hashes, task.objective)

    def _stages(self, initial: InitialModel, train: TokenStore, rows: PackedDataset) -> list[TrainingStage]:
        """Return those of `training.block_size_schedule`. `rows` are packed for the model's own size."""
        assert initial.tokenizer is not None
        stages, by_size = [], {initial.config.block_size: rows}
        for step, config in self.schedule.configs(initial.config).items():
            objective, size = build_objective(config), config.block_size
            if size not in by_size:
                by_size[size] = pack(objective, train, initial.tokenizer, self.data.weights_by_name)
            stages.append(TrainingStage(step, objective, by_size[size]))
        return stages

    def _answering(self, task: Task, accuracy: Accuracy, about: dict[str, Any], folder: Path) -> Task:
        """Add `eval.reward` to the validation. Where it chooses the best checkpoint, it may not change."""
        answering = Answering(
            accuracy, self.training.loader.validated(accuracy.problems), folder / "completions"
        )
        monitor = self.training.settings.monitor
        is_monitored = monitor.startswith("val_reward")
        figures = ["val_reward", *(f"val_reward_{name}" for name in accuracy.problems.parts)]
        if is_monitored and monitor not in figures:
            raise UserError(f"checkpointing.monitor={monitor} names a set that has no prompts.")
        return replace(
            task,
            module=functools.partial(AnsweringModule, answering),
            identity=task.identity | (accuracy.provenance() if is_monitored else {}),
            provenance=task.provenance | about,
        )

    def fitted_to_data(self, initial: InitialModel, train: TokenStore) -> InitialModel:
        """Note in the model's config what it is about to learn from, and choose the noise for that."""
        assert initial.tokenizer is not None
        stream = sample_stream(train, initial.tokenizer.eos_id)
        config = replace(
            initial.config,
            entropy_floors=entropy_floors(stream),
            alphabet=is_alphabet(stream, initial.tokenizer),
        )
        if self.prompt_dropout and not train.has_prompts:
            raise UserError(
                "training.prompt_dropout needs data with prompts: conversations, or data.prompt_field."
            )
        # A frozen model is asked as it was before.
        if not (config.base_is_frozen and initial.saved):
            chat, config = train.meta["chat"], replace(config, prompt_dropout=self.prompt_dropout)
            config = replace(config, chat=chat, foreign=False)
            if config.sampler and not chat:  # Our rows begin with BOS.
                config = replace(config, sampler=config.sampler | {"inject_bos": True})
        return replace(initial, config=with_noise(config, *self.noise, train.has_prompts))

    def data_hash(self, store: TokenStore) -> str:
        return store.fingerprint()

    def fit(self, task: Task) -> None:
        self.training.fit(task)

    def finish(
        self, initial: InitialModel, folder: Path, metrics: dict[str, Any], objective: Objective | None = None
    ) -> None:
        """Export the model from the last checkpoint, so that a job that was killed here can finish later."""
        if ranks.rank():
            return
        gc.collect()  # The trained model lies in Lightning's reference cycles, and the export needs its room.
        latest = latest_state(folder / "checkpoints")
        assert latest is not None
        (path, state), file = latest, folder / "metrics.json"
        exported = read_json(file) if file.exists() else {}
        if any(exported.get(key) != state["metrics"][key] for key in ("step", self.main_metric)):
            archive(folder, exported.get("step"))
        elif (folder / "model").exists():
            return
        initial, metrics = initial.of(describe_state(state, path)), state["metrics"] | metrics
        metrics |= mixing.measured(self.mixture, self.data, metrics) if self.mixture else {}
        metrics |= objective.conclude(state["global_step"]) if objective else {}
        if state["lora"]:
            write_adapter(state, folder / "adapter")
        export(state, path, folder / "model")
        kind = {"val_reward": "reward", "val_acceptance_length": "acceptance"}.get(self.main_metric, "loss")
        for each in [kind, *(["reward"] if self.task_accuracy and "val_reward" in metrics else [])]:
            with atomic(folder / f"{each}.png") as scratch:
                scratch.write_bytes(image(run_plot(folder, CURVES[each], self.data.named_sets)))
        bounds = ["val_nelbo", "val_ppl"] if nelbo_is_bound(initial.config) and kind == "loss" else []
        bounds += [f"{each}_{name}" for each in bounds for name in self.data.named_sets]
        provenance = state["run"].get("labels") or self.provenance(initial)
        record = {
            "noise": initial.config.noise,
            "upper_bounds": " ".join(bounds),
            "start_hash": initial.history.start_hash,
        }
        record["matmul"] = state["run"].get("matmul")
        write_metrics(folder, metrics | record | provenance)
        self.conclude(initial, metrics)

    def conclude(self, initial: InitialModel, metrics: dict[str, Any]) -> None:
        log.info("val_nelbo %(val_nelbo).4f, against a unigram entropy of %(unigram_entropy).4f.", metrics)
        if initial.config.base_is_frozen:
            log.info("That is the drafter's alone. mode=tradeoff shows how much faster it makes the model.")


def _training_hash(history: History) -> str | None:
    """Hash a checkpoint's training settings, apart from the seed."""
    settings = flatten(history.config) | {"step": history.step, "seed": None}
    settings |= {"checkpoint": history.start_hash} if history.start_hash else {}
    shaping = sorted((key, str(value)) for key, value in settings.items() if not key.startswith(INCIDENTAL))
    return hashlib.sha256(repr(shaping).encode()).hexdigest()[:16] if history.config else None


def _log_results(logs: Loggers, folder: Path, step: int) -> None:
    if (folder / "metrics.json").exists():
        logs.metrics(read_json(folder / "metrics.json"), step, prefix=f"{folder.name}/")
    if (folder / "samples.jsonl").exists():
        samples = read_jsonl(folder / "samples.jsonl", 16)
        logs.texts("sample/texts", [sample["prompt"] + sample["text"] for sample in samples], step)


def main(job: Job) -> None:
    from bd3lm.modes.train_drafter import DrafterMode  # It derives from `TrainMode`.

    mode = DrafterMode(job) if job.config["model"]["name"] == "drafter" else TrainMode(job)
    initial = mode.initial_model(job)
    if initial.config.target is not None and not isinstance(mode, DrafterMode):  # `checkpoint=` is a drafter.
        mode = DrafterMode(job)
    mode.start(job, initial)
