import sys
import types
from dataclasses import replace

import numpy as np
import pytest
import torch

import bd3lm
from bd3lm import UserError
from bd3lm.data.batch import Role
from bd3lm.models.attention import flash, flex, sdpa
from bd3lm.models.attention.backends import choose_backend
from bd3lm.models.attention_mask import CLEAN, NOISY, AttentionLayout, Window, dense_mask
from tests import flash_stand_in, reference
from tests.checkpoints.test_families import OPEN
from tests.helpers import counting_compiler, make_batch

CPU = torch.device("cpu")
SHAPES = {
    "bd3lm": (4, (CLEAN, NOISY)),
    "wide": (48, (CLEAN, NOISY)),
    "mdlm": (10_000, (NOISY,)),
    "ar": (1, (CLEAN,)),
}


def random_layout(kind, length, seed):
    rng = np.random.default_rng(seed)
    rows = [
        np.diff([0, *sorted(rng.choice(np.arange(1, length + 1), count, replace=False))]) for count in (1, 4)
    ]
    batch, _ = make_batch(rows, length)
    return batch, AttentionLayout.from_batch(batch, *SHAPES[kind])


@pytest.mark.parametrize("kind", SHAPES)
def test_the_predicate_is_the_table_of_the_method(kind):
    batch, layout = random_layout(kind, 60, 0)
    mask, (size, streams) = dense_mask(layout.coords, layout.coords)[:, 0], SHAPES[kind]
    for row in range(2):
        segment, position, role = (
            x.view(2, -1)[row].tolist() * len(streams)
            for x in (batch.segment_ids(), batch.position_ids, batch.roles)
        )
        places = [(streams[i // 60] == NOISY, position[i]) for i in range(layout.seq_len)]
        for q in (i for i in range(layout.seq_len) if role[i] != Role.PAD):
            expected = [
                segment[k] == segment[q] and reference.sees(places[q], places[k], size)
                for k in range(layout.seq_len)
            ]
            assert mask[row, q].tolist() == expected


KINDS = [
    *((kind, None) for kind in SHAPES),
    ("bd3lm", Window(70)),
    ("mdlm", Window(3)),
    ("bd3lm", Window(300)),
]


@pytest.mark.parametrize(("kind", "window"), KINDS)
@pytest.mark.parametrize(("length", "cpu_kernel"), [(100, True), (200, False), (600, True)])
def test_tiles_give_the_dense_outputs_and_gradients(monkeypatch, kind, window, length, cpu_kernel):
    monkeypatch.setattr(sdpa, "_has_cpu_kernel", lambda x: cpu_kernel)
    monkeypatch.setattr(sdpa, "_KEPT_MASK_ENTRIES", 50_000)
    layout = replace(random_layout(kind, length, length)[1], window=window)
    for queries in {length, layout.seq_len}:
        q = torch.randn(2, 4, queries, 8, requires_grad=True)
        k, v = (torch.randn(2, 2, layout.seq_len, 8, requires_grad=True) for _ in range(2))
        scores = q @ k.repeat_interleave(2, 1).mT * 0.5
        hidden = ~dense_mask(layout.coords, layout.coords, window)[:, :, -queries:]
        expected = (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)).transpose(
            1, 2
        )
        got, weights = (sdpa.TiledSDPA(layout, length, CPU).attend(q, k, v, 0.5), torch.randn_like(expected))
        results = [(out, *torch.autograd.grad(out, (q, k, v), weights)) for out in (got, expected)]
        torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)


def test_empty_tiles_are_skipped():
    def share(rows):
        plan = sdpa.TiledSDPA(
            AttentionLayout.from_batch(make_batch(rows, 1024)[0], 4, (CLEAN, NOISY)), 1024, CPU
        )
        return sum(128 * (run.stop - run.start) for tile in plan.tiles for run in tile.keys) / 2048**2

    assert share([[1024]]) == (36 + 36 + 8) / 256
    assert share([[256] * 4]) == (12 + 12 + 8) / 256


@pytest.mark.parametrize(("kind", "window"), KINDS)
@pytest.mark.parametrize("length", [32, 200, 640])
def test_the_flex_mask_is_the_predicate(kind, window, length):
    for seed in range(4):
        layout = replace(random_layout(kind, length, seed)[1], window=window)
        for queries in {length, layout.seq_len}:
            mask = flex.block_mask(layout, queries, CPU)

            def spread(counts, indices, queries=queries, width=layout.seq_len):
                listed = torch.arange(indices.shape[-1]) < counts[..., None]
                table = torch.zeros_like(listed).scatter(-1, indices.long(), listed)[:, 0]
                return table.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :queries, :width]

            asked = mask.mask_mod(
                torch.arange(2)[:, None, None],
                0,
                torch.arange(queries)[:, None],
                torch.arange(layout.seq_len),
            )
            effective = spread(mask.full_kv_num_blocks, mask.full_kv_indices) | (
                spread(mask.kv_num_blocks, mask.kv_indices) & asked
            )
            assert torch.equal(effective, dense_mask(layout.coords, layout.coords, window)[:, 0, -queries:])


@torch.no_grad()
def test_compiled_flex_agrees_with_sdpa():
    for seed in range(2):
        _, layout = random_layout("bd3lm", 256, seed)
        q, k, v = torch.randn(3, 2, 2, 512, 16).unbind()
        torch.testing.assert_close(
            flex.FlexPlan(layout, 256, CPU).attend(q, k, v), sdpa.TiledSDPA(layout, 256, CPU).attend(q, k, v)
        )


