"""Training a mixture of experts: the router's loss and load, and the stacked weights."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import bd3lm
from bd3lm.diffusion.objectives.bd3lm import run_objective
from bd3lm.models import experts
from bd3lm.training.optimizers import Muon
from tests import graph_stand_in
from tests.helpers import (
    counting_compiler,
    make_batch,
    make_model,
    randomise,
    save_transformer,
    spy,
    state,
    toy,
    transformer_config,
)


def training(corpus):
    save_transformer("moe", "qwen3_moe")
    own = [each for each in toy(corpus) if not each.startswith(("model.", "data.tokenizer"))]
    return "model=pretrained", "model.name_or_path=moe", *own, "model.length=32", "optim.lr=0.01"


@pytest.mark.parametrize("grouped", [False, True])
def test_our_experts_give_transformers_outputs_and_gradients(monkeypatch, grouped):
    theirs, calls = randomise(qwen.Qwen3MoeExperts(transformer_config("qwen3_moe", 10))), []
    theirs.config._experts_implementation = "eager"
    spy(monkeypatch, torch.nn.functional, "grouped_mm", lambda *_, **__: calls.append(1))
    x, weights = torch.randn(9, 32, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    chosen = torch.tensor([[0, 3], [3, 1], [1, 0]] * 3)  # Expert 2 gets no token.
    with torch.autocast("cpu", enabled=grouped):
        ours = experts.Experts(theirs)(x, chosen, weights)
    results = [
        (out, *torch.autograd.grad(out.sin().sum(), [x, weights, *theirs.parameters()]))
        for out in (ours, theirs(x, chosen, weights))
    ]
    torch.testing.assert_close(*results, atol=0.15 if grouped else 1e-5, rtol=0.02 * grouped)
    assert len(calls) == 2 * grouped


def test_the_routers_loss_is_transformers_over_the_real_tokens():
    model, seen = make_model(family="qwen3_moe"), []
    for router in experts.routers_of(model):
        router.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    rows = make_batch([[5, 6], [3]], 16)[0]
    batch = model.objective.prepare_batch(rows, model.noise, np.random.default_rng(0).spawn(2), 11)
    entries = run_objective(model.objective, model.network, batch, {})
    real = (torch.arange(16) < torch.tensor([[11], [3]])).repeat(1, 2)
    wanted = 0.001 * qwen.load_balancing_loss_func(tuple(seen), 4, 2, real)
    torch.testing.assert_close(entries["router_loss"], wanted)
    routers = [router.weight for router in experts.routers_of(model)]
    gradients = (torch.autograd.grad(x, routers, retain_graph=True) for x in (entries["router_loss"], wanted))
    torch.testing.assert_close(*gradients, atol=1e-9, rtol=1e-3)
    counts = [scores[real.flatten()].topk(2).indices.flatten().bincount(minlength=4) for scores in seen]
    torch.testing.assert_close(entries["expert_load"], torch.stack(counts) / 28)
    plain = model.objective.forward(model.network, replace(batch, is_real=None))["loss"]
    torch.testing.assert_close(entries["loss"], plain + wanted)


def test_the_load_is_logged_and_the_loss_evens_it(run, refused, corpus):
    spreads = []
    for weight in (0, 10):
        options = "trainer.max_steps=8", "trainer.log_every_n_steps=4", f"model.router_loss_weight={weight}"
        figures = run(f"run{weight}", *training(corpus), *options)
        with Path(f"run{weight}/logs/version_0/expert_load.csv").open() as file:
            table = np.array(list(csv.reader(file))[1:], dtype=float)
        assert table[:, :2].tolist() == [[step, layer] for step in (1, 4, 8) for layer in (0, 1)]
        assert table[:, 2:].sum(1) == pytest.approx(1, abs=1e-3) and (figures["train_router_loss"] > 0) == (
            weight > 0
        )
        spreads.append(table[-2:, 2:].mean(0).std())
    assert spreads[1] < spreads[0] / 2
    assert "expert_load_max" in Path("run0/logs/version_0/metrics.csv").read_text()
    assert "mixture of experts" in refused(*toy(corpus), "model.router_loss_weight=0.1")


def test_a_model_that_has_a_router_loss_weight_can_get_a_drafter(run, corpus):
    options = training(corpus)
    run("run", *options, "algo=ar", "model.router_loss_weight=0.1")
    options = [each for each in options if "name_or_path" not in each]
    figures = run("drafter", *options, "checkpoint=run", "model.lora.rank=2", "model.lora.noisy_only=true")
    assert "train_router_loss" not in figures and bd3lm.load("drafter").config.drafter


def test_muon_treats_each_expert_as_a_matrix():
    stack = torch.nn.Parameter(torch.randn(3, 16, 8))
    stack.grad = torch.randn(3, 16, 8)
    apart = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack]
    for matrix, grad in zip(apart, stack.grad, strict=True):
        matrix.grad = grad.clone()
    for parameters in ([stack], apart):
        Muon([{"params": parameters, "in_layers": True}], 0.1, weight_decay=0.1).step()
    torch.testing.assert_close(stack, torch.stack(apart))


@pytest.mark.parametrize("more", [["optim=muon"], ["model.lora.rank=2", "trainer.precision=bf16"]], ids=str)
def test_fsdp_and_checkpointing_train_as_one_process_does(run, corpus, more):
    options = (
        *training(corpus),
        *more,
        "loader.batch_size=2",
        "loader.global_batch_size=4",
        "model.router_loss_weight=1",
    )
    one = run("one", *options)
    two = run("two", *options, "trainer.devices=2", "strategy=fsdp", "training.activation_checkpointing=true")
    for name in ("val_nelbo", "train_router_loss"):
        assert two[name] == pytest.approx(one[name], abs=2e-2 if "trainer.precision=bf16" in more else 1e-3)
    name = "backbone.lm.model.layers.0.mlp.experts.down_proj"
    before, *after = (bd3lm.load(x, algo="bd3lm").weights()[name] for x in ("moe", "one", "two"))
    assert (after[0] - after[1]).norm() < 0.2 * (after[0] - before).norm()
    assert "optim=muon" not in more or set(state("one")["optimizer"][name]) == {"momentum"}


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"]], ids=str)
def test_a_layer_of_experts_compiles_to_one_graph(run, corpus, monkeypatch, more):
    options = *training(corpus), *more, "trainer.precision=bf16", "training.activation_checkpointing=true"
    eager, graphs = run("eager", *options), counting_compiler(monkeypatch)
    compiled = run("compiled", *options, "training.compile=true")
    assert sum("grouped_mm" in graph.code for graph in graphs) == 1
    assert compiled["train_router_loss"] == pytest.approx(eager["train_router_loss"], rel=1e-2)


def test_experts_decode_in_graphs_only_where_no_pass_waits(monkeypatch):
    model = make_model(family="qwen3_moe").place("cpu", torch.bfloat16)
    settings = {"num_samples": 3, "length": 16, "var_length": False, "temperature": 0, "seed": 0}
    wanted = bd3lm.BD3LMSampler(**settings).generate(model)
    graph_stand_in.install(monkeypatch)
    assert bd3lm.BD3LMSampler(**settings, cuda_graph=True).generate(model) == wanted
    assert bd3lm.Engine(model.place("cpu", torch.float32)).graph_runner is None
    with pytest.raises(bd3lm.UserError, match="cannot run in CUDA graphs"):
        bd3lm.Engine(model, cuda_graph=True)
