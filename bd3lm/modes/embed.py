"""`mode=embed`: one vector for each validation document."""

import logging
from dataclasses import replace

import numpy as np

from bd3lm import ranks
from bd3lm.diffusion.objectives.base import objective_for
from bd3lm.errors import UserError, check_choice
from bd3lm.evaluation.embeddings import embed_rows, join_segments
from bd3lm.modes import inputs
from bd3lm.modes.blueprint import load_model
from bd3lm.modes.job import Job
from bd3lm.storage import atomic

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    pooling = job["embed.pooling"]
    check_choice("embed.pooling", pooling, ("mean", "first"))
    corpus = inputs.corpus(job)
    model, checkpoint = load_model(job)
    if pooling == "first" and model.config.block_size == 1:
        raise UserError(
            "embed.pooling=first would see only BOS in an autoregressive model. Use embed.pooling=mean."
        )
    if pooling == "first" and not model.config.one_block:
        log.warning(
            "embed.pooling=first sees only a segment's first block of %d tokens.", model.config.block_size
        )
    inputs.warn_of_default_data(job, checkpoint)
    if job["data.valid"] is None and job["data.train"] is not None:
        log.warning("Only the held-out share of data.train is embedded. Give the file as data.valid for all.")
    store = corpus.validation(model.tokenizer)
    rows = objective_for(replace(model.config, packing="documents")).pack(store, model.tokenizer)
    parts = inputs.over_batches(job, rows, lambda numbers: embed_rows(model, rows, numbers, pooling))
    if ranks.rank() == 0:
        vectors = join_segments(parts, len(store))
        with atomic(job.folder / "embeddings.npy") as scratch, scratch.open("wb") as file:
            np.save(file, vectors)
        log.info("Wrote %d vectors of width %d to embeddings.npy.", *vectors.shape)
