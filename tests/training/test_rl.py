import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import bd3lm
from bd3lm.data.encoder import Encoder
from bd3lm.data.record import TrainingRecord
from bd3lm.diffusion.objectives.grpo import GRPOSettings
from bd3lm.evaluation.plots import read_curves
from bd3lm.evaluation.report import comparability_warnings
from bd3lm.evaluation.results import Run
from bd3lm.evaluation.tasks.problems import read_problems
from benchmarks.gpu_check.warm_up import StepCounts
from tests import graph_stand_in
from tests.checkpoints.test_families import OPEN
from tests.data import reading
from tests.helpers import assert_same_state, joint_model, lines, make_model, metrics, start, state
from tests.training.test_processes import wait_for

REWARDS = """
import os

def many_a(completions, **unused):
    return [text.count("a") / 4 for text in completions]

def fields(prompts, completions, completion_ids, level, answer, **unused):
    assert all(len(prompt) == n for prompt, n in zip(prompts, level)) and set(answer) == {"aa"}
    return [float(len(ids)) for ids in completion_ids]

def by_prompt(prompts, **unused):
    return [ord(prompt[0]) for prompt in prompts]

def even(completion_ids, **unused):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

def turns(prompts, completions, **unused):
    assert all(said["role"] == "assistant" for (said,) in completions)
    return [len(asked) + len(said["content"]) for asked, (said,) in zip(prompts, completions)]

calls = []
def fails(completions, **unused):
    calls.append(1)
    if len(calls) == 4 and (fault := os.environ.get("FAULT")):
        return {"nan": [float("nan")] * len(completions), "count": [1.0], "none": None}[fault]
    return many_a(completions)
"""


@pytest.fixture
def task(tmp_path):
    """The arguments of a run on the model in `start/`."""
    Path(module := f"rewards_{abs(hash(tmp_path))}.py").write_text(REWARDS)
    prompts = [a + b * n for a in "abcdefgh" for b in "bcd" for n in (0, 2, 3)][::2]
    Path("prompts.jsonl").write_text(
        "".join(
            json.dumps({"prompt": x, "answer": "aa", "level": len(x)}) + "\n" for x in dict.fromkeys(prompts)
        )
    )
    make_model(scale=0.3, dropout=0.1).save("start")
    return [
        *("mode=rl", "checkpoint=start", f"imports=[{module}]", "rl.reward=many_a", "rl.group_size=4"),
        *("data=files", "data.train=prompts.jsonl", "data.valid_fraction=0.2", "data.response_field=answer"),
        *("sampling.max_new_tokens=4", "loader.batch_size=4", "trainer.max_steps=4", "optim.lr=0.01"),
        *("lr_scheduler.warmup_steps=0", "lr_scheduler.decay_fraction=0", "logging.tensorboard=false"),
        "loader.eval_batch_size=32",
    ]


@pytest.mark.parametrize(
    ("model", "more"),
    [
        (None, "rl.updates=3"),
        (lambda: make_model("ar", scale=0.3), ""),
        (lambda: joint_model("llama"), "model.lora.rank=4"),
    ],
)
def test_the_reward_rises_and_the_run_is_like_any_other(run, main, task, model, more):
    if model:
        model().save("start")
    result = run("runs/a", *task, *more.split(), "trainer.max_steps=20", "optim.lr=0.02", "then=[sample]")
    assert result["val_reward"] > result["val_reward_start"] + 0.4 and result["step"] == 20
    assert result["train_reward"] > 0.45  # So the rollouts came from the live weights.
    assert result["train_kl"] > 0
    for step, key in ((0, "val_reward_start"), (20, "val_reward")):
        written = lines(f"runs/a/completions/step-{step}.jsonl")
        assert sum(x["completion"].count("a") / 4 for x in written) / len(written) == pytest.approx(
            result[key]
        )
    logged = next(csv.DictReader(Path("runs/a/logs/version_0/metrics.csv").read_text().splitlines()))
    rows = csv.DictReader(Path("runs/a/logs/version_0/metrics.csv").read_text().splitlines())
    assert any(float(row["train_clipped_share"] or 0) for row in rows) == ("updates" in more)
    assert {"train_reward", "train_reward_spread", "train_length", "train_no_signal_share"} <= logged.keys()
    assert bd3lm.load("runs/a").config == bd3lm.load("start").config and metrics("runs/a/sample")
    main("mode=report", "report.runs=runs", "hydra.run.dir=report")
    assert Path("report/reward.png").exists() and "val_reward_mean" in Path("report/summary.csv").read_text()


def test_accumulation_and_two_ranks_match_one(run, task):
    options = *task, "rl.updates=2", "optim=adamw", "optim.eps=1e-4", "loader.global_batch_size=4"
    one, parts = run("one", *options), run("parts", *options, "loader.batch_size=1")
    two = run("two", *options, "loader.batch_size=1", "trainer.devices=2")
    assert one["train_clipped_share"] > 0
    for name, other in (("parts", parts), ("two", two)):
        torch.testing.assert_close(state(name)["state_dict"], state("one")["state_dict"], atol=1e-3, rtol=0)
        for key in ("val_reward", "train_reward", "train_kl", "train_clipped_share"):
            assert other[key] == pytest.approx(one[key], abs=1e-3)


