"""A server in this process, on a free port of the loopback address."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import httpx2
import openai

from bd3lm.data.tokenizer import Tokenizer
from bd3lm.model import Model
from bd3lm.models.config import ModelConfig
from bd3lm.samplers.params import SamplerSettings
from benchmarks.local_server import local_server, serve_settings
from tests.helpers import randomise


def byte_model(**changes):
    tokenizer = Tokenizer.load("bytes")
    sizes = {"hidden_size": 32, "n_blocks": 2, "n_heads": 2, "cond_dim": 8, "length": 128} | changes
    model = randomise(Model(ModelConfig(vocab_size=258, mask_id=257, **sizes), tokenizer)).eval()
    likely = [token for text in 'abcdefgh {}:,"' for token in tokenizer.encode(text)]
    model.backbone.output_layer.linear.bias.data[likely] += 7
    return model


@dataclass
class Running:
    url: str
    scheduler: Any
    key: str

    @property
    def client(self):
        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=60, http_client=http
        )

    def call(self, method, path, **options):
        return httpx2.request(method, self.url + path, timeout=60, trust_env=False, **options)

    def complete(self, **body):
        return self.call("POST", "/v1/completions", json={"model": "toy", "prompt": "a"} | body)

    def metric(self, name):
        lines = self.call("GET", "/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def wait_for(self, name, value):
        for _ in range(3000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} never became {value}.")


@contextlib.contextmanager
def running(model, sampling=None, key="none", **limits):
    sampling = SamplerSettings.from_keywords(
        {"var_length": True, "entropy_threshold": 0.0} | (sampling or {})
    )
    with local_server(model, sampling, serve_settings(**limits), "toy") as (url, scheduler):
        yield Running(url, scheduler, key)
