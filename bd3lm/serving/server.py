"""Runs the endpoints on uvicorn in a thread of their own, beside the scheduler."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn

from bd3lm.errors import UserError
from bd3lm.model import Model
from bd3lm.samplers.params import SamplerSettings
from bd3lm.serving.app import build_app
from bd3lm.serving.groups import GroupBuilder
from bd3lm.serving.metrics import Metrics
from bd3lm.serving.scheduler import Scheduler
from bd3lm.serving.settings import ServeSettings


def listen(settings: ServeSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise UserError(
            f"Cannot listen on serve.host={settings.host} serve.port={settings.port}: {error}"
        ) from error
    # Without this, small chunks would wait for each other.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def serving(
    model: Model, sampling: SamplerSettings, settings: ServeSettings, name: str, listener: socket.socket
) -> Iterator[Scheduler]:
    """Answer on `listener` while this lasts. The caller runs the scheduler."""
    builder = GroupBuilder(model, sampling, settings, name)
    scheduler = Scheduler(model, builder.default, settings.max_queue, Metrics())
    app = build_app(builder, scheduler, settings.api_key())
    # An access log would print what strangers send.
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield scheduler
    finally:
        server.should_exit = True
        thread.join()
