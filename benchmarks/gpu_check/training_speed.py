"""Times `mode=train model=small` on rows of 1,024 random tokens, beside transformers' GPT-2."""

import contextlib
import json
from typing import Any

import lightning
import numpy as np
import torch

import bd3lm
from bd3lm.diffusion.streams import NoisedBatch
from bd3lm.models.attention_mask import dense_mask
from bd3lm.models.config import ModelConfig
from benchmarks import common
from benchmarks.gpu_check import profiles
from benchmarks.gpu_check.jobs import Job

# Each is added to `model=small`, which has dropout, and takes Muon's step on 16 rows.
RUNS = {
    "`model=small`": "",
    "The paper's recipe on each of 8 GPUs: AdamW, 4 times 16 rows": "optim=adamw loader.global_batch_size=64",
}
ROWS, LENGTH, WARM_UP, STEPS = 16, 1024, 4, 20


def arithmetic(config: ModelConfig, batch: NoisedBatch) -> float:
    """Count the floating-point operations that the products of a forward and a backward pass need.

    That leaves out masked attention scores, logits that no loss reads, and whatever is computed twice.
    """
    assert batch.layout is not None and batch.n_outputs is not None
    width, layers, coords = config.hidden_size, config.n_blocks, batch.layout.coords
    tokens, outputs = batch.tokens.numel(), len(batch.tokens) * batch.n_outputs
    pairs = dense_mask(coords, coords).sum((0, 1, 3))
    # The last layer needs keys and values of all tokens, and the rest only for the outputs.
    products = (12 * (layers - 1) * tokens + 2 * tokens + 10 * outputs) * width**2
    attention = 2 * width * int((layers - 1) * pairs.sum() + pairs[-batch.n_outputs :].sum())
    head = int((batch.all_targets.weight != 0).sum()) * width * config.vocab_size
    return 6 * (products + attention + head)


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
            self.stack.enter_context(self.watch)
        elif step == self.steps:
            self.stack.close()
            self.flops = sum(arithmetic(module.model.config, part) for part in batch.micro_batches)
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
    """`tokens` are those of all steps, and `flops` those of one."""
    speeds = {"tokens_per_second": tokens / stopwatch.seconds, "flops": flops * STEPS / stopwatch.seconds}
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
    _record(job, title, stopwatch, tokens.numel() * STEPS, 6 * per_token * tokens.numel())


def time_product(job: Job) -> None:
    """Measure the most that the card gives: one large bf16 product of random numbers."""
    size, count = 8192, 200
    a, b = torch.randn(2, size, size, device=job.device, dtype=torch.bfloat16)
    a @ b
    with job.alone(), common.Stopwatch(job.device) as stopwatch:
        for _ in range(count):
            a @ b
    job.record("A large product", product_flops=2 * size**3 * count / stopwatch.seconds)
