"""The server on a GPU, over HTTP on the loopback address."""

import contextlib
import json
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bd3lm.samplers.params import SamplerSettings
from benchmarks.gpu_check import values, warm_up
from benchmarks.gpu_check.jobs import Job
from benchmarks.local_server import local_server, serve_settings


@contextlib.contextmanager
def serving(device: torch.device) -> Iterator[Callable[..., Tensor]]:
    """Yield a function that asks for completions, and returns their tokens."""
    model = values.placed("bd3lm", "auto", device).optimize_for_decoding()
    settings = serve_settings()
    sampling = SamplerSettings.from_keywords({"batch_size": 4, "entropy_threshold": 0.0})
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {settings.api_key()}"}
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(**options: Any) -> Tensor:
        body = {"model": "check", "prompt": ["1 2", "3 " * 9], "max_tokens": 12, "seed": 0} | options
        request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
        with without_proxy.open(request) as answer:
            texts = [choice["text"] for choice in json.load(answer)["choices"]]
        return torch.tensor([model.tokenizer.encode(text) for text in texts])

    with local_server(model, sampling, settings, "check") as (url, _):
        yield complete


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
