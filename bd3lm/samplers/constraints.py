"""Samples that match a regular expression or a JSON schema, through llguidance."""

import functools
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator
from torch import Tensor

from bd3lm.data.tokenizer import Tokenizer, common_prefix_length
from bd3lm.errors import UserError, first_line

# Free whitespace would let a model write it for ever. A schema's `x-guidance` key overrides these.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_SCHEMA_DEPTH = 100
# A schema without any of these keywords allows every value.
_CONSTRAINING = {
    *("type", "properties", "required", "additionalProperties", "patternProperties", "items", "prefixItems"),
    *("enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "pattern", "format", "multipleOf"),
    *(f"{end}{what}" for end in ("min", "max") for what in ("imum", "Length", "Items", "Properties")),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
_ENVELOPES = ("response_format", "json_schema", "function", "schema", "parameters", "input_schema")


def _read_schema(value: Any) -> Any:
    too_deep = UserError(f"sampling.json_schema is nested deeper than the limit of {MAX_SCHEMA_DEPTH}.")
    try:
        if isinstance(value, str | os.PathLike):
            is_json = str(value).lstrip().startswith("{")
            value = json.loads(str(value) if is_json else Path(value).expanduser().read_bytes())
    except RecursionError:
        raise too_deep from None
    except (OSError, ValueError) as error:
        raise UserError(
            f"sampling.json_schema is neither JSON nor a JSON file: {first_line(error)}"
        ) from error
    level = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return _unwrapped(dict(value)) if isinstance(value, Mapping) else value


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema itself, which an API's request or a tool's description has under one of its keys."""
    keywords = schema.keys() & _CONSTRAINING
    if schema.get("type") in ("json_schema", "function"):
        keywords.remove("type")
    if keywords or not schema:
        return schema
    if inner := next((schema[key] for key in _ENVELOPES if isinstance(schema.get(key), dict)), None):
        return _unwrapped(inner)
    raise UserError(
        "sampling.json_schema has no keyword of JSON Schema, such as type or properties, so it would allow "
        "any value. To ask for that, write {}."
    )


Schema = Annotated[dict[str, Any], BeforeValidator(_read_schema)]


def _library() -> Any:
    try:
        import llguidance
    except ImportError:
        raise UserError(
            "Constrained output needs llguidance: install bd3lm with the `grammar` extra."
        ) from None
    return llguidance


def grammar_of(regex: str | None, schema: dict[str, Any] | None) -> str:
    kind = _library().LLMatcher
    grammar = (
        kind.grammar_from_regex(regex) if schema is None else kind.grammar_from_json_schema(schema, _LAYOUT)
    )
    failed, notes = kind.validate_grammar_with_warnings(grammar)
    if failed or notes:  # A warning says that part of a schema is not enforced.
        key = "regex" if schema is None else "json_schema"
        raise UserError(f"sampling.{key} cannot be used: {' '.join(notes[0].split())[:300]}")
    return grammar


class _Spelling:
    """Our tokenizer, as llguidance takes one. Left to itself, it would spell text with special tokens."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, tokenizer.eos_id, None
        plain = set(tokenizer.backend.get_vocab().values()) - tokenizer.special_ids - {*stop_ids}
        whole = plain  # Tokens that are spelt as they read.
        if "Byte" in str(tokenizer.backend.decoder) or not tokenizer.is_of_characters():
            pieces = _library().LLTokenizer(tokenizer.backend.to_str(), size, tokenizer.eos_id)
            whole = (
                tokenizer.backend.get_added_tokens_decoder().keys()
                - tokenizer.backend.get_vocab(False).values()
            )

        def spelt(n: int) -> bytes:
            if n not in plain:
                return f"<{n}>".encode()
            return tokenizer.spelling(n).encode() if n in whole else pieces.decode_bytes([n])

        self.tokens = list(map(spelt, range(size)))
        self.special_token_ids = [n for n in range(size) if n not in plain]

    def __call__(self, text: str) -> list[int]:
        """Tokenize text that the grammar forces. If we cannot spell it, no token is forced."""
        if not isinstance(text, str):  # llguidance tries bytes first.
            raise TypeError
        ids = self._tokenizer.encode(text, continues=True)
        return ids if b"".join(self.tokens[n] for n in ids) == text.encode() else []


@functools.lru_cache(4)
def vocabulary_of(tokenizer: Tokenizer, size: int, stop_ids: tuple[int, ...]) -> Any:
    library = _library()
    try:
        return library.LLTokenizer(
            library.TokenizerWrapper(_Spelling(tokenizer, size, stop_ids)), size, list(stop_ids)
        )
    except ValueError as error:
        raise UserError(
            f"Constrained output needs a tokenizer of bytes or characters: {first_line(error)}"
        ) from error


class Constraint:
    """Rules out each token after which the text could no longer match. A stop id may follow a whole match."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        self.tokenizer, self.stop_ids = tokenizer, set(stop_ids)
        self._vocabulary = vocabulary_of(tokenizer, size, tuple(sorted(stop_ids)))
        self._fresh = _library().LLMatcher(self._vocabulary, grammar, log_level=0)

    @functools.cached_property
    def _spaced(self) -> np.ndarray:
        return np.flatnonzero(
            [self._vocabulary.decode_bytes([n])[:1] == b" " for n in range(self._vocabulary.vocab_size)]
        )

    def processor(self, n_prefix: int, context: Sequence[int]) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a logits processor for a sample that follows `n_prefix` ids, which end in `context`."""
        return functools.partial(self._apply, self._fresh.deep_copy(), [], n_prefix, context)

    def _apply(
        self,
        matcher: Any,
        read: list[int],
        n_prefix: int,
        context: Sequence[int],
        ids: Tensor,
        scores: Tensor,
    ) -> Tensor:
        """The `matcher` has consumed the tokens `read`. Drafts may have been taken back since."""
        text = ids[0, n_prefix:].tolist()
        if not self.stop_ids.isdisjoint(text):  # The rest of the block is thrown away.
            return scores
        same = common_prefix_length(read, text)
        matcher.rollback(len(read) - same)
        matcher.consume_tokens(text[same:])
        read[:] = text
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: scores.shape[1]] > 0
        allowed[list(self.stop_ids)] &= matcher.is_accepting()
        if not text and len(spaced := self._spaced):
            # Some decoders drop the space that starts a text, which the grammar would have counted.
            allowed[spaced] &= self.tokenizer.decode_after(context, spaced[:1].tolist()).startswith(" ")
        if matcher.is_error() or not allowed.any():
            cause = first_line(ValueError(matcher.get_error() or "the tokenizer lacks what must follow"))
            raise UserError(
                f"The constraint allows no token after {self.tokenizer.decode(text)[-40:]!r}: {cause}"
            )
        return scores.masked_fill(torch.from_numpy(~allowed).to(scores.device), -torch.inf)
