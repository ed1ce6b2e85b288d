"""Held out means never trained on. The oracle is the set of texts that each run's batches were made of."""

import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

import bd3lm
from bd3lm.data import splits
from bd3lm.data.corpus import Corpus
from bd3lm.data.encoder import Encoder
from bd3lm.data.pydoc import PydocSource
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.modes import eval as eval_mode
from bd3lm.training.fit import TrainingRun
from tests.helpers import FIXTURES, lines, spy, write_records

BYTES = Tokenizer.load("bytes")
NEW = "data.tokenizer=bytes", "model.hidden_size=8", "model.n_blocks=1", "model.n_heads=2", "model.length=64"
QUICK = "data=files", "trainer.max_steps=1", "loader.batch_size=2", "logging.tensorboard=false"
QUICK += "validation.num_samples=0", "validation.num_draws=1"
PAIRS = "data.prompt_field=q", "data.response_field=a"
RL = "mode=rl", "sampling.max_new_tokens=1", "rl.group_size=2", "loader.eval_batch_size=64"


def words(count, size=12, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("abcdefgh"), size)) for _ in range(count)]


def texts(store):
    return {BYTES.decode(store[number].tolist()) for number in range(len(store))}


@pytest.fixture
def watched(monkeypatch):
    """`trained` has the texts or prompts of all runs so far, and `scored` those of the last job."""
    seen = {"trained": set(), "scored": set()}

    def of(data):
        return texts(data.store) if hasattr(data, "store") else {each.prompt for each in data.items}

    def note(self, task):
        seen.update(trained=seen["trained"] | of(task.train), scored=of(task.valid))

    spy(monkeypatch, TrainingRun, "fit", note)
    spy(
        monkeypatch,
        eval_mode.EvalMode,
        "packed_validation",
        lambda self, store, plan: seen.update(scored=texts(store)),
    )
    return seen


@pytest.fixture
def evaluate(run):
    def evaluate(checkpoint, *data):
        shutil.rmtree("eval", ignore_errors=True)
        return run("eval", "mode=eval", f"checkpoint={checkpoint}", "eval.num_draws=1", *data)

    return evaluate


def test_a_corpus_that_was_trained_on_whole_has_no_held_out_part(run, refused, evaluate):
    write_records("corpus.jsonl", words(60))
    write_records("valid.jsonl", words(5, seed=1))
    assert (
        run("run", *NEW, *QUICK, "data.train=corpus.jsonl", "data.valid=valid.jsonl")["seen_in_training"] == 0
    )
    shutil.copy("corpus.jsonl", "copy.json")
    for checkpoint in ("run", "run/checkpoints/last.ckpt"):
        message = refused("mode=eval", f"checkpoint={checkpoint}", "data=files", "data.train=copy.json")
        assert "has trained on all" in message and "data.valid=valid.jsonl" in message
    assert "has trained on all" in refused("checkpoint=run", *QUICK, "data.train=corpus.jsonl")

    write_records("mixed.jsonl", words(7) + words(4, seed=2))
    result = evaluate("run", "data=files", "data.valid=mixed.jsonl")
    assert (result["documents"], result["seen_in_training"]) == (11, 7)
    result = evaluate("run")  # Without data, it is the run's own.
    assert (result["documents"], result["seen_in_training"]) == (5, 0)


def test_no_later_split_holds_what_any_run_has_trained_on(run, evaluate, watched, monkeypatch):
    monkeypatch.setattr(splits, "_MAX_HELD_OUT", 12)
    write_records("corpus.jsonl", words(300))
    write_records("part.jsonl", words(150))
    write_records("other.jsonl", words(40, seed=1))
    first = run("first", *NEW, *QUICK, "data.train=corpus.jsonl", "data.valid_fraction=0.2")
    held_out = watched["scored"]
    assert len(held_out) == 12 and evaluate("first", "data=run")["data_hash"] == first["data_hash"]
    run("second", "checkpoint=first", *QUICK, "data.train=other.jsonl")
    for name, expected in (("corpus", held_out), ("part", held_out & set(words(150)))):
        result = evaluate("second", "data=files", f"data.train={name}.jsonl", "data.valid_fraction=0.9")
        assert watched["scored"] == expected and result["seen_in_training"] == 0
    third = run(
        "third",
        "checkpoint=second",
        *QUICK,
        "data.train=[corpus.jsonl,other.jsonl]",
        "data.valid_fraction=0.5",
    )
    assert watched["scored"] and not watched["scored"] & watched["trained"] and third["seen_in_training"] == 0
    # A resume splits as the run did, though its own record has grown and its start is gone.
    shutil.rmtree("second")
    assert run("third", "resume=third", "trainer.max_steps=2")["data_hash"] == third["data_hash"]


