"""Conversations as prompt and response pairs, through the tokenizer's chat template."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError, first_line

Messages = Sequence[Mapping[str, str]]

# For a tokenizer that brings no template.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_GUARD = "\ufdd0"  # A noncharacter: it parts a special token's spelling inside a message.


class Pair(NamedTuple):
    prompt: list[int]
    response: str


def encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The ids that ask for the assistant's next turn. Only the template may write special tokens."""
    from transformers.utils.chat_template_utils import render_jinja_template

    added = tokenizer.backend.get_added_tokens_decoder().items()
    specials = {token.content: index for index, token in added if token.special}
    eos = tokenizer.decode([tokenizer.eos_id])
    specials[eos] = tokenizer.eos_id
    spelling = re.compile("(" + "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) + ")")

    def guard(text: str) -> str:
        return spelling.sub(lambda match: match[0][0] + _GUARD + match[0][1:], text)

    try:
        rendered, _ = render_jinja_template(
            [[{key: guard(message[key]) for key in ("role", "content")} for message in messages]],
            chat_template=tokenizer.chat_template or PLAIN_TEMPLATE,
            add_generation_prompt=True,
            bos_token="",  # The packer and the sampler add BOS.
            eos_token=eos,
        )
    except Exception as error:  # A template may raise anything.
        raise UserError(f"The chat template refuses a conversation: {first_line(error)}") from error
    ids: list[int] = []
    for part in spelling.split(rendered[0]):
        ids += [specials[part]] if part in specials else tokenizer.encode(part.replace(_GUARD, ""))
    return ids[1:] if ids[:1] == [tokenizer.bos_id] else ids


def chat_pairs(tokenizer: Tokenizer, messages: Messages) -> Iterator[Pair]:
    """One pair for each assistant turn, with the conversation up to it as the prompt."""
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            yield Pair(encode_chat(tokenizer, messages[:turn]) if turn else [], message["content"])
