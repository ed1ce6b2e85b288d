"""Times `mode=train model=small` on rows of 1,024 random tokens, beside transformers' GPT-2."""

import contextlib
import json
from typing import Any

import lightning
import numpy as np
import torch

import bd3lm
from benchmarks import common
from benchmarks.gpu_check import profiles
from benchmarks.gpu_check.jobs import Job

# Each is added to `model=small`, which has dropout, and takes Muon's step on 16 rows.
RUNS = {
    "`model=small`": "",
    "One GPU's share of the paper's step: AdamW, 4 times 16 rows": "optim=adamw loader.global_batch_size=64",
}
ROWS, LENGTH, WARM_UP, STEPS = 16, 1024, 4, 20


class _Finished(Exception):
    pass


class _Watched(lightning.Callback):
    """Runs some `steps` after the warm-up alone on the GPU, and inside the context `watch`."""

    def __init__(self, job: Job, steps: int, watch: contextlib.AbstractContextManager[Any]) -> None:
        self.job, self.steps, self.watch, self.stack = job, steps, watch, contextlib.ExitStack()
        self.tokens = 0

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, *unused: Any
    ) -> None:
        step = trainer.global_step - 2 * WARM_UP
        self.tokens += batch.tokens * (step > 0)
        if step == -WARM_UP:  # Waiting gives the memory back, so a second warm-up follows.
            self.stack.enter_context(self.job.alone())
        elif step == 0:
            self.flops = -module.loss.flops
            self.stack.enter_context(self.watch)
        elif step == self.steps:
            self.stack.close()
            self.flops += module.loss.flops
            raise _Finished


def _train(job: Job, overrides: str, steps: int, watch: contextlib.AbstractContextManager[Any]) -> _Watched:
    """Run the command line. Each document fills one row."""
    texts = np.random.default_rng(0).integers(common.VOCABULARY - 1, size=(300, LENGTH - 2))
    lines = (json.dumps({"text": " ".join(map(str, text))}) + "\n" for text in texts)
    (job.scratch / "text.jsonl").write_text("".join(lines))
    (job.scratch / "tokenizer").mkdir()
    common.word_tokenizer().save(job.scratch / "tokenizer")
    data = f"data=files data.train={job.scratch}/text.jsonl data.tokenizer={job.scratch}/tokenizer"
    folders = f"data.cache_dir={job.scratch}/cache hydra.run.dir={job.scratch}/run"
    watched = _Watched(job, steps, watch)
    with contextlib.suppress(_Finished), watched.stack:
        bd3lm.run(*f"model=small {data} {folders} {overrides}".split(), callbacks=[watched])
    return watched


def _record(job: Job, title: str, stopwatch: common.Stopwatch, tokens: int, flops: float) -> None:
    """`tokens` and `flops` are those of all timed steps."""
    speeds = {"tokens_per_second": tokens / stopwatch.seconds, "flops": flops / stopwatch.seconds}
    job.record(title, training=speeds | {"megabytes": common.peak_megabytes(job.device)})


def time_ours(job: Job, title: str) -> None:
    stopwatch = common.Stopwatch(job.device)
    watched = _train(job, RUNS[title], STEPS, stopwatch)
    _record(job, title, stopwatch, watched.tokens, watched.flops)


def profile_ours(job: Job) -> None:
    _train(job, "", 5, profiles.recording(job, "A training step of `model=small`", 5))


def time_peer(job: Job) -> None:
    """It is compiled whole, and its vocabulary is padded for fast products. It has no dropout and no EMA."""
    model = common.peer_model("small", common.ALIGNED_VOCABULARY).to(job.device).train()
    model.loss_type = "ForCausalLM"  # Without it, a warning breaks the graph.
    optimizer, forward = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), torch.compile(model)
    tokens = torch.randint(common.VOCABULARY, (ROWS, LENGTH), device=job.device)

    def steps(count: int) -> None:
        for _ in range(count):
            with torch.autocast(job.device.type, torch.bfloat16):
                loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    steps(WARM_UP)
    with job.alone():
        steps(WARM_UP)
        with common.Stopwatch(job.device) as stopwatch:
            steps(STEPS)
    width, layers, *_ = common.SIZES["small"]
    per_token = width * (layers * (12 * width + LENGTH + 1) + common.VOCABULARY)
    title = "transformers' GPT-2 with `torch.compile`"
    count = tokens.numel() * STEPS
    _record(job, title, stopwatch, count, 6 * per_token * count)


def time_product(job: Job) -> None:
    """Measure the most that the card gives: one large bf16 product of random numbers."""
    size, count = 8192, 200
    a, b = torch.randn(2, size, size, device=job.device, dtype=torch.bfloat16)
    a @ b
    with job.alone(), common.Stopwatch(job.device) as stopwatch:
        for _ in range(count):
            a @ b
    job.record("A large product", product_flops=2 * size**3 * count / stopwatch.seconds)
