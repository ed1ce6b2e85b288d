"""A DiT block for a few tokens, as four matrix products that also do all the work between them.

A program computes a few outputs of a layer. It holds their whole weights, which it loads while the kernel
before it still runs. Each of its warps multiplies one slice of the inputs.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from bd3lm.models.fast.kernels.launching import launch, wait_for_inputs

# The outputs, tokens and warps of a program, for each product.
_TILES = {"qkv": (32, 8, 4), "out": (8, 8, 4), "up": (32, 8, 4), "down": (8, 8, 8)}


def _launch(kernel: Any, layer: str, x: Tensor, weight: Tensor, *args: Any, **options: Any) -> None:
    (n_outputs, n_inputs), (outputs, tokens, warps) = weight.shape, _TILES[layer]
    assert weight.is_contiguous()  # A copy would be read before it is written.
    n_tokens = x.numel() // n_inputs
    grid = n_outputs // outputs, triton.cdiv(n_tokens, tokens)
    part = max(triton.next_power_of_2(n_inputs) // warps, 16)
    sizes: dict[str, Any] = {
        "N_INPUTS": n_inputs,
        "OUTPUTS": outputs,
        "TOKENS": tokens,
        "WARPS": warps,
        "SLICE": part,
    }
    launch(kernel, grid, x.contiguous(), weight, n_tokens, *args, **sizes, **options, num_warps=warps)


def project_qkv(
    x: Tensor,
    gain: Tensor,
    shift: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    columns: Tensor,
) -> Tensor:
    """Normalise, project and rotate. Write the keys and values to the cache, and return the queries."""
    queries, (_, heads, capacity, dim) = x.new_empty(x.shape), keys.shape
    arguments = gain, shift, cos.contiguous(), sin.contiguous(), queries, keys, values, columns.contiguous()
    _launch(_project_qkv, "qkv", x, weight, *arguments, x.shape[1], capacity, HEADS=heads, DIM=dim)
    return queries


def finish_block(
    x: Tensor,
    attended: Tensor,
    out_weight: Tensor,
    attention_gate: Tensor,
    gain: Tensor,
    shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mlp_gate: Tensor,
) -> Tensor:
    """Add the attention's output and then the MLP's to `x`."""
    middle, hidden, out = (
        x.new_empty(x.shape),
        x.new_empty(*x.shape[:-1], len(up_weight)),
        x.new_empty(x.shape),
    )
    _launch(_add_update, "out", attended, out_weight, None, attention_gate, x.contiguous(), middle)
    _launch(_expand, "up", middle, up_weight, gain, shift, up_bias, hidden)
    _launch(_add_update, "down", hidden, down_weight, down_bias, mlp_gate, middle, out)
    return out


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    n_rows: tl.tensor,
    inputs: tl.tensor,
    N_INPUTS: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """Return (warps, rows, slice). Weights are evicted first, which leaves the L2 cache to the KV cache."""
    row = rows[None, :, None]
    return tl.load(
        matrix + row * N_INPUTS + inputs, (row < n_rows) & (inputs < N_INPUTS), 0.0, eviction_policy=EVICT
    )


@triton.jit
def _slices(WARPS: tl.constexpr, SLICE: tl.constexpr) -> tl.tensor:
    """Return the inputs of each warp, (warps, 1, slice)."""
    return tl.arange(0, WARPS)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]


@triton.jit
def _mean(x: tl.tensor, N_INPUTS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(x, 2, keep_dims=True), 0, keep_dims=True) / N_INPUTS


@triton.jit
def _layer_norm(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, inputs: tl.tensor, N_INPUTS: tl.constexpr
) -> tl.tensor:
    wide = x.to(tl.float32)
    centred = tl.where(inputs < N_INPUTS, wide - _mean(wide, N_INPUTS), 0.0)
    return (centred * tl.rsqrt(_mean(centred * centred, N_INPUTS) + 1e-5) * gain + shift).to(x.dtype)


@triton.jit
def _product(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Return (tokens, outputs) in float32."""
    return tl.sum(tl.dot(weights, x.permute(0, 2, 1)), 0).T


