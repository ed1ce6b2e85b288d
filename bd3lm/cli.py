"""The command line: Hydra's entry point, with users' mistakes shown as one line."""

import atexit
import errno
import gc
import os
import re
import shlex
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import RunMode
from omegaconf import DictConfig

from bd3lm.errors import Diverged, Interrupted, UserError
from bd3lm.jobs.compose import HYDRA_ERRORS, explain, hydra_files, job_of
from bd3lm.jobs.job import Job
from bd3lm.jobs.launch import launch
from bd3lm.jobs.run_folder import write_hydra_files
from bd3lm.jobs.sweep import SweepMetric
from bd3lm.storage import cannot_write
from bd3lm.terminal import console, printable, say


def _run(job: Job) -> float | None:
    metric = SweepMetric.of(job)
    try:
        launch(job)
    except Diverged as error:
        if not metric.searches:
            raise
        say(f"This job failed, and counts as {metric.name}={metric.worst}: {error}", "red")
        return metric.worst
    return metric.read(job)


def _job(config: DictConfig) -> float | None:
    try:
        return _run(job_of(config))
    except Interrupted as stop:
        # submitit's handler requeues the job, now that it is saved.
        if stop.number != signal.SIGINT and callable(handler := signal.getsignal(stop.number)):
            handler(stop.number, None)
        # Not an Exception, so it ends a sweep too.
        _exit(f"{stop.message} {_how_to_go_on(config)}", 128 + stop.number)
    except KeyboardInterrupt:
        _exit(f"Interrupted. {_how_to_go_on(config)}", 128 + signal.SIGINT)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        folder = Path(HydraConfig.get().runtime.output_dir)
        if folder.exists() and not any(folder.glob("*")) and "RANK" not in os.environ:
            write_hydra_files(folder, hydra_files(config))  # So that a report shows it as failed.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = cannot_write(folder, error)
        if not isinstance(error, UserError):  # A launcher would lose the traceback on its way from a worker.
            traceback.print_exc()
        if HydraConfig.get().mode != RunMode.MULTIRUN:
            _exit(f"Error: {error}")
        say(f"This job failed: {error}", "red")
        raise UserError(str(error)) from None  # The sweep goes on, and ends with the first error.


def _how_to_go_on(config: DictConfig) -> str:
    if config.get("resume") is not None:
        return "To go on, run the same command again."
    hydra = HydraConfig.get()
    key, folder = (
        ("sweep", hydra.sweep.dir) if hydra.mode == RunMode.MULTIRUN else ("run", hydra.runtime.output_dir)
    )
    path = os.path.abspath(folder)
    # Quoted for Hydra, and then for the shell.
    value = (
        path if re.fullmatch(r"[\w/.-]+", path, re.ASCII) else QuotedString(path, Quote.double).with_quotes()
    )
    return f"To go on, add this to the same command: {shlex.quote(f'hydra.{key}.dir={value}')}"


def _exit(message: str, status: int = 1) -> NoReturn:
    console.show_cursor()
    print(printable(message), file=sys.stderr)
    sys.exit(status)


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us.
    atexit.register(gc.freeze)  # Or the last collection takes seconds to walk the libraries' objects.
    try:
        hydra.main("pkg://bd3lm.configs", "config", version_base="1.3")(_job)()
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except HYDRA_ERRORS as error:
        _exit(f"Error: {explain(error, sys.argv[1:])}")
    except KeyboardInterrupt:
        _exit("Interrupted.", 128 + signal.SIGINT)
