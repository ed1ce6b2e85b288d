"""The target's own answers to the prompts of a drafter's data. Each is written once, and cached."""

import contextlib
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from bd3lm import ranks
from bd3lm.checkpoints.targets import target_identity
from bd3lm.data.documents import Document, Part, content_hash
from bd3lm.data.passages import prompt_hash
from bd3lm.data.sources import DataSettings
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.model import Model
from bd3lm.models.config import ModelConfig
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.outputs import Sample, to_sample
from bd3lm.samplers.params import SamplerSettings, SamplingParams
from bd3lm.samplers.partial_results import PartialResults
from bd3lm.samplers.prompts import CHAT_ONLY, ParsedPrompt
from bd3lm.samplers.requests import Request, RequestBuilder
from bd3lm.samplers.sequence import Sequence
from bd3lm.samplers.stops import stop_ids
from bd3lm.storage import cannot_write
from bd3lm.terminal import console, progress_bar
from bd3lm.training.drafter.records import answered, read_items

log = logging.getLogger(__name__)

_PLAIN_SECONDS = 60  # Between lines, where there is no terminal to draw a bar on.


class Answers:
    """An answer depends on the target, the `sampling` settings and its prompt, and on nothing else.

    So the jobs of a sweep share them, and a longer file of prompts costs only its new ones.
    """

    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, sampling: SamplerSettings, cache_dir: Path
    ) -> None:
        self.config, self.sampling = config, sampling
        self.builder = RequestBuilder(sampling, config, tokenizer)
        params = [getattr(sampling, name) for name in SamplingParams.model_fields if name != "seed"]
        identity = [*target_identity(config), tokenizer.fingerprint(), sorted(stop_ids(config, tokenizer))]
        identity += [params, sampling.guidance, sampling.denoiser, sampling.options]
        self.key = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
        self.folder = cache_dir / f"answers-{self.key}"
        self._file = PartialResults(self.folder, self.key, "answers")
        self.samples: dict[int, Sample] = {}

    def requests(self, prompt: ParsedPrompt) -> dict[int, Request]:
        """Return the prompt's request under the number of each of its `sampling.num_samples` answers."""
        request = self.builder.from_prompt(prompt)
        numbers = range(self.sampling.num_samples if self.sampling.temperature else 1)
        return {content_hash(repr([request.prefix, number]).encode()): request for number in numbers}

    def complete(self, wanted: dict[int, Request], load: Callable[[], Model]) -> None:
        """Write those of the `wanted` answers that the cache lacks. Every rank must call it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with contextlib.nullcontext() if ranks.rank() else FileLock(self.folder / "lock"):
                self.samples = ranks.gather({} if ranks.rank() else self._file.read())[0]
                missing = [number for number in wanted if number not in self.samples]
                missing.sort(key=lambda number: wanted[number].length)  # A batch pays for its longest.
                log.info(
                    f"The target has {len(missing):,} answers to write, and {len(wanted) - len(missing):,} "
                    f"from before, of up to {self.sampling.max_new_tokens} tokens at temperature "
                    f"{self.sampling.temperature:g}. They are kept in {self.folder}."
                )
                mine = [Sequence(number, wanted[number], seed=number) for number in missing[ranks.share()]]
                for part in ranks.gather(self._write(load(), mine) if mine else {}):
                    self.samples |= part
        except OSError as error:
            raise cannot_write(self.folder, error) from error

    def _write(self, model: Model, sequences: list[Sequence]) -> dict[int, Sample]:
        size = min(self.sampling.batch_size, len(sequences))
        engine = Engine(model.optimize_for_decoding(), self.sampling.model_copy(update={"batch_size": size}))
        engine.warn_about([sequence.request for sequence in sequences])
        written: dict[int, Sample] = {}
        start = shown = time.monotonic()
        with progress_bar(ranks.rank() == 0) as bar:
            task = bar.add_task("Answering", total=len(sequences), note="")
            for event in engine.run(sequences):
                if isinstance(event, Sequence) and event.stop_reason is not None:
                    written[event.index] = to_sample(event, model.tokenizer)
                    self._file.add(event.index, written[event.index])
                    bar.advance(task)
                    if not console.is_terminal and time.monotonic() > shown + _PLAIN_SECONDS:
                        shown = time.monotonic()
                        log.info(f"{len(written):,} of {len(sequences):,} answers are written.")
        tokens = sum(len(sample.token_ids) for sample in written.values())
        log.info(f"The target wrote {tokens:,} tokens in {time.monotonic() - start:,.0f} seconds.")
        return written


class AnsweredSource:
    """A source of documents in which the target has answered each bare prompt."""

    def __init__(self, source: Any, data: DataSettings, answers: Answers) -> None:
        self.source, self.data, self.answers, self.chat = source, data, answers, answers.config.chat

    def _items(self, notes: Counter[str]) -> Iterator[Document | ParsedPrompt]:
        for item in read_items(self.source, self.data, self.chat, notes):
            if isinstance(item, ParsedPrompt) and not item.content:
                yield Document(notes=["records were skipped, as their prompt is empty"])
            else:
                yield item

    def wanted(self) -> dict[int, Request]:
        notes = Counter[str]()
        prompts = (item for item in self._items(notes) if isinstance(item, ParsedPrompt))
        requests = {number: x for prompt in prompts for number, x in self.answers.requests(prompt).items()}
        for note, count in notes.items():
            if not (self.chat and note.endswith(CHAT_ONLY)):
                log.warning("%d %s.", count, note)
        return requests

    def identity(self) -> object:
        fields = [self.data.prompt_field, self.data.response_field]
        return [
            self.source.identity(),
            fields,
            self.chat,
            self.answers.key,
            self.answers.sampling.num_samples,
        ]

    def documents(self) -> Iterator[Document]:
        for item in self._items(Counter()):
            if isinstance(item, Document):
                yield item
                continue
            for number, request in self.answers.requests(item).items():
                if (sample := self.answers.samples.get(number)) is None:
                    raise UserError("The data changed while it was read. Run this again once it is complete.")
                # The ids stay as they were written. Encoding the text could give others, and a false EOS.
                document, ids = answered(item, sample.text, self.chat), [*request.prefix, *sample.token_ids]
                # It has its prompt's hash, so that all answers to a prompt are held out together.
                asked = document.conversation.messages[:-1] if document.conversation else str(document.prompt)
                size, key = len(sample.text.encode()), prompt_hash(asked)
                part = Part(ids[1:-1], len(request.prefix) - 1, size, key, ids[0], ids[-1], key)
                yield document._replace(encoded=part, shared_hash=key)
