"""Device and precision names, as Lightning's users write them."""

import torch

from bd3lm.errors import UserError, check_choice

_PRECISIONS = {
    **dict.fromkeys(("32", "32-true", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bf16-mixed", "bfloat16"), torch.bfloat16),
}


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` is the GPU when there is one. Apple's is not offered: sampling needs float64."""
    kind, _, index = str(name).partition(":")
    check_choice("trainer.accelerator", kind, ("auto", "cpu", "cuda", "gpu"))
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"trainer.accelerator={name}, but torch finds no CUDA GPU. Use auto or cpu.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def resolve_dtype(name: str | int | torch.dtype, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 on a GPU that has it, and float32 elsewhere."""
    if isinstance(name, torch.dtype):
        return name
    check_choice("trainer.precision", str(name), ("auto", *_PRECISIONS))
    if name != "auto":
        return _PRECISIONS[str(name)]
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32
