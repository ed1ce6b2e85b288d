"""With default settings, samples follow the model."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import bd3lm
from bd3lm.data.statistics import entropy_floors, is_degenerate, is_loop, token_entropy, window_entropies
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.stops import auto_entropy_threshold
from tests.checkpoints.test_families import OPEN
from tests.data.reading import write
from tests.helpers import lines, make_model, save_transformer, toy
from tests.samplers.test_loop import favouring, generate


def test_the_nucleus_is_that_of_transformers():
    from transformers import TopPLogitsWarper

    logits = 2 * torch.randn(200, 12, dtype=torch.float64)
    expected = TopPLogitsWarper(0.9)(None, logits).softmax(-1)
    torch.testing.assert_close(TokenFilter(p_nucleus=0.9)(logits), expected)
    assert bd3lm.BD3LMSampler().settings.nucleus_rule == "covering"


@pytest.mark.parametrize("tokenizer", ["chars", "bytes", "bpe"])
def test_dna_keeps_its_rarest_base(run, tokenizer):
    """A nucleus of 0.9 would cut it off under either rule."""
    rng, shares = np.random.default_rng(0), {"A": 0.32, "C": 0.31, "G": 0.31, "T": 0.06}
    genome = "".join(rng.choice(list(shares), 30_000, p=list(shares.values())))
    Path("genome.fa").write_text(f">made up\n{genome}\n")
    short = (
        "trainer.max_steps=100",
        "optim.lr=0.03",
        "model.n_blocks=1",
        "noise=count",
        "data.vocab_size=262",
    )
    run("run", *toy("genome.fa"), f"data.tokenizer={tokenizer}", *short)
    result = run("out", "mode=sample", "sampling.num_samples=128", "sampling.batch_size=128")
    counts = Counter("".join(line["text"] for line in lines("out/samples.jsonl")))
    assert result["p_nucleus"] == 1
    assert {base: counts[base] / counts.total() for base in shares} == pytest.approx(shares, abs=0.03)


def test_text_keeps_its_nucleus(train):
    train("run", "then=[sample]")
    assert json.loads(Path("run/sample/metrics.json").read_text())["p_nucleus"] == 0.9


def test_the_entropies_of_windows_are_those_of_each_alone():
    stream = np.random.default_rng(0).integers(7, size=100)
    expected = [token_entropy(stream[start : start + 16]) for start in range(0, 85, 8)]
    assert window_entropies(stream, 16) == pytest.approx(expected)


def zipf_text(rng, length, vocabulary):
    """Its topics, which last 400 tokens each, differ in how varied their words are."""
    ranks = np.arange(1, vocabulary + 1)
    topics = (ranks ** -rng.normal(1.1, 0.1) for _ in range(-(-length // 400)))
    return np.concatenate([rng.choice(vocabulary, 400, p=p / p.sum()) for p in topics])[:length]


@pytest.mark.parametrize("vocabulary", [4, 30, 2000])
@pytest.mark.parametrize("length", [512, 2000, 20_000])
def test_the_entropy_stop_spares_true_texts_of_any_length_and_catches_a_loop(vocabulary, length):
    rng = np.random.default_rng(0)
    config = replace(make_model().config, entropy_floors=entropy_floors(zipf_text(rng, 200_000, vocabulary)))
    threshold = auto_entropy_threshold(config, 256, length)
    texts = [zipf_text(rng, length, vocabulary) for _ in range(120)]
    lowest = [min(window_entropies(text[start:], 256).min() for start in (0, 32, 64, 96)) for text in texts]
    assert np.mean(np.array(lowest) < threshold) < 0.01
    period = {4: 2, 30: 3, 2000: 8}[vocabulary]
    assert token_entropy(np.arange(256) % period) < threshold


def test_a_loop_is_one_phrase_three_times_or_more():
    for tokens in itertools.product(range(2), repeat=11):
        assert is_loop(tokens) == any(tokens[period:] == tokens[:-period] for period in (1, 2, 3))


@pytest.mark.parametrize(
    ("data_loops", "threshold", "reason"),
    [(False, "auto", "low_entropy"), (True, "auto", "length"), (False, 1.0, "length")],
)
def test_a_loop_of_ordinary_entropy_is_caught_unless_the_data_has_them(data_loops, threshold, reason):
    rng, model = np.random.default_rng(0), favouring({})
    phrase = [0, 1, 2, 3, 4, 5, 6, 7, 8]
    data = np.tile(phrase, 2000) if data_loops else rng.integers(9, size=20_000)
    model.config = replace(model.config, entropy_floors=entropy_floors(data))
    steps = itertools.cycle(phrase)

    def recite(token_ids, logits):
        return logits.index_fill(-1, torch.tensor([next(steps)]), 1e4)

    settings = {"entropy_threshold": threshold, "entropy_window": 32, "var_length": True}
    sampler = bd3lm.BD3LMSampler(length=64, reveal="ordered", num_samples=1, **settings)
    assert sampler.generate(model, logits_processor=recite)[0].stop_reason == reason


def test_perfect_long_samples_are_not_cut():
    biases = {token: -0.3 * token for token in range(9)} | {9: -50.0}
    model, shares = favouring(biases), np.exp([biases[token] for token in range(9)])
    data = np.random.default_rng(0).choice(9, 100_000, p=shares / shares.sum())
    model.config = replace(model.config, entropy_floors=entropy_floors(data))
    samples = generate(model, num_samples=12, length=2000, p_nucleus=1, first_hitting=False, num_steps=1)
    assert {(sample.stop_reason, sample.attempts) for sample in samples} == {("length", 1)}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("process=masked", False),
        ("process=uniform", True),
        ("process=hybrid", True),
        ("process=uniform algo.time_conditioning=false", False),
    ],
)
def test_time_conditioning_is_on_where_the_process_needs_it(train, arguments, expected):
    train("run", *arguments.split())
    assert bd3lm.load("run").config.time_conditioning == expected


def test_a_fine_tune_under_uniform_noise_gains_time_conditioning(train):
    train("masked")
    train("run", "checkpoint=masked", "process=uniform")
    assert bd3lm.load("run").config.time_conditioning


def test_an_mdlm_that_learned_pairs_ends_at_its_eos(run):
    pairs = write("pairs.jsonl", *({"q": f"{n}=", "a": "ok"} for n in range(60)))
    short = ("trainer.max_steps=80", "optim.lr=0.02", "model.length=12", "data.tokenizer=chars")
    run("run", *toy(pairs), "algo=mdlm", "data.prompt_field=q", "data.response_field=a", *short)
    run("out", "mode=sample", 'sampling.prompt="7="', "sampling.temperature=0")
    assert {(line["text"], line["stop_reason"]) for line in lines("out/samples.jsonl")} == {("ok", "eos")}


@pytest.mark.parametrize("algo", ["mdlm", "bd3lm"])
def test_a_template_costs_a_pass_for_each_token_of_its_gaps(algo):
    (sample,) = generate(make_model(algo, block_size=16), template="ab<gap:2>c")
    assert (sample.nfe, len(sample.text)) == (2, 5)


@pytest.mark.parametrize("family", ["dream", "llada"])
@pytest.mark.parametrize("rule", [{}, {"first_hitting": False, "num_steps": 4}], ids=str)
def test_a_longer_prompt_in_the_call_changes_no_sample_of_a_model_of_one_block(family, rule):
    model, options = bd3lm.load(OPEN / family), rule | {"max_new_tokens": 8, "var_length": False}
    (alone,) = generate(model, [[20, 21]], **options)
    assert generate(model, [[20, 21], list(range(20, 35))], **options)[0].token_ids == alone.token_ids


def test_a_drafter_writes_what_its_frozen_model_generates(run, corpus):
    original = save_transformer("original", "llama")
    original.generation_config.repetition_penalty = 1.8
    original.generation_config.save_pretrained("original")
    data = [each for each in toy(corpus) if each.startswith(("data=", "data.train", "trainer", "valid"))]
    run(
        "run",
        "model=pretrained",
        "model.name_or_path=original",
        "model.lora.noisy_only=true",
        *data,
        "model.length=32",
    )
    ids, options = [5, 6, 7], {"max_new_tokens": 30, "temperature": 0, "inject_bos": False}
    penalised, plain = (
        original.generate(torch.tensor([ids]), max_new_tokens=30, **more)[0, 3:].tolist()
        for more in ({}, {"repetition_penalty": 1.0})
    )
    assert generate(bd3lm.load("run"), [ids], **options)[0].token_ids == penalised != plain


def test_a_sample_counts_the_prompts_that_were_trained_on(run):
    pairs = write("pairs.jsonl", *({"q": f"{n}=", "a": "ok"} for n in range(9)))
    valid = write("valid.jsonl", {"q": "10=", "a": "ok"})
    run("run", *toy(pairs), f"data.valid={valid}", "data.prompt_field=q", "data.response_field=a")
    Path("prompts.txt").write_text("1=\n2=\n10=\n11=\n")
    assert run("out", "mode=sample", "sampling.prompts_file=prompts.txt")["seen_in_training"] == 2
    assert run("free", "mode=sample")["seen_in_training"] == 0


def test_the_quick_test_for_degenerate_text_agrees_with_the_entropy_and_the_loop():
    for tokens in map(list, itertools.product(range(4), repeat=6)):
        entropy = token_entropy(tokens)
        assert is_degenerate(tokens, entropy + 1e-12, False) and not is_degenerate(tokens, entropy, False)
        assert is_degenerate(tokens, 0.0, True) == is_loop(tokens)
