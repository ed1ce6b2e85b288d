"""`eval.reward`: in validation, `mode=eval` and `mode=tradeoff`."""

from pathlib import Path

import numpy as np
import pytest

import bd3lm
from bd3lm.evaluation.plots import read_curves
from tests.helpers import lines, state, toy, write_records

REWARD = "imports=[reward.py]", "eval.reward=checksum", "sampling.max_new_tokens=5"
CODE = """
def checksum(prompts, completion_ids, level, **fields):
    return [sum(ids) % 7 + n for ids, n in zip(completion_ids, level)]

def later_is_worse(prompts, calls=[], **fields):
    calls.append(1)
    return [-float(len(calls))] * len(prompts)
"""


def pair(n):
    return {"prompt": f"{n}?", "completion": "yes" if n % 2 else "no", "level": n % 3}


@pytest.fixture(autouse=True)
def task():
    write_records("train.jsonl", map(pair, range(100)))
    write_records("valid.jsonl", map(pair, range(100, 109)))
    write_records("other.jsonl", map(pair, range(200, 204)))
    Path("reward.py").write_text(CODE)


@pytest.fixture
def train(run):
    return lambda folder, *more: run(folder, *toy("train.jsonl"), *more)


def by_hand(folder, file, **settings):
    """Each record's reward, from the Python API."""
    records, sampler = lines(file), bd3lm.BD3LMSampler(max_new_tokens=5, **{"temperature": 0} | settings)
    samples = sampler.generate(bd3lm.load(folder), prompts=[each["prompt"] for each in records], seed=0)
    levels = np.repeat([each["level"] for each in records], len(samples) // len(records))
    return np.array([sum(sample.token_ids) % 7 for sample in samples]) + levels


def test_validation_eval_and_tradeoff_give_the_reward_of_the_models_answers(train, run):
    trained = train("run", "data.valid=valid.jsonl", *REWARD)
    wanted = by_hand("run", "valid.jsonl")
    assert trained["val_reward"] == pytest.approx(wanted.mean()) and trained["val_prompts"] == 9
    assert trained["val_reward_stderr"] == pytest.approx(wanted.std(ddof=1) / 3)
    assert [line["reward"] for line in lines("run/completions/step-3.jsonl")] == wanted.tolist()

    drawing = "sampling.temperature=1", "sampling.num_samples=3", "seed=0", "trainer.devices=2"
    scored = run("eval", "mode=eval", "checkpoint=run", *REWARD, *drawing)
    wanted = by_hand("run", "valid.jsonl", temperature=1, num_samples=3)
    assert [line["reward"] for line in lines("eval/completions.jsonl")] == wanted.tolist()
    assert scored["reward_stderr"] == pytest.approx(wanted.reshape(9, 3).mean(1).std(ddof=1) / 3)
    assert scored["prompts_seen_in_training"] == 0 and "nelbo" in scored

    points = run("tradeoff", "mode=tradeoff", "checkpoint=run", *REWARD)["samplers"]
    (margin,) = (point for point in points if point["sampler"] == "ordered, margin")
    wanted = by_hand("run", "valid.jsonl", reveal="ordered", order="margin")
    assert margin["reward"] == pytest.approx(wanted.mean())
    texts = [line for line in lines("tradeoff/samples.jsonl") if line["sampler"] == "ordered, margin"]
    assert [line["reward"] for line in texts] == wanted.tolist()


def test_named_sets_have_their_own_reward_also_in_shards_and_under_rl(train, run):
    named = "data.valid={near:valid.jsonl,far:other.jsonl}"
    metrics = train("run", named, *REWARD, "algo=ar", "trainer.devices=2", "strategy=fsdp")
    assert metrics["val_reward_near"] == pytest.approx(by_hand("run", "valid.jsonl").mean())
    assert metrics["val_reward_far"] == pytest.approx(by_hand("run", "other.jsonl").mean())
    data = "data=files", "data.train=train.jsonl", named, "loader.batch_size=2", "trainer.max_steps=1"
    tuned = run("rl", "mode=rl", "checkpoint=run", *data, REWARD[0], "rl.reward=checksum", REWARD[2])
    assert tuned["val_reward_start"] == pytest.approx(metrics["val_reward"])
    assert tuned["val_reward_far"] == pytest.approx(by_hand("rl", "other.jsonl").mean())


def test_the_reward_can_choose_the_best_checkpoint(train, refused):
    arguments = REWARD[0], "eval.reward=later_is_worse", REWARD[2], "trainer.val_check_interval=1"
    train("loss", *arguments)
    train("reward", *arguments, "checkpointing.monitor=val_reward")
    assert [state(name, "best.ckpt")["global_step"] for name in ("loss", "reward")] == [3, 1]
    assert list(read_curves(Path("reward"))["val_reward"]) == [1, 2, 3]
    again = "resume=reward", REWARD[0], "trainer.max_steps=4"
    assert "the reward has changed" in refused(*again, "eval.reward=checksum")
    assert "checkpointing.monitor has changed" in refused(*again, "checkpointing.monitor=auto")


@pytest.mark.parametrize("shape", ["pair", "fields", "messages", "alpaca"])
def test_each_shape_is_split_as_in_training_and_no_trained_prompt_is_scored(train, shape):
    def record(prompt, answer):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return {
            "pair": {"prompt": prompt, "completion": answer},
            "fields": {"q": prompt, "a": answer},
            "messages": {"messages": turns},
            "alpaca": {"instruction": prompt, "output": answer},
        }[shape]

    # The first 30 prompts have six answers each, so a held-out record of theirs would give its prompt away.
    pairs = [(f"{n}?", f"{n}.{k}") for n in range(60) for k in range(6 if n < 30 else 1)]
    write_records("train.jsonl", (record(*each) for each in pairs))
    fields = ["data.prompt_field=q", "data.response_field=a"] if shape == "fields" else []
    metrics = train("run", *fields, "eval.reward=exact_match", REWARD[2], "data.valid_fraction=0.3")
    answers = lines("run/completions/step-3.jsonl")
    asked = [x["prompt"] if isinstance(x["prompt"], str) else x["prompt"][-1]["content"] for x in answers]
    assert len(asked) > 3 and all(int(prompt[:-1]) >= 30 for prompt in asked)
    assert [line["response"] for line in answers] == [f"{prompt[:-1]}.0" for prompt in asked]
    assert metrics["prompts_seen_in_training"] == 0 == metrics["val_reward"]


def test_prompts_of_a_given_set_that_are_trained_on_are_counted(train, capsys):
    write_records("valid.jsonl", [pair(1) | {"completion": "maybe"}, pair(300)])
    assert train("run", "data.valid=valid.jsonl", *REWARD)["prompts_seen_in_training"] == 1
    assert "1 of the 2 held-out prompts are in the model's training data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["eval.reward=exact"], "Did you mean exact_match?"),
        (["eval.reward=number"], "train.jsonl, line"),
        (["eval.reward=exact_match", "data.valid=bare.jsonl"], "there is no response to compare with"),
        (["eval.reward=exact_match", "data.valid=text.jsonl"], "prompt"),
        (["eval.reward=exact_match", "sampling=ar"], "sampling=ar"),
        (["checkpointing.monitor=val_reward"], "val_reward needs eval.reward"),
    ],
)
def test_a_reward_that_cannot_be_scored_is_refused_before_training(refused, more, message):
    write_records("bare.jsonl", [{"prompt": "What now?"}])
    write_records("text.jsonl", [{"text": "Some text."}])
    assert message in refused(*toy("train.jsonl"), *more, "hydra.run.dir=run")
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize(
    "valid", ["data.valid={task:valid.jsonl,prose:a.txt,more:b.jsonl}", "data.valid_fraction=0.2"]
)
def test_plain_text_beside_the_task_has_a_likelihood_and_no_reward(train, valid, capsys):
    Path("a.txt").write_text("Some prose.")
    write_records("b.jsonl", [{"text": "More prose."}])
    write_records("text.jsonl", ({"text": f"Text {n}."} for n in range(40)))
    metrics = train("run", "data.train=[train.jsonl,text.jsonl]", valid, *REWARD, "sampling.max_new_tokens=2")
    answers = lines("run/completions/step-3.jsonl")
    assert all(line["prompt"].endswith("?") for line in answers) and "val_reward_prose" not in metrics
    assert "{" not in valid or (
        metrics["val_reward_task"] == metrics["val_reward"] and metrics["val_nelbo_prose"]
    )
    assert metrics["val_cut_off_share"] == np.mean([len(line["completion"]) == 2 for line in answers])
    assert "sampling.max_new_tokens=3 would hold them all" in capsys.readouterr().out
