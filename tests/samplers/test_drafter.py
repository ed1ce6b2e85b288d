import itertools
import re

import numpy as np
import pytest
import torch
import transformers

import bd3lm
from bd3lm import BD3LMSampler, Engine, SamplingParams, UserError
from bd3lm.samplers.cuda_graphs import runner
from tests import graph_stand_in, reference
from tests.helpers import DRAFTERS, finish, fixture_drafter, make_model, small_drafter

NAMES = "llama", "qwen3", "dspark"


def generate(model, prompts, logits_processor=None, **settings):
    sampler = BD3LMSampler(**{"max_new_tokens": 20} | settings)
    return sampler.generate(model, prompts=prompts, seed=0, logits_processor=logits_processor)


def texts(samples):
    return [(sample.text, sample.token_ids, sample.stop_reason) for sample in samples]


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_logits_drafts_and_rounds_are_the_authors(name, optimized):
    model, cases = fixture_drafter(name)
    model = model.optimize_for_decoding() if optimized else model
    prompts, length = [case["context_text"] for case in cases], len(cases[0]["greedy_continuation"])
    for case, sample in zip(cases, generate(model, prompts, max_new_tokens=length), strict=True):
        assert sample.token_ids == case["greedy_continuation"]
        assert sample.accepted[: len(case["rounds"])] == [each["accepted"] for each in case["rounds"]]
        prefills = len(case["context_ids"]) > 1
        assert sample.nfe == prefills + 1 + len(sample.accepted)
        text = case["context_ids"] + case["greedy_continuation"]
        with torch.no_grad():
            found = [model.draft_log_probs(text[: x["anchor_position"] + 1]) for x in case["rounds"]]
        expected = torch.tensor(case["draft_logits"]).log_softmax(-1)
        torch.testing.assert_close(found[0][:, :-1], expected, atol=1e-4, rtol=0)
        assert [x.argmax(-1).tolist() for x in found] == [each["draft_tokens"] for each in case["rounds"]]


def test_the_confidence_head_cuts_a_block_where_the_authors_logits_say():
    model, cases = fixture_drafter("dspark")
    widths = []
    model.backbone.lm.model.register_forward_hook(lambda _, __, out: widths.append(out[0].shape[1]))
    for case in cases:
        chances = torch.tensor(case["confidence_logits"]).sigmoid()
        for threshold in torch.cat([chances - 1e-4, chances + 1e-4]).clamp(0, 1).tolist():
            widths.clear()
            (sample,) = generate(
                model,
                [case["context_text"]],
                reveal="drafter",
                confidence_threshold=threshold,
                max_new_tokens=7,
            )
            assert widths[1 + (len(case["context_ids"]) > 1)] == 1 + (chances >= threshold).cumprod(0).sum()
            assert sample.token_ids == case["greedy_continuation"][:7]


def enumerated(model, n_new, p):
    """The target's probability of each continuation of "a", from transformers' own attention."""
    target = transformers.AutoModelForCausalLM.from_pretrained(model.config.target.name)
    rows = torch.tensor([(0, *each) for each in itertools.product(range(4), repeat=n_new)])
    with torch.no_grad():
        probs = target(rows).logits[:, :-1].double().softmax(-1)
    probs = torch.stack([reference.nucleus(x, p) for x in probs.flatten(0, 1)]).view_as(probs)
    chances = probs.gather(2, rows[:, 1:, None])[..., 0].prod(1)
    return dict(zip(map(tuple, rows[:, 1:].tolist()), chances.tolist(), strict=True))


def z_score(samples, exact):
    """Pearson's statistic in standard deviations, with the rare outcomes as one."""
    counts = dict.fromkeys(exact, 0)
    for sample in samples:
        counts[tuple(sample.token_ids)] += 1
    seen, expected = np.array(list(counts.values())), len(samples) * np.array(list(exact.values()))
    assert not seen[expected == 0].any()
    rare = expected < 5
    seen, expected = (np.r_[x[~rare], x[rare].sum()] for x in (seen, expected))
    cells = (expected > 0).sum() - 1
    return (((seen - expected) ** 2 / expected.clip(1e-9)).sum() - cells) / np.sqrt(2 * cells)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({"markov_rank": 4}, {}),
        ({"markov_rank": 4}, {"reveal": "drafter", "confidence_threshold": 0.5, "p_nucleus": 0.85}),
        ({"vocab_size": 2}, {}),
    ],
    ids=str,
)
def test_frequencies_match_the_targets_enumerated_distribution(tmp_path, shape, options):
    model = small_drafter(tmp_path, **shape)
    settings = {"temperature": 1.0, "var_length": False, "max_new_tokens": 4, "batch_size": 3000} | options
    samples = generate(model, ["a"], num_samples=3000, **settings)
    assert z_score(samples, enumerated(model, 4, options.get("p_nucleus", 1.0))) < 4
    accepted = np.array([sample.accepted[0] for sample in samples])
    assert 0.1 < (accepted > 0).mean() < 0.9


def no_repeats(ids, scores):
    return scores.index_fill(1, ids[0, -1:], -torch.inf)


