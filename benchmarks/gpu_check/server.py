"""The server on a GPU, over HTTP on the loopback address."""

import contextlib
import json
import threading
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bd3lm.jobs import keys
from bd3lm.samplers.params import SamplerSettings
from bd3lm.serving.settings import ServeSettings
from benchmarks.gpu_check import values, warm_up
from benchmarks.gpu_check.jobs import Job


@contextlib.contextmanager
def serving(device: torch.device) -> Iterator[Callable[..., Tensor]]:
    """Yield a function that asks for completions, and returns their tokens."""
    from bd3lm.serving import server  # It needs the `serve` extra.

    model = values.placed("bd3lm", "auto", device).optimize_for_decoding()
    defaults = {key.removeprefix("serve."): x for key, x in keys.base().items() if key.startswith("serve.")}
    settings = ServeSettings(**defaults | {"port": 0})
    sampling = SamplerSettings.from_keywords({"batch_size": 4, "entropy_threshold": 0.0})
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {settings.api_key()}"}
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(**options: Any) -> Tensor:
        body = {"model": "check", "prompt": ["1 2", "3 " * 9], "max_tokens": 12, "seed": 0} | options
        url = f"{server.url_of(listener)}/v1/completions"
        with without_proxy.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as answer:
            texts = [choice["text"] for choice in json.load(answer)["choices"]]
        return torch.tensor([model.tokenizer.encode(text) for text in texts])

    with (
        server.listen(settings) as listener,
        server.serving(model, sampling, settings, "check", listener) as scheduler,
    ):
        thread = threading.Thread(target=scheduler.run)
        thread.start()
        try:
            yield complete
        finally:
            scheduler.stop()
            thread.join()


def check_server(job: Job) -> None:
    """In float32 it writes the CPU's greedy text. After one nucleus, no filter captures a graph."""
    with serving(values.CPU) as complete:
        wanted = complete(temperature=0)
    with serving(job.device) as complete:
        job.compare("greedy tokens", 0, lambda: complete(temperature=0), lambda: wanted)
        complete(temperature=0.7, top_p=0.9)
        with warm_up.counting(counts := Counter[str]()):
            for options in ({"temperature": 1.2, "top_p": 0.8}, {"top_k": 50}, {"top_p": 1.0}):
                complete(**options)
        job.at_most("after warm-up", counts)
