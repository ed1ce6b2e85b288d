"""Which model a job means: a checkpoint with the user's changes, a pretrained transformer, or a new one."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from bd3lm.checkpoints.loading import find, newest_run
from bd3lm.checkpoints.saved import Saved
from bd3lm.data.corpus import Corpus
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.objectives.base import OBJECTIVES, objective_for
from bd3lm.errors import UserError, check_flag, check_int
from bd3lm.models.config import ModelConfig
from bd3lm.models.model import LanguageModel
from bd3lm.modes.inputs import hardware
from bd3lm.modes.job import Job

log = logging.getLogger(__name__)

_SIZES = ("hidden_size", "n_blocks", "n_heads", "cond_dim")


@dataclass(frozen=True)
class Blueprint:
    """A new model has no tokenizer until `with_tokenizer`, so that settings are checked before that work."""

    job: Job
    config: ModelConfig
    tokenizer: Tokenizer | None
    saved: Saved | None = None

    def with_tokenizer(self, corpus: Corpus) -> tuple["Blueprint", Tokenizer]:
        if self.tokenizer is not None:
            return self, self.tokenizer
        tokenizer = corpus.tokenizer(str(self.job["data.tokenizer"]), self.job["data.vocab_size"])
        config = replace(self.config, vocab_size=tokenizer.vocab_size, mask_id=tokenizer.mask_id)
        return replace(
            self, config=_packed(self.job, config, tokenizer, inherit=False), tokenizer=tokenizer
        ), tokenizer

    def build(self) -> LanguageModel:
        assert self.tokenizer is not None
        backend = self.job["model.attn_backend"]
        if self.saved is not None:
            return self.saved.build(self.config, self.tokenizer, backend)
        torch.manual_seed(self.job["seed"])
        return LanguageModel(self.config, self.tokenizer, backend, _pretrained_name(self.job))


def describe(job: Job) -> Blueprint:
    check_int("block_size", job["block_size"])
    checkpoint, learns = job["checkpoint"], job.mode in ("train", "prepare")
    name = _pretrained_name(job)
    if checkpoint is None and not learns and job["model.name"] != "pretrained":
        checkpoint = newest_run(Path("outputs"))
        log.info("Using the newest run: checkpoint=%s", checkpoint)
    if checkpoint is not None:
        saved, tokenizer = find(
            str(checkpoint), str(job["data.tokenizer"]) if "data.tokenizer" in job.chosen else None
        )
        plan = Blueprint(
            job, _packed(job, _changed(job, saved), tokenizer, inherit=not learns), tokenizer, saved
        )
    elif job["model.name"] == "pretrained":
        if name is None:
            raise UserError(
                "model=pretrained needs model.name_or_path: a transformers model's Hub id or folder."
            )
        from bd3lm.models import pretrained

        transformer = pretrained.read_transformer_config(name)
        config = _new_config(job, transformer=transformer, **pretrained.sizes(transformer))
        if "model.length" not in job.chosen:
            config = replace(config, length=min(config.length, pretrained.context_length(transformer)))
        tokenizer = Saved(Path(name), config, Tokenizer.load(name), dict).resolve_tokenizer(
            job["data.tokenizer"]
        )
        _check_sizes(job, config, name)
        plan = Blueprint(job, _packed(job, config, tokenizer, inherit=False), tokenizer)
    else:
        config = _new_config(job, vocab_size=2, mask_id=1, **{key: job["model"][key] for key in _SIZES})
        plan = Blueprint(job, _packed(job, config, None, inherit=False), None)
    objective_for(plan.config)
    return plan


def load_model(job: Job) -> tuple[LanguageModel, Path | None]:
    """The model of a mode that does not train, on its device, and its checkpoint."""
    device, dtype = hardware(job)
    plan = describe(job)
    return plan.build().place(device, dtype).eval(), plan.saved.path if plan.saved else None


def _pretrained_name(job: Job) -> str | None:
    name = job["model.name_or_path"]
    if name is not None and (job["model.name"] != "pretrained" or job["checkpoint"] is not None):
        raise UserError("model.name_or_path goes with model=pretrained, and without checkpoint=.")
    return None if name is None else str(name)


def _new_config(job: Job, **sizes: Any) -> ModelConfig:
    algo, length = job["algo.name"], job["model.length"]
    block_size = OBJECTIVES[algo].resolve_block_size(job["block_size"], length)
    if "block_size" in job.chosen and block_size != job["block_size"]:
        log.warning(
            "algo=%s has blocks of %s, so block_size=%s has no effect.", algo, block_size, job["block_size"]
        )
    timed, dropout = job["algo.time_conditioning"], job["model.dropout"]
    return ModelConfig(
        algo=algo, block_size=block_size, length=length, dropout=dropout, time_conditioning=timed, **sizes
    )


def _check_sizes(job: Job, config: ModelConfig, source: object) -> None:
    asked = {f"model.{key}": getattr(config, key) for key in _SIZES}
    asked |= {"algo.time_conditioning": config.time_conditioning, "data.vocab_size": config.vocab_size - 1}
    for key, actual in asked.items():
        by_group = key.startswith("model.") and "model" in job.chosen
        if (by_group or key in job.chosen) and job[key] not in (None, actual):
            raise UserError(f"{key}={job[key]} contradicts {source}, which has {actual}. Leave it out.")
    if "model" in job.chosen and (job["model.name"] == "pretrained") != (config.transformer is not None):
        raise UserError(
            f"model={job['model.name']} contradicts {source}, which has another backbone. Leave it out."
        )


def _changed(job: Job, saved: Saved) -> ModelConfig:
    """The checkpoint's configuration, with each setting of the user's either applied or refused."""
    config, chosen = saved.config, job.chosen
    _check_sizes(job, config, saved.path)
    length = job["model.length"] if "model.length" in chosen else config.length
    dropout = job["model.dropout"] if "model.dropout" in chosen else config.dropout
    algo_chosen, size_chosen = "algo" in chosen or "algo.name" in chosen, "block_size" in chosen
    algo = job["algo.name"] if algo_chosen else config.algo
    if size_chosen and not algo_chosen and config.one_block and job["block_size"] != length:
        algo = job["algo.name"]  # Blocks were asked of a model that has none.
    if (
        config.transformer is None
        and OBJECTIVES[algo].always_shifted != OBJECTIVES[config.algo].always_shifted
    ):
        raise UserError(f"algo={algo} contradicts {saved.path}, which was trained with algo={config.algo}.")
    asked = job["block_size"] if size_chosen or algo != config.algo else config.block_size
    block_size = OBJECTIVES[algo].resolve_block_size(asked, length)
    if size_chosen and block_size != asked:
        raise UserError(f"block_size={asked} cannot apply to {saved.path} under algo={algo}. Leave it out.")
    if (algo, block_size) != (config.algo, config.block_size):
        log.info(
            "Using algo=%s with blocks of %d; the checkpoint has %s with %d.",
            algo,
            block_size,
            config.algo,
            config.block_size,
        )
    return replace(config, algo=algo, block_size=block_size, length=length, dropout=dropout)


def _packed(job: Job, config: ModelConfig, tokenizer: Tokenizer | None, inherit: bool) -> ModelConfig:
    """With the packing that the user chose; otherwise as trained, or else the algorithm's own."""
    data = job["data"]
    check_flag("data.row_specials", data["row_specials"], auto=True)
    settings = {key: data[key] for key in ("packing", "separator", "row_specials")}
    if inherit:
        settings = {key: value for key, value in settings.items() if f"data.{key}" in job.chosen}
    if settings.get("packing") == "auto":
        settings["packing"] = "documents" if data["prompt_field"] else OBJECTIVES[config.algo].default_packing
    if settings.get("row_specials") == "auto":
        settings["row_specials"] = tokenizer is not None and tokenizer.bos_id != tokenizer.eos_id
    return replace(config, **settings)
