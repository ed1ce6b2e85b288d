"""A request: a prompt and its `SamplingParams`, turned into token ids, a filter and stop conditions."""

import logging
import re
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor

from bd3lm.data.documents import Conversation
from bd3lm.data.encoder import Encoder
from bd3lm.data.statistics import MAX_ALPHABET
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.errors import UserError
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.samplers.constraints import Constraint, grammar_of
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.params import MAX_LENGTH, EngineSettings, SamplerSettings, SamplingParams
from bd3lm.samplers.prompts import ParsedPrompt, Prompt, parse_prompt
from bd3lm.samplers.rules.base import RULES
from bd3lm.samplers.stops import Stops, auto_entropy_threshold, stop_ids
from bd3lm.settings import checked

log = logging.getLogger(__name__)

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
GAP = re.compile(r"<gap:([1-9]\d{0,8})>")  # In a template, with its number of tokens.


@dataclass(frozen=True)
class Request:
    """All that decides one sample, except for its random numbers.

    Attributes:
        prefix: the ids of BOS and the prompt.
        template: the ids that follow them, with MASK in the gaps. It is empty without a template.
        length: the most tokens of the sample, the prefix included.
        is_turn: whether the sample is an answer in a conversation.
    """

    prompt: str
    prefix: abc.Sequence[int]
    template: abc.Sequence[int]
    length: int
    is_turn: bool
    token_filter: TokenFilter
    stops: Stops
    processors: abc.Sequence[LogitsProcessor]
    constraint: Constraint | None

    def context(self, tokens: abc.Sequence[int], end: int) -> abc.Sequence[int]:
        """Return the few tokens before `end` that decide how the next is spelt. An answer starts afresh."""
        return tokens[max(end - 4, len(self.prefix) if self.is_turn else 0) : end]


def _listed(processors: abc.Sequence[LogitsProcessor] | None) -> list[LogitsProcessor]:
    return list(checked("logits_processor", processors or [], list[Callable] | tuple[Callable, ...]))


