"""Sources into token stores, through the cache, and the split between training and validation."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from filelock import FileLock

from bd3lm.data.documents import Document
from bd3lm.data.encoder import Encoder
from bd3lm.data.mixture import Sources
from bd3lm.data.overview import warn_of_losses
from bd3lm.data.record import NO_RECORD, TrainingRecord
from bd3lm.data.splits import split, without
from bd3lm.data.token_ids import require_own_ids
from bd3lm.data.token_store import TokenStore, write_store
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.data.tokenizer_training import TRAINED, of_characters, sample, train_bpe
from bd3lm.errors import UserError
from bd3lm.storage import atomic, cache_home
from bd3lm.terminal import progress_bar

log = logging.getLogger(__name__)
T = TypeVar("T")

CACHE_VERSION = 3  # Raise it when the same bytes give other tokens.


class Source(Protocol):
    def identity(self) -> object:
        """Return JSON that changes whenever the documents may have."""

    def documents(self) -> Iterator[Document]: ...


def _with_roles(document: Document) -> list[str]:
    """Return a document's texts, with the characters that the plain chat template adds."""
    roles = (
        [turn["role"].capitalize() for turn in document.conversation.messages]
        if document.conversation
        else []
    )
    return [*document.texts(), *(f"{role}:\n" for role in roles)]


class Corpus:
    """Training and validation documents. Without `valid`, a share of `train` is held out.

    With `keep_overlap`, documents of `valid` are not left out of training. With `check_ids`, data that is
    tokenized already must look like the tokenizer's own work.
    """

    def __init__(
        self,
        train: Source | None,
        valid: Source | None,
        cache_dir: str | Path | None = None,
        valid_fraction: float = 0.03,
        keep_overlap: bool = False,
        check_ids: bool = True,
    ) -> None:
        self.cache_dir = Path(cache_dir or cache_home()).expanduser().absolute()
        self.train, self.valid = train, valid
        # A resumed run may go on with another cache. This gets the folder of each version.
        self.other_cache: Callable[[Callable[[int], Path]], Any] = lambda folder_of: None
        self.valid_fraction, self.keep_overlap, self.check_ids = valid_fraction, keep_overlap, check_ids

    @property
    def _training_source(self) -> Source:
        if self.train is None:
            raise UserError("data.train is not set: name the text to train on.")
        return self.train

    def tokenizer(self, name: str, vocab_size: int) -> Tokenizer:
        """Return the tokenizer called `name`. `bpe` is trained on the start of the training documents."""
        if name not in TRAINED:
            return Tokenizer.load(name)
        source = self._training_source
        held_out_below = int(self.valid_fraction * 2**64) if self.valid is None else 0

        def documents() -> Iterator[Document]:
            for document in source.documents():
                if document.ids is not None:
                    raise UserError(
                        f"{document.ids.where} holds token ids. Set data.tokenizer to the one that made them."
                    )
                yield document

        def start(below: int) -> list[str]:
            texts = (text for each in documents() if each.hash() >= below for text in each.texts())
            return list(sample(texts))

        def train(folder: Path) -> None:
            if name == "chars":
                files = of_characters(text for each in documents() for text in _with_roles(each))
            else:  # The hash may hold out all of a few documents.
                files = train_bpe(start(held_out_below) or start(0), vocab_size)
            Tokenizer(files).save(folder)

        settings: list[object] = [vocab_size, held_out_below] if name == "bpe" else []
        return self._cached(name, source, settings, train, lambda folder: Tokenizer.load(str(folder)))

    def splits(self, encoder: Encoder, record: TrainingRecord = NO_RECORD) -> tuple[TokenStore, TokenStore]:
        """Return the training and validation stores, for a model that has trained on what `record` holds."""
        train = self._store(self._training_source, encoder)
        if self.valid is None:
            return split(train, self.valid_fraction, encoder.tokenizer, record, self.keep_overlap)
        valid = self._store(self.valid, encoder)
        keeps_overlap = self.keep_overlap or valid.folder == train.folder
        return (train if keeps_overlap else without(train, valid)), valid

    def validation(self, encoder: Encoder, record: TrainingRecord = NO_RECORD) -> TokenStore:
        return self.splits(encoder, record)[1] if self.valid is None else self._store(self.valid, encoder)

    def _store(self, source: Source, encoder: Encoder) -> TokenStore:
        parts = source.parts if isinstance(source, Sources) else {"": source}

        def build(folder: Path) -> None:
            with progress_bar() as bar:
                task = bar.add_task("Tokenizing", total=None, note="")
                write_store(
                    folder,
                    {name: part.documents() for name, part in parts.items()},
                    encoder,
                    lambda count, tokens: bar.update(task, note=f"{count:,} documents, {tokens:,} tokens"),
                )

        store = self._cached("tokens", source, encoder.identity(), build, TokenStore.open)
        if self.check_ids and store.meta.get("ids"):
            require_own_ids(map(store.__getitem__, range(len(store))), encoder.tokenizer)
        warn_of_losses(store)
        return store

    def _cached(
        self,
        kind: str,
        source: Source,
        settings: list[object],
        build: Callable[[Path], None],
        read: Callable[[Path], T],
    ) -> T:
        identity = [source.identity(), *settings]

        def folder_of(version: int) -> Path:
            key = hashlib.sha256(json.dumps([1, version, identity]).encode())
            return self.cache_dir / f"{kind}-{key.hexdigest()[:24]}"

        if kind == "tokens" and (other := self.other_cache(folder_of)) is not None:
            return other
        folder = folder_of(CACHE_VERSION)
        if folder.exists() and not os.access(self.cache_dir, os.W_OK):
            return read(folder)
        try:
            self.cache_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if folder.exists():
                    try:
                        return read(folder)
                    except UserError as error:
                        log.warning("%s Building it again.", error)
                        shutil.rmtree(folder)
                with atomic(folder) as scratch:
                    build(scratch)
                    if source.identity() != identity[0]:
                        raise UserError(
                            "The data changed while it was read. Run this again once it is complete."
                        )
                return read(folder)
        except OSError as error:
            raise UserError(f"Cannot use data.cache_dir={self.cache_dir}: {error.strerror}.") from error
