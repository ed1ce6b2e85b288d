"""The server's endpoints."""

import asyncio
import base64
import hashlib
import json
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bd3lm.samplers.outputs import Sample, TextUpdate
from bd3lm.serving import protocol
from bd3lm.serving.groups import GroupBuilder, RequestGroup
from bd3lm.serving.guard import Guard, error_response
from bd3lm.serving.protocol import ApiError, Body, ChatBody, CompletionBody
from bd3lm.serving.scheduler import Event, Frame, Scheduler, Ticket

_HUNG_UP = 499, "The client has hung up."


class Answer:
    """One request's place with the scheduler. It gives that up when it ends, or when the client hangs up."""

    def __init__(
        self, request: Request, body: Body, group: RequestGroup, scheduler: Scheduler, model: str
    ) -> None:
        self.body, self.group, self.scheduler = body, group, scheduler
        self.envelope = protocol.envelope(body, model)
        self.samples: dict[int, Sample] = {}
        self._queue: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self.ticket = Ticket(group, lambda event: loop.call_soon_threadsafe(self._queue.put_nowait, event))
        scheduler.add(self.ticket)
        self._watcher = asyncio.create_task(self._await_hang_up(request))

    async def _await_hang_up(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.scheduler.withdraw(self.ticket)
        self._queue.put_nowait(ApiError(*_HUNG_UP))

    async def _events(self) -> AsyncIterator[tuple[int, TextUpdate] | Frame]:
        try:
            while len(self.samples) < self.group.size:
                if isinstance(event := await self._queue.get(), ApiError):
                    raise event
                if not isinstance(event, Frame) and event[1].sample:
                    self.samples[event[0]] = event[1].sample
                yield event
        finally:
            self.scheduler.withdraw(self.ticket)
            self._watcher.cancel()

    def _echo(self, choice: int) -> str:
        return self.group.requests[choice // self.group.n].prompt if getattr(self.body, "echo", False) else ""

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(request.prefix) for request in self.group.requests)
        return protocol.usage(prompt, sum(len(sample.token_ids) for sample in self.samples.values()))

    async def whole(self) -> dict[str, Any]:
        async for _ in self._events():
            pass
        choices = [
            protocol.numbered(number, self.body.choice(self._echo(number) + sample.text), sample.stop_reason)
            for number, sample in sorted(self.samples.items())
        ]
        return self.envelope | {"choices": choices, "usage": self._usage()}

    async def stream(self) -> AsyncIterator[str]:
        """Yield server-sent events. An error that comes after the headers is the last of them."""
        try:
            async for chunk in self._chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body())}\n\n"

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
        options, begun = self.body.stream_options, set[int]()
        start = self.envelope | ({"usage": None} if options and options.include_usage else {})
        async for event in self._events():
            if isinstance(event, Frame):
                yield start | {"choices": [], "bd3lm": {"index": event.choice, "pieces": event.pieces}}
                continue
            number, update = event
            text = update.text if number in begun else self._echo(number) + update.text
            reason = update.sample.stop_reason if update.sample else None
            yield start | {
                "choices": [protocol.numbered(number, self.body.delta(text, number not in begun), reason)]
            }
            begun.add(number)
            if update.sample and self.group.watches:
                yield start | {"choices": [], "bd3lm": self._speed(number, update.sample)}
        if options and options.include_usage:
            yield start | {"choices": [], "usage": self._usage()}

    def _speed(self, choice: int, sample: Sample) -> dict[str, Any]:
        template = self.group.requests[choice // self.group.n].template
        tokens = list(template).count(self.scheduler.model.config.mask_id) or len(sample.token_ids)
        seconds = time.perf_counter() - self.ticket.start
        return {"index": choice, "tokens": tokens, "passes": sample.nfe, "seconds": seconds}


async def _read(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"The body may have at most {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    raw = bytearray()
    try:
        async for part in request.stream():
            raw += part
            if len(raw) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(*_HUNG_UP) from None
    return bytes(raw)


def _page() -> tuple[str, dict[str, str]]:
    """Return the page, and headers under which it can run only its own script and reach only this server."""
    html, rules = Path(__file__).with_name("page.html").read_text("utf-8"), []
    for kind, text in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        rules.append(
            f"{kind}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        )
    rules += ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    return html, {"Content-Security-Policy": "; ".join(rules)}


def build_app(builder: GroupBuilder, scheduler: Scheduler, key: str | None) -> Guard:
    app = FastAPI(openapi_url=None)  # Its pages of documentation would fetch scripts from elsewhere.
    card = {"id": builder.name, "object": "model", "created": int(time.time()), "owned_by": "bd3lm"}
    card["bd3lm"], (html, page_headers) = builder.description(), _page()

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, f"{error.detail}."))

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        return error_response(ApiError(500, "The server failed. See its log."))

    async def answer(request: Request, kind: type[Body]) -> Response:
        body = kind.parse(await _read(request, builder.limits.max_body_bytes))
        group = await run_in_threadpool(builder.build, body)  # Tokenizing and a grammar may take a while.
        reply = Answer(request, body, group, scheduler, builder.name)
        if body.stream:
            return StreamingResponse(
                reply.stream(), media_type="text/event-stream", headers={"Cache-Control": "no-store"}
            )
        return JSONResponse(await reply.whole())

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        builder.check_name(name)
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(scheduler.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(html, headers=page_headers)

    return Guard(app, key, scheduler.metrics)
