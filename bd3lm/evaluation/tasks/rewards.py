"""Rewards, as TRL has them: lists in, and a list of floats out. Generated text is only ever read."""

import ast
import contextlib
import copy
import functools
import hashlib
import inspect
import math
import numbers
import re
import textwrap
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from bd3lm.errors import UserError, first_line, not_one_of
from bd3lm.evaluation.tasks.numbers import last_number, target_number
from bd3lm.imports import sources_of
from bd3lm.settings import Settings


def _math_verify() -> Any:
    try:
        import math_verify
    except ImportError:
        raise UserError("The reward math needs Math-Verify: install bd3lm with the `math` extra.") from None
    return math_verify


@functools.lru_cache(4096)
def _math_target(response: str) -> list[Any]:
    """A bare answer is read as LaTeX, with or without dollar signs. A solution must mark its answer."""
    answer = response.rpartition("####")[2].strip()
    is_boxed = "\\boxed" in answer or "\\fbox" in answer
    has_prose = re.search(r"(?<![\\A-Za-z])[A-Za-z]{2,} ", re.sub(r"\\\w+\{[^{}]*\}", "", answer))
    text = answer if is_boxed else "\\boxed{" + answer.strip("$") + "}"
    parsed = [] if has_prose and not is_boxed else _math_verify().parse(text, fallback_mode="no_fallback")
    if not parsed:
        raise ValueError(
            f"the response {response[-40:]!r} is no formula, and has no \\boxed{{}} or #### answer."
        )
    return list(parsed)


def _math(completion: str, response: str) -> bool:
    library = _math_verify()
    return bool(library.verify(_math_target(response), library.parse(completion)))


# Of a completion, and of the record's response.
BUILT_IN: dict[str, Callable[[str, str], bool]] = {
    "exact_match": lambda text, answer: text.strip() == answer.strip(),
    "number": lambda text, answer: target_number(answer) == last_number(text),
    "math": _math,
    "regex": lambda text, pattern: re.fullmatch(pattern, text.strip(), re.DOTALL) is not None,
}


class RewardError(UserError):
    """The weights are sound, so the run is saved before it stops."""


class RewardSettings(Settings):
    """`regex` is the pattern of the reward of that name. Without it, each record's response is."""

    section = "rl"

    reward: str | list[str]
    reward_weights: list[float] | None = None
    regex: str | None = None

    @property
    def names(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward

    def model_post_init(self, context: Any) -> None:
        if not self.names or len({*self.names}) < len(self.names):
            raise UserError(f"{self.section}.reward needs one name, or a list of different ones.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.names):
            raise UserError(
                f"{self.section}.reward_weights needs a weight for each of the {len(self.names)} rewards."
            )

    def unused(self) -> dict[str, str]:
        return {} if "regex" in self.names else {self.key("regex"): f"{self.section}.reward has no regex"}


class EvalRewardSettings(RewardSettings):
    section = "eval"


class Rewards:
    """A name is a built-in one, or that of a function in one of the `modules` that the user has imported."""

    def __init__(self, settings: RewardSettings, modules: Sequence[ModuleType], has_responses: bool) -> None:
        self.weights, self.pattern = settings.reward_weights or [1.0] * len(settings.names), settings.regex
        self.own: dict[str, Callable[..., Any] | None] = {}
        self._code: list[bytes] = []
        self.needs_responses, key = False, settings.key("reward")
        for name in settings.names:
            owners = [module for module in modules if callable(getattr(module, name, None))]
            found = list({id(getattr(module, name)): getattr(module, name) for module in owners}.values())
            if len(found) + (name in BUILT_IN) > 1:
                raise UserError(f"{key}={name} names more than one function. Rename yours.")
            if not found and name not in BUILT_IN:
                raise not_one_of(key, name, list(BUILT_IN), " For a function of your own, add imports=[...].")
            self.needs_responses |= not (found or (name == "regex" and self.pattern is not None))
            if self.needs_responses and not has_responses:
                raise UserError(f"{key}={name} compares with data.response_field, which is not set.")
            if name == "math":
                _math_verify()
            self.own[name] = found[0] if found else None
            self._code += [text for module in owners for text in sources_of(module)]
            with contextlib.suppress(OSError, TypeError):  # That of a notebook is in no module's file.
                self._code += [textwrap.dedent(inspect.getsource(each)).encode() for each in found]

    def __str__(self) -> str:
        names = (f"regex({self.pattern})" if name == "regex" and self.pattern else name for name in self.own)
        return " + ".join(f"{weight} {name}" for weight, name in zip(self.weights, names, strict=True))

    def code_hash(self) -> str | None:
        """Hash the files that hold the user's own rewards. Comments and layout play no part."""
        digest = hashlib.sha256()
        for source in self._code:
            with contextlib.suppress(SyntaxError, ValueError):  # A lambda's lines may be no whole statement.
                source = ast.unparse(ast.parse(source)).encode()
            digest.update(source)
        return digest.hexdigest()[:16] if self._code else None

    def check(self, response: str, where: str) -> None:
        """Have the built-in rewards read a response, so that a bad one stops nothing later."""
        if self.needs_responses and not response.strip():
            raise UserError(
                f"{where}: there is no response to compare with. Name it with data.response_field."
            )
        for name in [name for name, function in self.own.items() if function is None]:
            try:
                self._scores(name, [""], [response], {})
            except RewardError as error:
                raise UserError(f"{where}: {error}") from None

    def __call__(
        self, texts: Sequence[str], responses: Sequence[str], arguments: Mapping[str, list[Any]]
    ) -> dict[str, np.ndarray]:
        """Return the weighted sum as `reward`, and each one's own values if there are several.

        Those are NaN where a reward has returned None: it does not apply there, and adds nothing.
        """
        each = {name: self._scores(name, texts, responses, arguments) for name in self.own}
        values = np.stack(list(each.values()))
        if np.isnan(values).all(0).any():
            raise RewardError(
                f"No reward applies to a completion: {' and '.join(each)} returned None for it."
            )
        total = np.array(self.weights) @ np.nan_to_num(values)
        return {"reward": total} | {f"reward_{name}": each[name] for name in each if len(each) > 1}

    def _scores(
        self, name: str, texts: Sequence[str], responses: Sequence[str], arguments: Mapping[str, list[Any]]
    ) -> np.ndarray:
        try:
            if function := self.own[name]:
                result = function(**copy.deepcopy(arguments))
                values = result.tolist() if hasattr(result, "tolist") else result
            else:
                wanted = (
                    [self.pattern] * len(texts) if name == "regex" and self.pattern is not None else responses
                )
                values = list(map(BUILT_IN[name], texts, wanted))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f" at {place.filename}, line {place.lineno}" if self.own[name] else ""
            raise RewardError(
                f"The reward {name} raised {type(error).__name__}{where}: {first_line(error)}"
            ) from error
        if not isinstance(values, list | tuple) or len(values) != len(texts):
            count = len(values) if isinstance(values, list | tuple) else f"a {type(values).__name__}, not"
            raise RewardError(f"The reward {name} returned {count} values for {len(texts)} completions.")
        for value in values:
            if value is not None and not (
                isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
            ):
                raise RewardError(
                    f"The reward {name} returned {str(value)[:40]}, which is not a finite number."
                )
        return np.array(values, dtype=np.float64)
