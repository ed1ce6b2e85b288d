"""Decides who may call the server, before a request's body is read."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bd3lm.serving.metrics import Metrics
from bd3lm.serving.protocol import ApiError
from bd3lm.serving.settings import LOCAL_HOSTS

_OPEN = "/", "/health"  # They tell nothing of the model, and the page asks for the key.


def error_response(error: ApiError) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body(), error.status, headers)


class Guard:
    """An ASGI middleware. It also counts the responses."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self.app, self.key, self.metrics = app, key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.responses.labels(message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (self.app if refusal is None else error_response(refusal))(scope, receive, counted)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        host = headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # A page can point its own domain at this machine, and would then count as the same origin.
        if self.key is None and name not in LOCAL_HOSTS:
            return ApiError(403, "Without BD3LM_API_KEY, this server answers only as localhost or 127.0.0.1.")
        is_foreign = headers.get("origin", f"http://{host}").lower() not in (
            f"http://{host}",
            f"https://{host}",
        )
        if is_foreign or (path != "/" and headers.get("sec-fetch-site") in ("cross-site", "same-site")):
            return ApiError(403, "Pages of other origins cannot call this server.")
        if self.key is None or path in _OPEN:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(
            given.strip().encode("latin-1"), self.key.encode()
        ):
            return None
        return ApiError(
            401, "Send the server's key as `Authorization: Bearer <key>`.", code="invalid_api_key"
        )
