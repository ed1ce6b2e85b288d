"""The bodies of requests, answers and errors, as OpenAI's specification has them."""

import re
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bd3lm.errors import UserError

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Positive = Annotated[int, Field(ge=1)]
# Parameters that we cannot honour, each with the values at which it changes nothing. Null always is one.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "echo": (False,),
}
_TYPE_NAME = re.compile(r"\[|\b(str|int|bool)$")
_NO_EFFECT = {"user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls", "prediction"}
_NO_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @classmethod
    def of(cls, error: UserError) -> Self:
        """Return the 400 for one of the sampler's errors, in which its keys have a request's names."""
        message = str(error).replace("sampling.json_schema", "response_format")
        return cls(
            400, re.sub(r"\bsampling(\.(?=\w)|(?==))", lambda key: "" if key[1] else "reveal", message)[:1000]
        )

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(400, "The type json_schema, and no other, needs a json_schema.", "response_format")
        return None if self.type == "text" else (self.json_schema or JsonSchema()).definition


class Body(_Strict):
    """What both endpoints take. The fields from `top_k` on are ours."""

    model_config = ConfigDict(extra="allow")
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # The `object` of a whole answer, and of a chunk.

    model: str | None = None
    max_tokens: Positive | None = None
    n: Positive | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | int | None = None
    top_k: Positive | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    reveal: str | None = None
    confidence_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    entropy_budget: Annotated[float, Field(ge=0)] | None = None
    watch: bool | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as error:
            # Where several types are allowed, each has its complaint. The one that got furthest is meant.
            problem = max(error.errors(), key=lambda each: (len(each["loc"]), "_type" not in each["type"]))
            path = [str(part)[:100] for part in problem["loc"] if not _TYPE_NAME.search(str(part))]
            message = f"{'.'.join(path) or 'The body'}: {problem['msg']}."
            raise ApiError(400, message, path[0] if path else None) from None
        given = (body.model_extra or {}) | ({} if body.logprobs is False else {"logprobs": body.logprobs})
        for name, value in given.items():
            if value is not None and name not in _NO_EFFECT and value not in _NEUTRAL.get(name, ()):
                message = f"This server cannot honour the parameter {name[:100]}. Leave it out."
                raise ApiError(400, message, name[:100], "unsupported_parameter")
        if (body.stream_options or body.watch) and not body.stream:
            raise ApiError(400, "stream_options and watch need stream=true.", "stream")
        return body

    def new_tokens(self) -> int | None:
        return self.max_tokens

    def choice(self, text: str) -> dict[str, Any]:
        """Return the part of a whole answer's choice that has its text."""
        return {"text": text}

    def delta(self, text: str, is_first: bool) -> dict[str, Any]:
        """Do the same for a chunk."""
        return {"text": text}


class CompletionBody(Body):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)] | None
    echo: bool | None = None
    template: str | None = None

    def prompts(self) -> Sequence[str | list[int]]:
        prompt: Any = self.prompt or ""
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(_Strict):
    model_config = ConfigDict(extra="allow")  # Clients send an answer back with its empty fields.

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None


class ChatBody(Body):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Positive | None = None

    def conversation(self) -> list[dict[str, Any]]:
        extras = (each for message in self.messages for each in (message.model_extra or {}).items())
        if name := next((name for name, value in extras if value), None):
            text = f"This server cannot honour a message's {name[:100]}."
            raise ApiError(400, text, "messages", "unsupported_parameter")
        return [
            each.model_dump(include={"role", "content", "name"}, exclude_none=True) for each in self.messages
        ]

    def new_tokens(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    def choice(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def delta(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}


def envelope(body: Body, model: str) -> dict[str, Any]:
    """Return the fields that an answer, or each of its chunks, starts with."""
    identity = f"{body.id_prefix}-{secrets.token_hex(12)}"
    return {
        "id": identity,
        "object": body.objects[bool(body.stream)],
        "created": int(time.time()),
        "model": model,
    }


def numbered(index: int, content: dict[str, Any], stop_reason: str | None) -> dict[str, Any]:
    reason = stop_reason if stop_reason in (None, "length") else "stop"
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def usage(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
