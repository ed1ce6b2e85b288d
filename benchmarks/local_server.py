"""A server in this process, on a free port of the loopback address."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from bd3lm.jobs import keys
from bd3lm.model import Model
from bd3lm.samplers.params import SamplerSettings
from bd3lm.serving.settings import ServeSettings


def serve_settings(**changes: Any) -> ServeSettings:
    defaults = {key.removeprefix("serve."): x for key, x in keys.base().items() if key.startswith("serve.")}
    return ServeSettings(**defaults | {"port": 0} | changes)


@contextlib.contextmanager
def local_server(
    model: Model, sampling: SamplerSettings, settings: ServeSettings, name: str
) -> Iterator[tuple[str, Any]]:
    """Yield its URL, and its scheduler, which runs in a thread."""
    from bd3lm.serving import server  # It needs the `serve` extra.

    with (
        server.listen(settings) as listener,
        server.serving(model, sampling, settings, name, listener) as scheduler,
    ):
        thread = threading.Thread(target=scheduler.run)
        thread.start()
        try:
            yield server.url_of(listener), scheduler
        finally:
            scheduler.stop()
            thread.join()