class RequestBuilder:
    """Makes requests that share their `SamplingParams`. It resolves each `auto` for the model.

    An `encoder` that is given has already studied the chat template, which a server need not repeat.
    """

    def __init__(
        self,
        params: SamplingParams,
        config: ModelConfig,
        tokenizer: Tokenizer,
        processors: LogitsProcessor | abc.Sequence[LogitsProcessor] | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        defaults, given = build_objective(config).sampling_defaults(tokenizer), params.model_fields_set
        own = {k: value for k, value in defaults.items() if k not in given or getattr(params, k) == "auto"}
        if params.length or params.template is not None:
            own.pop("max_new_tokens", None)
        self._bos_is_chosen = "inject_bos" not in own
        self.params = params = params.model_copy(update=own)
        self.config, self.tokenizer = config, tokenizer
        self.encoder = encoder or Encoder(tokenizer, config.parse_special)
        self.processors = [processors] if callable(processors) else _listed(processors)
        if params.repetition_penalty not in ("auto", 1):
            from transformers import RepetitionPenaltyLogitsProcessor

            penalty = checked("repetition_penalty", params.repetition_penalty, PositiveFloat)
            self.processors.insert(0, RepetitionPenaltyLogitsProcessor(float(penalty)))
        # A nucleus cuts off a long tail of unlikely words. Of an alphabet it would cut off real letters.
        p_nucleus = params.p_nucleus
        if p_nucleus == "auto":
            has_few_letters = tokenizer.vocab_size <= MAX_ALPHABET and tokenizer.is_of_characters()
            p_nucleus = 1.0 if config.alphabet or has_few_letters else 0.9
        top_k = params.top_k if params.top_k and params.top_k < config.vocab_size else None
        self.token_filter = TokenFilter(params.temperature, top_k, p_nucleus, params.nucleus_rule)
        self._endings: dict[bool, tuple[set[int], Constraint | None]] = {}

    def from_prompt(self, prompt: Prompt | ParsedPrompt) -> Request:
        config, params = self.config, self.params
        content, own_template, plain = parse_prompt(prompt)
        if plain is not None and (not config.chat or self.encoder.chat.is_rendered(plain)):
            content = plain
        text, prefix, is_turn = encode_prompt(content, config, self.encoder, params.inject_bos)
        if not (prefix or self._bos_is_chosen):  # A text must start from something.
            prefix = [self.tokenizer.bos_id]
        text, template = plain or text, []
        if (gaps := own_template or params.template) is not None:
            if params.constraint_key:
                raise UserError(f"{params.constraint_key} cannot be used with a template.")
            key = f"The template {own_template[:30]!r}" if own_template else "sampling.template"
            template = parse_template(key, gaps, self.encoder, config, continues=bool(text))
        return self.from_ids(text, prefix, template, is_turn)

    def from_ids(self, text: str, prefix: list[int], template: list[int], is_turn: bool) -> Request:
        config, params = self.config, self.params
        new = len(template) or params.max_new_tokens
        length = len(prefix) + new if new else params.length or config.length
        if length <= len(prefix):
            raise UserError(
                f"sampling.length={length} is already filled by the {len(prefix)} tokens of BOS and the "
                f"prompt {text[:30]!r}. Raise it, or set sampling.max_new_tokens."
            )
        token_ids, constraint = self._ending(is_turn)
        var_length, threshold = params.var_length, params.entropy_threshold
        if var_length == "auto":
            var_length = constraint is not None or config.packing == "documents"
        if threshold == "auto":
            threshold = 0.0 if constraint else auto_entropy_threshold(config, params.entropy_window, length)
        strings = [params.stop] if isinstance(params.stop, str) else params.stop or []
        stops = Stops(
            var_length=var_length and not template,
            token_ids=token_ids,
            strings=() if template else strings,
            entropy_threshold=threshold,
            entropy_window=params.entropy_window,
            catches_loops=params.entropy_threshold == "auto",
            max_attempts=params.max_attempts,
        )
        return Request(
            text, prefix, template, length, is_turn, self.token_filter, stops, self.processors, constraint
        )

    def _ending(self, is_turn: bool) -> tuple[set[int], Constraint | None]:
        """Return the ids that end a text or a turn, and the constraint that allows them after a match."""
        if is_turn not in self._endings:
            ids, params, constraint = stop_ids(self.config, self.tokenizer), self.params, None
            ids.update(self.encoder.chat.end_of_turn if is_turn else ())
            if params.constraint_key:
                grammar = grammar_of(params.regex, params.json_schema)
                constraint = Constraint(grammar, self.tokenizer, self.config.vocab_size, ids)
            self._endings[is_turn] = ids, constraint
        return self._endings[is_turn]


def make_requests(
    settings: SamplerSettings,
    config: ModelConfig,
    tokenizer: Tokenizer,
    prompts: abc.Sequence[Prompt | ParsedPrompt],
    processors: LogitsProcessor | abc.Sequence[LogitsProcessor] | None = None,
) -> list[Request]:
    """Return a request for each prompt of a job."""
    requests = list(map(RequestBuilder(settings, config, tokenizer, processors).from_prompt, prompts))
    for request in requests:
        check_first_token(request, config, settings)
    return requests


def check_first_token(request: Request, config: ModelConfig, settings: EngineSettings) -> None:
    is_shifted = config.shifted or settings.ar_first or RULES[settings.reveal].causal
    if is_shifted and not request.prefix and [*request.template, config.mask_id][0] == config.mask_id:
        raise UserError(
            "This model predicts from the token before: give a prompt, or set sampling.inject_bos=true."
        )


def token_list(key: str, ids: Any, config: ModelConfig) -> list[int]:
    """Take ids from a list, an array or a tensor."""
    plain = ids.tolist() if hasattr(ids, "tolist") else list(ids) if isinstance(ids, tuple | range) else ids
    if not isinstance(plain, list) or any(isinstance(item, list) for item in plain):
        raise UserError(f"Each {key} must be text or one flat list of ids, not {str(plain)[:40]}.")
    return checked(key, plain, list[Annotated[int, Field(ge=0, lt=config.vocab_size)]])


def encode_prompt(
    prompt: Any, config: ModelConfig, encoder: Encoder, bos: bool
) -> tuple[str, list[int], bool]:
    """Return a prompt's text, its ids, and whether it asks for the assistant's turn."""
    tokenizer = encoder.tokenizer
    text = prompt if isinstance(prompt, str) else None
    if text is not None:
        _check_text("sampling.prompt", text)
        if encoder.chat.is_rendered(text):
            if not encoder.parse_special:
                raise UserError(
                    f"The prompt {text[:40]!r} has been through the chat template, and its markers would be "
                    "read as text. Give its messages instead, or set data.parse_special=true."
                )
            return text, encoder.parsed(text), True
        if config.chat and text:
            prompt = Conversation([{"role": "user", "content": text}], (), {})
    if isinstance(prompt, Conversation):  # Its template says how it starts.
        ids = encoder.prompt(prompt)
        return text or tokenizer.decode(ids[not tokenizer.chat_templates :]), ids, True
    if text is not None:
        (ids,) = encoder.encode([text])
    elif config.mask_id in (ids := token_list("prompt", prompt, config)):
        raise UserError("A prompt cannot hold MASK. To fill in gaps, use sampling.template.")
    return tokenizer.decode(ids) if text is None else text, ([tokenizer.bos_id] if bos else []) + ids, False


def _check_text(key: str, text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{key} holds bytes that are not UTF-8.")


def parse_template(
    key: str, template: str, encoder: Encoder, config: ModelConfig, continues: bool = False
) -> list[int]:
    """Return a template's ids, with MASK in its gaps. It either `continues` a prompt or starts a text.

    For a masked LM it ends with EOS, without which that model would take the last gap for the text's end.
    """
    _check_text(key, template)
    parts = GAP.split(template)
    texts, gaps = parts[::2], [int(size) for size in parts[1::2]]
    if not gaps or any("<gap:" in text for text in texts):
        raise UserError(f"{key} needs gaps of one token or more, written as in: The <gap:3> sat")
    if sum(gaps) > MAX_LENGTH:
        raise UserError(f"{key} asks for more than the limit of {MAX_LENGTH:,} tokens.")
    ids: list[int] = []

    def encode(text: str, continues: bool = False) -> list[int]:
        return encoder.encode([text], continues)[0]

    # Where words carry their leading space, a space before a gap is left for the gap to write.
    spaces_lead = len(encode("a the")) < len(encode("a ")) + len(encode("the", continues=True))
    for text, gap in zip(texts, gaps, strict=False):
        ids += (
            encode(text.removesuffix(" ") if spaces_lead else text, continues or bool(ids))
            + [config.mask_id] * gap
        )
    ids += encode(texts[-1], continues=True)
    eos_id = encoder.tokenizer.eos_id
    if config.one_block and BACKBONES[config.backbone].is_masked_lm(config) and ids[-1] != eos_id:
        ids.append(eos_id)
    return ids


def warn_if_gaps_miss_later_text(requests: abc.Sequence[Request], config: ModelConfig) -> None:
    """A gap sees given text only up to the end of its own block."""
    gaps = partly = wholly = 0
    for request in requests:
        is_gap = np.array(request.template) == config.mask_id
        positions = len(request.prefix) + np.arange(len(is_gap))
        given = np.r_[positions[~is_gap], -1]
        size, offset = config.block_size, config.block_offset(len(request.prefix))
        ends = ((positions[is_gap] + offset) // size + 1) * size - offset
        following = given[np.searchsorted(given[:-1], positions[is_gap])]
        gaps = gaps + len(ends)
        partly = partly + (given.max() >= ends).sum()
        wholly = wholly + (following >= ends).sum()
    if partly and config.clean_causal and not config.has_noise:
        log.warning("The AR stream writes from left to right, so a gap does not see the text after it.")
    elif partly:
        log.warning(
            f"With block_size={config.block_size}, a gap sees later text only to the end of its block: "
            f"{partly} of {gaps} gap tokens miss some of it, and {wholly} all of it. "
            "To fill in from both sides, use a larger block or algo=mdlm."
        )


def warn_of_lost_characters(requests: abc.Sequence[Request], tokenizer: Tokenizer) -> None:
    if lost := [character for each in requests for character in tokenizer.dropped(each.prompt, each.prefix)]:
        log.warning("The tokenizer drops or changes characters of the prompts, such as %r.", lost[0])
