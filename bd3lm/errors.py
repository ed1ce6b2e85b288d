"""The ways a run ends without a traceback."""

import difflib
import signal
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The command line shows the message alone, so it names the cause and the mend."""


class Diverged(UserError):
    """The model's values are NaN or infinite. A search over settings counts that as its worst result."""


NOT_FINITE = (
    "The model gives NaN or infinite values. If trainer.precision is bf16, try 32. "
    "If its training diverged, take checkpoints/best.ckpt, or train with a lower optim.lr."
)


class RequestFailed(UserError):
    """One request of an engine cannot go on, and has been dropped. The others go on at the next step."""

    def __init__(self, message: str, request_id: int) -> None:
        super().__init__(message)
        self.request_id = request_id


class UnknownSetting(UserError):
    """Whoever knows all keys may add the nearest one."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}.")
        self.key = key


def not_one_of(key: str, value: object, choices: Iterable[str], advice: str = "") -> UserError:
    names = list(choices)
    close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(str(value), names, n=1))
    return UserError(f"{key}={value} is not one of {', '.join(names)}.{close}{advice}")


def first_line(error: BaseException) -> str:
    """Return a library's error, short enough to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def fast_path_failed(what: str, switch: str, error: BaseException) -> UserError:
    """Name the setting that turns off a fast path. None of them falls back by itself."""
    return UserError(f"{what} failed ({first_line(error)}). To go on without it, set {switch}.")


# Ctrl-C; a scheduler's stop; the warnings that Slurm scripts and submitit ask for.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Interrupted(Exception):
    """A signal ended the run."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(number, message)
        self.number, self.message = number, message
