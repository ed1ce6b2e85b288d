"""What a LoRA run keeps apart: its frozen weights, once, and its adapter in peft's layout."""

from pathlib import Path
from typing import Any

from torch import Tensor

from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.tensors import checksum, read_tensors, recorded_checksum, write_tensors
from bd3lm.errors import UserError
from bd3lm.models.experts import STACKS
from bd3lm.models.lora import LoRA
from bd3lm.models.weights import LazyTensors
from bd3lm.storage import atomic

FROZEN = "frozen.safetensors"


def store_frozen(state: dict[str, Any], folder: Path) -> str:
    """Write the weights that are not trained, unless `folder` has them. Returns their checksum."""
    frozen = LazyTensors.renamed(
        state["state_dict"], {name: name for name in state["state_dict"] if name not in state["ema"]}
    )
    if recorded_checksum(folder / FROZEN) != (crc := checksum(frozen)):
        with atomic(folder / FROZEN) as scratch:
            write_tensors(frozen, scratch)
    return crc


def without_frozen(state: dict[str, Any], crc: str) -> dict[str, Any]:
    return state | {"state_dict": {name: state["state_dict"][name] for name in state["ema"]}, "frozen": crc}


def all_weights(state: dict[str, Any], path: Path) -> LazyTensors:
    """Return the live weights of the checkpoint at `path`, the frozen ones included."""
    if "frozen" not in state:
        return LazyTensors.mapped(state["state_dict"])
    if recorded_checksum(file := path.with_name(FROZEN)) != state["frozen"]:
        raise UserError(
            f"{path} holds only what LoRA trains, and needs its run's {FROZEN} beside it. "
            "That file is missing, damaged or another run's."
        )
    return read_tensors(file) | state["state_dict"]


def write_adapter(state: dict[str, Any], folder: Path) -> None:
    """Write the EMA of the adapters.

    MASK's embedding and any self-conditioning are not in the base model, so they have a file of their own.
    """
    layers = {name: tensor for name, tensor in state["ema"].items() if name.startswith(lm.NETWORK)}
    adapters = {name.removeprefix(lm.NETWORK): tensor for name, tensor in layers.items()}
    renamed = dict(_in_peft_layout(name, tensor) for name, tensor in adapters.items())
    linears = sorted({name.partition(".lora_")[0] for name in adapters if ".default." in name})
    transformer = state["model_config"]["transformer"]
    settings = LoRA(**state["lora"]).settings(linears, transformer["model_type"])
    if any(".default." not in name for name in adapters):
        settings.target_parameters = [f"experts.{stack}" for stack in STACKS]
    settings.base_model_name_or_path = state["run"]["weights"]
    settings.task_type = None if transformer["model_type"] in lm.architectures().ENCODERS else "CAUSAL_LM"
    settings.inference_mode = True
    with atomic(folder, own_files=()) as scratch:
        settings.save_pretrained(str(scratch))
        write_tensors(renamed, scratch / "adapter_model.safetensors")
        own = {
            name.removeprefix("backbone."): state["ema"][name] for name in state["ema"] if name not in layers
        }
        write_tensors(own, scratch / "mask_embedding.safetensors")


def _in_peft_layout(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """peft joins the adapters of a stack into two matrices, and wraps the experts once for each stack."""
    owner, _, rest = name.partition(".lora_")
    if tensor.ndim == 3:
        owner += ".base_layer" if rest.endswith(STACKS[0]) else ""
        tensor = tensor.flatten(0, 1) if rest[0] == "A" else tensor.permute(1, 2, 0).flatten(1)
    return f"base_model.model.{owner}.lora_{rest[0]}.weight", tensor
