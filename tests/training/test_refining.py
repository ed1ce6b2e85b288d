"""Runs that train on from a checkpoint for fewer passes."""

import shutil
from pathlib import Path

import pytest
import torch

import bd3lm
from bd3lm.diffusion.objectives.sdtt import SDTT
from bd3lm.evaluation.plots import read_curves
from tests.helpers import FIXTURES, assert_same_state, make_model, save_transformer, spy, state, toy

ALGOS = ["certainty", "self_correcting", "sdtt"]
ROUNDS = "algo=sdtt", "algo.round_length=2", "algo.teacher_steps=16", "lr_scheduler.decay_fraction=0"


def data_of(corpus):
    return [key for key in toy(corpus) if not key.startswith(("model.", "data.tokenizer"))]


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize(
    ("start", "size", "packing"), [("block_size=8", 8, "documents"), ("algo=mdlm", 32, "wrap")]
)
def test_a_run_keeps_its_checkpoints_blocks_and_packing(train, algo, start, size, packing):
    before = train("start", start)
    after = train("run", "checkpoint=start", f"algo={algo}", "then=[sample]")
    assert (after["algo"], after["block_size"], after["packing"]) == (algo, size, packing)
    assert after["val_nelbo"] != before["val_nelbo"] and after["data_hash"] == before["data_hash"]


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("family", ["sdar", "dream"])
def test_another_groups_checkpoint_trains_on_with_lora(run, corpus, algo, family):
    start = FIXTURES / "open" / family
    options = f"algo={algo}", "model.lora.rank=2", "model.length=32", "then=[sample]"
    run("run", *data_of(corpus), f"checkpoint={start}", *options)
    before, after = bd3lm.load(start), bd3lm.load("run")
    assert after.config.one_block == before.config.one_block
    changed = {name for name, x in after.weights().items() if not x.equal(before.weights()[name])}
    assert any("q_proj" in name for name in changed) and not any("norm" in name for name in changed)


@pytest.mark.parametrize("lora", [False, True])
def test_each_round_starts_with_the_student_as_its_teacher_and_resumes_exactly(
    run, corpus, monkeypatch, capsys, lora
):
    save_transformer("lm", "llama")
    run("start", *data_of(corpus), "model=pretrained", "model.name_or_path=lm", "model.length=32")
    options = *data_of(corpus), "checkpoint=start", *ROUNDS, f"model.lora.rank={2 * lora}", "optim.lr=0.02"
    gaps = {}

    def compare(objective, network, batch, teacher):
        with torch.no_grad():
            gaps[batch.step] = float((network(batch).hidden[1] - teacher(batch).hidden[1]).abs().max())

    with monkeypatch.context() as patch:
        spy(patch, SDTT, "forward", compare)
        run("whole", *options, "trainer.max_steps=8")
    assert [step for step, gap in gaps.items() if gap < 1e-4] == [0, 2, 4]  # The last round goes on.
    for steps in (1, 2, 3, 5, 8):
        reached = run("parts", *options, f"trainer.max_steps={steps}")["student_steps"]
        assert reached == {1: 8, 2: 8, 3: 4}.get(steps, 2)
        assert ("before its last round" in capsys.readouterr().out) == (steps < 5)
    assert_same_state(state("whole"), state("parts"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_rounds_resume_on_two_ranks(train, strategy):
    train("start")
    options = "checkpoint=start", *ROUNDS, "trainer.devices=2", f"strategy={strategy}", "optim.lr=0.02"
    train("whole", *options, "trainer.max_steps=5")
    train("parts", *options)
    renewed = state("parts")["renewed"]["teacher"]
    assert not renewed["backbone.blocks.0.attn_out.weight"].equal(
        bd3lm.load("start").weights()["backbone.blocks.0.attn_out.weight"]
    )
    train("parts", *options, "trainer.max_steps=5")
    assert_same_state(state("whole"), state("parts"))


@pytest.mark.parametrize("algo", ["certainty", "self_correcting"])
def test_a_step_does_not_depend_on_how_it_is_split_up(train, algo):
    train("start", "trainer.max_steps=10", "optim.lr=0.02")
    options = "checkpoint=start", f"algo={algo}", "loader.global_batch_size=4", "trainer.max_steps=1"
    train("whole", *options)
    train("split", *options, "loader.batch_size=1", "trainer.devices=2", "strategy=fsdp")
    whole, split = (read_curves(Path(name)) for name in ("whole", "split"))
    for name in ("train_loss", "grad_norm"):
        assert split[name][1] == pytest.approx(whole[name][1], rel=1e-4)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (None, ["algo=certainty"], "checkpoint="),
        ({"algo": "ar"}, ["algo=sdtt"], "AR stream"),
        ({"algo": "joint"}, ["algo=self_correcting"], "AR stream"),
        ({"process": "uniform", "noise": "loglinear"}, ["algo=certainty"], "predicts masks"),
        ({"block_size": 1}, ["algo=certainty"], "at least 2"),
        ({}, ["mode=sample", "algo=self_correcting"], "has not been trained with"),
        ({}, ["algo=sdtt", "algo.student_steps=4"], "nothing to distil"),
        ({}, ["algo=sdtt", "algo.self_conditioning=true"], "tokens alone"),
    ],
)
def test_a_start_that_a_method_cannot_serve_is_refused(refused, corpus, model, options, message):
    if model is not None:
        make_model(**model).save("model")
    assert message in refused(
        *data_of(corpus), *options, *(["checkpoint=model"] if model is not None else [])
    )


def test_a_distilled_model_needs_no_teacher_to_sample(train, run):
    train("start")
    train("run", "checkpoint=start", *ROUNDS)
    shutil.rmtree("start")
    ancestral = "sampling.first_hitting=false", "sampling.num_steps=2", "sampling.var_length=false"
    assert run("samples", "mode=sample", "checkpoint=run", *ancestral)["tokens_per_nfe"] > 1.5
