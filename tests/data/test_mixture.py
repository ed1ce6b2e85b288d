"""`data.weights`, and named validation sets."""

from collections import Counter
from pathlib import Path

import lightning
import numpy as np
import pytest

import bd3lm
from bd3lm.data.mixture import Mixture
from bd3lm.data.packing import DocumentDataset
from bd3lm.data.token_store import TokenStore
from bd3lm.evaluation.plots import read_curves
from tests.helpers import assert_same_state, lines, state, toy, write_records

MIXED = "data.train=[upper.jsonl,lower.jsonl]"
NAMED = "data.valid={big:upper-valid.jsonl,small:lower-valid.jsonl}"


def write(path, letters, sizes, count, seed=0):
    rng = np.random.default_rng(seed)
    texts = ["".join(rng.choice(list(letters), rng.integers(*sizes))) for _ in range(count)]
    write_records(path, [{"text": text} for text in texts])


@pytest.fixture(autouse=True)
def corpora():
    """A row holds one document of the first, and two or three of the second."""
    write("upper.jsonl", "ABCDEFGH", (15, 17), 400)
    write("lower.jsonl", "abcdefgh", (8, 15), 30)
    write("upper-valid.jsonl", "ABCDEFGH", (15, 17), 40, seed=1)
    write("lower-valid.jsonl", "abcdefgh", (8, 15), 3, seed=1)


class Letters(lightning.Callback):
    """Counts the tokens of the clean stream by their case. A document's EOS goes with its letters."""

    def __init__(self):
        self.counts = Counter()

    def on_train_batch_start(self, trainer, module, batch, *unused):
        for row in batch.micro_batches[0].tokens[:, :32].tolist():
            texts = module.model.tokenizer.backend.decode(row, skip_special_tokens=False).split(
                "<|endoftext|>"
            )
            for text in filter(None, texts):
                self.counts["upper" if text.isupper() else "lower"] += len(text) + 1


def test_the_tokens_that_the_network_sees_have_the_shares_asked_for(capsys):
    arguments = *toy("x"), MIXED, "data.weights=[1,3]", "trainer.max_steps=20", "loader.batch_size=8"
    metrics = bd3lm.run(*arguments, callbacks=[letters := Letters()]).metrics
    counts = letters.counts
    assert (metrics["train_tokens_0"], metrics["train_tokens_1"]) == (counts["upper"], counts["lower"])
    assert metrics["train_share_1"] == counts["lower"] / counts.total() == pytest.approx(0.75, abs=0.01)
    whole = sum(len(line["text"]) + 1 for line in lines("lower.jsonl"))
    assert counts["lower"] / whole <= metrics["train_epochs_1"] < 1.3 * counts["lower"] / whole
    assert (
        metrics["train_epochs_0"] < 1 and "lower.jsonl gives 75.0% of the tokens" in capsys.readouterr().out
    )


@pytest.mark.parametrize("seed", range(5))
def test_any_stretch_of_draws_continues_the_ones_before(seed):
    rng, rows = np.random.default_rng(seed), DocumentDataset(TokenStore.in_memory([[1]]), 4, 0, 0, 1)
    weights = dict(zip("abcde", rng.choice([1, 1, 2, 0.01, 30], 2 + seed % 4), strict=False))
    mixture = Mixture(dict.fromkeys(weights, rows), weights)
    drawn = mixture.draws(range(600))
    assert [x for at in range(0, 600, 3) for x in mixture.draws(range(at, at + 3))] == drawn
    for part, weight in enumerate(weights.values()):
        numbers = [number for own, number in drawn if own == part]
        assert numbers == list(range(len(numbers)))
        assert abs(len(numbers) - 600 * weight / sum(weights.values())) < 2


def test_a_mixture_is_the_same_after_a_kill_and_on_two_ranks(train, refused):
    arguments = MIXED, "data.weights=[0.4,0.6]", NAMED, "trainer.max_steps=6", "loader.global_batch_size=4"
    whole = train("whole", *arguments, "checkpointing.every_n_steps=3")
    Path("cut/checkpoints").mkdir(parents=True)
    Path("whole/checkpoints/previous.ckpt").rename("cut/checkpoints/last.ckpt")
    resumed, two = train("cut", *arguments), train("two", *arguments, "trainer.devices=2")
    assert_same_state(state("cut"), state("whole"))
    for key in ("train_tokens_0", "train_tokens_1", "val_nelbo_big", "val_nelbo_small"):
        assert resumed[key] == whole[key] == pytest.approx(two[key], abs=1e-4)
    assert "data.weights has changed" in refused("resume=whole", "data.weights=[1,1]", "trainer.max_steps=7")


