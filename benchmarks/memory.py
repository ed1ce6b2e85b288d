"""Peak memory on a CPU: sampling and LoRA at SDAR-1.7B's size, and FSDP beside one process."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bd3lm.checkpoints.tensors import INDEX, write_tensors
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.models.weights import LazyTensors

LARGE = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151936}
SMALL = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 12, "vocab_size": 8192}
# The largest peak of the command and its ranks, in kB. Each rank is a child that it waits for.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_sdar(folder: Path, sizes: dict[str, int]) -> int:
    """Random weights in bfloat16, in two shards. Returns their bytes."""
    import transformers

    settings = sizes | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    with torch.device("meta"):
        shapes = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings)).state_dict()
    Tokenizer.load("bytes").save(folder)
    own = {"model_type": "sdar", "mask_token_id": 257, "block_size": 4, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(settings | own))
    files = {name: f"model-{1 + 2 * n // len(shapes)}.safetensors" for n, name in enumerate(shapes)}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    pool = (0.02 * torch.randn(max(x.numel() for x in shapes.values()))).bfloat16()
    weights = LazyTensors.mapped(shapes, lambda x: pool[: x.numel()].view(x.shape) + (x.ndim == 1))
    for file in set(files.values()):
        write_tensors(
            LazyTensors.renamed(weights, {name: name for name in files if files[name] == file}), folder / file
        )
    return 2 * sum(x.numel() for x in shapes.values())


def peak(*arguments: str) -> int:
    command = [
        sys.executable,
        "-c",
        _MEASURE,
        sys.executable,
        "-m",
        "bd3lm",
        "trainer.accelerator=cpu",
        *arguments,
    ]
    return 1024 * int(subprocess.check_output(command))


def training(scratch: Path, checkpoint: Path, run: str) -> list[str]:
    """Return the arguments of two steps, a validation, a save and the export."""
    (scratch / "text.txt").write_text("".join(f"Line number {n}.\n" for n in range(400)))
    data = [
        "data=files",
        f"data.train={scratch}/text.txt",
        "data.split_on=line",
        f"data.cache_dir={scratch}/cache",
    ]
    steps = ["trainer.max_steps=2", "loader.batch_size=1", "validation.num_samples=0"]
    return ["model=pretrained", f"checkpoint={checkpoint}", *data, *steps, f"hydra.run.dir={scratch / run}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sample", "lora", "fsdp"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        large, small = scratch / "large", scratch / "small"
        size = 0 if only == "fsdp" else write_sdar(large, LARGE)
        if only in (None, "sample"):
            asked = "sampling.prompt=Once", "sampling.num_samples=1", "sampling.max_new_tokens=8"
            used = peak(
                "mode=sample",
                f"checkpoint={large}",
                "trainer.precision=bf16",
                *asked,
                f"hydra.run.dir={scratch}/sample",
            )
            print(f"Sampling: {used / 1e6:,.0f} MB, {used / size:.2f} times the weights.")
        if only in (None, "lora"):
            for recomputes in ("true", "false"):
                lora = (
                    "model.lora.rank=16",
                    "trainer.precision=bf16",
                    f"training.activation_checkpointing={recomputes}",
                )
                used = peak(*training(scratch, large, "lora"), "model.length=256", *lora)
                print(
                    f"LoRA, {lora[-1]}: {used / 1e6:,.0f} MB, {used / size:.2f} times the weights.",
                    flush=True,
                )
                shutil.rmtree(scratch / "lora")
        if only in (None, "fsdp"):
            size = write_sdar(small, SMALL)
            for devices in (1, 2):
                used = peak(
                    *training(scratch, small, f"train{devices}"),
                    "model.length=32",
                    "strategy=fsdp",
                    f"trainer.devices={devices}",
                )
                print(f"Training {size / 2e6:,.0f}M parameters on {devices}: {used / 1e6:,.0f} MB a rank.")


if __name__ == "__main__":
    main()
