"""Kernels that are chosen by timing, once on each machine. The clocks here are scripted."""

import itertools
import platform
import types
from pathlib import Path

import pytest
import torch

import bd3lm
from bd3lm.models import kv_cache
from bd3lm.models.backbones.dit import DiTBlock
from bd3lm.models.fast import decoding, layers, timing
from bd3lm.models.fast.fused_block import can_fuse
from bd3lm.models.fast.llama import FusedLayer
from bd3lm.models.weights import fingerprint
from bd3lm.samplers import runner
from tests.helpers import FAMILIES, assert_same_state, joint_model, lines, make_model, spy, state

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN serves x86 only")


def test_the_fingerprint_tells_weights_that_differ_in_one_bit():
    backbone = make_model().backbone
    before, weight = fingerprint(backbone), backbone.blocks[0].attn_qkv.weight.data
    assert fingerprint(make_model().backbone) == before
    weight[0, 0] = weight[0, 0].nextafter(torch.tensor(9.0))
    assert fingerprint(backbone) != before


@on_x86
def test_a_run_resumes_with_the_matrix_product_that_it_began_with(train, monkeypatch):
    calls, wide = [], ("model.hidden_size=128", "model.n_blocks=1", "lr_scheduler.decay_fraction=0")
    monkeypatch.setenv("BD3LM_MATMUL", "onednn")
    train("whole", *wide)
    train("cut", *wide, "trainer.max_steps=1")
    monkeypatch.setenv("BD3LM_MATMUL", "torch")
    spy(monkeypatch, layers, "onednn", lambda *arguments: calls.append(1))
    assert train("other", *wide)["matmul"] == "torch" and not calls
    assert train("cut", *wide)["matmul"] == "onednn" and calls
    assert_same_state(state("whole"), state("cut"))


def test_a_measurement_is_kept_and_outlives_a_damaged_file_and_a_cache_that_cannot_be_written(monkeypatch):
    def ask(answer):
        return timing.once("topic", lambda: answer)

    assert [ask(1), ask(2)] == [1, 1]
    next(Path("cache/bd3lm/measured").iterdir()).write_text("{")
    assert [ask(3), ask(4)] == [3, 3]
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    assert ask(5) == 5


def scripted_clock(monkeypatch, durations, repeats):
    ticks = itertools.accumulate(step for duration in durations for step in (0, duration))
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    monkeypatch.setattr(timing, "_REPEATS", repeats)
    monkeypatch.delenv("BD3LM_MATMUL")


@on_x86
@pytest.mark.parametrize(("durations", "winner"), [([1, 2, 9, 2], "onednn"), ([2, 9, 2, 1], "torch")])
def test_the_product_with_the_best_time_is_chosen(monkeypatch, durations, winner):
    scripted_clock(monkeypatch, durations, repeats=2)
    assert layers._time_training_products.__wrapped__() == winner


@on_x86
@torch.inference_mode()
def test_decoding_takes_the_fastest_product_for_its_rows(monkeypatch):
    scripted_clock(monkeypatch, [2, 1, 3, 4] * 2 + [4, 3, 2, 1] * 3, repeats=1)
    rankings, used = layers._time_decoding_products.__wrapped__(), []
    monkeypatch.setattr(layers, "_time_decoding_products", lambda: rankings)
    for name, way in layers._PRODUCTS.items():
        monkeypatch.setitem(layers._PRODUCTS, name, lambda *a, n=name, w=way: used.append(n) or w(*a))
    for rows in (1, 3, 4, 100):
        layers.linear(torch.randn(rows, 256), torch.randn(1024, 256))
    assert used == ["split", "split", "onednn", "onednn"]


@pytest.mark.parametrize("way", ["torch", "split", pytest.param("onednn", marks=on_x86)])
@pytest.mark.parametrize("rows", [1, 5, 200])
@torch.inference_mode()
def test_each_decoding_product_equals_torchs(monkeypatch, way, rows):
    monkeypatch.setattr(layers, "decoding_products", lambda rows: ["packed", way])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    weight, bias, x = torch.randn(1025, 256), torch.randn(1025), torch.randn(1, rows, 256)
    torch.testing.assert_close(layers.linear(x, weight, bias), x @ weight.T + bias, atol=1e-4, rtol=1e-4)


