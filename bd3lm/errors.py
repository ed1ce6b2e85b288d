"""The ways a run ends without a traceback, and the checks on what users give."""

import difflib
import math
import signal
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The command line shows the message alone, so it names the cause and the mend."""


def check_choice(key: str, value: object, choices: Iterable[str]) -> None:
    options = list(choices)
    if value not in options:
        close = difflib.get_close_matches(str(value), options, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"{key}={value} is not one of {', '.join(options)}.{hint}")


def check_int(key: str, value: object, low: int = 1, high: int | None = None) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool)
    if not (whole and isinstance(value, int) and low <= value <= (math.inf if high is None else high)):
        span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
        raise UserError(f"{key}={value} must be a whole number {span}.")


def check_number(key: str, value: object, interval: str) -> None:
    """Require a finite number in `interval`, written as in mathematics: "(0, 1]"."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    if not (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and (low < value if interval[0] == "(" else low <= value)
        and (value < high if interval[-1] == ")" else value <= high)
    ):
        raise UserError(f"{key}={value} must be a number in {interval}.")


def check_flag(key: str, value: object, auto: bool = False) -> None:
    if not isinstance(value, bool) and not (auto and value == "auto"):
        raise UserError(f"{key}={value} must be {'auto, ' if auto else ''}true or false.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


# Ctrl-C; a scheduler's stop; the warnings that Slurm scripts and submitit ask for.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Interrupted(Exception):
    """A signal ended the run."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(number, message)
        self.number, self.message = number, message
