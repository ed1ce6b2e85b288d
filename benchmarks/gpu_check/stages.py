"""The stages, in order of value. Each maps the names of its jobs to their work, the slowest first."""

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial as bind
from typing import Any

import torch

from bd3lm.models.attention import flash
from benchmarks.gpu_check import commands, decoding_speed, engine, kernels, server, training_speed, values
from benchmarks.gpu_check.jobs import Job
from benchmarks.gpu_check.results import OUR_AR

Work = Callable[[Job], object]
Jobs = dict[str, Work]
BF16, FLOAT32 = torch.bfloat16, torch.float32
DECODING_BACKENDS = "auto", "triton"
DRAFTERS = "joint", "drafter"
NEWER_MODELS = (
    "experts",
    "experts-lora",
    "gemma",
    "modernbert",
    "llada2",
    "llada-moe",
    "diffusion-gemma",
    "duo",
)
DRAFTER_MODELS = "llama-joint", "dit-joint", "llama-drafter"


def _work(function: Callable[..., object], *arguments: Any) -> Work:
    return lambda job: function(job, *arguments)


def _in_turn(*parts: Work) -> Work:
    return lambda job: [part(job) for part in parts]


def _commands(device: torch.device, check: Callable[..., None], models: Any) -> Jobs:
    places = itertools.product(commands.placements(device).items(), models)
    return {f"command {name} {model}": _work(check, model, place) for (name, place), model in places}


def _has_fast_kernels(device: torch.device) -> bool:
    """Without a GPU, `--list` names the jobs of a recent one."""
    return device.type == "cuda" and not (torch.cuda.is_available() and flash.unavailable(device, BF16))


def default_values(device: torch.device) -> Jobs:
    """Training and sampling with the default settings give the CPU's values."""
    jobs = _commands(device, commands.check_model, ["dit-bd3lm"])
    for algo in ("llama", "bd3lm"):
        jobs[f"training {algo}"] = _work(values.check_training, algo, "auto", BF16)
        jobs[f"decoding {algo}"] = _work(values.check_decoding, algo, "auto", BF16)
        jobs[f"sampling {algo} in bf16"] = _work(values.check_greedy_in_bf16, algo, "auto")
    jobs["sampling bd3lm"] = _work(values.check_greedy_text, "bd3lm", "bd3lm")
    jobs |= {"training loop": values.check_head_and_loop, "sampling filters": values.check_filters}
    return jobs | _triton_values(device)


def _triton_values(device: torch.device) -> Jobs:
    """These come early, since the speed stage times the kernels."""
    if not _has_fast_kernels(device):
        return {}
    jobs = {
        "triton attention": kernels.check_attention,
        "triton block": kernels.check_block,
        "triton draw": kernels.check_draws,
    }
    for algo in ("llama", "bd3lm"):
        parts = (
            _work(values.check_decoding, algo, "triton", BF16),
            _work(values.check_greedy_in_bf16, algo, "triton"),
        )
        jobs[f"triton decoding {algo}"] = _in_turn(*parts)
    return jobs


def speed(device: torch.device) -> Jobs:
    """These are 16 jobs, so that all compile at once on as many cores."""
    jobs = {f"training: {title}": _work(training_speed.time_ours, title) for title in training_speed.RUNS}
    jobs |= {"training: GPT-2": training_speed.time_peer, "a large product": training_speed.time_product}
    for rows in (1, 64):
        jobs[f"decoding at batch {rows}: GPT-2"] = _work(decoding_speed.time_peer, rows)
        titles = decoding_speed.DECODERS if rows == 1 else (decoding_speed.DEFAULT, OUR_AR)
        for title, backend in itertools.product(titles, DECODING_BACKENDS):
            jobs[f"decoding at batch {rows}: {title}, {backend}"] = _work(
                decoding_speed.time_ours, title, backend, rows
            )
    return jobs if device.type == "cuda" else {}


def profile(device: torch.device) -> Jobs:
    jobs: Jobs = {"training": training_speed.profile_ours}
    for rows, backend in itertools.product((1, 64), DECODING_BACKENDS):
        jobs[f"decoding at batch {rows}, {backend}"] = _work(decoding_speed.profile_ours, backend, rows)
    return jobs if device.type == "cuda" else {}