@pytest.mark.parametrize("name", ["qwen3", "dspark"])
@pytest.mark.parametrize(
    "options",
    [
        {"stop": ["e", "9"]},
        {"regex": "[a-m]{3,9}[0-9]+ x"},
        {"logits_processor": no_repeats, "repetition_penalty": 1.3},
        {"template": "<gap:9>ab<gap:7>", "max_new_tokens": None},
        {"guidance": 1.5},
        {"max_new_tokens": 270},  # The context has 256 tokens.
    ],
    ids=lambda options: next(iter(options)),
)
def test_stops_grammars_and_gaps_are_those_of_ar(name, options):
    model, cases = fixture_drafter(name)
    prompts = [case["context_text"] for case in cases][: 1 if options.get("max_new_tokens") else 3]
    samples = generate(model, prompts, **options)
    assert texts(samples) == texts(generate(model, prompts, reveal="ar", **options))
    assert "regex" not in options or all(re.fullmatch("[a-m]+[0-9]*( x?)?", x.text) for x in samples)


@pytest.mark.parametrize("name", ["llama", "dspark"])
def test_a_sample_does_not_depend_on_its_neighbours_or_on_graphs(monkeypatch, name):
    model, cases = fixture_drafter(name)
    asked = [
        (case["context_text"], SamplingParams(seed=n, temperature=0.3 * n, max_new_tokens=9 + 6 * n))
        for n, case in enumerate(cases * 2)
    ]

    def decode(requests, **settings):
        engine = Engine(model, batch_size=3, **settings)
        samples = {}
        for request in requests:  # Each joins two steps after the one before.
            engine.add_request(*request)
            samples |= {x.index: x.sample for _ in range(2) for x in engine.step() if x.sample}
        return [sample for _, sample in sorted((samples | finish(engine)).items())]

    alone = [decode([request])[0] for request in asked]
    assert decode(asked) == alone
    monkeypatch.setattr(runner, "_MIN_SPAN", 8)
    captured = graph_stand_in.install(monkeypatch)
    assert decode(asked, cuda_graph=True) == alone and captured


def test_the_targets_generation_settings_are_the_defaults(tmp_path):
    small_drafter(tmp_path / "target", n_letters=9).save(tmp_path / "greedy")
    model = bd3lm.load(tmp_path / "greedy")
    options = {"num_samples": 3, "var_length": False}
    assert texts(generate(model, ["ab"], **options)) == texts(
        generate(model, ["ab"], temperature=0, **options)
    )
    own = '{"do_sample": true, "temperature": 1.7, "top_k": 4, "top_p": 0.8, "repetition_penalty": 1.2}'
    (tmp_path / "greedy" / "generation_config.json").write_text(own)
    sampling, same = (
        bd3lm.load(tmp_path / "greedy"),
        {"top_k": 4, "p_nucleus": 0.8, "repetition_penalty": 1.2},
    )
    assert generate(sampling, ["ab"], **options) == generate(
        model, ["ab"], temperature=1.7, **same, **options
    )
    off = {"temperature": 1.0, "top_k": None, "p_nucleus": None, "repetition_penalty": 1.0}
    assert generate(sampling, ["ab"], **off, **options) == generate(model, ["ab"], temperature=1.0, **options)
    assert len(generate(model, [""], var_length=False)[0].token_ids) == 20  # It starts from BOS.


def test_the_other_speculative_rules_and_shorter_drafts_use_the_drafter_too():
    model, (case, *_) = fixture_drafter("qwen3")
    (whole,) = generate(model, [case["context_text"]])
    for reveal in ("speculative", "self_speculative"):
        assert generate(model, [case["context_text"]], reveal=reveal) == [whole]
    (short,) = generate(model, [case["context_text"]], reveal="drafter", draft_length=2)
    assert short.token_ids == whole.token_ids and max(short.accepted) == 2 < max(whole.accepted)


@bd3lm.register("test_repeat")
class Repeat(bd3lm.Proposer):
    def propose(self, block, n):
        return torch.tensor([[each.tokens[-1]] * n for each in block.sequences]), None


def test_a_proposer_of_ones_own_keeps_the_distribution_of_any_ar_model():
    model = make_model("ar", n_letters=2, length=8)
    exact = {}
    for ids in itertools.product(range(3), repeat=4):
        exact[ids] = float(reference.next_token(model, [2, *ids]).detach()[range(4), ids].sum().exp())
    options = {"var_length": False, "p_nucleus": 1.0, "max_new_tokens": 4, "batch_size": 2000}
    samples = generate(model, [""], reveal="test_repeat", num_samples=2000, **options)
    assert z_score(samples, exact) < 4
    assert np.mean([sample.nfe for sample in samples]) < 3.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache": False}, "leave sampling.kv_cache on"),
        ({"reveal": "drafter", "confidence_threshold": 0.5}, "needs DSpark's confidence head"),
    ],
)
def test_what_cannot_be_served_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Engine(bd3lm.load(DRAFTERS / "llama" / "drafter", target=DRAFTERS / "llama" / "target"), **settings)
    with pytest.raises(UserError, match="needs a model=drafter"):
        Engine(make_model("ar"), reveal="drafter")
