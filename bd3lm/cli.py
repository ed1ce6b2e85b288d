"""The command line: Hydra's entry point, with users' mistakes shown as one line."""

import os
import re
import signal
import sys
from datetime import datetime
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bd3lm.errors import Interrupted, UserError, first_line
from bd3lm.modes.job import Job, no_such_setting
from bd3lm.modes.launch import launch
from bd3lm.terminal import console, printable, say


def _run_name(mode: object) -> str:
    """A requeued Slurm job keeps its id, and so finds its own checkpoint."""
    now, word = datetime.now(), re.sub(r"\W", "", str(mode))[:20]
    if (job := os.environ.get("SLURM_JOB_ID")) and mode == "train":
        return f"slurm-{job}"
    return f"{now:%Y-%m-%d/%H-%M-%S}-{word}-{os.getpid()}"


# On import, because a launcher's workers import this module and never call `main`.
OmegaConf.register_new_resolver("run_name", _run_name, replace=True, use_cache=True)


def _job(config: DictConfig) -> None:
    try:
        launch(Job.from_hydra(config))
    except UserError as error:
        if HydraConfig.get().mode != RunMode.MULTIRUN:
            _exit(f"Error: {error}")
        # The sweep goes on, and ends with the first error.
        say(f"This job failed: {error}", "red")
        raise
    except Interrupted as stop:
        _exit(stop.message, 128 + stop.number)  # Not an Exception, so it ends a sweep too.


def _exit(message: str, status: int = 1) -> NoReturn:
    console.show_cursor()
    print(printable(message), file=sys.stderr)
    sys.exit(status)


def _explain(error: Exception) -> str:
    text = str(error).strip() or str(error.__cause__)
    if missing := re.search(r"Could not find '(.*)/([^/]*)'\s+Available options in '.*':((?:\n\t.*)+)", text):
        return f"{missing[1]}={missing[2]} is not one of {', '.join(missing[3].split())}."
    if unknown := re.search(r"Could not override '([^']*)'", text):
        return str(no_such_setting(unknown[1]))
    if type(error).__name__ == "OverrideParseException" or "Ambiguous value" in text:
        where = getattr(error, "override", None) or first_line(error)
        advice = "Put text in quotes, as in 'key=\"a, b\"'. To sweep over values, add -m."
        return f"Cannot read the argument {where}\n{advice}"
    return " ".join(text.splitlines()[:2])


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us.
    try:
        hydra.main("pkg://bd3lm.configs", "config", version_base="1.3")(_job)()
    except UserError as error:
        _exit(f"Error: {error}")
    except (HydraException, OmegaConfBaseException) as error:
        _exit(f"Error: {_explain(error)}")
    except ValueError as error:
        if "Config group override" not in str(error):
            raise
        _exit(f"Error: {first_line(error)}")
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        _exit(f"Error: {error}")
    except KeyboardInterrupt:
        _exit("Interrupted.", 128 + signal.SIGINT)
