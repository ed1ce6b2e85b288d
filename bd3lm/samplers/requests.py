"""What each sample starts from: BOS, a prompt, a template, and its length."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bd3lm.data.chat import encode_chat
from bd3lm.errors import UserError
from bd3lm.models.model import LanguageModel

MAX_LENGTH = 10_000_000


@dataclass(frozen=True)
class Request:
    """`prefix` is BOS and the prompt. `template` follows it, with MASK in its gaps."""

    prompt: str
    prefix: Sequence[int]
    template: Sequence[int]
    length: int


def make_request(
    model: LanguageModel,
    prompt: str,
    template: str | None,
    inject_bos: bool,
    length: int | None,
    max_new_tokens: int | None,
) -> Request:
    tokenizer = model.tokenizer
    _check_text("sampling.prompt", prompt)
    if model.config.chat and prompt:
        ids = encode_chat(tokenizer, [{"role": "user", "content": prompt}])
    else:
        ids = tokenizer.encode(prompt)
    prefix = [tokenizer.bos_id] * inject_bos + ids
    if template is not None:
        given = _parse_template(model, template)
        return Request(prompt, prefix, given, len(prefix) + len(given))
    total = len(prefix) + max_new_tokens if max_new_tokens else length or model.config.length
    if total <= len(prefix):
        raise UserError(
            f"sampling.length={total} is already filled by the {len(prefix)} tokens of BOS and the "
            f"prompt {prompt[:30]!r}. Raise it, or set sampling.max_new_tokens."
        )
    return Request(prompt, prefix, (), total)


def _check_text(key: str, text: object) -> None:
    if not isinstance(text, str):
        raise UserError(f"{key}={text} was not read as text. Put it in quotes: '{key}=\"...\"'.")
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{key} holds bytes that are not UTF-8.")


def _parse_template(model: LanguageModel, template: str) -> list[int]:
    _check_text("sampling.template", template)
    parts = re.split(r"<gap:([1-9]\d{0,8})>", template)
    texts, gaps = parts[::2], [int(size) for size in parts[1::2]]
    if not gaps or any("<gap:" in text for text in texts):
        raise UserError("sampling.template needs gaps of one token or more, written as in: The <gap:3> sat")
    if sum(gaps) > MAX_LENGTH:
        raise UserError(f"sampling.template asks for more than the limit of {MAX_LENGTH:,} tokens.")
    ids: list[int] = []
    encode = model.tokenizer.encode
    # Where words carry their leading space, a space before a gap is left for the gap to write.
    spaces_lead = len(encode("a the")) < len(encode("a ")) + len(encode("the"))
    for text, gap in zip(texts, gaps, strict=False):
        ids += encode(text.removesuffix(" ") if spaces_lead else text) + [model.config.mask_id] * gap
    return ids + encode(texts[-1])
