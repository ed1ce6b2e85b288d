"""The prompts of a task, each with the record that its rewards read."""

import contextlib
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from bd3lm.data import conversations, values
from bd3lm.data.fields import Fields
from bd3lm.data.record import TrainingRecord
from bd3lm.data.sources import DataSettings
from bd3lm.data.token_store import TokenStore
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.evaluation.tasks import prompt_splits
from bd3lm.evaluation.tasks.prompt_splits import Hashes
from bd3lm.models.config import ModelConfig
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.prompts import ParsedPrompt, parse_prompt
from bd3lm.samplers.requests import Request, make_requests, warn_of_lost_characters

log = logging.getLogger(__name__)


class Problem(NamedTuple):
    """`prompt` is text or a list of messages, as the record has it. `asked` is what the model is given."""

    prompt: Any
    response: str
    record: Mapping[str, Any]
    where: str
    hashes: Hashes
    asked: ParsedPrompt | None = None


@dataclass(frozen=True)
class Problems:
    """There is a request for each item. `parts` has the items of each named validation set."""

    items: Sequence[Problem]
    requests: Sequence[Request]
    parts: Mapping[str, range]

    def __len__(self) -> int:
        return len(self.items)

    @functools.cached_property
    def field_names(self) -> dict[str, None]:
        """Those of any record, in order."""
        return dict.fromkeys(name for each in self.items for name in each.record)

    def fingerprint(self) -> str:
        return hashlib.sha256(repr([each[:3] for each in self.items]).encode()).hexdigest()[:16]


def _problem(where: str, record: Any, data: DataSettings) -> Problem:
    if not isinstance(record, Mapping):
        raise UserError(f"{where}: expected an object with fields, not {values.kind_of(record)}.")
    field = data.response_field
    fields = Fields(prompt=data.prompt_field or "prompt", response=field or "")
    names = fields.prompt_names(record)
    parts = [values.get(record, name, where) for name in names]
    answer = values.get(record, field, where) if field else ""
    if turns := conversations.turns_of(answer):
        said = conversations.conversation(turns, {}, where).conversation
        answer = said.messages[-1]["content"] if said else ""
    elif type(answer) in (int, float, Decimal):  # A table makes 3.0 of 3, and NaN of a missing value.
        answer = "" if answer != answer else str(answer).removesuffix(".0")
    response = values.text(answer, where, str(field))
    prompt: Any = conversations.turns_of(parts[0]) if len(parts) == 1 else None
    prompt = prompt or "\n\n".join(filter(None, map(values.text, parts, [where] * len(parts), names)))
    return Problem(prompt, response, record, where, Hashes.of(prompt, record, data, where))


def _problem_of_example(where: str, record: Any, data: DataSettings) -> Problem | None:
    """Unless fields are named, split a record as supervised training does. Plain text gives None."""
    document = None
    if data.response_field is None and isinstance(record, Mapping):
        with contextlib.suppress(UserError):
            document = Fields(data.text_field or "text", shapes_first=data.text_field is None).known(
                record, where
            )
    prompt: Any
    if document and document.prompt:
        prompt, response, asked = document.prompt, document.text, ParsedPrompt(document.prompt)
    elif document and (said := document.conversation) and said.learned:
        prompt, response = list(said.messages[: said.learned[-1]]), said.messages[said.learned[-1]]["content"]
        asked = ParsedPrompt(said._replace(messages=prompt, learned=()))
    elif isinstance(record, str) or (document and "prompt" not in values.present(record)):
        return None
    else:
        return _problem(where, record, data)
    return Problem(prompt, response, record, where, Hashes.of(prompt, record, data, where), asked)


def _whole(found: Iterable[Problem], data: DataSettings) -> list[Problem]:
    found = list(found)
    whole = [each for each in found if each.prompt and (each.response.strip() or not data.response_field)]
    if skipped := len(found) - len(whole):
        log.warning("%d records were skipped, as they have no prompt or no response.", skipped)
    return whole


def _asked(problem: Problem) -> ParsedPrompt:
    if problem.asked is not None:
        return problem.asked
    own = {
        key: value
        for key, value in values.present(problem.record).items()
        if key in (*conversations.SYSTEM, "tools", "functions", "chat_template_kwargs")
    }
    asked = parse_prompt(own | {"prompt": problem.prompt})
    if not isinstance(problem.prompt, str) and asked.content.messages[-1]["role"] == "assistant":
        raise UserError(f"{problem.where}: the prompt ends in the assistant's answer, which gives it away.")
    return asked


