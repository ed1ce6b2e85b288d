"""`mode=chat`: a conversation in the terminal, or one message for each line of a pipe."""

import contextlib
import io
import itertools
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.live import Live
from rich.text import Text

from bd3lm import ranks
from bd3lm.errors import UserError
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.model import Model
from bd3lm.modes.sample import SampleMode
from bd3lm.samplers.block import Block
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.outputs import to_sample
from bd3lm.samplers.requests import make_requests
from bd3lm.samplers.sequence import Sequence
from bd3lm.settings import Name
from bd3lm.storage import atomic
from bd3lm.terminal import console, on_stderr, printable, say

log = logging.getLogger(__name__)

_ANSWER_TOKENS = 512
_UNUSED = "prompt", "prompts_file", "num_samples", "batch_size", "replay", "length"


def _messages() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except (EOFError, KeyboardInterrupt):
        return
    except UnicodeDecodeError as error:
        raise UserError(f"The input is not UTF-8: {error}.") from None


def _in_progress(block: Block, model: Model) -> Text:
    """Return the answer so far, with a shaded cell for each mask that is being filled in."""
    sequence, text = block.sequences[0], Text()
    end = min(sequence.block_start + block.masked[0].nonzero()[0].max(initial=0) + 1, sequence.request.length)
    tokens = [*sequence.tokens[: sequence.block_start], *block.tokens[0].tolist()][
        len(sequence.request.prefix) : end
    ]
    for is_mask, group in itertools.groupby(tokens, block.mask_id.__eq__):
        run = list(group)
        text.append(
            " ░" * len(run) if is_mask else printable(model.tokenizer.decode(run)), ("dim" if is_mask else "")
        )
    return text


class ChatMode(SampleMode):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.system = job.value("chat.system", Name | None)

    def check(self, initial: InitialModel) -> dict[str, str]:
        if ranks.world_size() > 1:
            raise UserError("mode=chat runs on one device: set trainer.devices=1.")
        if self.sampling.template is not None or self.judge:
            raise UserError("mode=chat takes no sampling.template or eval.judge.")
        if not initial.config.chat:
            log.warning("This model was not trained on conversations, so its answers will ramble.")
        self._asked = self._asked.model_copy(update={"length": None, "num_samples": 1})
        unused = super().check(initial)
        new = self.sampling.max_new_tokens if "max_new_tokens" in self._explicit_keys else None
        new = new or (self.sampling.max_new_tokens if initial.config.one_block else None)
        changes = {"max_new_tokens": new or min(_ANSWER_TOKENS, initial.config.length), "var_length": True}
        self.sampling = self.sampling.model_copy(update=changes)
        return unused | {f"sampling.{key}": "mode=chat answers one message at a time" for key in _UNUSED}

    def run(self, initial: InitialModel, folder: Path) -> None:
        model, history = self.load(initial).optimize_for_decoding(), []
        if self.system:
            history.append({"role": "system", "content": self.system})
        self.announce_defaults(initial)
        if sys.stdin.isatty():
            say("Ctrl-C cuts an answer short, and Ctrl-D ends the conversation.", "dim")
        path = folder / "chat.jsonl"
        earlier = path.read_bytes().splitlines() if path.exists() else []
        for number, message in enumerate(_messages()):
            history.append({"role": "user", "content": message})
            answer = self._answer(model, history, initial.source.seed, number)
            with on_stderr(False):
                say(answer)
            history.append({"role": "assistant", "content": answer})
            with atomic(path) as scratch:  # A line for each conversation.
                scratch.write_bytes(b"\n".join([*earlier, json.dumps({"messages": history}).encode(), b""]))

    def _answer(self, model: Model, history: list[dict[str, str]], seed: int, number: int) -> str:
        requests = make_requests(self.sampling, model.config, model.tokenizer, [history])
        engine, sequence = Engine(model, self.sampling), Sequence(0, requests[0], seed + (number << 32))
        if len(requests[0].prefix) >= (context := engine.config.length):
            log.warning("The conversation is past model.length=%d, so its start is not seen.", context)
        engine.warn_about(requests)
        live = Live(console=console, transient=True, auto_refresh=False) if console.is_terminal else None
        try:
            with live or contextlib.nullcontext():
                for event in engine.run([sequence]):
                    if live and isinstance(event, Block):
                        live.update(_in_progress(event, model), refresh=True)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            sequence.stop_reason = sequence.stop_reason or "length"
        return to_sample(sequence, model.tokenizer).text


main = ChatMode.main
