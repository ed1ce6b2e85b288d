"""`mode=serve`: the model behind a URL, in OpenAI's protocol."""

import contextlib
import importlib
import logging
import signal
import threading
from pathlib import Path

from bd3lm import ranks
from bd3lm.errors import UserError
from bd3lm.jobs.initial_model import InitialModel
from bd3lm.jobs.job import Job
from bd3lm.modes.sample import SampleMode, for_prompts_of_data
from bd3lm.samplers.prompts import ParsedPrompt
from bd3lm.serving.settings import ServeSettings
from bd3lm.terminal import say

log = logging.getLogger(__name__)

_UNUSED = "prompt", "prompts_file", "template", "num_samples", "replay", "length", "entropy_threshold"


class ServeMode(SampleMode):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.settings = job.read(ServeSettings)
        self.settings.api_key()
        try:
            self.server = importlib.import_module("bd3lm.serving.server")
        except ModuleNotFoundError as error:
            raise UserError(f"mode=serve needs {error.name}: install bd3lm with the `serve` extra.") from None

    def check(self, initial: InitialModel) -> dict[str, str]:
        if ranks.world_size() > 1 or self.judge:
            raise UserError("mode=serve runs in one process, and takes no eval.judge.")
        asked = for_prompts_of_data(self._asked, self._explicit_keys, {"var_length": True})
        # The entropy stop takes text back, which a stream cannot.
        fixed = {"length": None, "num_samples": asked.batch_size, "entropy_threshold": 0.0}
        self._asked, self.prompts = asked.model_copy(update=fixed), [ParsedPrompt([initial.config.pad_token])]
        unused = super().check(initial)
        return unused | {f"sampling.{key}": "mode=serve answers each request as it asks" for key in _UNUSED}

    def run(self, initial: InitialModel, folder: Path) -> None:
        with self.server.listen(self.settings) as listener, contextlib.ExitStack() as stack:
            model, name = (
                self.load(initial).optimize_for_decoding(),
                self.settings.model_name or _name_of(initial),
            )
            self.announce_defaults(initial)
            scheduler = stack.enter_context(
                self.server.serving(model, self.sampling, self.settings, name, listener)
            )
            scheduler.engine.rule.warn_about(model.config)
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, lambda *_: scheduler.stop()))
            say(f"Serving {name} at {self.server.url_of(listener)}. Ctrl-C stops it.", "bold")
            scheduler.run()


def _name_of(initial: InitialModel) -> str:
    """Return a Hub id, or the name of a run or a folder. Clients never see a path."""
    name = initial.source.checkpoint or initial.weights
    if not (path := Path(name).expanduser().resolve()).exists():
        return name
    path = path.parents[1] if path.parent.name == "checkpoints" else path
    return (path.parent if path.name in ("model", "export") else path).name


main = ServeMode.main
