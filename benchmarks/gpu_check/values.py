"""The network, the loss and the sampler on a GPU, against float32 and SDPA on the CPU."""

import copy
import functools
import gc
from functools import partial as bind
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bd3lm import BD3LMSampler, Head, Model, PackedBatch
from bd3lm.data.batch import Role, Segment
from bd3lm.diffusion.likelihood import BatchScorer, MonteCarlo
from bd3lm.diffusion.noise.count import MaskCount
from bd3lm.models.attention.backends import plan_class
from bd3lm.models.attention_mask import AttentionLayout
from bd3lm.models.config import Drafter
from bd3lm.models.fast.compiling import compile_layers, compiled
from bd3lm.samplers.cuda_graphs.filters import filter_rows, level_for, tabulate
from bd3lm.samplers.cuda_graphs.runner import GraphRunner, fill_in
from bd3lm.samplers.filters import TokenFilter, draw
from bd3lm.samplers.params import EngineSettings, SamplingParams
from bd3lm.samplers.requests import RequestBuilder
from bd3lm.samplers.rules.first_hitting import FirstHitting
from bd3lm.samplers.runner import ModelRunner
from bd3lm.samplers.sequence import Sequence
from benchmarks import common
from benchmarks.gpu_check.jobs import Job

LENGTH = 256
LLAMA = {"model_type": "llama", "vocab_size": common.VOCABULARY, "hidden_size": 256, "intermediate_size": 512}
LLAMA |= {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 2}
ALGOS: dict[str, dict[str, Any]] = {
    "bd3lm": {"block_size": 4},
    "mdlm": {"block_size": LENGTH, "algo": "mdlm"},
    "ar": {"block_size": 1, "algo": "ar", "shifted": True},
    "timed": {"block_size": 4, "time_conditioning": True},
    "llama": {"block_size": 4, "backbone": "pretrained", "transformer": LLAMA, "shifted": True},
    "joint": {"block_size": 4, "algo": "joint", "clean_causal": True},
}
ALGOS["drafter"] = ALGOS["llama"] | ALGOS["joint"] | {"drafter": Drafter(8, 16.0, LENGTH)}
EXPERTS = LLAMA | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "moe_intermediate_size": 64}
EXPERTS |= {"num_experts": 8, "num_experts_per_tok": 2, "use_sliding_window": True, "sliding_window": 40}
ALGOS["experts"] = ALGOS["llama"] | {"transformer": EXPERTS, "n_blocks": 2}
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 5e-2}
CPU = torch.device("cpu")


@functools.cache
def reference_model(algo: str) -> Model:
    model = common.our_model("tiny", length=LENGTH, packing="documents", **ALGOS[algo])
    for name, parameter in model.named_parameters():
        if "attn" in name and parameter.ndim == 2:  # Sharp attention, so that a wrong mask shows.
            torch.nn.init.normal_(parameter, std=0.06)
        elif parameter.ndim == 1:  # So that a wrong gate, gain or bias shows.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def placed(algo: str, backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
    model = copy.deepcopy(reference_model(algo)).place(device, dtype)
    model.network.attn_backend = backend
    return model


def packed(lengths: tuple[tuple[int, ...], ...]) -> PackedBatch:
    rng = np.random.default_rng(0)
    rows = [
        [Segment(rng.integers(1000, size=n), np.r_[Role.GIVEN, [Role.TEXT] * (n - 1)]) for n in row]
        for row in lengths
    ]
    return PackedBatch.from_rows(rows, LENGTH, 0)


PACKINGS = (((100, 8, 140), (256,)), ((4, 132), (60, 60, 60, 60)))


def gradients(
    algo: str, backend: str, device: torch.device, dtype: torch.dtype, compiles: bool = False
) -> Tensor:
    model = placed(algo, backend, device)
    if compiles:
        compile_layers(model.network)
    for lengths in PACKINGS:
        rngs = [np.random.default_rng(row) for row in range(2)]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            batch = model.objective.prepare_batch(packed(lengths), MaskCount(), rngs, 500).to(device)
            entries = model.objective.forward(model.network, batch)
        entries["loss"].backward()
    return torch.cat(
        [p.grad.flatten() for layer in model.backbone.layers for p in layer.parameters() if p.requires_grad]
    )


