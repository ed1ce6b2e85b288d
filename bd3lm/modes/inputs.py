"""From the config to a corpus, a device and a record of where figures came from."""

import logging
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch

import bd3lm
from bd3lm import ranks
from bd3lm.data.corpus import Corpus, Source
from bd3lm.data.fields import Fields
from bd3lm.data.files import FileSource
from bd3lm.data.hub import HubSource
from bd3lm.data.packing import Rows
from bd3lm.data.pydoc import PydocSource
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError, check_choice, check_int
from bd3lm.models.config import ModelConfig
from bd3lm.models.devices import resolve_device, resolve_dtype
from bd3lm.modes.job import Job
from bd3lm.terminal import progress_bar

log = logging.getLogger(__name__)
T = TypeVar("T")


def hardware(job: Job) -> tuple[torch.device, torch.dtype]:
    device, precision = resolve_device(job["trainer.accelerator"]), job["trainer.precision"]
    exact = precision == "auto" and job.mode in ("eval", "embed")
    return device, torch.float32 if exact else resolve_dtype(precision, device)


def corpus(job: Job) -> Corpus:
    data = job["data"]
    check_choice("data.source", data["source"], ("pydoc", "files", "hub"))
    names = (None if data[key] is None else str(data[key]) for key in ("prompt_field", "response_field"))
    fields = Fields(str(data["text_field"]), *names)

    def source(key: str) -> Source | None:
        value = data[key]
        if value is None:
            return None
        if data["source"] == "pydoc":
            raise UserError(f"data.{key} is set, but data=pydoc is built in. Add data=files.")
        if data["source"] == "files":
            patterns = [str(pattern) for pattern in (value if isinstance(value, list) else [value])]
            return FileSource(f"data.{key}", patterns, fields, data["split_on"], data["encoding"])
        if data["path"] is None:
            raise UserError("data=hub needs data.path: a data set's Hub id, or a folder.")
        return HubSource(
            str(data["path"]), str(value), fields, data["subset"], data["revision"], data["cleanup"]
        )

    train, valid = source("train"), source("valid")
    if data["source"] == "pydoc":
        train = PydocSource()
    elif train is None and valid is None:
        raise UserError(f"data={data['name']} needs data.train or data.valid.")
    return Corpus(
        train, valid, None if data["cache_dir"] is None else str(data["cache_dir"]), data["valid_fraction"]
    )


def warn_of_default_data(job: Job, checkpoint: Path | None) -> None:
    if checkpoint is not None and not any(key.split(".")[0] == "data" for key in job.chosen):
        log.warning(
            "No data was named, so the held-out text is data=pydoc's, whatever the model was trained on."
        )


def over_batches(job: Job, rows: Rows, work: Callable[[Sequence[int]], T]) -> list[T]:
    """`work` on every batch of rows, shared among the ranks. Each gets all results."""
    size = job["loader.eval_batch_size"]
    check_int("loader.eval_batch_size", size)
    starts, results = range(0, len(rows), size)[ranks.share()], []
    with progress_bar(ranks.rank() == 0) as bar:
        task = bar.add_task(job.mode.capitalize(), total=len(starts), note="")
        for start in starts:
            results.append(work(range(start, min(start + size, len(rows)))))
            bar.advance(task)
    return [result for part in ranks.gather(results) for result in part]


def provenance(job: Job, config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    device, dtype = hardware(job)
    shaping = ("algo", "block_size", "length", "packing") + ("separator", "row_specials") * (
        config.packing == "wrap"
    )
    return {
        **{key: getattr(config, key) for key in shaping},
        "tokenizer_hash": tokenizer.fingerprint(),
        "seed": job["seed"],
        "device": device.type,
        "precision": str(dtype).removeprefix("torch."),
        "bd3lm_version": bd3lm.__version__,
        **{
            f"{name}_version": metadata.version(name)
            for name in ("torch", "numpy", "tokenizers", "transformers")
        },
    }
