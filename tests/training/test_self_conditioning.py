"""`algo.self_conditioning` in training and in decoding, against the float64 reference."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import bd3lm
from bd3lm.diffusion.objectives.bd3lm import run_objective
from bd3lm.samplers.block import Block
from tests import graph_stand_in, reference
from tests.diffusion.test_loss import with_gradients
from tests.diffusion.test_refinements import LENGTH, TOTAL, Case
from tests.helpers import assert_same_state, make_model, save_transformer, state, toy
from tests.samplers.test_loop import PROMPTS, generate
from tests.training.test_refining import data_of

ON, DOWN = "algo.self_conditioning=true", "backbone.self_conditioning.down.weight"
UNIFORM = {"process": "uniform", "noise": "loglinear"}


def only_at(positions, log_probs):
    """The probabilities at these positions, and zeros elsewhere."""
    return log_probs.detach().exp() * torch.tensor([i in positions for i in range(len(log_probs))])[:, None]


@pytest.mark.parametrize("settings", [{}, {"block_size": LENGTH}, {"family": "llama"}], ids=str)
def test_the_loss_gives_half_of_the_rows_a_first_pass_without_gradients(monkeypatch, settings):
    case, expected = Case("bd3lm", "loglinear", self_conditioning=True, **settings), 0
    coins = torch.tensor([0.1, 0.7, 0.4, 0.9, 0.2, 0.6])[: len(case.inputs.tokens)]
    monkeypatch.setattr(torch, "rand", lambda *_, **__: coins)
    for start, clean, [(noisy, _)] in case.segments():
        first = reference.log_probs(case.model, clean, noisy)
        previous = only_at(case.masks(noisy), first) if coins[start // LENGTH] < 0.5 else None
        second = reference.log_probs(case.model, clean, noisy, previous=previous)
        expected -= (
            sum(second[i, clean[i]] * case.draws[0].weight[start + i] for i in case.masks(noisy)) / TOTAL
        )
        expected -= sum(second[i, clean[i]] for i in case.leading(clean)) / TOTAL
    loss = run_objective(case.model.objective, case.model.network, case.inputs, {})["loss"]
    torch.testing.assert_close(
        with_gradients(case.model, loss), with_gradients(case.model, expected), atol=2e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({}, {}),
        ({}, {"kv_cache": False}),
        ({}, {"reveal": "confidence", "confidence_threshold": 0.4}),
        ({}, {"reveal": "remasking", "num_steps": 6, "eta": 0.5}),
        ({"algo": "self_correcting"}, {"reveal": "editing", "edit_threshold": 0.3}),
        ({"algo": "mdlm", "scale": 0.5}, {}),  # Rounding errors grow with each of its many passes.
        ({"family": "gpt2"}, {}),
        (UNIFORM, {"num_steps": 3}),
    ],
    ids=str,
)
def test_each_pass_is_given_the_one_before_it_in_its_block(monkeypatch, settings, rule):
    model, predict, last, n_checked = make_model(self_conditioning=True, **settings), Block.predict, {}, [0]

    def checked(block, wanted, active=None, copies=None, rate=None):
        logits = predict(block, wanted, active, copies, rate)
        for row, sequence in enumerate(block.sequences if copies is None else ()):
            start, key = sequence.block_start, (block, row)
            if not active[row]:
                continue
            ids = [*sequence.tokens[:start], *block.tokens[row].tolist()]
            unknown = [start + i for i in block.masked[row].nonzero()[0]]
            unknown = [i for i in unknown if ids[i] == block.mask_id or settings is UNIFORM]
            previous = only_at(unknown, last[key].log()) if key in last else None
            log_probs = reference.log_probs(model, ids, ids, previous=previous)
            last[key] = only_at(unknown, log_probs)
            ours, theirs = logits[row].log_softmax(-1)[:, :10], log_probs[start + wanted[row], :10].float()
            is_open = torch.from_numpy(block.masked[row])[wanted[row]]
            torch.testing.assert_close(ours[is_open], theirs[is_open], atol=1e-4, rtol=1e-4)
            n_checked[0] += previous is not None
        return logits

    monkeypatch.setattr(Block, "predict", checked)
    generate(model, PROMPTS[:4], length=16, var_length=False, **rule)
    assert n_checked[0] > 10


@pytest.mark.parametrize("rule", [{}, {"reveal": "remasking", "num_steps": 6}, {"guidance": 2.0}], ids=str)
def test_the_batch_fast_layers_and_graphs_change_no_sample(monkeypatch, rule):
    model, options = make_model(self_conditioning=True), rule | {"prompts": PROMPTS, "max_new_tokens": 13}
    alone = generate(model, batch_size=1, **options)
    assert generate(model, batch_size=4, **options) == alone != generate(make_model(), **options)
    assert generate(model.optimize_for_decoding(), batch_size=4, **options) == alone
    captured = graph_stand_in.install(monkeypatch)
    assert generate(model, batch_size=4, cuda_graph=True, **options) == alone and captured


@pytest.mark.parametrize("settings", [{}, {"family": "llama"}, UNIFORM], ids=str)
def test_block_log_probs_takes_the_previous_pass(settings):
    model = make_model(self_conditioning=True, **settings)
    context, block = [9, 1, 2, 3], [4, 7, 5, 1] if settings is UNIFORM else [4, 10, 5, 10]
    first = model.block_log_probs(context, block)
    expected = reference.log_probs(model, context + block, context + block)
    torch.testing.assert_close(first.double(), expected[4:], atol=1e-4, rtol=0)
    previous = only_at(range(4, 8) if settings is UNIFORM else [5, 7], expected)
    expected = reference.log_probs(model, context + block, context + block, previous=previous)
    second = model.block_log_probs(context, block, previous=first)
    torch.testing.assert_close(second.double(), expected[4:], atol=1e-4, rtol=0)
    assert (first.exp() - second.exp()).abs().max() > 0.01
    with pytest.raises(bd3lm.UserError, match="whole blocks"):
        model.block_log_probs(context[:3], block)


@pytest.mark.parametrize("family", [None, "llama"])
def test_a_checkpoint_begins_unchanged(family):
    make_model(family=family).save("model")
    on, off = bd3lm.load("model", self_conditioning=True), bd3lm.load("model")
    assert on.config.self_conditioning and generate(on, PROMPTS[:3]) == generate(off, PROMPTS[:3])


@pytest.mark.parametrize(
    "options", [[], ["trainer.precision=bf16-mixed"], ["trainer.devices=2", "strategy=fsdp"]]
)
def test_a_run_trains_every_weight_and_resumes_exactly(train, options):
    train("start")
    options = "checkpoint=start", ON, "lr_scheduler.decay_fraction=0", "optim.weight_decay=0", *options
    assert train("whole", *options)["self_conditioning"]
    for steps in (1, 3):
        train("parts", *options, f"trainer.max_steps={steps}")
    assert_same_state(state("whole"), state("parts"))
    before, after = bd3lm.load("start").weights(), state("whole")["state_dict"]
    assert after[DOWN].any() and not any(after[name].equal(before[name]) for name in before if "attn" in name)


def test_a_converted_model_trains_it_beside_lora(run, corpus):
    save_transformer("lm", "llama")
    start = "model=pretrained", "model.name_or_path=lm", "model.length=32", "model.lora.rank=2"
    run("run", *data_of(corpus), *start, ON, "then=[sample]")
    own = load_file("run/adapter/mask_embedding.safetensors")
    assert own[DOWN.removeprefix("backbone.")].equal(bd3lm.load("run").weights()[DOWN])
    assert own[DOWN.removeprefix("backbone.")].any()


def test_what_would_not_describe_its_sampler_is_refused(train, run, refused, corpus, capsys):
    assert train("run", ON)["upper_bounds"] == ""
    evaluation = "mode=eval", "checkpoint=run", "data=run"
    for command in (
        (*evaluation, "eval.estimator=exact"),
        (*evaluation, "eval.estimator=orders"),
        (*evaluation, "eval.estimator=path"),
        ("mode=sample", "checkpoint=run", "sampling=speculative"),
        ("mode=rl", "checkpoint=run", "data=files", f"data.train={corpus}", "data.response_field=text"),
        ("mode=export", "checkpoint=run", "export.format=bd3lm"),
        (*toy(corpus), "algo=ar", ON),
    ):
        assert "algo.self_conditioning=false" in refused(*command)
    scored = run("mc", *evaluation)
    assert "without self-conditioning" in capsys.readouterr().out
    assert run("off", *evaluation, "algo.self_conditioning=false")["nelbo"] == scored["nelbo"]
    assert "nll" in run("exact", *evaluation, "algo.self_conditioning=false", "eval.estimator=exact")
    weights = Path("run/model/model.safetensors")
    assert DOWN in load_file(weights)
