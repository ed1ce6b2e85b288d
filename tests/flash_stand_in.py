"""flash-attn 2.8's two functions in plain torch, with its signatures and its checks on inputs."""

import itertools

import torch


def _check(q, k, v, ndim):
    assert q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16"
    assert q.dtype == k.dtype == v.dtype
    assert q.ndim == k.ndim == ndim and k.shape == v.shape
    assert q.shape[-2] % k.shape[-2] == 0 and q.shape[-1] == k.shape[-1] <= 256
    assert k.stride(-1) == v.stride(-1) == 1


def _attend(q, k, v, scale, causal):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for x in (k, v))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
        if causal:  # Aligned bottom-right.
            scores = scores.masked_fill(
                ~torch.ones(len(q), len(k), dtype=bool).tril(len(k) - len(q)), -torch.inf
            )
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
):
    _check(q, k, v, 3)
    for bounds, longest, x in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
        assert bounds.dtype == torch.int32 and bounds[0] == 0 and bounds[-1] == len(x)
        assert type(longest) is int and longest >= bounds.diff().max()
    spans = zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True)
    return torch.cat([_attend(q[a:b], k[c:d], v[c:d], softmax_scale, causal) for (a, b), (c, d) in spans])


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
):  # fmt: skip
    _check(q, k_cache, v_cache, 4)
    assert k is None and rotary_cos is None, "the stand-in neither appends nor rotates"
    assert not q.requires_grad, "there is no backward pass"
    assert cache_seqlens.dtype == torch.int32 and cache_seqlens.shape == (len(q),) == k_cache.shape[:1]
    assert cache_seqlens.max() <= k_cache.shape[1]
    rows = zip(q, k_cache, v_cache, cache_seqlens, strict=True)
    return torch.stack(
        [_attend(query, keys[:n], values[:n], softmax_scale, causal) for query, keys, values, n in rows]
    )