def _with_requests(
    sets: Mapping[str, list[Problem]],
    sampling: SamplerSettings,
    config: ModelConfig,
    tokenizer: Tokenizer,
    must_fit: bool,
) -> Problems:
    """Join the `sets`. With `must_fit`, a prompt is left out unless one row holds it and its answer."""

    def fits(request: Request) -> bool:
        offset = config.block_offset(len(request.prefix))
        return request.length + -(request.length + offset) % config.block_size <= config.length

    items, requests, parts = list[Problem](), list[Request](), {}
    for name, problems in sets.items():
        made, first = make_requests(sampling, config, tokenizer, list(map(_asked, problems))), len(items)
        for problem, request in zip(problems, made, strict=True):
            if not must_fit or fits(request):
                items.append(problem)
                requests.append(request)
        if name:
            parts[name] = range(first, len(items))
    warn_of_lost_characters(requests, tokenizer)
    if len(items) < (count := sum(map(len, sets.values()))):
        log.warning(
            f"{count - len(items):,} of {count:,} prompts were skipped, as they leave no "
            f"room for sampling.max_new_tokens={sampling.max_new_tokens} in model.length={config.length}."
        )
    if empty := [name for name, own in parts.items() if not own]:
        raise UserError(f"data.valid.{empty[0]} has no prompt to answer.")
    return Problems(items, requests, parts)


def held_out_problems(
    data: DataSettings,
    sampling: SamplerSettings,
    config: ModelConfig,
    tokenizer: Tokenizer,
    held_out: TokenStore,
    record: TrainingRecord,
) -> Problems:
    """Return the problems of the validation data, whose documents are those of `held_out`.

    Where that is a share of `data.train`, a prompt is left out if the model has learned another answer to it.
    """

    def problems_of(records: Iterable[tuple[str, Any]]) -> Iterator[Problem]:
        return filter(None, (_problem_of_example(where, each, data) for where, each in records))

    train, named = data.records(skips_plain_files=True)
    sets = {name: own for name, records in named.items() if (own := _whole(problems_of(records), data))}
    if sets and (plain := [name for name in named if name not in sets]):
        log.info("eval.reward leaves out the sets that have no prompts: %s.", ", ".join(plain))
    if train is not None and not named:
        wanted = set(held_out.index["hash"].tolist())
        found = _whole((each for each in problems_of(train) if each.hashes.order in wanted), data)
        seen = prompt_splits.seen_by(record, [each.hashes for each in found]) & (not data.keep_overlap)
        if seen.any():
            log.info("eval.reward leaves out %d held-out records, whose prompts are trained on.", seen.sum())
        sets = {"": list(itertools.compress(found, ~seen))}
    if not (problems := _with_requests(sets, sampling, config, tokenizer, must_fit=False)):
        raise UserError(
            "eval.reward has no held-out prompt to answer. Name records with prompts in data.valid."
        )
    return problems


def read_problems(
    data: DataSettings,
    sampling: SamplerSettings,
    config: ModelConfig,
    tokenizer: Tokenizer,
    record: TrainingRecord,
    split_by: Mapping[str, Any] | None = None,
) -> tuple[Problems, Problems]:
    """Return the training and validation problems of `mode=rl`, for a model with that `record`.

    `split_by` has `data.*` settings that take the place of `data`'s in choosing what is held out.
    """
    records, named = data.records()
    if records is None:
        raise UserError("data.train is not set: name the prompts to train on.")
    given = _whole((_problem(*each, data) for each in records), data)
    sets = {name: _whole((_problem(*each, data) for each in own), data) for name, own in named.items()}
    held = [each for own in sets.values() for each in own]
    if not sets:
        splitting = data.model_copy(update=split_by)
        hashes = [Hashes.of(x.prompt, x.record, splitting, x.where) if split_by else x.hashes for x in given]
        sides = prompt_splits.held_out(hashes, splitting.valid_fraction, record)
        given, held = list(itertools.compress(given, ~sides)), list(itertools.compress(given, sides))
        sets = {"": held}
    elif not (data.keep_overlap or _is_same_data(given, held)):
        asked, count = {each.hashes.prompt for each in held}, len(given)
        given = [each for each in given if each.hashes.prompt not in asked]
        if left_out := count - len(given):
            log.info("Leaving %d records out of training, as data.valid has their prompts.", left_out)
    train, valid = (
        _with_requests(x, sampling, config, tokenizer, must_fit=True) for x in ({"": given}, sets)
    )
    if not (train and valid):
        raise UserError(
            f"There are {len(train)} prompts to train on and {len(valid)} to validate on. Both need some."
            + (" Set data.valid." if not held else "")
        )
    return train, valid


def _is_same_data(one: list[Problem], other: list[Problem]) -> bool:
    return [each.hashes for each in one] == [each.hashes for each in other]
