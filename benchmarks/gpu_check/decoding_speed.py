"""Times `small` with random weights, to the end of its context, in bf16 and at nucleus 0.9."""

from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from bd3lm import BD3LMSampler
from bd3lm.model import Model
from benchmarks import common
from benchmarks.gpu_check import profiles, warm_up
from benchmarks.gpu_check.jobs import Job
from benchmarks.gpu_check.results import OUR_AR, PEER

NEW_TOKENS, REPEATS = 1023, 3
DEFAULT = "First-hitting, block 4"
DECODERS: dict[str, dict[str, Any]] = {
    DEFAULT: {"block_size": 4},
    "First-hitting, block 16": {"block_size": 16},
    OUR_AR: {"block_size": 1, "algo": "ar", "shifted": True},
}


def small_model(job: Job, backend: str, title: str = DEFAULT) -> Model:
    """It is converted for decoding, as `mode=sample` converts it."""
    model = common.our_model("small", **DECODERS[title]).place(job.device, torch.bfloat16).eval()
    model.network.attn_backend = backend
    return model.optimize_for_decoding()


def _ours(model: Model, rows: int, new_tokens: int = NEW_TOKENS) -> Callable[[], None]:
    sampler = BD3LMSampler(p_nucleus=0.9, max_new_tokens=new_tokens, batch_size=rows, max_attempts=1)

    def run() -> None:
        samples = sampler.generate(model, num_samples=rows, seed=0)
        assert {len(sample.token_ids) for sample in samples} == {new_tokens}

    return run


def _time(job: Job, run: Callable[[], None], title: str, backend: str, rows: int) -> Counter[str]:
    """Record the speed. Return what was compiled or captured after the first run."""
    first, counts = common.seconds(run, job.device), Counter[str]()
    with job.alone(), warm_up.counting(counts):
        seconds = [common.seconds(run, job.device) for _ in range(REPEATS)]
    speed = {"backend": backend, "rows": rows, "tokens_per_second": rows * NEW_TOKENS / median(seconds)}
    job.record(title, decoding=speed | {"seconds": seconds, "first_seconds": first})
    return counts


def time_ours(job: Job, title: str, backend: str, rows: int) -> None:
    job.at_most(
        "after warm-up", _time(job, _ours(small_model(job, backend, title), rows), title, backend, rows)
    )


def time_peer(job: Job, rows: int) -> None:
    """With a static cache, `generate` compiles the pass and replays it from a CUDA graph."""
    model = common.peer_model("small", common.ALIGNED_VOCABULARY).to(job.device, torch.bfloat16).eval()
    start = torch.zeros(rows, 1, dtype=torch.long, device=job.device)
    options = {"do_sample": True, "top_p": 0.9, "top_k": 0, "eos_token_id": None}

    def run() -> None:
        tokens = model.generate(start, max_new_tokens=NEW_TOKENS, cache_implementation="static", **options)
        assert tokens.shape[1] == 1 + NEW_TOKENS
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"], "transformers did not compile"

    _time(job, run, PEER, "", rows)


def profile_ours(job: Job, backend: str, rows: int) -> None:
    """A token of first-hitting is one pass. It may take 5 launches from the host, and 150 kernels."""
    run = _ours(small_model(job, backend), rows, passes := 511)
    run()
    with job.alone(), profiles.recording(job, f"A pass at batch {rows}, `{backend}`", passes) as totals:
        run()
    if rows == 1:
        job.at_most(
            "a token", {name: totals[name] for name in ("launches", "kernels")}, launches=5, kernels=150
        )