def test_an_entry_without_weight_is_not_trained_on(train, run):
    metrics = train("run", MIXED, "data.weights=[1,0]")
    assert metrics["train_share_0"] == 1 and "train_tokens_1" not in metrics
    scoring = "mode=eval", "checkpoint=run", "data=files"
    assert run("lower", *scoring, "data.valid=lower.jsonl")["seen_in_training"] == 0
    assert run("own", "mode=eval", "checkpoint=run")["data_hash"] == metrics["data_hash"]


def test_a_new_tokenizer_learns_from_every_entry(train, monkeypatch):
    monkeypatch.setattr("bd3lm.data.corpus.sample", lambda texts: list(texts)[:40])
    train(
        "run", MIXED, "data.weights=[1,1]", "data.tokenizer=bpe", "data.vocab_size=300", "trainer.max_steps=1"
    )
    tokenizer, text = bd3lm.load("run").tokenizer, lines("lower.jsonl")[0]["text"] * 3
    assert len(tokenizer.encode(text)) < len(text)


@pytest.mark.parametrize("packing", ["documents", "wrap"])
def test_each_named_set_has_the_figure_that_it_has_alone(train, run, packing):
    arguments = "data.train=upper.jsonl", NAMED, "algo=ar", f"data.packing={packing}"
    trained = train(
        "run", *arguments, "trainer.val_check_interval=2", "checkpointing.monitor=val_nelbo_small"
    )
    together = run("both", "mode=eval", "checkpoint=run")
    for name, file in (("big", "upper"), ("small", "lower")):
        alone = run(name, "mode=eval", "checkpoint=run", "data=files", f"data.valid={file}-valid.jsonl")
        for figure in (trained[f"val_nelbo_{name}"], together[f"nelbo_{name}"]):
            assert figure == pytest.approx(alone["nelbo"])
        assert together[f"nelbo_{name}_stderr"] == pytest.approx(alone["nelbo_stderr"], rel=1e-3)
        own = [line for line in lines("both/documents.jsonl") if line["set"] == name]
        assert sum(line["tokens"] for line in own) == alone["tokens"]
    curve = read_curves(Path("run"))["val_nelbo_small"]
    assert list(curve) == [2, 3] and state("run")["best_val_nelbo"] == pytest.approx(min(curve.values()))


def test_named_sets_are_never_trained_on_and_each_is_validated_under_a_limit(train, main, monkeypatch):
    Path("all.jsonl").write_text(Path("upper.jsonl").read_text() + Path("lower-valid.jsonl").read_text())
    metrics = train("run", "data.train=all.jsonl", NAMED, "trainer.limit_val_batches=1")
    assert metrics["seen_in_training"] == 0 and "val_nelbo_small" in metrics["upper_bounds"]
    assert metrics["val_nelbo_small"] > metrics["val_nelbo_big"]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    main("resume=../run", "trainer.max_steps=4")
    assert state("../run")["global_step"] == 4


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([MIXED, "data.weights=[1]"], "1 weights for the 2 entries"),
        (["data.train=*r.jsonl", "data.weights=[1,2]"], "A folder or a glob is one entry"),
        ([MIXED, "data.weights=[0,0]"], "must be above 0"),
        ([MIXED, "data.weights=[1,-1]"], "greater than or equal to 0"),
        (["data.train=[upper.jsonl,*r.jsonl]", "data.weights=[1,1]"], "is in two entries"),
        (["data.train=[upper.jsonl,empty.jsonl]", "data.weights=[1,1]"], "empty.jsonl holds no text"),
        ([MIXED, "data.weights=[1,1]", "data.valid=lower.jsonl"], "All of lower.jsonl is held out"),
        ([MIXED, "data.valid={a:lower-valid.jsonl,b:empty.jsonl}"], "data.valid.b holds no text"),
        ([MIXED, "data.valid={a:[]}"], "data.valid.a names no file"),
        ([MIXED, "data.valid={}"], "names no set"),
        ([MIXED, "data.valid={stderr:lower-valid.jsonl}"], "part of a figure's name"),
        ([MIXED, NAMED, "checkpointing.monitor=val_nelbo_smal"], "Did you mean val_nelbo_small?"),
    ],
)
def test_bad_weights_and_sets_are_refused_before_training(refused, more, message):
    Path("empty.jsonl").write_text('{"text": ""}\n')
    assert message in refused(*toy("x"), *more, "hydra.run.dir=run")
    assert not Path("run/checkpoints").exists()


def test_the_sets_of_a_yaml_file_are_replaced_as_the_docs_say():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/a.yaml").write_text("# @package _global_\ndata: {valid: {old: upper-valid.jsonl}}")
    typed = "data.valid=null", "data.valid={new:lower-valid.jsonl}"
    result = bd3lm.run(*toy("upper.jsonl"), "experiment=a", *typed, config_dir="conf")
    metrics = result.metrics
    assert metrics["val_nelbo_new"] == metrics["val_nelbo"] and "val_nelbo_old" not in metrics