def test_killed_and_restarted_it_ends_with_the_same_weights(run, refused, task):
    options = *task, "trainer.max_steps=30", "checkpointing.every_n_steps=2"
    with start(*options, "hydra.run.dir=killed") as process:
        wait_for(Path("killed/checkpoints/previous.ckpt").exists, process)
        process.send_signal(signal.SIGKILL)
    assert not Path("killed/model").exists()
    resumed, alone = run("killed", *options), run("alone", *options)
    assert_same_state(state("killed"), state("alone"))
    assert resumed["val_reward_start"] == alone["val_reward_start"]
    make_model(dropout=0.1).save("start")
    assert "starting checkpoint has changed" in refused(
        *options, "trainer.max_steps=31", "hydra.run.dir=killed"
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "returned nan"),
        ("count", "returned 1 values for 16"),
        ("none", "NoneType"),
        ("x", "raised KeyError at"),
    ],
)
def test_a_reward_that_fails_stops_the_run_by_name_after_a_checkpoint(
    run, refused, task, monkeypatch, fault, message
):
    monkeypatch.setenv("FAULT", fault)
    error = refused(*task, "rl.reward=fails", "hydra.run.dir=run")
    assert "The reward fails" in error and message in error and state("run")["global_step"] == 2
    run("run", *task, "rl.reward=fails")
    run("alone", *task)
    assert_same_state(state("run"), state("alone"))


@pytest.mark.parametrize("more", ["trainer.max_steps=2", "trainer.val_check_interval=2"])
def test_a_validation_in_which_a_reward_fails_is_repeated(run, refused, task, monkeypatch, more):
    monkeypatch.setenv("FAULT", "count")
    error = refused(*task, more, "rl.reward=fails", "hydra.run.dir=run")
    assert f"for {len(lines('run/completions/step-0.jsonl'))} completions" in error and "for 16" not in error
    assert state("run")["global_step"] == 1
    run("run", *task, more, "rl.reward=fails")
    run("alone", *task, more)
    assert_same_state(state("run"), state("alone"))
    assert lines("run/completions/step-2.jsonl") == lines("alone/completions/step-2.jsonl")


def test_another_reward_is_another_run(run, refused, main, task):
    run("runs/a", *task, f"data.train={Path('prompts.jsonl').absolute()}", "trainer.max_steps=3")
    assert run("runs/a", *task)["step"] == 4
    error = refused(*task, "rl.reward_weights=[2]", "trainer.max_steps=5", "hydra.run.dir=runs/a")
    assert "the reward has changed" in error
    run("runs/b", *task, "rl.reward_weights=[2]", "rl.estimator=elbo")
    main("mode=report", "report.runs=runs", "hydra.run.dir=report")
    page = Path("report/report.html").read_text()
    assert "differ in reward" in page and "biased gradient in b." in page


def read(records, **changes):
    name = reading.write("records.jsonl", *records)
    defaults = {"train": name, "valid_fraction": 0.3, "text_field": None, "response_field": "answer"}
    data, model = reading.settings(**defaults | changes), make_model()
    sampling = bd3lm.BD3LMSampler(max_new_tokens=2).settings
    return data, read_problems(data, sampling, model.config, model.tokenizer, TrainingRecord())


def test_supervised_training_has_not_seen_the_held_out_prompts():
    records = [{"instruction": a, "input": b, "answer": b + a} for a in "abcdefgh" for b in "abcd"]
    records += [record | {"answer": "h"} for record in records[:12]]
    data, (train, valid) = read(records, prompt_field="instruction")
    tokenizer = make_model().tokenizer
    supervised = data.corpus().splits(Encoder(tokenizer))[0]
    seen = {tokenizer.decode(supervised[at].tolist())[:2] for at in range(len(supervised))}
    asked = [{each.record["instruction"] + each.record["input"] for each in x.items} for x in (train, valid)]
    assert asked[0] == seen and asked[1] and not asked[1] & seen and len(train) + len(valid) == len(records)
    assert all(each.prompt == "{instruction}\n\n{input}".format(**each.record) for each in train.items)


def test_a_fine_tune_and_the_runs_that_go_on_from_it(run, train, main, task):
    fields = "data.train=prompts.jsonl", "data.prompt_field=prompt", "data.response_field=answer"
    tuned = train("runs/tuned", *fields, "data.valid_fraction=0.1")
    options = *task, "data.response_field=null", "data.valid_fraction=0.5"
    assert run("runs/first", *options, "checkpoint=runs/tuned")["val_prompts"] * 3 == tuned["val_tokens"]
    run("second", *options, "checkpoint=runs/first")
    third = run("third", *options, "checkpoint=second/checkpoints/last.ckpt")
    assert (third["data_hash"], third["seen_in_training"]) == (metrics("runs/first")["data_hash"], 0)
    main("mode=report", "report.runs=runs", "hydra.run.dir=report")
    assert "differ in validation data" not in Path("report/report.html").read_text()
    assert "trace" not in Path("report/report.csv").read_text().splitlines()[2]