@on_x86
def test_mode_sample_packs_the_matrices_in_place_and_python_leaves_them(run, monkeypatch):
    rankings = [["split"]] + [["packed", "onednn"]] * 4
    monkeypatch.setattr(layers, "_time_decoding_products", lambda: rankings)
    monkeypatch.setattr(layers, "_time_training_products", lambda: "torch")
    monkeypatch.delenv("BD3LM_MATMUL")
    model, networks = joint_model(hidden_size=512, n_blocks=1), []
    model.save("model")
    before = fingerprint(model)
    spy(monkeypatch, runner, "arrange_weights", lambda network, *rows: networks.append(network))

    def matrices():
        return [m.weight for m in networks[-1].backbone.layers[0].modules() if hasattr(m, "is_packable")]

    for reveal, packed in [("bd3lm", True), ("ar", False)]:
        (expected,) = bd3lm.BD3LMSampler(reveal=reveal).generate(model, seed=1)
        run(reveal, "mode=sample", "checkpoint=model", f"sampling={reveal}", "sampling.num_samples=1")
        assert lines(f"{reveal}/samples.jsonl")[0]["token_ids"] == expected.token_ids
        assert [weight.is_mkldnn for weight in matrices()] == [packed] * 4
    assert fingerprint(model) == before and len(set(networks)) == 2
    weights = [weight.clone() for weight in matrices()]
    for rows in (4, 1):
        decoding.arrange_weights(networks[-1], rows, rows)
    torch.testing.assert_close(matrices(), weights, rtol=0, atol=0)

    first = bd3lm.Engine(model.optimize_for_decoding())
    bd3lm.Engine(model, reveal="ar", batch_size=1)  # It lays the shared weights out for one row.
    assert not any(weight.is_mkldnn for weight in matrices())
    first.step()
    assert all(weight.is_mkldnn for weight in matrices())


@on_x86
@pytest.mark.parametrize("family", FAMILIES)
def test_fused_layers_and_sliced_products_give_the_plain_logits(monkeypatch, family):
    monkeypatch.setattr(layers, "LARGE_WEIGHT", 1)
    monkeypatch.setattr(
        layers, "decoding_products", lambda rows: ["split" if rows == 1 else "packed", "torch"]
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, calls, logits = make_model("ar", family=family), [], []
    spy(monkeypatch, layers, "_row_product", lambda *_: calls.append(1))

    def decoded(prompts):
        logits.clear()
        sampler = bd3lm.BD3LMSampler(max_new_tokens=5, var_length=False)
        sampler.generate(
            model, prompts=prompts, seed=0, logits_processor=lambda _, x: logits.append(x.clone()) or x
        )
        return torch.cat(logits)

    batches = ["abc"], ["abc", "d"]
    expected = list(map(decoded, batches))
    model.optimize_for_decoding()
    torch.testing.assert_close(list(map(decoded, batches)), expected, atol=1e-4, rtol=0)
    is_fused = isinstance(model.backbone.layers[0], FusedLayer)
    assert calls and is_fused == (family in ("llama", "mistral", "qwen2", "qwen3"))


def test_a_large_batch_in_bfloat16_attends_by_two_products(monkeypatch):
    monkeypatch.setattr(layers, "has_bfloat16_kernels", lambda: True)
    q, (k, v) = torch.randn(32, 4, 3, 8), torch.randn(2, 32, 2, 9, 8)
    mask = torch.zeros(32, 1, 3, 9).masked_fill(
        torch.rand(32, 1, 3, 9).add(torch.eye(3, 9)) < 0.5, -torch.inf
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    monkeypatch.delattr(kv_cache, "sdpa")
    found = kv_cache.DecodeSDPA(mask.bfloat16(), 3).attend(q.bfloat16(), k.bfloat16(), v.bfloat16())
    torch.testing.assert_close(found.float(), expected.transpose(1, 2), atol=0.05, rtol=0)


def test_only_our_own_block_in_a_half_type_is_fused_and_only_where_it_fits(monkeypatch):
    class Own(DiTBlock):
        pass

    card = types.SimpleNamespace(shared_memory_per_block_optin=227 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    config = make_model(hidden_size=32).config
    assert can_fuse(block := DiTBlock(config, 0).bfloat16())
    assert not can_fuse(Own(config, 0).bfloat16()) and not can_fuse(DiTBlock(config, 0))
    card.shared_memory_per_block_optin = 99 * 1024
    assert not can_fuse(block)
