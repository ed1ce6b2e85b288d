"""Random models of the paper's sizes, their GPT-2 peers, and our real training loop with a stopwatch."""

import functools
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import tokenizers
import torch

from bd3lm.data.documents import Document
from bd3lm.data.encoder import Encoder
from bd3lm.data.record import TrainingRecord
from bd3lm.data.token_store import TokenStore, write_store
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.noise.count import MaskCount
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.model import Model
from bd3lm.models.config import ModelConfig
from bd3lm.models.devices import resolve_dtype
from bd3lm.models.lora import LoRA
from bd3lm.models.weights import WeightLoader
from bd3lm.training import lightning_setup
from bd3lm.training.datamodule import LoaderSettings, PackedDataModule, StepDataset
from bd3lm.training.module import DiffusionModule, ObjectiveModule, TrainingSettings
from bd3lm.training.optimizer_setup import OptimizerSettings
from bd3lm.training.optimizers import AdamW

VOCABULARY, ALIGNED_VOCABULARY = 50_257, 50_304
SIZES = {"tiny": (256, 8, 8, 64), "small": (768, 12, 12, 128)}
RECIPE = TrainingSettings(
    clip=1.0,
    ema=0.9999,
    warmup_steps=0,
    decay_fraction=0.0,
    val_draws=1,
    compile="auto",
    activation_checkpointing=False,
)


@functools.cache
def word_tokenizer() -> Tokenizer:
    words = {str(index): index for index in range(VOCABULARY - 1)} | {"<eos>": VOCABULARY - 1}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(
        {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps({"eos_token": "<eos>"})}
    )


def our_model(size: str, block_size: int, length: int = 1024, **changes: Any) -> Model:
    sizes = dict(zip(("hidden_size", "n_blocks", "n_heads", "cond_dim"), SIZES[size], strict=True))
    config = ModelConfig(
        vocab_size=VOCABULARY + 1,
        mask_id=VOCABULARY,
        length=length,
        block_size=block_size,
        **sizes | {"packing": "wrap"} | changes,
    )
    torch.manual_seed(0)
    model = Model(config, word_tokenizer())
    for parameter in model.parameters():
        if parameter.ndim == 2:  # As GPT-2's. Ours start partly at zero.
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def peer_model(size: str, vocab_size: int = VOCABULARY) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    width, layers, heads, _ = SIZES[size]
    config = transformers.GPT2Config(
        vocab_size=vocab_size,
        n_embd=width,
        n_layer=layers,
        n_head=heads,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    """Times a `with` block, and the work that it gives the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __enter__(self) -> "Stopwatch":
        self.start = now(self.device)
        return self

    def __exit__(self, *unused: object) -> None:
        self.seconds = now(self.device) - self.start


def seconds(work: Callable[[], object], device: torch.device) -> float:
    with Stopwatch(device) as stopwatch:
        work()
    return stopwatch.seconds


class _Done(Exception):
    pass


def train_steps(
    model: Model,
    device: torch.device,
    steps: int,
    rows: int = 1,
    between: Callable[[], object] = lambda: None,
) -> list[float]:
    """The seconds of each step of `mode=train`'s loop: batch, passes, clipping, AdamW and EMA."""
    times: list[float] = []

    class StepTimes(lightning.Callback):
        def on_train_start(self, *unused: Any) -> None:
            self.start = now(device)

        def on_train_batch_end(self, *unused: Any) -> None:
            times.append(now(device) - self.start)
            between()
            if len(times) == steps:
                raise _Done
            self.start = now(device)

    objective, rng = build_objective(model.config), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        words = rng.integers(VOCABULARY - 1, size=(8, model.config.length * rows))
        documents = (Document(" ".join(map(str, line))) for line in words)
        write_store(Path(scratch), {"": documents}, Encoder(model.tokenizer))
        packed = objective.pack(TokenStore.open(Path(scratch)).select(slice(7)), model.tokenizer)
        loader, dtype = LoaderSettings(batch_size=rows, eval_batch_size=rows), resolve_dtype("auto", device)
        data = PackedDataModule(
            StepDataset(packed, objective, rows, rows, 0), MaskCount(), range(steps), packed, loader
        )
        optim = OptimizerSettings(target="", kind=AdamW, arguments={"lr": 3e-4}, lr=3e-4)
        weights = WeightLoader(torch.nn.Module(), {}, "")  # The model has its weights already.
        loss = ObjectiveModule(model, objective, {})
        module = DiffusionModule(loss, weights, data, RECIPE, optim, LoRA(), {}, False, TrainingRecord())
        never = dict.fromkeys(("val_check_interval", "log_every_n_steps", "save_every"), steps + 1)
        silent = {"enable_progress_bar": False, "shown_samples": 0}
        settings = lightning_setup.TrainerSettings(
            max_steps=steps, arguments={}, strategy="auto", time_budget=None, **never, **silent
        )
        if device.type == "cpu":
            lightning_setup.keep_freed_memory()
        try:
            lightning_setup.run_trainer(module, settings, device, dtype, [], [StepTimes()])
        except _Done:
            return times
    raise RuntimeError("Training ended early.")


def peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    if sys.platform == "linux":  # ru_maxrss would start from the parent's figure.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def in_fresh_process(module: str, *arguments: object) -> list[float]:
    """The numbers on the last line that it prints. Peak memory needs a process of its own."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(word) for word in output.splitlines()[-1].split()]
