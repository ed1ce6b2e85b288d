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
# The model's settings, and whether it is converted for decoding, as `mode=sample` does.
DECODERS: dict[str, tuple[dict[str, Any], bool]] = {
    "First-hitting, block 4": ({"block_size": 4}, True),
    "The same without `optimize_for_decoding`": ({"block_size": 4}, False),
    "First-hitting, block 16": ({"block_size": 16}, True),
    OUR_AR: ({"block_size": 1, "algo": "ar", "shifted": True}, True),
}


def small_model(job: Job, converts: bool = True, **settings: Any) -> Model:
    model = common.our_model("small", **settings).place(job.device, torch.bfloat16).eval()
    return model.optimize_for_decoding() if converts else model


def _ours(job: Job, title: str, rows: int, new_tokens: int = NEW_TOKENS) -> Callable[[], None]:
    settings, converts = DECODERS[title]
    model = small_model(job, converts, **settings)
    sampler = BD3LMSampler(p_nucleus=0.9, max_new_tokens=new_tokens, batch_size=rows, max_attempts=1)

    def run() -> None:
        samples = sampler.generate(model, num_samples=rows, seed=0)
        assert {len(sample.token_ids) for sample in samples} == {new_tokens}

    return run


def _peer(job: Job, rows: int) -> Callable[[], None]:
    """With a static cache, `generate` compiles the pass and replays it from a CUDA graph."""
    model = common.peer_model("small").to(job.device, torch.bfloat16).eval()
    start = torch.zeros(rows, 1, dtype=torch.long, device=job.device)
    options = {
        "do_sample": True,
        "top_p": 0.9,
        "top_k": 0,
        "eos_token_id": None,
        "cache_implementation": "static",
    }

    def run() -> None:
        assert model.generate(start, max_new_tokens=NEW_TOKENS, **options).shape[1] == 1 + NEW_TOKENS
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"], "transformers did not compile"

    return run


def time_decoder(job: Job, title: str, rows: int) -> None:
    run = _peer(job, rows) if title == PEER else _ours(job, title, rows)
    first, counts = common.seconds(run, job.device), Counter[str]()
    with job.alone(), warm_up.counting(counts):
        seconds = [common.seconds(run, job.device) for _ in range(REPEATS)]
    speed = rows * NEW_TOKENS / median(seconds)
    job.record(
        title, decoding={"rows": rows, "tokens_per_second": speed, "seconds": seconds, "first_seconds": first}
    )
    if title != PEER:
        job.at_most("after warm-up", counts)


def profile_decoder(job: Job, rows: int) -> None:
    """A token of first-hitting is one pass. It may take 5 launches from the host, and 150 kernels."""
    run = _ours(job, "First-hitting, block 4", rows, passes := 511)
    run()
    with job.alone(), profiles.recording(job, f"A pass of first-hitting at batch {rows}", passes) as totals:
        run()
    if rows == 1:
        job.at_most(
            "a token", {name: totals[name] for name in ("launches", "kernels")}, launches=5, kernels=150
        )
