"""Joint models and drafters, from the command line."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import bd3lm
from tests.helpers import assert_same_state, joint_model, lines, save_transformer, state, toy

DATA = ("data=files", "data.valid_fraction=0.1", "validation.num_samples=1", "logging.tensorboard=false")


@pytest.fixture
def drafter(run, corpus):
    common = (*DATA, f"data.train={corpus}", "model.length=16", "trainer.max_steps=4", "optim.lr=0.02")
    return lambda folder, *more: run(folder, "model=pretrained", *common, *more)


def test_the_report_has_the_draft_length_that_ran_and_the_models_data(train, run, main, capsys):
    train("runs/model", "algo=joint")
    for depth in (2, 50):
        job = "mode=sample", "checkpoint=runs/model", "sampling=self_speculative", "sampling.num_samples=1"
        run(f"runs/{depth}", *job, f"sampling.draft_length={depth}")
    assert "draft_length=50 is cut to 3" in "".join(capsys.readouterr())
    main("mode=report", "report.runs=runs", "hydra.run.dir=report")
    table = Path("report/report.csv").read_text()
    assert [line["sampling.draft_length"] for line in csv.DictReader(table.splitlines())] == ["2", "3", ""]
    assert "pydoc" not in table


def test_a_joint_model_reports_its_ar_stream(train, run, refused):
    trained = train(
        "run",
        "algo=joint",
        "then=[eval,sample]",
        "sampling=self_speculative",
        "sampling.draft_length=2",
        "sampling.replay=true",
    )
    scored = json.loads(Path("run/eval/metrics.json").read_text())
    alone = run("ar", "mode=eval", "checkpoint=run", "data=run", "algo=ar")
    assert trained["noise"] == "count" and trained["train_ar_loss"] > 0
    assert trained["val_ar_nll"] == pytest.approx(scored["ar_nll"]) == pytest.approx(alone["nelbo"])
    assert abs(scored["ar_nll"] - scored["nelbo"]) > 0.01 and "ar_nll" not in scored["upper_bounds"]
    sums = [line["ar_nll_sum"] for line in lines("run/eval/documents.jsonl")]
    assert sum(sums) / scored["tokens"] == pytest.approx(scored["ar_nll"])
    assert 'data-turn="2"' in Path("run/sample/replay.html").read_text()
    # Its clean stream has never looked ahead, and a BD3LM's has never done without.
    assert "contradicts" in refused("mode=eval", "checkpoint=run", "algo=bd3lm")
    assert train("blocks", "checkpoint=run", "algo=bd3lm")["algo"] == "bd3lm"
    assert "contradicts" in refused("mode=eval", "checkpoint=blocks", "algo=joint")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_drafter_gives_the_text_of_transformers_up_to_the_models_own_context(drafter, run, family):
    original = save_transformer("original", family)
    start = drafter("run", "model.name_or_path=original", "model.lora.noisy_only=true", "model.lora.rank=4")
    assert (start["algo"], start["noise"]) == ("joint", "full") and not Path("run/adapter").exists()
    model = bd3lm.load("run")
    assert all(p.abs().max() > 0 for name, p in model.named_parameters() if name.endswith(".up"))
    prompts = [[5, 6, 7], list(range(30))]
    for one_pass in (True, False):
        sampler = bd3lm.BD3LMSampler(
            reveal="self_speculative",
            draft_length=2,
            one_pass=one_pass,
            temperature=0,
            length=64,
            inject_bos=False,
        )
        for prompt, sample in zip(prompts, sampler.generate(model, prompts=prompts), strict=True):
            row = original.generate(torch.tensor([prompt]), max_length=64, do_sample=False)[0].tolist()
            assert sample.token_ids == row[len(prompt) :] and len(row) > model.config.length
    torch.testing.assert_close(
        model.ar_log_probs(row)[:, :-1],
        original(torch.tensor([row])).logits[0].log_softmax(-1),
        atol=1e-4,
        rtol=0,
    )
    assert (
        run("text", "mode=sample", "checkpoint=run", "+sampling.draft_length=1")["sampler"]
        == "self_speculative"
    )


def test_a_drafter_resumes_exactly_trains_on_and_stays_frozen(drafter, refused):
    save_transformer("original", "qwen2")
    drafter("tuned", "model.name_or_path=original", "algo=ar", "model.lora.rank=2")
    new = (
        "checkpoint=tuned/checkpoints/last.ckpt",
        "model.lora.noisy_only=true",
        "lr_scheduler.decay_fraction=0",
    )
    drafter("whole", *new, "training.activation_checkpointing=true")
    drafter("cut", *new, "trainer.max_steps=2")
    drafter("cut", *new)
    assert_same_state(state("whole"), state("cut"))
    assert all(name.endswith((".up", ".down", "mask_embedding")) for name in state("cut")["state_dict"])
    shutil.rmtree("cut/model")
    drafter("more", "checkpoint=cut")
    before, after = bd3lm.load("tuned"), bd3lm.load("more")
    assert after.ar_log_probs([1, 2, 3]).equal(before.ar_log_probs([1, 2, 3]))
    assert not after.log_probs("<gap:3>").equal(bd3lm.load("cut").log_probs("<gap:3>"))
    for change, message in [
        (["model.lora.rank=2"], "only its drafter learns"),
        (["model.lora.rank=2", "model.lora.noisy_only=true"], "has model.lora.rank=32"),
        (["algo=bd3lm"], "trained with algo=joint"),
        (["block_size=2"], "at least 3"),
    ]:
        assert message in refused("checkpoint=more", *change)


def test_a_drafter_leaves_its_models_prompts_and_stops_as_they_were(drafter, run):
    save_transformer("original", "gpt2")
    Path("chats.jsonl").write_text(
        "".join(
            json.dumps({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": c}]})
            + "\n"
            for c in "bcdefghijklm"
        )
    )
    drafter("tuned", "model.name_or_path=original", "algo=ar", "data.train=chats.jsonl", "model.length=64")
    drafter("fast", "checkpoint=tuned", "model.lora.noisy_only=true", "data.packing=wrap")
    ask = ("mode=sample", "sampling.prompt=a", "sampling.temperature=0", "sampling.max_new_tokens=9")
    jobs = [["checkpoint=tuned"], ["checkpoint=fast"], ["checkpoint=fast", "algo=ar"]]
    assert all(run(f"out{n}", *ask, *job)["var_length"] for n, job in enumerate(jobs))
    assert len({str(lines(f"out{n}/samples.jsonl")[0]["token_ids"]) for n in range(3)}) == 1
    assert bd3lm.load("fast").config.chat


def test_what_cannot_have_a_drafter_or_be_joint_is_refused(refused, corpus):
    save_transformer("original", "gpt2")
    pretrained = ("model=pretrained", "model.name_or_path=original", "model.lora.noisy_only=true")
    model = joint_model("gpt2")
    model.config = type(model.config)(**vars(model.config) | {"algo": "bd3lm", "clean_causal": False})
    model.save("blocks")
    for arguments, message in [
        ((*toy(corpus), "model.lora.noisy_only=true"), "noisy_only applies to pretrained"),
        ((*toy(corpus), "algo=joint", "block_size=32"), "below model.length=32"),
        ((*toy(corpus), "algo=joint", "algo.diffusion_weight=-1"), "algo.diffusion_weight=-1"),
        (("algo.diffusion_weight=1",), "belongs to algo=diffusion_gemma or algo=joint"),
        ((*pretrained, "algo=bd3lm"), "trained with algo=joint"),
        ((*pretrained, "model.dropout=0.1"), "model.dropout=0"),
        (("checkpoint=blocks", "model.lora.noisy_only=true"), "needs an autoregressive model"),
    ]:
        assert message in refused(*arguments)