def test_a_text_is_known_however_it_is_cut_or_tokenized(run, refused, evaluate):
    sentences = words(40, size=40)
    Path("corpus.txt").write_text("\n\n".join("\n".join(sentences[at : at + 4]) for at in range(0, 40, 4)))
    write_records("valid.jsonl", words(3, seed=1))
    run("run", *NEW, *QUICK, "data.train=corpus.txt", "data.valid=valid.jsonl")
    for cut in ("line", "file"):
        arguments = "data=files", "data.train=corpus.txt", f"data.split_on={cut}"
        assert "has trained on all" in refused("mode=eval", "checkpoint=run", *arguments)
    write_records(
        "ids.jsonl", [{"input_ids": BYTES.encode(text)} for text in sentences[:3] + words(2, 40, seed=1)]
    )
    assert evaluate("run", "data=files", "data.valid=ids.jsonl")["seen_in_training"] == 3


def prose(count, seed=0):
    return [" ".join(words(120, size=5, seed=1000 * seed + number)) for number in range(count)]


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def test_a_text_is_known_after_small_edits_and_in_any_shape(run, evaluate):
    write_records("corpus.jsonl", [*prose(6), "3 + 4 = 7"])
    write_records("valid.jsonl", words(3, seed=1))
    run("run", *NEW, *QUICK, "data.train=corpus.jsonl", "data.valid=valid.jsonl")
    for edit in (
        str.upper,
        lambda text: text.replace(" ", "  "),
        lambda text: textwrap.fill(text, 20),
        lambda text: f"A title: {text}",
        lambda text: text[100:650],
        lambda text: chat("Tell me.", text),
        lambda text: {"prompt": text[:9], "completion": text[9:]},
    ):
        write_records("edited.jsonl", map(edit, prose(6) + prose(2, seed=1)))
        assert evaluate("run", "data=files", "data.valid=edited.jsonl")["seen_in_training"] == 6
    write_records("sums.jsonl", [chat("3 + 4 =", "7"), chat("4 + 3 =", "7")])
    assert evaluate("run", "data=files", "data.valid=sums.jsonl")["seen_in_training"] == 1


def test_pieces_of_a_genome_are_known(run, evaluate, refused):
    genome, other = words(2, size=8000)
    Path("genome.fa").write_text(f">one\n{genome}\n")
    pieces = [genome[at : at + 700] for at in range(3, 4000, 1000)] + [other[:700]]
    Path("genes.fa").write_text("".join(f">gene\n{piece}\n" for piece in pieces))
    run("run", *NEW, *QUICK, "data.train=genome.fa")
    assert evaluate("run", "data=files", "data.valid=genes.fa")["seen_in_training"] == 4
    assert "keep_overlap" in refused(*NEW, *QUICK, "data.train=genome.fa", "data.valid=genes.fa")


def test_a_passage_that_many_documents_share_counts_where_they_have_little_else(run, refused, watched):
    questions = [f"{passage}\nQ{number}?" for passage in words(3, size=200) for number in range(10)]
    write_records("corpus.jsonl", questions)
    common = *NEW, *QUICK, "data.train=corpus.jsonl"
    assert "repeats another" in refused(*common)
    assert run("kept", *common, "data.keep_overlap=true")["seen_in_training"] == len(watched["scored"])
    write_records("valid.jsonl", words(1, size=200))
    watched["trained"] = set()
    assert run("named", *common, "data.valid=valid.jsonl")["seen_in_training"] == 0
    assert watched["trained"] == set(questions[10:])


def test_of_one_long_document_only_the_end_that_was_held_out_is_scored(run, refused, evaluate, watched):
    (genome,) = words(1, size=5000)
    Path("genome.fa").write_text(f">one\n{genome}\n")
    assert run("run", *NEW, *QUICK, "data.train=genome.fa")["seen_in_training"] == 0
    result = evaluate("run", "data=files", "data.train=genome.fa", "data.valid_fraction=0.5")
    assert watched["scored"] == {genome[-150:]} and result["seen_in_training"] == 0
    assert evaluate("run", "data=files", "data.valid=genome.fa")["seen_in_training"] == 1
    Path("start.fa").write_text(f">one\n{genome[:3000]}\n")
    assert "has trained on all" in refused("mode=eval", "checkpoint=run", "data=files", "data.train=start.fa")


@pytest.mark.parametrize(
    ("more", "seen"),
    [
        ("data.valid=valid.jsonl", 0),
        ("data.valid=valid.jsonl data.keep_overlap=true", 6),
        ("data.valid=corpus.jsonl", 31),
    ],
)
def test_documents_of_the_validation_data_are_left_out_of_training(run, watched, more, seen):
    quoted = words(1, size=40, seed=3)[0]
    write_records("corpus.jsonl", [*words(30), f"abc\n{quoted}"])
    write_records("valid.jsonl", [*words(5), quoted, *words(2, seed=1)])
    assert run("run", *NEW, *QUICK, "data.train=corpus.jsonl", *more.split())["seen_in_training"] == seen
    assert len(watched["trained"]) == (31 if seen else 25)


