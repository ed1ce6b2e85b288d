"""`mode=prepare`: fills the token cache ahead of a job, and shows what the model will see."""

import logging

from bd3lm.data.overview import show_example, warn_of_cuts
from bd3lm.data.sources import DataSettings
from bd3lm.data.splits import NothingToHoldOut
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.jobs.initial_model import initial_model
from bd3lm.jobs.job import Job
from bd3lm.modes.base import naming_held_out_data

log = logging.getLogger(__name__)


def main(job: Job) -> None:
    if job.config["model"]["name"] == "drafter":
        from bd3lm.modes.train_drafter import PrepareDrafterMode  # It imports Lightning, which is slow.

        PrepareDrafterMode.main(job)
        return
    data = job.read(DataSettings)
    corpus = data.corpus()
    initial = initial_model(job, learns=True, has_prompts=data.prompt_field is not None)
    job.warn_of_unused({})
    initial, tokenizer = initial.with_tokenizer(corpus)
    encoder = initial.encoder
    try:
        if data.train is None and data.valid is not None:
            stores = {"Validation": corpus.validation(encoder)}
        else:
            with naming_held_out_data(initial):
                train, valid = corpus.splits(encoder, initial.trained_on)
            stores = {"Training": train, "Validation": valid}
    except NothingToHoldOut as error:
        log.warning("%s", error)
        stores = {"Training": error.store}
    first = next(iter(stores.values()))
    config = (initial.for_prompts() if first.has_prompts else initial).config
    for name, store in stores.items():
        tokens = int(store.index["length"].sum(dtype="int64"))
        log.info("%s: %s documents, %s tokens, in %s", name, f"{len(store):,}", f"{tokens:,}", store.folder)
        warn_of_cuts(store, config.length, 1 if config.one_block else config.block_size)
    show_example(
        build_objective(config).pack(first.select(slice(config.length)), tokenizer).opening(), tokenizer
    )
