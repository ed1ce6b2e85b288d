"""Our Triton kernels against float64 PyTorch. Under TRITON_INTERPRET=1 these run on a CPU too."""

import copy
import functools
import itertools
from unittest import mock

import torch
from torch import Tensor

from bd3lm.models.attention.triton import TritonDecodePlan
from bd3lm.models.backbones.dit import DiTBlock, RotaryEmbedding
from bd3lm.models.fast import decoding
from bd3lm.models.fast.kernels import ops
from bd3lm.models.kv_cache import DecodeCache, DecodeSDPA, KVCache
from bd3lm.samplers.cuda_graphs.capture import capture
from bd3lm.samplers.cuda_graphs.filters import draw_rows, level_for, tabulate
from bd3lm.samplers.filters import TokenFilter, draw
from benchmarks import common
from benchmarks.gpu_check.jobs import Job

CPU = torch.device("cpu")
FILTERS = (
    TokenFilter(),
    TokenFilter(p_nucleus=0.9),
    TokenFilter(0.7, None, 0.5),
    TokenFilter(1.3, None, 0.3, "within"),
)
# Batches in which all rows have one filter, and one in which they differ.
BATCHES = *((each,) for each in FILTERS), (*FILTERS, TokenFilter(temperature=0))


def attention(
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    heads: int,
    kv_heads: int,
    width: int,
    span: int,
    dim: int,
) -> tuple[Tensor, Tensor]:
    """Return our result and the exact one, for rows of different lengths under a random mask."""
    torch.manual_seed(0)
    q = (2 * torch.randn(rows, width, heads, dim)).to(dtype).transpose(1, 2)
    k, v = torch.randn(2, rows, kv_heads, span + 16, dim).to(dtype)
    n_cached = torch.linspace(span - width, 0, rows).long()
    key, own = torch.arange(span), (n_cached[:, None] + torch.arange(width))[:, None, :, None]
    seen = (key == own) | ((torch.rand(rows, 1, width, span) < 0.7) & (key < own.amax(2, keepdim=True)))
    mask = torch.where(seen, 0.0, -torch.inf)
    exact = DecodeSDPA(mask.double(), width).attend(
        q.double(), *(x[:, :, :span].double() for x in (k, v)), 0.2
    )
    k, v = (x.to(device)[:, :, :span] for x in (k, v))
    return ops.attend(q.to(device), k, v, mask.to(device, dtype), n_cached.to(device), 0.2), exact


@torch.no_grad()
def block(
    device: torch.device, dtype: torch.dtype, hidden_size: int, heads: int, rows: int, width: int
) -> tuple[Tensor, Tensor]:
    """Return what a fused block adds to its input and writes to the cache, and the same of a plain one."""
    model = common.our_model("tiny", 4, 64, hidden_size=hidden_size, n_heads=heads, n_blocks=1)
    for parameter in model.backbone.blocks.parameters():
        parameter.copy_((parameter + torch.randn_like(parameter) * parameter.shape[-1] ** -0.5).to(dtype))
    x, columns = (
        torch.randn(rows, width, hidden_size).to(dtype),
        3 * torch.arange(rows)[:, None] + torch.arange(width),
    )
    mask = torch.where(torch.arange(64) <= columns[:, None, :, None], 0.0, -torch.inf)

    def run(layer: DiTBlock, condition: Tensor) -> Tensor:
        place, kind = condition.device, condition.dtype
        cache, at = KVCache(model.backbone, rows + 1, place, kind), columns.to(place)
        cache.grow(80)
        stores = DecodeCache(cache, torch.arange(rows, device=place)[:, None], at, 64)
        rotary, bias = RotaryEmbedding(hidden_size // heads)(at), mask.to(place, kind)
        is_fused = type(layer) is not DiTBlock
        plan = TritonDecodePlan(bias, at[:, 0].contiguous(), width) if is_fused else DecodeSDPA(bias, width)
        out = layer(x.to(place, kind), condition, rotary, plan, stores, None)
        return torch.cat(
            [y.flatten() for y in (out.cpu() - x.flatten(0, 1), cache.keys[0].cpu(), cache.values[0].cpu())]
        )

    plain = copy.deepcopy(model.backbone).double()
    condition = plain.sigma_map(torch.zeros(()))
    with mock.patch.object(decoding, "can_fuse", lambda layer: True):
        fused = model.place(device, dtype).optimize_for_decoding().backbone.blocks[0]
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        ours = run(fused, condition.to(device, dtype))
    return ours, run(plain.blocks[0], condition)


def draws(
    device: torch.device, filters: tuple[TokenFilter, ...], size: int, each: int
) -> tuple[Tensor, Tensor]:
    """Return our tokens and the exact ones, for `each` row of several kinds, with the filters in turn."""
    torch.manual_seed(0)
    noise = torch.randn(each, size)
    banned = torch.where(torch.rand(each, size) < 0.9, -torch.inf, noise)
    banned[:, -1] = 0.5
    # Flat, peaked and far from 0, with many ties, nearly all banned, and one token far above the rest.
    kinds = (
        0.1 * noise,
        5 * noise - 100,
        (2 * noise).round(),
        banned,
        noise + 30 * (noise == noise.amax(1, True)),
    )
    logits = torch.cat(kinds)
    filters = (filters * len(logits))[: len(logits)]
    uniform = torch.rand(len(logits), dtype=torch.float64)
    uniform[0], uniform[-1] = 0, 1 - 2**-53 if filters[-1].p_nucleus < 1 else 0.5
    level, table = level_for(filters), tabulate(filters)
    inputs = [x.to(device) for x in (logits, torch.from_numpy(table), uniform)]

    def draw_each(rows: int) -> Tensor:
        parts = zip(*(x.split(rows) for x in inputs), strict=True)
        return torch.cat([draw_rows(level, x.clone(), lines, u, "triton") for x, lines, u in parts])

    ours = [draw_each(len(logits))]
    if device.type == "cuda":  # Only in a graph do kernels follow so closely that they overlap.
        graph, tokens = capture(lambda: draw_each(1), device, None)
        for _ in range(20):
            graph.replay()
            ours.append(tokens.clone())
    probs = torch.stack([own(row) for own, row in zip(filters, logits, strict=True)])
    return torch.cat(ours), draw(probs, uniform).repeat(len(ours))


def _compare(job: Job, tolerance: float, function: object, *arguments: object) -> None:
    both = functools.cache(functools.partial(function, job.device, *arguments))
    job.compare(f"{function.__name__}{arguments}", tolerance, lambda: both()[0], lambda: both()[1])


def check_attention(job: Job) -> None:
    shapes = (
        (1, 12, 12, 4, 1024, 64),
        (64, 12, 12, 8, 1152, 64),
        (3, 9, 3, 5, 200, 64),
        (2, 32, 8, 20, 4096, 128),
    )
    for shape in (*shapes, (2, 4, 4, 256, 256, 32), (40, 4, 4, 1, 77, 16), (16, 8, 2, 33, 512, 128)):
        _compare(job, 1e-2, attention, torch.bfloat16, *shape)


def check_block(job: Job) -> None:
    for shape in ((768, 12, 1, 4), (768, 12, 4, 8), (1024, 16, 3, 5), (96, 6, 2, 3)):
        _compare(job, 2e-2, block, torch.bfloat16, *shape)


def check_draws(job: Job) -> None:
    for filters, size in [*itertools.product(BATCHES, (50_258, 258)), (BATCHES[-1], 151_936)]:
        _compare(job, 0, draws, filters, size, 16)
