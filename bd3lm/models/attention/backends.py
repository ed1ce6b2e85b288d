"""Chooses the attention back end."""

import functools
import logging
from collections.abc import Callable
from typing import Literal

import torch

from bd3lm.errors import UserError
from bd3lm.models.attention import flash, triton
from bd3lm.models.attention.sdpa import DenseSDPA, TiledSDPA
from bd3lm.models.attention_mask import AttentionLayout, AttentionPlan

log = logging.getLogger(__name__)

Backend = Literal["auto", "sdpa", "flex", "flash", "triton"]
Task = Literal["training", "scoring", "decoding"]
Sizes = frozenset[int]


@functools.cache
def choose_backend(
    requested: str, task: Task, pattern: str, device: torch.device, dtype: torch.dtype, head_dims: Sizes
) -> str:
    """Resolve `model.attn_backend`. On a GPU, `auto` is the first of flash, flex and sdpa that can serve.
    `triton` is for decoding, and leaves the other tasks to `auto`.

    `pattern` is an `AttentionLayout.pattern`. In decoding, `blocks` stands for passes that need a mask:
    those with speculative copies, or with causal and noisy tokens together. It is `window` for a
    backbone with a sliding window. `head_dims` are the sizes of all layers' heads.
    """
    if requested == "auto" or (requested == "triton" and task != "decoding"):
        fast = ("flash", "flex") if device.type == "cuda" else ()
        able = (name for name in fast if not _objection(name, task, pattern, device, dtype, head_dims))
        backend = next(able, "sdpa")
    elif objection := _objection(requested, task, pattern, device, dtype, head_dims):
        raise UserError(f"model.attn_backend={requested} cannot serve {task}: {objection}. Use auto or sdpa.")
    else:
        backend = requested
    announce(task, device.type, backend)
    return backend


@functools.cache  # So each choice is announced once.
def announce(task: Task, device: str, backend: str) -> None:
    log.info("Attention for %s on %s: %s.", task, device, backend)


@functools.cache
def plan_class(backend: str, static: bool) -> Callable[[AttentionLayout, int, torch.device], AttentionPlan]:
    """Return the back end's plan for packed rows. A `static` one has the same shapes for every packing."""
    if backend == "flex":
        from bd3lm.models.attention.flex import FlexPlan  # It imports the compiler.

        return FlexPlan
    if backend == "flash":
        return functools.partial(flash.FlashPlan, static=static)
    return DenseSDPA if static else TiledSDPA


def _objection(
    backend: str, task: Task, pattern: str, device: torch.device, dtype: torch.dtype, head_dims: Sizes
) -> str | None:
    """Return the reason why the back end cannot serve, or None if it can."""
    if backend in ("flash", "triton") and pattern == "window":
        return "model.length is past this model's sliding window, which it cannot express"
    if backend in ("flash", "flex") and max(head_dims) > 256:
        return "it takes heads of at most 256 features"
    if backend == "triton":
        return triton.unavailable(device, dtype, head_dims)
    if backend == "flash":
        if pattern == "blocks":
            what = (
                "speculative passes, or a joint model's noisy ones"
                if task == "decoding"
                else "BD3LM's two streams"
            )
            return flash.unavailable(device, dtype) or f"it takes no mask, so it cannot express {what}"
        if (reason := flash.unavailable(device, dtype)) or task != "decoding" or flash.has_library():
            return reason
        return "that needs flash-attn 2 itself, which is not installed"
    if backend == "flex":
        if task == "decoding":
            return "it is for whole rows, not for a few queries on a cache"
        if task == "training" and device.type != "cuda":
            return "it has no backward pass without a GPU"
        if device.type == "cuda" and min(head_dims) < 16:
            return "it needs heads of at least 16 features"
    return None
