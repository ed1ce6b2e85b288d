"""`mode=embed`: one vector for each document that is named, or else for each held-out one."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from bd3lm import ranks
from bd3lm.data.batch import Pooling
from bd3lm.data.sources import DataSettings
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.errors import NOT_FINITE, Diverged, UserError
from bd3lm.evaluation.embeddings import embed_rows, join_segments
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.modes.base import Mode, over_batches
from bd3lm.settings import Count
from bd3lm.storage import atomic

log = logging.getLogger(__name__)


class EmbedMode(Mode):
    precise = True
    data: DataSettings

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.read_data(job)
        # A file that is named is embedded whole, and not just its held-out share.
        if job.mode == "embed" and "data.train" in job.overrides and self.data.valid is None:
            self.corpus = self.data.model_copy(update={"valid": self.data.train}).corpus()
        self.pooling = job.value("embed.pooling", Pooling)
        self.batch_size = job.value("loader.eval_batch_size", Count)

    def check(self, initial: InitialModel) -> dict[str, str]:
        if self.pooling == "first" and initial.config.clean_block == 1:
            raise UserError(
                "embed.pooling=first would see only BOS in an autoregressive model. Use embed.pooling=mean."
            )
        self.require_memory(initial, floats=4)
        return dict.fromkeys(
            ["data.packing", "data.separator", "data.row_specials"], "each document is embedded alone"
        )

    def run(self, initial: InitialModel, folder: Path) -> None:
        model, config = self.load(initial), initial.config
        if self.pooling == "first" and not config.one_block:
            log.warning(
                "embed.pooling=first sees only a segment's first block of %d tokens.", config.block_size
            )
        store = self.held_out(initial)
        store = replace(store, earlier_turns=store.earlier_turns[:0])  # A conversation is one text here.
        rows = build_objective(replace(config, packing="documents")).pack(store, model.tokenizer)
        parts = over_batches(
            "Embed", rows, self.batch_size, lambda numbers: embed_rows(model, rows, numbers, self.pooling)
        )
        if ranks.rank() == 0:
            vectors = join_segments(parts, len(store))
            if not np.isfinite(vectors).all():
                raise Diverged(NOT_FINITE)
            with atomic(folder / "embeddings.npy") as scratch, scratch.open("wb") as file:
                np.save(file, vectors)
            log.info("Wrote %d vectors of width %d to embeddings.npy.", *vectors.shape)


main = EmbedMode.main