def test_the_presets_of_the_paper_keep_their_splits():
    presets = [path.read_text() for path in (Path(bd3lm.__file__).parent / "configs/data").glob("*.yaml")]
    assert [("keep_overlap: true" in text) for text in presets] == [("  - hub\n" in text) for text in presets]


def test_a_shared_instruction_does_not_make_documents_alike(run):
    write_records(
        "corpus.jsonl", [f"Say the following letters, one after the other:\n{word}" for word in words(200)]
    )
    result = run("run", *NEW, *QUICK, "data.train=corpus.jsonl", "data.valid_fraction=0.1", "then=[eval]")
    assert result["seen_in_training"] == 0 and 10 < len(lines("run/eval/documents.jsonl")) < 30


def test_the_held_out_text_of_pydoc_is_not_in_its_training_part():
    train, valid = (
        [line.strip() for text in texts(store) for line in text.splitlines() if len(line.strip()) >= 32]
        for store in Corpus(PydocSource(), None).splits(Encoder(BYTES))
    )
    known = set(train)
    assert sum(len(line) for line in valid if line in known) < 0.03 * sum(map(len, valid))


@pytest.mark.parametrize(
    "shape",
    [
        lambda q, a: {"prompt": q, "completion": a},
        lambda q, a: {
            "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a + "!"}]
        },
        lambda q, a: {"text": q + a, "q": q, "a": a},
        lambda q, a: f"{q} {a}",
    ],
)
def test_rewards_are_validated_on_prompts_that_no_run_has_trained_on(run, watched, shape):
    prompts = words(100, size=6)
    write_records("taught.jsonl", [shape(prompt, "a") for prompt in prompts])
    write_records("asked.jsonl", [{"q": prompt, "a": "a", "text": prompt + "a"} for prompt in prompts])
    run("taught", *NEW, *QUICK, "data.train=taught.jsonl", "data.valid_fraction=0.15")
    unseen = {prompt for prompt in prompts if not any(prompt in text for text in watched["trained"])}
    common = *RL, *QUICK, *PAIRS, "data.train=asked.jsonl", "data.valid_fraction=0.5"
    for start, folder in (("taught", "first"), ("first", "second")):
        result = run(folder, f"checkpoint={start}", *common)
        assert watched["scored"] == unseen and result["seen_in_training"] == 0


def test_what_rewards_have_trained_on_is_not_scored_afterwards(run, refused, evaluate, watched):
    prompts = words(60, size=6)
    write_records("text.jsonl", words(20, seed=1))
    write_records("asked.jsonl", [{"q": prompt, "a": "a"} for prompt in prompts])
    write_records("valid.jsonl", [{"q": prompt, "a": "b"} for prompt in prompts[:4] + words(3, 6, seed=2)])
    run("start", *NEW, *QUICK, "data.train=text.jsonl")
    common = "checkpoint=start", *RL, *QUICK, *PAIRS, "data.train=asked.jsonl"
    run("split", *common, "data.valid_fraction=0.2", "then=[eval]")
    assert watched["scored"] == {prompt + "a" for prompt in set(prompts) - watched["trained"]}

    watched["trained"] = set()
    assert run("named", *common, "data.valid=valid.jsonl")["seen_in_training"] == 0
    assert watched["trained"] == set(prompts[4:])
    write_records("other.jsonl", [{"q": prompt, "a": "another answer"} for prompt in prompts[2:10]])
    assert evaluate("named", "data=files", "data.valid=other.jsonl", *PAIRS)["seen_in_training"] == 6
    write_records("rest.jsonl", [{"q": prompt, "a": "a"} for prompt in prompts[4:]])
    assert "data.valid=valid.jsonl" in refused(*common, "checkpoint=named", "data.train=rest.jsonl")


def test_a_model_without_a_whole_record_reports_null(run, evaluate, refused):
    write_records("corpus.jsonl", words(30))
    write_records("new.jsonl", words(5, seed=1))
    new = "data=files", "data.valid=new.jsonl"
    assert evaluate(FIXTURES / "v1", *new)["seen_in_training"] is None
    assert (
        run("tuned", f"checkpoint={FIXTURES / 'v1'}", *QUICK, "data.train=corpus.jsonl")["seen_in_training"]
        is None
    )
    assert evaluate("tuned", "data=files", "data.valid=corpus.jsonl")["seen_in_training"] > 25

    run("run", *NEW, *QUICK, "data.train=corpus.jsonl")
    run("out", "mode=export", "checkpoint=run", "export.format=bd3lm")
    bd3lm.load("run").save("saved")
    assert not list(Path("out/export").glob("trained_on*"))
    assert [evaluate(name, *new)["seen_in_training"] for name in ("run", "out/export", "saved")] == [
        0,
        None,
        None,
    ]
    assert evaluate("saved", "data=files", "data.valid=corpus.jsonl")["seen_in_training"] > 25

    Path("run/model/trained_on.npz").write_bytes(Path("run/model/trained_on.npz").read_bytes()[:200])
    assert "trained_on.npz is cut off" in refused("mode=eval", "checkpoint=run", *new)