def scores(algo: str, backend: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    passes = BatchScorer(placed(algo, backend, device, dtype).eval(), packed(PACKINGS[0]))
    MonteCarlo(MaskCount(), 1)(passes, 0, [0, 1])  # So that the shared clean pass has served once before.
    costs = torch.from_numpy(passes.predicted_from_clean + passes.costs(*[passes.blocks.maskable] * 2))
    return torch.where(costs > 0, costs - np.log(common.VOCABULARY), 0)


@torch.inference_mode()
def decoded(algo: str, backend: str, device: torch.device, dtype: torch.dtype, way: str = "eager") -> Tensor:
    """Logits of passes that commit one block and read the next, for rows at different places."""
    model = placed(algo, backend, device, dtype)
    size, rng = model.config.block_size, np.random.default_rng(0)
    cached, settings = not model.config.one_block, EngineSettings(compile=way == "compiled")
    kind = ModelRunner if way == "eager" else GraphRunner
    network = kind(model.optimize_for_decoding().network, settings, FirstHitting(), np.zeros(3))
    request = RequestBuilder(SamplingParams(), model.config, model.tokenizer).from_prompt("")
    network.open({slot: Sequence(slot, request, seed=0) for slot in range(2)})
    logits = []
    for blocks in ((3, 126 // size), (1, 1), (1, 1), (1, 1)):  # They cross the end of the first span.
        network.commit([rng.integers(1000, size=count * size * cached).tolist() for count in blocks])
        inputs = rng.integers(1000, size=(2, size)), np.full((2, 1), size - 1), np.full(2, 0.5, np.float32)
        scores = network.predict(*(torch.from_numpy(x).to(device) for x in inputs))
        logits.append(scores[..., : common.VOCABULARY].clone())
    return torch.cat(logits)


def sampled(algo: str, reveal: str, device: torch.device) -> Tensor:
    """Greedy tokens of the whole loop, one-hot, from a second call, which runs on the graphs of the first."""
    options: dict[str, Any] = {"draft_length": 3} if "speculative" in reveal else {}
    options |= dict.fromkeys(["cuda_graph", "compile"], device.type == "cuda")
    sampler = BD3LMSampler(
        reveal=reveal, temperature=0, length=LENGTH + 8, batch_size=2, var_length=False, **options
    )
    model, prompts = placed(algo, "sdpa", device), ["1 " * (LENGTH - n) for n in (7, 12, 14)]
    sampler.generate(model, prompts=prompts, seed=1)
    if device.type == "cuda":  # Another model's graphs come and go, which must free nothing of this one's.
        BD3LMSampler(length=8, cuda_graph=True, compile=False).generate(placed("bd3lm", "sdpa", device))
        gc.collect()
        torch.cuda.empty_cache()
    rows = sampler.generate(model, prompts=prompts, seed=0, return_tensors=True)
    return torch.nn.functional.one_hot(rows[:, -20:], common.VOCABULARY).float()


@functools.cache
@torch.no_grad()
def greedy_in_bf16(algo: str, backend: str, device: torch.device) -> Tensor:
    """(2, tokens): the CPU's log-probability of each token that the defaults chose, and of its own choice."""
    sampler = BD3LMSampler(reveal="ordered", temperature=0, length=24, var_length=False)
    ours = placed(algo, backend, device, torch.bfloat16).optimize_for_decoding()
    (row,) = sampler.generate(ours, return_tensors=True).tolist()
    exact = reference_model(algo)
    model = Model(exact.config, exact.tokenizer, "sdpa", exact.backbone)
    log_probs = [model.log_probs([*row[:n], exact.config.mask_id])[0] for n in range(1, len(row))]
    pairs = [(each[token], each.max()) for each, token in zip(log_probs, row[1:], strict=True)]
    return torch.tensor(pairs).T + np.log(common.VOCABULARY)


@torch.inference_mode()
def drawn(device: torch.device, filters: tuple[TokenFilter, ...], as_in_a_graph: bool) -> Tensor:
    """The probabilities and the draws of 32 rows, which take the `filters` in turn."""
    generator, filters = torch.Generator().manual_seed(0), (filters * 32)[:32]
    logits = (3 * torch.randn(32, 1, common.VOCABULARY, generator=generator)).bfloat16().float()  # With ties.
    logits, uniform = (
        logits.to(device),
        torch.rand(32, 1, generator=generator, dtype=torch.float64).to(device),
    )
    if as_in_a_graph:
        level, lines = level_for(filters), tabulate(filters)
        table, zeros = torch.from_numpy(lines).to(device), torch.zeros_like(uniform, dtype=torch.long)
        function = compiled(fill_in, "sampling.compile=false", False) if device.type == "cuda" else fill_in
        tokens, _ = function(level, "sdpa", table, logits, uniform, zeros, zeros.clone())
        probs = filter_rows(level, logits[:, 0], table)[:, None]
    else:
        probs = torch.stack([own(row) for own, row in zip(filters, logits, strict=True)])
        tokens = draw(probs, uniform)
    return probs + torch.nn.functional.one_hot(tokens, common.VOCABULARY)


def head_loss(device: torch.device, dtype: torch.dtype, compiles: bool) -> Tensor:
    """At logits of about -100, as GPT-2's are, rounding them to bf16 would show."""
    torch.manual_seed(0)
    layer, hidden, targets = torch.nn.Linear(64, 2049), torch.randn(64, 64), torch.randint(2048, (64,))
    layer.weight.data, layer.bias.data = layer.weight.bfloat16().float(), layer.bias - 100
    inputs = (x.to(device) for x in (hidden.bfloat16().float(), targets, torch.ones(64)))
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        return Head(layer.to(device), 2048, compiles=compiles).loss(*inputs).detach()


@torch.no_grad()
def short_flex(device: torch.device, backend: str) -> Tensor:
    """Grouped heads and under 128 queries, where flex would pick its decoding kernel."""
    layout = AttentionLayout.from_batch(
        PackedBatch.from_boundaries(torch.zeros(64), torch.tensor([0, 20, 64])), 4, (0, 1)
    )
    noise = torch.randn(1, 15, 128, 64, generator=torch.Generator().manual_seed(0))
    q, k, v = noise.to(device).split([9, 3, 3], 1)
    return plan_class(backend, False)(layout, 64, device).attend(q[:, :, -64:], k, v)


def trained(device: torch.device) -> Tensor:
    """How three steps of the real training loop, with its defaults for the device, move the layers."""
    model = placed("bd3lm", "auto", CPU)
    before = torch.cat([p.detach().flatten() for p in model.backbone.blocks.parameters()])
    common.train_steps(model, device, 3, rows=2)
    return torch.cat([p.detach().cpu().flatten() for p in model.backbone.blocks.parameters()]) - before


def check_training(job: Job, algo: str, backend: str, dtype: torch.dtype) -> None:
    ours, exact = (algo, backend, job.device, dtype), (algo, "sdpa", CPU, torch.float32)
    tolerance, wanted = TOLERANCE[dtype], functools.cache(bind(gradients, *exact))
    job.compare(f"scores, {backend}, {dtype}", tolerance, bind(scores, *ours), bind(scores, *exact))
    for compiles in (False, True)[: 1 + (job.device.type == "cuda" and dtype == torch.bfloat16)]:
        job.compare(
            f"gradients, {backend}, {dtype}, {compiles=}", tolerance, bind(gradients, *ours, compiles), wanted
        )
    torch.compiler.reset()


def check_decoding(job: Job, algo: str, backend: str, dtype: torch.dtype) -> None:
    wanted = functools.cache(bind(decoded, algo, "sdpa", CPU, torch.float32))
    for way in ("eager", "graphed", "compiled")[: 3 if job.device.type == "cuda" else 1]:
        ours = bind(decoded, algo, backend, job.device, dtype, way)
        job.compare(f"logits, {backend}, {dtype}, {way}", TOLERANCE[dtype], ours, wanted)
    torch.compiler.reset()


def check_greedy_text(job: Job, algo: str, reveal: str, device: torch.device | None = None) -> None:
    sample = bind(sampled, algo, reveal)
    job.compare(f"greedy tokens, {reveal}", 1e-6, bind(sample, device or job.device), bind(sample, CPU))


def check_greedy_in_bf16(job: Job, algo: str, backend: str) -> None:
    both = bind(greedy_in_bf16, algo, backend, job.device)
    job.compare(f"greedy tokens, {backend}, bf16", 5e-2, lambda: both()[0], lambda: both()[1])


def check_head_and_loop(job: Job) -> None:
    for compiles in (False, True):
        ours, exact = (
            bind(head_loss, job.device, torch.bfloat16, compiles),
            bind(head_loss, CPU, torch.float32, False),
        )
        job.compare(f"the head's loss, {compiles=}", 2e-5, ours, exact)
    # Adam turns the rounding of a small gradient into a whole step, hence the wide margin.
    job.compare("three steps of the training loop", 0.3, bind(trained, job.device), bind(trained, CPU))


def check_filters(job: Job) -> None:
    mixed = (
        TokenFilter(0.7, 50, 0.8),
        TokenFilter(2, 30),
        TokenFilter(),
        TokenFilter(0),
        TokenFilter(1.3, None, 0.3, "within"),
    )
    batches = {"no filter": (TokenFilter(),), "a nucleus": (TokenFilter(p_nucleus=0.9),), "several": mixed}
    for name, filters in batches.items():
        ours, exact = bind(drawn, job.device, filters, True), bind(drawn, CPU, filters, False)
        job.compare(f"filter and draw, {name}", 1e-6, ours, exact)


def check_short_flex(job: Job) -> None:
    job.compare(
        "flex with few queries", 2e-3, bind(short_flex, job.device, "flex"), bind(short_flex, CPU, "sdpa")
    )
