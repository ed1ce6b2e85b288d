"""Nothing is guessed past what a record holds, and what is lost is counted."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bd3lm import UserError
from bd3lm.data import text_files
from bd3lm.data.encoder import Encoder
from bd3lm.data.formats import tokens
from bd3lm.data.formats.text import split_at
from bd3lm.data.tokenizer import Tokenizer
from tests.data.reading import BYTES, CASES, llama, pairs, qwen, rows, settings, stored, texts, write
from tests.helpers import from_hub, letters, sentences, toy

END = "<|endoftext|>"
QA = {"prompt_field": "q", "response_field": "a"}


def test_alpacas_input_is_in_the_prompt(caplog):
    path = CASES / "alpaca_input.jsonl"
    for prompt in ("instruction", ["instruction", "input"]):
        first, _ = pairs(path, prompt_field=prompt, response_field="output")
        assert first == (f"{END}Add the two numbers.\n\n3 and 4", f"7{END}")
    assert "3 and 4" in pairs(path)[0][0] and not caplog.text
    pairs(path, prompt_field=["instruction"], response_field="output")
    assert "2 records have a field input that is not read" in caplog.text


@pytest.mark.parametrize(
    "records",
    [
        [{"source": "wiki", "tokens": [11, 52, 307]}],
        [{"title": "A long title", "page": {"body": "The words of the page."}}],
        [{"source": "wiki", "parts": []}, {"source": "wiki", "parts": ["The words."]}],
        [{"prompt": "a", "chosen": "b", "rejected": "c"}],
    ],
    ids=range(4),
)
def test_content_beside_the_only_text_field_is_refused_with_the_fields(records):
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    for name in (write("a.jsonl", *records), "a.parquet"):
        with pytest.raises(UserError, match=rf"{list(records[0])[-1]}.*data\.text_field"):
            texts(name)


def test_an_embedding_is_not_content():
    assert texts(write("a.jsonl", {"body": "a", "vector": [0.25] * 9})) == ["a"]


def test_text_is_cut_at_the_marker():
    stories = texts(CASES / "endoftext_stories.txt")
    assert [story[:6] for story in stories] == ["A mole", "A crab", "A goat"] and END not in "".join(stories)
    assert texts(write("a.jsonl", {"text": "a|b"}), split_on="marker", marker="|") == ["a", "b"]
    for size in range(1, 9):
        text = "one<e>two\n<e><e>three<"
        chunks = [text[at : at + size] for at in range(0, len(text), size)]
        assert list(split_at(chunks, "<e>", "")) == ["one", "two", "three<"]


def test_text8_trains_with_its_end_held_out():
    Path("text8").write_text(text := " ".join(sentences(400)))
    train, valid = settings(train="text8", valid_fraction=0.1).corpus().splits(Encoder(BYTES))
    cut = len(text) - len(text) // 10
    assert [BYTES.decode(part[0].tolist()) for part in (train, valid)] == [text[:cut], text[cut:]]
    assert valid.index["bytes"].tolist() == [len(text) - cut] and train.fingerprint() != valid.fingerprint()


def test_a_snapshot_gives_its_training_and_validation_splits(caplog):
    def split(name):
        return pq.read_table(next(CASES.glob(f"hub_snapshot/data/{name}-*")))["text"].to_pylist()

    stores = settings(train=str(CASES / "hub_snapshot")).corpus().splits(Encoder(BYTES))
    train, valid = ([BYTES.decode(store[n].tolist()) for n in range(len(store))] for store in stores)
    assert (train, valid) == (split("train"), split("validation")) and len(train) == 3 and not caplog.text


@pytest.mark.parametrize(
    ("files", "read"),
    [
        (["train/a.txt", "test/a.txt", "README.md"], ["train/a.txt"]),
        (["wiki.train.txt", "wiki.test.txt", "notes.txt"], ["wiki.train.txt"]),
        (["a.txt", "b.txt", "c.txt", "test.txt", "validation-0.txt"], ["a.txt", "b.txt", "c.txt"]),
        (["evaluation.md", "training.md"], ["evaluation.md", "training.md"]),
        (["a.txt", "b.txt", "c.txt", "test.txt", "train.txt"], ["a.txt", "b.txt", "c.txt", "train.txt"]),
        (["trainData.txt", "testset.txt"], ["trainData.txt"]),
        (["code_eval_instruct.txt", "wiki.txt"], ["code_eval_instruct.txt", "wiki.txt"]),
        (["a.txt", "README.md", "model.bin"], ["a.txt"]),
        (["README.md", "a.md"], ["README.md", "a.md"]),
        (
            ["a.txt", "b.txt", "test-drive.txt", "contest.txt"],
            ["a.txt", "b.txt", "contest.txt", "test-drive.txt"],
        ),
    ],
    ids=range(10),
)
def test_which_files_of_a_folder_are_trained_on(files, read):
    for name in files:
        Path("set", name).parent.mkdir(exist_ok=True, parents=True)
        Path("set", name).write_text(name)
    assert [document.text for document in settings(train="set").corpus().train.documents()] == read


def test_token_ids_of_a_column():
    path, tokenizer = CASES / "input_ids_with_source.jsonl", letters(400)
    assert [scored[:-1] for _, scored in rows(stored(path, tokenizer))] == [[11, 52, 307, 9, 88, 140]] * 3
    with pytest.raises(UserError, match=r"line 1: the token id 307 .* data\.tokenizer"):
        stored(path)
    with pytest.raises(UserError, match=r"holds token ids\. Set data\.tokenizer"):
        settings(train=str(path)).corpus().tokenizer("bpe", 300)
    masked = {
        "input_ids": [256, 1, 2, 3, 4, 256, 0],
        "attention_mask": [1] * 6 + [0],
        "labels": [-100, -100, 2, -100, 4, 256, -100],
    }
    pq.write_table(pa.Table.from_pylist([masked]), "a.parquet")
    assert rows(stored("a.parquet")) == [([256, 1], [2, 256]), ([256, 1, 2, 3], [4, 256])]


@pytest.mark.parametrize("header", [[], [20240520, 1, *[0] * 254]], ids=["nanogpt", "llm.c"])
def test_a_bin_file_gives_the_store_of_its_text(monkeypatch, header):
    monkeypatch.setattr(tokens, "_CHUNK_BYTES", 1050)
    ids = [token for text in sentences(99) for token in [*BYTES.encode(text), BYTES.eos_id]]
    Path("a.bin").write_bytes(np.array(header, "<i4").tobytes() + np.array(ids, "<u2").tobytes())
    assert texts("a.bin") == sentences(99)
    assert stored("a.bin").index["bytes"].tolist() == list(map(len, sentences(99)))
    for content, message in (
        (np.array(ids, "<u4").tobytes(), "32 or 64 bits"),
        (b"abc", "half a token"),
        (b"zz", "vocabulary"),
    ):
        Path("b.bin").write_bytes(content)
        with pytest.raises(UserError, match=message):
            stored("b.bin")


def test_a_long_header_is_the_header():
    assert texts(CASES / "long_header.csv") == ["CCO", "c1ccccc1", "CC(C)=O", "CC(=O)O"]
    Path("a.csv").write_text("159.0,0,CCO\n278.7,1,c1ccccc1\n178.5,0,CCC\n")
    with pytest.raises(UserError, match="no header"):
        texts("a.csv")


def test_fasta_and_a_tokenizer_of_its_characters(monkeypatch, caplog):
    path = CASES / "wrapped.fasta"
    tokenizer = settings(train=str(path)).corpus().tokenizer("chars", 0)
    sequences = texts(path, tokenizer)
    assert stored(path, tokenizer).index["length"].tolist() == list(map(len, sequences)) == [33, 28]
    assert tokenizer.vocab_size == len(set("".join(sequences))) + 2 and not caplog.text
    Path("a.fa.gz").write_bytes(gzip.compress(b"; note\r\n>a\r\nAC gt\r\n\r\nNN\r\n>b\r\n>c\r\nT"))
    assert texts("a.fa.gz") == ["ACgtNN", "T"] and "1 documents were skipped" in caplog.text
    monkeypatch.setattr(text_files, "MAX_DOCUMENT_CHARS", 21)
    assert "".join(texts(path)) == "".join(sequences) and "2 cuts were made" in caplog.text


def test_prepare_shows_an_example_and_counts_the_prompts_that_are_cut(main, capsys):
    command = (
        "mode=prepare",
        "data=files",
        "data.tokenizer=bytes",
        "data.prompt_field=q",
        "data.response_field=a",
    )
    for length, is_cut in ((64, True), (80, True), (84, False)):
        main(*command, f"data.train={CASES / 'long_prompt.jsonl'}", f"model.length={length}")
        output = capsys.readouterr().out
        assert ("1 of 1 answers are cut" in output) == ("model.length=84 would hold" in output) == is_cut
        assert ("6 response tokens (100%)" in output) == (length == 64)
    assert f"{END}The code word is heron." in output and f"now?\n⟦heron{END}⟧" in output


def test_training_shows_an_example_and_repeats_the_warnings_of_a_cache(run, corpus, capsys):
    write(
        "chat.jsonl",
        *({"instruction": text, "output": "ok", "label": n > 0} for n, text in enumerate(sentences(9))),
    )
    for folder in ("first", "second"):
        result = run(folder, *toy("chat.jsonl"), "algo=mdlm", "model.length=64")
        output = capsys.readouterr().out
        assert f"Assistant:\n⟦ok{END}⟧" in output and "Warning: 1 records were skipped" in output
    assert result["packing"] == "documents"


def test_markers_in_plain_text_warn_or_are_parsed(caplog):
    tokenizer, path = (
        Tokenizer.load(from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")),
        CASES / "prerendered_chatml.jsonl",
    )
    assert len(stored(path, tokenizer, parse_special=True)[0]) == 18 and not caplog.text
    assert len(stored(path, tokenizer)[0]) == 40 and "data.parse_special=true" in caplog.text


def test_a_models_own_tokenizer_is_used_however_it_is_named(run):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M"
    folder, path = from_hub(name, "*.safetensors"), CASES / "indented_numbers.jsonl"
    assert folder == snapshot_download(name, allow_patterns="*.json")
    assert (
        len({Tokenizer.load(each).fingerprint() for each in (name, folder, f"{folder}/tokenizer.json")}) == 1
    )
    model = ("model=pretrained", f"model.name_or_path={name}", "block_size=1", "model.length=64")
    result = run("out", "mode=eval", *model, "data=files", f"data.valid={path}")
    assert (result["tokens"], result["bits_per_byte"]) == (37, pytest.approx(1.178, abs=1e-3))


@pytest.mark.parametrize("legacy", [False, True])
def test_a_response_gains_no_space(legacy):
    path = CASES / "pair_newline.jsonl"
    records = list(map(json.loads, path.read_text().splitlines()))
    assert pairs(path, llama(legacy), **QA) == [(f"<s> {r['q']}", f"{r['a']}</s>") for r in records]


def test_dropped_characters_are_reported_and_leave_no_false_bound(train, run, capsys):
    letters(2).save(Path("ab"))
    for name, lost in (("whole", ""), ("half", "AB" * 4)):
        write(
            f"{name}.jsonl", *({"text": f"{n:08b}".translate({48: "a", 49: "b"}) + lost} for n in range(20))
        )
    train("run", "data.tokenizer=ab", "data.train=whole.jsonl")
    whole, half = (
        run(name, "mode=eval", "checkpoint=run", "data=files", f"data.valid={name}.jsonl")
        for name in ("whole", "half")
    )
    assert (
        half["bits_per_byte"] == whole["bits_per_byte"] == pytest.approx(whole["nelbo"] * 9 / 8 / math.log(2))
    )
    assert ["bits_per_byte" in result["upper_bounds"] for result in (whole, half)] == [True, False]
    assert capsys.readouterr().out.count("drops or changes 160 characters") == 1


def test_what_a_folder_leaves_out_or_joins_is_said(caplog):
    for name in (
        "set/main/train-0.txt",
        "set/socratic/train-0.txt",
        "loose/a.txt",
        "loose/test.txt",
        "loose/b_eval.txt",
    ):
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_text(name)
    settings(train=["set", "loose"]).corpus()
    for warning in ("joining main/train-.txt, socratic/", "skipped 1 files", "suggest held-out data"):
        assert warning in caplog.text


@pytest.mark.parametrize("mask", ["labels", "completion_mask", "assistant_masks"])
def test_a_tokenized_conversation_gives_the_rows_of_its_messages(caplog, mask):
    tokenizer = qwen(eos=END)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    ((given, scored),) = expected = rows(
        stored(write("a.jsonl", {"messages": messages}), tokenizer), tokenizer
    )
    ids = given + scored + tokenizer.encode("\n")
    marks = [
        (n >= len(given)) * 1 if mask != "labels" else token if n >= len(given) else -100
        for n, token in enumerate(ids)
    ]
    write("b.jsonl", {"text": "ab", "input_ids": ids, mask: marks})
    assert rows(stored("b.jsonl", tokenizer, text_field=None), tokenizer) == expected and not caplog.text
    assert texts("b.jsonl", tokenizer) == ["ab"] and f"have {mask} beside their text" in caplog.text


def test_lists_in_the_cells_of_a_csv():
    pandas.DataFrame({"tokens": [np.array([5, 106, 7])] * 2}).to_csv("a.csv")
    assert stored("a.csv", text_field="tokens")[0].tolist() == [5, 106, 7]
    pandas.DataFrame(
        {"messages": [np.array([{"role": "user", "content": "a"}, {"role": "ai", "content": "b"}])]}
    ).to_csv("b.csv")
    assert pairs("b.csv")[0][1] == f"b{END}"
    pandas.DataFrame({"id": [1], "dialog": [["Say 0", "Sure"]]}).to_csv("c.csv", index=False)
    with pytest.raises(UserError, match="dialog"):
        texts("c.csv")


def test_one_mention_of_the_marker_does_not_cut_a_file():
    Path("a.txt").write_text(f"GPT-2 writes {END} at the end.\n\nMore.\n\nAnd more.\n")
    assert len(texts("a.txt")) == 3