@pytest.mark.parametrize(
    ("backend", "task", "message"),
    [
        ("flash", "training", "two streams"),
        ("flash", "decoding", "speculative"),
        ("flex", "training", "backward"),
        ("flex", "decoding", "cache"),
    ],
)
def test_a_back_end_that_cannot_serve_is_refused_by_name(fake_flash, backend, task, message):
    with pytest.raises(UserError, match=f"{backend}.*{message}"):
        choose_backend(backend, task, "blocks", CPU, torch.bfloat16, frozenset([16]))


def test_auto_on_a_gpu_prefers_the_fast_paths(fake_flash):
    cases = [("training", "blocks"), ("training", "causal"), ("decoding", "full"), ("decoding", "blocks")]
    chosen = [
        choose_backend("auto", *case, torch.device("cuda"), torch.bfloat16, frozenset([64])) for case in cases
    ]
    assert chosen == ["flex", "flash", "flash", "sdpa"]


def test_a_back_end_must_serve_the_heads_of_every_layer(monkeypatch):
    network = bd3lm.load(OPEN / "diffusion-gemma").network  # Its heads have 8 and 16 features.
    monkeypatch.setattr(type(network), "device", torch.device("cuda"))
    assert network.backend_for("training", "blocks") == "sdpa"


def test_triton_decodes_only_when_it_is_asked_for_and_can(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))

    def choose(requested, task, dtype=torch.bfloat16, head_dim=64, device="cuda"):
        return choose_backend(requested, task, "blocks", torch.device(device), dtype, frozenset([head_dim]))

    assert [choose("triton", "decoding"), choose("triton", "training"), choose("auto", "decoding")] == [
        "triton",
        "flex",
        "sdpa",
    ]
    for change, reason in (
        ({"dtype": torch.float32}, "bf16"),
        ({"head_dim": 96}, "not 96"),
        ({"device": "cpu"}, "GPU"),
    ):
        with pytest.raises(UserError, match=f"triton cannot serve decoding.*{reason}"):
            choose("triton", "decoding", **change)


def test_flash_attn_4_is_not_taken_for_version_2(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    assert flash.FlashPlan(random_layout("mdlm", 40, 0)[1], 40, CPU).kernel.__name__ == "varlen_attn"


def test_sdpa_keeps_cudnn_out_on_a_gpu_and_leaves_torchs_setting_as_it_was(monkeypatch):
    monkeypatch.setattr(
        sdpa.F, "scaled_dot_product_attention", lambda *_, **__: torch.backends.cuda.cudnn_sdp_enabled()
    )
    assert sdpa.sdpa(*torch.empty(3, 1, 1, 4, 8, device="meta"), None, None) is False
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_flash_attn_that_does_not_import_or_run_names_its_switch(monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    layout = random_layout("mdlm", 40, 0)[1]
    with (
        monkeypatch.context() as broken,
        pytest.raises(UserError, match=r"undefined symbol.*attn_backend=sdpa"),
    ):
        broken.syspath_prepend(tmp_path)
        flash.FlashPlan(layout, 40, CPU)
    with pytest.raises(UserError, match=r"FlashAttention failed.*attn_backend=sdpa"):
        flash.FlashPlan(layout, 40, CPU).attend(*torch.randn(3, 2, 2, 40, 16))  # torch's kernel needs a GPU.


@pytest.mark.parametrize("kind", ["ar", "mdlm"])
def test_torchs_own_kernel_serves_where_flash_attn_is_absent(monkeypatch, kind):
    monkeypatch.setattr(flash, "unavailable", lambda device, dtype: None)

    def kernel(q, k, v, *bounds, scale, window_size):
        assert q.shape == k.shape
        causal = {(-1, 0): True, bounds[2:]: False}[window_size]
        return flash_stand_in.flash_attn_varlen_func(q, k, v, *bounds, softmax_scale=scale, causal=causal)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    _, layout = random_layout(kind, 40, 0)
    inputs = *torch.randn(2, 8, 40, 16).half().split([4, 2, 2], 1), 0.5
    plan = flash.FlashPlan(layout, 40, CPU)
    expected = sdpa.TiledSDPA(layout, 40, CPU).attend(*inputs)
    torch.testing.assert_close(plan.attend(*inputs), expected, atol=0.01, rtol=0.01)
    with pytest.raises(UserError, match="needs flash-attn"):
        choose_backend("flash", "decoding", "full", CPU, torch.float16, frozenset([16]))


def test_flash_attns_autograd_function_does_not_break_the_graph(fake_flash, monkeypatch):
    class Varlen(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, query_bounds, key_bounds):
            return q + k + v

        @staticmethod
        def backward(ctx, grad):
            return grad, grad, grad, None, None

    monkeypatch.setattr(flash_stand_in, "flash_attn_varlen_func", lambda *args, **_: Varlen.apply(*args[:5]))
    graphs = counting_compiler(monkeypatch)
    plan = flash.FlashPlan(random_layout("mdlm", 40, 0)[1], 40, CPU, static=True)
    torch.compile(plan.attend)(*(torch.randn(2, 2, 40, 16, requires_grad=True) for _ in range(3)))
    assert len(graphs) == 1


def test_a_choice_is_announced_once_for_all_patterns_and_types(caplog):
    with caplog.at_level("INFO", "bd3lm"):
        for pattern, dtype in (("blocks", torch.float32), ("causal", torch.bfloat16)):
            choose_backend("auto", "training", pattern, CPU, dtype, frozenset([16]))
    assert caplog.messages == ["Attention for training on cpu: sdpa."]