@triton.jit
def _project_qkv(
    x: tl.tensor,
    weight: tl.tensor,
    n_tokens: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    N_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    SLICE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    # Features that rotate together, i and i + DIM / 2, are neighbours among a program's outputs.
    first = tl.program_id(0) * OUTPUTS
    kind, index = first // N_INPUTS, first % N_INPUTS + tl.arange(0, OUTPUTS)
    head, feature = index // DIM, index % DIM // 2 + index % 2 * (DIM // 2)
    tokens, inputs = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), _slices(WARPS, SLICE)
    weights = _load_rows(
        weight, kind * N_INPUTS + head * DIM + feature, 3 * N_INPUTS, inputs, N_INPUTS, "evict_first"
    )
    gains, shifts = (
        tl.load(gain + inputs, inputs < N_INPUTS, 0.0),
        tl.load(shift + inputs, inputs < N_INPUTS, 0.0),
    )

    wait_for_inputs(OVERLAPS)
    rows = _load_rows(x, tokens, n_tokens, inputs, N_INPUTS, "")
    token = tokens[:, None]
    is_token = token < n_tokens
    cosines = tl.load(cos + token * DIM + feature, is_token & (kind < 2), 1.0)  # Values do not rotate.
    sines = tl.load(sin + token * DIM + feature, is_token & (kind < 2), 0.0)
    column = tl.load(columns + token, is_token, 0)
    out = _product(_layer_norm(rows, gains, shifts, inputs, N_INPUTS), weights)
    low, high = out.reshape(TOKENS, OUTPUTS // 2, 2).split()
    out = out * cosines + tl.join(high, low).reshape(TOKENS, OUTPUTS) * sines
    in_cache = ((token // width * HEADS + head).to(tl.int64) * capacity + column) * DIM + feature
    tl.store(queries + token * N_INPUTS + head * DIM + feature, out, is_token & (kind == 0))
    tl.store(keys + in_cache, out, is_token & (kind == 1))
    tl.store(values + in_cache, out, is_token & (kind == 2))


@triton.jit
def _expand(
    x: tl.tensor,
    weight: tl.tensor,
    n_tokens: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    N_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    SLICE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """out = gelu(layer_norm(x) @ weight.T + bias)"""
    outputs, n_outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.num_programs(0) * OUTPUTS
    tokens, inputs = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), _slices(WARPS, SLICE)
    weights, biases = (
        _load_rows(weight, outputs, n_outputs, inputs, N_INPUTS, "evict_first"),
        tl.load(bias + outputs),
    )
    gains, shifts = (
        tl.load(gain + inputs, inputs < N_INPUTS, 0.0),
        tl.load(shift + inputs, inputs < N_INPUTS, 0.0),
    )

    wait_for_inputs(OVERLAPS)
    rows = _load_rows(x, tokens, n_tokens, inputs, N_INPUTS, "")
    y = _product(_layer_norm(rows, gains, shifts, inputs, N_INPUTS), weights) + biases
    y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # tanh-GELU, with 2 sqrt(2 / pi).
    tl.store(out + tokens[:, None] * n_outputs + outputs, y, tokens[:, None] < n_tokens)


@triton.jit
def _add_update(
    x: tl.tensor,
    weight: tl.tensor,
    n_tokens: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    N_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    SLICE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """out = residual + gate * (x @ weight.T + bias)"""
    outputs, n_outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.num_programs(0) * OUTPUTS
    tokens, inputs = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), _slices(WARPS, SLICE)
    weights, gates = (
        _load_rows(weight, outputs, n_outputs, inputs, N_INPUTS, "evict_first"),
        tl.load(gate + outputs),
    )
    biases = 0.0 if bias is None else tl.load(bias + outputs)

    wait_for_inputs(OVERLAPS)
    rows = _load_rows(x, tokens, n_tokens, inputs, N_INPUTS, "")
    place, is_token = tokens[:, None] * n_outputs + outputs, tokens[:, None] < n_tokens
    before = tl.load(residual + place, is_token)
    tl.store(out + place, before + gates * (_product(rows, weights) + biases), is_token)
