"""`mode=rl`: GRPO from a checkpoint, on prompts and rewards."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bd3lm.data.sources import DataSettings
from bd3lm.diffusion.compatibility import needs_time, refuse_self_conditioning
from bd3lm.diffusion.objectives.grpo import GRPO, GRPOSettings
from bd3lm.errors import UserError
from bd3lm.evaluation.tasks import prompt_splits
from bd3lm.evaluation.tasks.accuracy import Accuracy
from bd3lm.evaluation.tasks.problems import Problems, read_problems
from bd3lm.evaluation.tasks.rewards import Rewards, RewardSettings
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.models.weights import fingerprint
from bd3lm.modes.base import naming_held_out_data, seen_in_training
from bd3lm.modes.sample import read_sampling
from bd3lm.modes.train import TrainMode
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.params import SamplerSettings
from bd3lm.training.answering import Answering
from bd3lm.training.fit import RECIPE, Task
from bd3lm.training.rl.module import PromptDataset, RLModule, RLSetup

log = logging.getLogger(__name__)

# Each would make the sampler draw from another distribution than the one that is replayed.
_PLAIN: dict[str, Any] = {
    "top_k": None,
    "p_nucleus": 1.0,
    "entropy_threshold": 0.0,
    "guidance": 1.0,
    "repetition_penalty": 1.0,
    "ar_first": False,
}
_PLAIN |= dict.fromkeys(["denoiser", "regex", "json_schema", "template"])
_NOT_FOR_ROLLOUTS = "prompt", "prompts_file", "num_samples", "batch_size", "length", "replay"


class RLMode(TrainMode):
    """The checkpoint stays what it is, so its settings are taken as an evaluation takes them."""

    learns, main_metric = False, "val_reward"

    def __init__(self, job: Job) -> None:
        if job.value("checkpoint", object) is None and job.value("model.name_or_path", object) is None:
            raise UserError("mode=rl needs checkpoint= to name the model to start from.")
        super().__init__(job)
        self.grpo, self._asked = job.read(GRPOSettings), read_sampling(job)
        self._explicit_keys = job.explicit_names("sampling")
        modules = job.import_modules()
        self.rewards = Rewards(job.read(RewardSettings), modules, self.data.response_field is not None)
        if self.training.trainer.strategy == "fsdp":
            raise UserError("mode=rl samples from a whole model on each rank. Use strategy=ddp.")
        if self.training.settings.compile is True or self.training.lora.noisy_only:
            raise UserError("mode=rl takes neither training.compile=true nor model.lora.noisy_only.")
        # Each pass has its own width.
        settings = self.training.settings.model_copy(update={"compile": False})
        trainer = self.training.trainer.model_copy(update={"shown_samples": 0})
        self.training = replace(self.training, settings=settings, trainer=trainer)

    def read_data(self, job: Job) -> None:
        self.data = job.read(DataSettings)

    def read_own_settings(self, job: Job) -> None:
        self.refuse(job, "mode=rl", "data.weights", "training.block_size_schedule", "training.flops_budget")

    def _rollouts(self, initial: InitialModel) -> SamplerSettings:
        config, explicit = initial.config, self._explicit_keys
        reveal = self._asked.reveal if "reveal" in explicit else "ar" if config.is_causal else "bd3lm"
        changes = _PLAIN | {
            "reveal": reveal,
            "num_samples": 1,
            "length": None,
            "prompt": "?",
            "prompts_file": None,
        }
        sampling = self._asked.model_copy(update=changes).with_model_defaults(
            config, None, [*explicit, "reveal"]
        )
        length = sampling.max_new_tokens or min(256, config.length // 2)
        ends = True if sampling.var_length == "auto" else sampling.var_length
        return sampling.model_copy(update={"max_new_tokens": length, "var_length": ends})

    def check(self, initial: InitialModel) -> dict[str, str]:
        config, sampling = initial.config, self._rollouts(initial)
        if config.base_is_frozen:
            raise UserError("A drafter's model is frozen, so mode=rl has nothing to train.")
        if not sampling.temperature:
            raise UserError(
                "At sampling.temperature=0 a group's rollouts do not differ, so nothing is learned."
            )
        refuse_self_conditioning(config, "mode=rl")
        rule = sampling.rule_for(config, self.device)
        if config.is_causal and config.has_noise and not rule.causal:
            raise UserError("mode=rl trains a joint model's AR stream: use sampling=ar or self_speculative.")
        if not config.is_causal and (obstacle := needs_time(config)):
            raise UserError(f"mode=rl replays the order of masks, so it cannot serve {obstacle}.")
        if not (config.is_causal or rule.replays):
            raise UserError(
                f"Replaying sampling={sampling.reveal} does not give its gradient. "
                "Use bd3lm, ordered or entropy_bounded."
            )
        pattern = config.pattern if not config.has_noise else "blocks"
        initial.check_attention("training", pattern, self.device, self.dtype)
        self.training.lora.check(config)
        self.check_monitor("val_reward")
        unused = dict.fromkeys(
            ["noise", "training.prompt_dropout", "validation"], "mode=rl has no use for it"
        )
        if config.is_causal:
            unused["rl.estimator"] = "an autoregressive model's likelihood is exact"
        elif self.grpo.estimator != "trace":
            log.warning("rl.estimator=%s is a baseline, and its gradient is biased.", self.grpo.estimator)
        if not self.follow_ups.keys() & {"sample", "tradeoff"}:
            keys = [*_PLAIN, *_NOT_FOR_ROLLOUTS]
            unused |= {
                f"sampling.{key}": "rollouts draw from the model itself, on the data's prompts"
                for key in keys
            }
        for mode in self.follow_ups.values():
            unused |= mode.check(initial)
        return unused

    def prepared(self, initial: InitialModel) -> InitialModel:
        return initial

    def _greedy_accuracy(self, train: Problems, valid: Problems, sampling: SamplerSettings) -> Accuracy:
        """Validation decodes greedily. Where the order is random, it depends on the problem alone."""
        greedy = [replace(request, token_filter=TokenFilter(temperature=0.0)) for request in valid.requests]
        fixed = sampling.model_copy(update={"seed": 0, "batch_size": self.training.loader.eval_batch_size})
        return Accuracy(
            self.rewards, replace(valid, requests=greedy), fixed, train.field_names | valid.field_names
        )

    def train(self, initial: InitialModel, folder: Path) -> None:
        assert initial.tokenizer is not None
        sampling = self._rollouts(initial)
        record = initial.record_to_extend()
        # A run may have noted other data settings by which it chose its held-out prompts.
        noted = self.started.get("run", {}).get("split")
        with naming_held_out_data(initial):
            train, valid = read_problems(
                self.data, sampling, initial.config, initial.tokenizer, record, noted
            )
        record = prompt_splits.after_training(record, [each.hashes for each in train.items])
        seen = seen_in_training(record, prompt_splits.seen_by(record, [each.hashes for each in valid.items]))
        for each in train.items:
            self.rewards.check(each.response, each.where)
        accuracy = self._greedy_accuracy(train, valid, sampling)
        log.info(
            f"Data: {len(train):,} prompts and {len(valid):,} held out. "
            f"Each gets {self.grpo.group_size} rollouts of up to {sampling.max_new_tokens} tokens, "
            f"from sampling={sampling.reveal}."
        )
        start = self.load(initial, torch.float32)
        grpo = GRPO(**dict(self.grpo), temperature=sampling.temperature, config=initial.config)
        answering = Answering(accuracy, self.training.loader.validated(valid), folder / "completions")
        hashes = {"train_data_hash": train.fingerprint(), "data_hash": valid.fingerprint()}
        rewards = accuracy.provenance()
        identity = (
            hashes | rewards | self.identity(initial) | {"start_weights": fingerprint(start), "split": noted}
        )
        estimator = "exact" if initial.config.is_causal else self.grpo.estimator
        task = Task(
            objective=grpo,
            build=initial.build_empty,
            start=lambda: start,
            train=train,
            valid=valid,
            trained_on=record,
            identity=identity,
            provenance=self.provenance(initial) | {"rl_estimator": estimator} | rewards,
            dataset=PromptDataset,
            module=functools.partial(RLModule, RLSetup(grpo, sampling, train, start), answering),
            recipe=(*RECIPE, "rl.", "sampling."),
        )
        self.training.fit(task)
        self.finish(initial, folder, seen | hashes)

    def conclude(self, initial: InitialModel, metrics: dict[str, Any]) -> None:
        log.info("val_reward %(val_reward).4f, from %(val_reward_start).4f at the start.", metrics)


main = RLMode.main