def drafters(device: torch.device) -> Jobs:
    jobs = _commands(device, commands.check_model, DRAFTER_MODELS)
    for (name, place), kind in itertools.product(commands.placements(device).items(), commands.DFLASH_SHAPES):
        if name != "fsdp":
            jobs[f"command {name} {kind}"] = _work(commands.check_dflash, commands.DFLASH_SHAPES[kind], place)
    for algo in DRAFTERS:
        rules = [_work(values.check_greedy_text, algo, reveal) for reveal in ("ar", "self_speculative")]
        jobs[f"sampling {algo}"] = _in_turn(*rules)
        jobs[f"rules {algo}"] = _work(engine.check_rules, algo, engine.CAUSAL_RULES)
        jobs[f"training {algo}"] = _work(values.check_training, algo, "auto", BF16)
        jobs[f"decoding {algo}"] = _work(values.check_decoding, algo, "auto", BF16)
    return jobs


def engine_and_rules(device: torch.device) -> Jobs:
    jobs = {
        f"rules {algo}": _work(engine.check_rules, algo, engine.DIFFUSION_RULES)
        for algo in ("llama", "bd3lm", "mdlm")
    }
    jobs["requests that join"] = engine.check_joining
    if all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        jobs["the server"] = server.check_server
    for algo, reveal in (("bd3lm", "speculative"), ("bd3lm", "confidence"), ("mdlm", "bd3lm")):
        jobs[f"sampling {algo} {reveal}"] = _work(values.check_greedy_text, algo, reveal)
    if device.type == "cuda":
        jobs["under load"] = engine.time_under_load
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        other = torch.device("cuda", int(device.index == 0))
        jobs["sampling on a GPU that is not the current one"] = _work(
            values.check_greedy_text, "bd3lm", "bd3lm", other
        )
    return jobs


def experts(device: torch.device) -> Jobs:
    """Mixtures of experts, sliding windows, an encoder, and other groups' checkpoints."""
    jobs = _commands(device, commands.check_model, NEWER_MODELS)
    jobs["training experts"] = _work(values.check_training, "experts", "auto", BF16)
    jobs["decoding experts"] = _work(values.check_decoding, "experts", "auto", BF16)
    return jobs | {"rules experts": _work(engine.check_rules, "experts", engine.DIFFUSION_RULES)}


def rl(device: torch.device) -> Jobs:
    return _commands(device, commands.check_rl, ("llama-bd3lm", "llama-joint", "dit-bd3lm", "dit-mdlm"))


def other_commands(device: torch.device) -> Jobs:
    others = [
        model for model in commands.MODELS if model not in ("dit-bd3lm", *DRAFTER_MODELS, *NEWER_MODELS)
    ]
    studies = _commands(device, commands.check_study, ["dit-bd3lm"])
    jobs = _commands(device, commands.check_model, others)
    jobs |= {f"{name} study": work for name, work in studies.items()}
    place = next(iter(commands.placements(device).values()))
    return jobs | {
        f"embedding and export {model}": _work(commands.check_other_uses, model, place)
        for model in ("dit-bd3lm", "llama-bd3lm")
    }


def back_ends(device: torch.device) -> Jobs:
    """Each attention back end by name, for each algo, and in float32 too."""
    jobs, on_gpu = {}, device.type == "cuda"
    has_flash = _has_fast_kernels(device)
    for algo, settings in values.ALGOS.items():
        if algo == "experts":  # It has a stage of its own.
            continue
        train, decode = (bind(_work, check, algo) for check in (values.check_training, values.check_decoding))
        if on_gpu:
            jobs[f"training {algo} flex"] = _in_turn(train("flex", BF16), train("flex", FLOAT32))
        parts = [train("sdpa", BF16), train("sdpa", FLOAT32)]
        if has_flash and settings["block_size"] != 4:  # It cannot serve two streams.
            parts.append(train("flash", BF16))
        jobs[f"training {algo} others"] = _in_turn(*parts)
        parts = [decode("sdpa", BF16), decode("sdpa", FLOAT32)]
        if has_flash and algo not in ("bd3lm", "llama"):
            parts.append(decode("triton", BF16))
        if has_flash and flash.has_library() and algo not in DRAFTERS:
            parts.append(decode("flash", BF16))
        jobs[f"decoding {algo} others"] = _in_turn(*parts)
    return jobs | {"flex with few queries": values.check_short_flex}


STAGES: dict[str, Callable[[torch.device], Jobs]] = {
    "values": default_values,
    "speed": speed,
    "profile": profile,
    "drafters": drafters,
    "engine": engine_and_rules,
    "experts": experts,
    "rl": rl,
    "commands": other_commands,
    "backends": back_ends,
}
