"""Conversations through the tokenizer's chat template, to the ids that transformers gives them."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from bd3lm.data.documents import Conversation
from bd3lm.data.tokenizer import Tokenizer, common_prefix_length
from bd3lm.data.values import unpacked
from bd3lm.errors import UserError, first_line

Messages = Sequence[Mapping[str, Any]]

# For a tokenizer that brings no template.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_PROBE = "\ufdd1"  # A noncharacter, which stands in for an answer.
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}


class Turn(NamedTuple):
    """A conversation's text up to the end of an answer, and the start of it that is not the assistant's.

    `number` is the answer's place among the messages.
    """

    text: str
    prompt: str
    number: int


class Chat:
    """Unless `parse_special`, a marker inside a message is guarded, and so stays text."""

    def __init__(self, tokenizer: Tokenizer, parse_special: bool = False) -> None:
        self.tokenizer, self.parse_special = tokenizer, parse_special
        self._variables = tokenizer.special_names()
        if not tokenizer.chat_templates:
            self._variables["bos_token"] = tokenizer.spelling(tokenizer.bos_id)

    def template(self, with_tools: bool = False) -> str:
        templates = self.tokenizer.chat_templates or {"default": PLAIN_TEMPLATE}
        name = "tool_use" if with_tools and "tool_use" in templates else "default"
        if name not in templates:
            raise UserError(f"The tokenizer has the chat templates {', '.join(templates)}, and no default.")
        return templates[name]

    def standalone_template(self) -> str:
        """Return the plain template with BOS written out, since the tokenizer's files may name none."""
        return PLAIN_TEMPLATE.replace(
            "bos_token", json.dumps(self._variables["bos_token"], ensure_ascii=False)
        )

    def is_rendered(self, text: str) -> bool:
        """Return whether `text` has been through the template: it has a marker first and awaits an answer."""
        opening = self._answer_opening if self.tokenizer.chat_templates else ""
        return bool(opening and self._markers.match(text) and opening in text)

    @cached_property
    def _answer_opening(self) -> str:
        """What the template writes between a question and its answer, if that has a marker."""
        try:
            opening = self._render([_QUESTION | {"content": _PROBE}, _ANSWER], {}).split(_PROBE)[1]
        except (UserError, IndexError):
            return ""
        opening = opening.partition("<think>")[0].strip()
        return opening if self._markers.search(opening) else ""

    def _render(self, messages: Messages, options: Mapping[str, Any], **mode: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self.template("tools" in options)
        try:
            rendered, _ = render_jinja_template(
                [messages], chat_template=template, **mode, **self._variables | dict(options)
            )
            rendered[0].encode()  # Half of a surrogate pair, in a tool or a call.
        except Exception as error:  # A template may raise anything.
            raise UserError(f"the chat template refuses the conversation ({first_line(error)})") from error
        return str(rendered[0])

    def _prepared(self, conversation: Conversation) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        messages = [
            self._with_arguments(turn) if "tool_calls" in turn else turn for turn in conversation.messages
        ]
        return self._guarded(messages), self._guarded(conversation.options)

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return value if self.parse_special else self.tokenizer.guarded(value, self._markers)
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        return list(map(self._guarded, value)) if isinstance(value, list) else value

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """Some tokenizers do not call their role markers special. `<think>` belongs inside a message."""
        frame = self._ending[0]
        with contextlib.suppress(UserError):
            frame += self._render([_QUESTION], {}, add_generation_prompt=True)
        added = (token.content for token in self.tokenizer.backend.get_added_tokens_decoder().values())
        roles = [
            re.escape(name)
            for name in added
            if len(name.strip()) > 2 and name in frame and "think" not in name
        ]
        return re.compile("|".join([self.tokenizer.markers.pattern, *roles]))

    @cached_property
    def _takes_json_text(self) -> bool:
        """OpenAI's format has a call's arguments as JSON text, which most templates would quote again."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": '{"a":"b"}'}}
        tools = {
            "tools": [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
        }
        try:
            return '{"a":"b"}' in self._render(
                [_QUESTION, _ANSWER | {"content": "", "tool_calls": [call]}], tools
            )
        except UserError:
            return False

    def _with_arguments(self, message: dict[str, Any]) -> dict[str, Any]:
        def parsed(call: dict[str, Any]) -> dict[str, Any]:
            return call | {
                "function": call["function"] | {"arguments": unpacked(call["function"].get("arguments", {}))}
            }

        return (
            message
            if self._takes_json_text
            else message | {"tool_calls": list(map(parsed, message["tool_calls"]))}
        )

    def prompt(self, conversation: Conversation, leave_open: bool = False) -> str:
        """Return the text that asks for the assistant's next turn, or else that leaves the last one open."""
        mode = {"add_generation_prompt": not leave_open, "continue_final_message": leave_open}
        try:
            messages, options = self._prepared(conversation)
            return self._render(messages, options, **mode)
        except UserError as error:
            raise UserError(f"Cannot write a prompt: {error}.") from error

    @cached_property
    def _ending(self) -> tuple[str, int]:
        """What the template writes after an answer, and how much of that is the assistant's to write."""
        try:
            ending = self._render([_QUESTION, _ANSWER], {}).partition(_PROBE)[2]
        except UserError:
            ending = ""
        marker = self.tokenizer.markers.search(ending)
        return ending, marker.end() if marker else len(ending.rstrip())

    @property
    def end_of_turn(self) -> list[int]:
        """The special token that ends an answer, if there is one."""
        return [
            token
            for token in self.tokenizer.parse([self._ending[0]])[0]
            if token in self.tokenizer.special_ids
        ][:1]

    def turns(self, conversation: Conversation, notes: Counter[str]) -> Iterator[Turn]:
        """Each answer is rendered as the last turn, since templates may rewrite the earlier ones."""
        messages, options = self._prepared(conversation)
        for number in conversation.learned:
            try:
                turn = self._turn(messages[:number], messages[number], options)
            except UserError as error:
                notes[f"answers were skipped, as {error}"[:200]] += 1
                continue
            notes.update(_missing(turn, messages[: number + 1], options))
            if _is_shown(turn, messages[number]):
                yield turn

    def _turn(self, before: Messages, answer: dict[str, Any], options: dict[str, Any]) -> Turn:
        text, (ending, own) = self._render([*before, answer], options), self._ending
        text = text[: len(text) - len(ending) + own] if text.endswith(ending) else text.rstrip()
        prompt = self._render(before, options, add_generation_prompt=True) if before else _PROBE
        if not text.startswith(prompt):  # Then the answer starts where any other answer would differ.
            prompt = text[: common_prefix_length(text, self._render([*before, _ANSWER], options))]
        return Turn(text, prompt, len(before))


def _shows_calls(turn: Turn, answer: dict[str, Any]) -> bool:
    rest = turn.text[len(turn.prompt) :]
    return all(str(call["function"]["name"]) in rest for call in answer.get("tool_calls", ()))


def _is_shown(turn: Turn, answer: dict[str, Any]) -> bool:
    return _shows_calls(turn, answer) and bool(
        answer["content"].strip() or "tool_calls" in answer or _shows(turn, answer.get("reasoning_content"))
    )


def _shows(turn: Turn, text: str | None) -> bool:
    """Return whether the rendered turn holds `text`, apart from white space."""
    return (
        text is not None
        and (text.strip() in turn.text or "".join(text.split()) in "".join(turn.text.split()))
        and bool(text)
    )


def _missing(turn: Turn, messages: Messages, options: Mapping[str, Any]) -> Iterator[str]:
    """Yield what the template has left out."""
    answer = dict(messages[-1])
    if not _shows_calls(turn, answer):
        yield "tool calls were skipped, as the chat template does not write them"
    elif not _is_shown(turn, answer):
        yield "answers were skipped, as they are empty"
    else:
        system = messages[0]["content"] if messages[0]["role"] == "system" else ""
        tool = next((tool.get("function", tool).get("name") for tool in options.get("tools", ())), None)
        expected = {
            "part of their text, such as inline reasoning": answer["content"],
            "their reasoning": answer.get("reasoning_content"),
            "their system prompt": system,
            "their tools": tool and str(tool),
        }
        for what, text in expected.items():
            if text and not _shows(turn, text):
                yield f"answers lack {what}, which the chat template does not write"
        if (quoted := f'"{tool}"') in system and turn.prompt.count(quoted) > system.count(quoted):
            yield "answers see their tools twice, as the system prompt lists them too"
