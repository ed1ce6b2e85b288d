"""`Engine` with requests that come and go, and each reveal rule once it has warmed up."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm import BD3LMSampler, Engine, Model, SamplingParams
from benchmarks import common
from benchmarks.gpu_check import values, warm_up
from benchmarks.gpu_check.decoding_speed import small_model
from benchmarks.gpu_check.jobs import Job

Requests = list[tuple[str, SamplingParams]]
DIFFUSION_RULES: dict[str, dict[str, Any]] = {
    "bd3lm": {},
    "ancestral": {"first_hitting": False, "num_steps": 4},
    "speculative": {"reveal": "speculative"},
    "confidence": {"reveal": "confidence"},
    "editing": {"reveal": "editing"},
    "entropy_bounded": {"reveal": "entropy_bounded"},
    "remasking": {"reveal": "remasking", "num_steps": 8},
    "ordered": {"reveal": "ordered", "order": "margin"},
    "guidance": {"guidance": 2.0},
}
CAUSAL_RULES: dict[str, dict[str, Any]] = {
    "ar": {"reveal": "ar"},
    "self_speculative, one pass": {"reveal": "self_speculative", "one_pass": True},
    "self_speculative, two passes": {"reveal": "self_speculative", "one_pass": False},
}


def random_requests(count: int, longest_prompt: int, most_tokens: int, seed: int = 0) -> Requests:
    """Each has a temperature and a nucleus of its own. Another `seed` changes all but the lengths."""
    sizes, rng = np.random.default_rng(0), np.random.default_rng(seed)
    prompts = [
        " ".join(map(str, rng.integers(1000, size=n))) for n in sizes.integers(1, longest_prompt, count)
    ]

    def params(length: int) -> SamplingParams:
        filters = {"temperature": rng.uniform(0.8, 1.2), "p_nucleus": rng.uniform(0.85, 0.95)}
        return SamplingParams(
            seed=int(rng.integers(1000)), max_new_tokens=length, var_length=False, **filters
        )

    lengths = sizes.integers(most_tokens // 4, most_tokens, count).tolist()
    return list(zip(prompts, map(params, lengths), strict=True))


def serve(engine: Engine, requests: Requests, per_step: int) -> list[int]:
    """Add `per_step` requests before each step. Return the tokens of all, in the order of the requests."""
    waiting, samples = requests[::-1], {}
    while waiting or engine.has_unfinished():
        for _ in range(min(per_step, len(waiting))):
            engine.add_request(*waiting.pop())
        samples |= {update.index: update.sample for update in engine.step() if update.sample}
    assert len(samples) == len(requests)
    return [token for _, sample in sorted(samples.items()) for token in sample.token_ids]


def check_joining(job: Job) -> None:
    """In float32, a request that joins a running batch gets the tokens that it gets alone on the CPU."""
    requests = [
        (prompt, params.model_copy(update={"temperature": 0}))
        for prompt, params in random_requests(12, 150, 24)
    ]

    def tokens(device: torch.device, batch_size: int) -> Tensor:
        engine = Engine(values.placed("bd3lm", "auto", device), batch_size=batch_size)
        return torch.tensor(serve(engine, requests, 1))

    job.compare("greedy tokens", 0, lambda: tokens(job.device, 4), lambda: tokens(values.CPU, 1))


def time_under_load(job: Job) -> None:
    """Only the timed requests' lengths have been seen, and not their filters. They may capture no graph."""
    engine = Engine(small_model(job, "auto"), batch_size=64)
    *earlier, requests = (random_requests(192, 256, 512, seed) for seed in range(3))
    for each in earlier:  # The cache grows during the first round, which drops its graphs.
        serve(engine, each, 2)
    for at, change in ((0, {"temperature": 0}), (1, {"top_k": 50}), (2, {"p_nucleus": 1.0})):
        requests[at] = requests[at][0], requests[at][1].model_copy(update=change | {"entropy_threshold": 0})
    counts = Counter[str]()
    with job.alone(), warm_up.counting(counts), common.Stopwatch(job.device) as stopwatch:
        tokens = serve(engine, requests, 2)
    job.record("192 requests on 64 slots", load={"tokens_per_second": len(tokens) / stopwatch.seconds})
    job.at_most("after warm-up", counts)


def check_rules(job: Job, algo: str, rules: dict[str, dict[str, Any]]) -> None:
    check_warm_rules(job, values.placed(algo, "auto", job.device, torch.bfloat16), rules)


def check_warm_rules(job: Job, model: Model, rules: dict[str, dict[str, Any]]) -> None:
    """After a first call, other prompts compile nothing. A call that is repeated captures nothing either."""
    model.optimize_for_decoding()
    new_tokens = min(24, model.config.length // 2)
    room = model.config.length - new_tokens - 1
    first, later = (
        [[1 + at % 7 for at in range(min(length, room))] for length in lengths]
        for lengths in ((3, 1, 4, 2), (room, 5, room // 2, 1))
    )
    for name, rule in rules.items():
        with job.attempt(name):
            sampler = BD3LMSampler(
                **rule | {"max_new_tokens": new_tokens, "var_length": False, "batch_size": 2}
            )
            cold, new, repeated = (Counter[str]() for _ in range(3))
            with warm_up.counting(cold):
                sampler.generate(model, prompts=first, seed=0)
            with warm_up.counting(new):
                samples = sampler.generate(model, prompts=later, seed=1)
            with warm_up.counting(repeated):
                repeated["changed_samples"] = sampler.generate(model, prompts=later, seed=1) != samples
            repeated["compilations"] += new["compilations"]
            repeated["ran_without_graphs"] = job.device.type == "cuda" and not cold["captures"]
            job.at_most(f"{name}, after warm-up", repeated)
