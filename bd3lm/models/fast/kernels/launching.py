"""Launches kernels so that each starts while the one before it still runs.

A kernel of a decoding pass takes about as long to start as to run. From Hopper on, CUDA's programmatic
dependent launch lets it start early and load its weights. It must call `wait_for_inputs` before it reads
anything that an earlier kernel writes, and before it writes anything itself.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bd3lm.errors import fast_path_failed


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, starts_early: bool = True, **options: Any) -> None:
    """Run `kernel` on the device of its first argument. It gets the constant `OVERLAPS`."""
    first: Tensor = args[0]
    overlaps = (
        first.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(first.device)[0] >= 9
    )
    try:
        with torch.cuda.device_of(first):
            kernel[grid](*args, **options, OVERLAPS=overlaps, launch_pdl=overlaps and starts_early)
    except triton.TritonError as error:
        raise fast_path_failed("A Triton kernel", "model.attn_backend=auto", error) from error


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
