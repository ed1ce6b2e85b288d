"""`mode=train` for a drafter: the target answers the prompts, and the drafter learns from those answers."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from bd3lm.checkpoints.targets import DRAFTER
from bd3lm.data.sources import DataSettings
from bd3lm.data.token_store import TokenStore
from bd3lm.errors import UserError
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.models.weights import LazyTensors
from bd3lm.modes.base import packed
from bd3lm.modes.sample import for_prompts_of_data, read_sampling
from bd3lm.modes.train import TrainMode
from bd3lm.samplers.params import SamplerSettings
from bd3lm.settings import NonNegative
from bd3lm.training.drafter.answers import AnsweredSource, Answers
from bd3lm.training.drafter.module import DrafterModule, DrafterSetup
from bd3lm.training.fit import Task

log = logging.getLogger(__name__)

_ANSWERS_AT_ONCE, _CPU_CACHE_GB = 128, 16
_COVERED, _FEWEST_DRAFTED = 0.99, 4096  # For `model.drafter.vocab_size=auto`.


class DrafterMode(TrainMode):
    main_metric = "val_acceptance_length"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._asked, self._explicit_keys = read_sampling(job), job.explicit_names("sampling")
        size = job.value("training.target_cache_gb", NonNegative | Literal["auto"])
        self.cache_gigabytes = _CPU_CACHE_GB * (self.device.type == "cpu") if size == "auto" else size
        training = self.training
        if training.trainer.strategy == "fsdp":
            raise UserError("Each rank runs a drafter's whole target. Use strategy=ddp.")
        if training.settings.compile is True or training.lora.rank or training.lora.noisy_only:
            raise UserError("model=drafter takes neither training.compile=true nor model.lora.*.")
        self.training = replace(
            training,
            settings=training.settings.model_copy(update={"compile": False}),
            trainer=training.trainer.model_copy(update={"shown_samples": 0}),
        )

    def read_data(self, job: Job) -> None:
        self.data = job.read(DataSettings)
        if self.data.source == "pydoc":
            raise UserError("A drafter needs prompts: name them with data=files data.train=..., or data=hub.")
        # `read_items` chooses the fields. The readers only need one that a table's header must have.
        names = self.data.prompt_field or ("prompt" if self.data.response_field else None)
        first = names[0] if isinstance(names, list) else names
        self.corpus = self.data.model_copy(update={"prompt_field": names, "response_field": first}).corpus()

    def read_own_settings(self, job: Job) -> None:
        self.refuse(job, "model=drafter", "data.weights", "training.block_size_schedule")
        if self.data.named_sets:
            raise UserError("model=drafter takes one validation set. Give data.valid without names.")

    def _sampling(self, initial: InitialModel) -> SamplerSettings:
        """Return the settings with which the target answers."""
        usual = {"num_samples": 1, "batch_size": _ANSWERS_AT_ONCE}
        asked = for_prompts_of_data(self._asked, self._explicit_keys, usual)
        asked = asked.model_copy(update={"reveal": "ar", "length": None})
        return asked.with_model_defaults(initial.config, initial.tokenizer, [*self._explicit_keys, "reveal"])

    def check(self, initial: InitialModel) -> dict[str, str]:
        self._sampling(initial).rule_for(initial.config, self.device)
        initial.check_attention("training", "blocks", self.device, self.dtype)
        unused = super().check(initial) | {"validation": "a drafter's validation draws nothing"}
        if not self.follow_ups.keys() & {"sample", "tradeoff"}:
            keys = "reveal", "prompt", "prompts_file", "template", "length", "replay"
            unused |= {f"sampling.{key}": "the target answers the data's prompts" for key in keys}
        return unused

    def prepared(self, initial: InitialModel) -> InitialModel:
        assert initial.tokenizer is not None
        corpus = self.corpus
        if corpus.train is None:
            raise UserError("data.train is not set: name the prompts to train on.")
        self.answers = Answers(initial.config, initial.tokenizer, self._sampling(initial), corpus.cache_dir)
        corpus.train = train = AnsweredSource(corpus.train, self.data, self.answers)
        wanted = train.wanted()
        if corpus.valid is not None:
            corpus.valid = valid = AnsweredSource(corpus.valid, self.data, self.answers)
            wanted = valid.wanted() | wanted
        if wanted:
            self.answers.complete(wanted, lambda: self.load(initial))
        else:
            log.warning(
                "No record is a bare prompt, so the target writes none of this data. Unless it has written "
                "it before, val_acceptance_length is not what decoding gives. See data.prompt_field."
            )
        return initial

    def fitted_to_data(self, initial: InitialModel, train: TokenStore) -> InitialModel:
        """Give a new drafter the tokens that it drafts."""
        config, start = initial.config, initial.converted
        shape = config.backbone_options["drafter"]
        if start is None or shape["vocab_size"] is None:
            return initial
        ids = _commonest_tokens(train, config.mask_id, shape["vocab_size"])
        size = len(ids) if len(ids) < config.mask_id else None
        config = replace(config, backbone_options={"drafter": shape | {"vocab_size": size}})
        if size is None:
            return replace(initial, config=config)
        log.info(f"The drafter drafts the {size:,} commonest tokens (model.drafter.vocab_size).")
        weights = LazyTensors.mapped(start.read_weights()) | {f"{DRAFTER}vocabulary": torch.from_numpy(ids)}
        return replace(initial, config=config, converted=replace(start, read_weights=lambda: weights))

    def data_hash(self, store: TokenStore) -> str:
        """The store knows the target's answers by their prompts, so their settings' hash is added."""
        return f"{store.fingerprint()}-{self.answers.key[:8]}"

    def fit(self, task: Task) -> None:
        token_filter = self.answers.builder.token_filter
        setup = DrafterSetup(token_filter, self.dtype, self.corpus.cache_dir, self.cache_gigabytes)
        identity = {"answers": self.answers.key} | task.identity
        labels = task.provenance | {"temperature": token_filter.temperature}
        module = functools.partial(DrafterModule, setup)
        super().fit(replace(task, module=module, identity=identity, provenance=labels))

    def conclude(self, initial: InitialModel, metrics: dict[str, Any]) -> None:
        log.info(
            "val_acceptance_length %(val_acceptance_length).3f. mode=tradeoff shows the time it saves.",
            metrics,
        )


class PrepareDrafterMode(DrafterMode):
    """`mode=prepare` writes the answers and tokenizes them, as the training job with these settings would."""

    def run(self, initial: InitialModel, folder: Path) -> None:
        train, valid = self.corpus.splits(self.prepared(initial).encoder)
        packed(train, initial, show=True)
        log.info(f"{len(train):,} documents and {len(valid):,} held out are in {self.corpus.cache_dir}.")


def _commonest_tokens(store: TokenStore, vocab_size: int, size: int | str) -> np.ndarray:
    """Return, in rising order, the `size` ids that the answers use most. Of equals, the lower ids win."""
    counts = np.zeros(vocab_size, dtype=np.int64)
    for entry in store.turns()[0]:
        np.add.at(
            counts, store.tokens[entry["start"] + entry["prompt"] : entry["start"] + entry["length"]], 1
        )
        counts[entry["last"]] += entry["last"] >= 0
    order = np.argsort(-counts, kind="stable")
    if not isinstance(size, int):
        size = max(int(np.searchsorted(counts[order].cumsum(), _COVERED * counts.sum())) + 1, _FEWEST_DRAFTED)
        size += -size % 64
    return np.sort(order[:size])