def test_repeated_records_do_not_shrink_the_error_and_saves_do_not_cut_the_means(run, task):
    options = *task, "rl.reward=by_prompt", "trainer.log_every_n_steps=4"
    once = run("once", *options)
    rewards = [line["reward"] for line in lines("once/completions/step-4.jsonl")]
    assert once["val_reward_stderr"] == pytest.approx(np.std(rewards, ddof=1) / len(rewards) ** 0.5)
    run("each", *options, "trainer.log_every_n_steps=1")
    rows = csv.DictReader(Path("each/logs/version_0/metrics.csv").read_text().splitlines())
    steps = [float(row["train_reward"]) for row in rows if row["train_reward"]]
    assert once["train_reward"] == pytest.approx(np.mean(steps[1:])) != steps[-1]
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text() * 3)
    assert run("thrice", *options)["val_reward_stderr"] == pytest.approx(once["val_reward_stderr"])


def test_answers_as_tables_save_them(caplog):
    answers = {"a": 3.0, "b": 2.5, "c": float("nan"), "d\u4e00": 10}
    parts = read([{"prompt": key, "answer": value} for key, value in answers.items()], prompt_field=None)[1]
    assert {each.prompt[0]: each.response for x in parts for each in x.items} == {
        "a": "3",
        "b": "2.5",
        "d": "10",
    }
    assert "1 records were skipped" in caplog.text and "drops or changes" in caplog.text


def test_tied_rewards_have_no_advantage_at_all():
    policy = GRPOSettings(group_size=6, estimator="trace", kl=0.0, updates=1, clip=0.2)
    assert not policy.advantages(np.repeat(np.arange(100) / 100, 6)).any()


def test_rewards_get_the_records_fields_and_are_weighted(run, task):
    run(
        "run",
        *task,
        "rl.reward=[fields,regex,exact_match]",
        "rl.reward_weights=[0.5,2,1]",
        "rl.regex='[a-e]*'",
    )
    for line in lines("run/completions/step-4.jsonl"):
        assert line["reward_regex"] == (set(line["completion"]) <= set("abcde"))
        assert (
            line["reward"]
            == 0.5 * line["reward_fields"] + 2 * line["reward_regex"] + line["reward_exact_match"]
        )


@pytest.mark.parametrize("family", ["llada", "fast-dllm-v2", "nemotron"])
def test_an_open_model_learns_from_conversations(run, task, family):
    records = [{"prompt": [{"role": "user", "content": f"w{n}"}], "answer": n} for n in range(20, 30)]
    Path("prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    rewards = "rl.reward=[even,turns,number]", "rl.reward_weights=[1,0,0]"
    more = "trainer.max_steps=12", "optim.lr=0.01", "rl.group_size=8"
    result = run("run", *task, "model=pretrained", f"checkpoint={OPEN / family}", *rewards, *more)
    assert lines("run/completions/step-0.jsonl")[0]["reward_turns"] > 1
    rewarded = list(read_curves(Path("run"))["train_reward"].values())
    assert rewarded[0] < 0.65 and rewarded[-1] > 0.85 and result["train_kl"] > 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("checkpoint=null", "needs checkpoint="),
        ("rl.reward=os.system", "is not one of"),
        ("rl.reward=number", "prompts.jsonl, line"),
        ("rl.reward=exact_match data.response_field=null", "data.response_field"),
        ("rl.reward_weights=[1,2]", "a weight for each"),
        ("rl.group_size=1", "rl.group_size"),
        ("sampling=confidence", "does not give its gradient"),
        ("sampling=remasking", "does not give its gradient"),
        ("sampling.temperature=0", "do not differ"),
        ("sampling.max_new_tokens=16", "0 prompts to train on"),
        ("data.prompt_field=question", "one field named question"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(refused, task, more, message):
    assert message in refused(*task, *more.split(), "hydra.run.dir=run")
    assert not Path("run/checkpoints").exists()


def test_a_reward_run_is_compared_with_others_in_all_but_its_data():
    runs = [
        Run(Path(mode), mode, mode, metrics=dict.fromkeys(["data_hash", "tokenizer_hash", "judge"], mode))
        for mode in ("train", "rl")
    ]
    assert [each.split(",")[0] for each in comparability_warnings(runs)] == [
        "The runs differ in tokenizer",
        "The runs differ in judge",
    ]
    runs[0].mode = "rl"
    assert "differ in validation data" in comparability_warnings(runs)[0]


def test_rollouts_keep_their_graphs_from_step_to_step(monkeypatch, task):
    graph_stand_in.install(monkeypatch)
    first, later = StepCounts(0, waits=False), StepCounts(3, waits=False)
    same_prompts = "loader.batch_size=29", "rl.group_size=2"  # Each step then has the same shapes.
    bd3lm.run(*task, *same_prompts, "sampling.compile=false", "trainer.max_steps=5", callbacks=[first, later])
    assert first.totals["captures"] > 0 and dict(later.totals)["captures"] == 0
