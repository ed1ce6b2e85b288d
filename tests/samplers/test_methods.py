"""Remasking, fixed orders and guidance, against their enumerated chains."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch

import bd3lm
from bd3lm import BD3LMSampler, PackedBatch
from bd3lm.diffusion.likelihood import BatchScorer, EstimatorSettings
from bd3lm.samplers.denoisers.guidance import Guided
from bd3lm.samplers.rules.ordered import fixed_order
from bd3lm.samplers.rules.remasking import Remasking
from tests import graph_stand_in, reference
from tests.helpers import joint_model, lines, make_model
from tests.samplers.test_distribution import chi_square_z, model_of
from tests.samplers.test_loop import PROMPTS, generate

MASK = 3


def test_remasking_keeps_the_visible_share_on_schedule():
    assert Remasking(eta=0.2).chances(0.5, 0.3) == pytest.approx((0.2, 0.6))
    assert Remasking(eta=0.9).chances(0.5, 0.3) == pytest.approx((0.6, 1.0))
    assert Remasking(eta=0.5, remask_rule="rescale").chances(0.5, 0.3) == pytest.approx((0.3, 0.7))


@pytest.mark.parametrize(("eta", "remask"), [(0.0, "cap"), (0.6, "cap"), (0.9, "rescale")])
@torch.no_grad()
def test_remasking_follows_its_enumerated_chain(eta, remask):
    model, states = model_of(length=4, time_conditioning=True), {(MASK,) * 3: 1.0}
    for a_t, a_s in itertools.pairwise([0, 1 / 3, 2 / 3, 1]):
        most = min(1, (1 - a_s) / a_t) if a_t else 1
        sigma, following = min(eta, most) if remask == "cap" else eta * most, collections.defaultdict(float)
        reveal, one = (a_s - (1 - sigma) * a_t) / (1 - a_t), np.eye(4)
        for state, mass in states.items():
            guess = reference.log_probs(model, [2, *state], [2, *state], [1 - a_t] * 4)[1:].exp().numpy()
            steps = [
                reveal * g + (1 - reveal) * one[MASK]
                if z == MASK
                else (1 - sigma) * one[z] + sigma * one[MASK]
                for g, z in zip(guess, state, strict=True)
            ]
            for new in itertools.product(range(4), repeat=3):
                following[new] += mass * math.prod(step[z] for step, z in zip(steps, new, strict=True))
        states = following
    assert (
        chi_square_z(model, states, 4, reveal="remasking", num_steps=3, eps=0, eta=eta, remask_rule=remask)
        < 4
    )


ORDERS = [("ordered", {"order": order}) for order in ("leftmost", "top_probability", "margin", "entropy")]
ORDERS.append(("entropy_bounded", {"entropy_budget": 1.0}))


@pytest.mark.parametrize(
    ("settings", "reveal", "options"),
    [({}, *order) for order in ORDERS]
    + [({"family": "llama"}, *ORDERS[2]), ({"algo": "mdlm"}, *ORDERS[4])]
    + [({"time_conditioning": True}, *order) for order in ORDERS[:2]],
    ids=str,
)
def test_path_sums_to_one_and_matches_its_samplers_frequencies(settings, reveal, options):
    model = model_of(length=6, block_size=3, **settings)
    texts = list(itertools.product(range(3), repeat=5))
    tokens = torch.tensor([[2, *text] for text in texts]).flatten()
    batch = PackedBatch.from_boundaries(tokens, torch.arange(0, len(tokens) + 1, 6), row_length=6)
    estimator = EstimatorSettings(estimator="path", num_draws=1).build(
        model.config, fixed_order(reveal, options)
    )
    exact = dict(
        zip(texts, np.exp(-estimator(BatchScorer(model, batch), 0, range(len(texts))).nll), strict=True)
    )
    assert sum(exact.values()) == pytest.approx(1, abs=1e-5)
    total = sum(exact.values())
    assert (
        chi_square_z(model, {text: p / total for text, p in exact.items()}, 6, reveal=reveal, **options) < 4
    )


@pytest.mark.parametrize("reveal", ["ordered", "entropy_bounded"])
def test_rounding_does_not_break_a_tie(reveal):
    priority = torch.tensor([[torch.inf, 3.0000005, 3.0], [3.001, torch.inf, 3.0]])
    assert fixed_order(reveal, {}).pick(priority).nonzero().tolist() == [[0, 1], [1, 2]]


def test_each_order_takes_the_position_that_it_names():
    probs = torch.tensor(
        [[[0.4, 0.3, 0.2, 0.1], [0.6, 0.38, 0.01, 0.01], [0.55, 0.15, 0.15, 0.15], [0.5, 0.5, 0, 0]]]
    )
    is_mask = torch.ones(1, 4, dtype=torch.bool)
    picks = [fixed_order(*order).keep(probs, None, is_mask).nonzero()[:, 1].tolist() for order in ORDERS[:4]]
    assert picks == [[0], [1], [2], [3]]


def test_the_published_values_of_guidance():
    cond, free = torch.tensor([[0.6, 0.3, 0.1, 0], [0.3, 0.3, 0.4, 0]]).log()
    mixed = Guided(lambda: None, 2.0, None, 0)._mix(cond, free).softmax(0)
    assert mixed.tolist() == pytest.approx([0.786885, 0.196721, 0.016393, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [("bd3lm", {"reveal": "ordered"}), ("joint", {"reveal": "self_speculative", "draft_length": 2})],
    ids=str,
)
@torch.no_grad()
def test_guided_frequencies_match_the_enumerated_mixture(kind, rule):
    """The prompt ends inside the second block, so part of it is in the cache and part in the open block."""
    model, exact = model_of(algo=kind), {}

    def predict(tokens):
        if kind == "joint":
            return reference.next_token(model, tokens)[-1, :3]
        padded = tokens + [MASK] * (8 - len(tokens))
        return reference.log_probs(model, padded, padded)[len(tokens), :3]

    for text in itertools.product(range(3), repeat=3):
        exact[text] = 1.0
        for n, token in enumerate(text):
            cond, free = (predict([2, *prompt, *text[:n]]) for prompt in ([0, 1, 1, 0], [MASK] * 4))
            exact[text] *= float((3 * cond - 2 * free).softmax(0)[token])
    assert chi_square_z(model, exact, 8, "abba", guidance=3, **rule) < 4


RULES = [{"reveal": "remasking", "num_steps": 5, "eta": 0.5}, {"reveal": "ordered", "order": "margin"}]
RULES += [
    {"reveal": "ordered"},
    {"guidance": 2},
    {"guidance": 0.5, "reveal": "speculative", "draft_length": 2},
]


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("family", [None, "gpt2"])
def test_batch_cache_and_graphs_change_no_sample(monkeypatch, family, rule):
    model, options = (
        make_model(family=family),
        rule | {"prompts": PROMPTS, "max_new_tokens": 18, "var_length": True},
    )
    alone = generate(model, batch_size=1, **options)
    assert generate(model, batch_size=3, **options) == alone
    assert [s.token_ids for s in generate(model, kv_cache=False, **options)] == [s.token_ids for s in alone]
    graph_stand_in.install(monkeypatch)
    assert generate(model, batch_size=3, **options) == alone


def test_at_zero_guidance_the_prompt_is_unseen_even_after_the_window_has_moved(caplog):
    prompts = ["abcdefghi" * 2, "ihgfedcba" * 2]
    for model, rule in ((make_model(), "bd3lm"), (joint_model(), "ar")):
        for guidance in (0, 1):
            options = {"guidance": guidance, "max_new_tokens": 20, "reveal": rule}
            first, second = (generate(model, [prompt], **options)[0].token_ids for prompt in prompts)
            assert (first == second) == (guidance == 0)
    assert "without training.prompt_dropout" in caplog.text


def test_steps_that_cost_passes_default_to_eight_a_token():
    model = make_model(process="uniform", noise="loglinear")
    assert [BD3LMSampler(length=8, num_steps=n).generate(model)[0].nfe for n in (None, 3)] == [2 * 32, 2 * 3]


def test_path_from_the_command_line_is_that_of_the_chosen_order(train, run, corpus):
    train("run", "block_size=16", "trainer.max_steps=10")
    model, texts = bd3lm.load("run"), [line["text"] for line in lines(corpus)]
    scoring, found = ("mode=eval", "checkpoint=run", "data=files", f"data.valid={corpus}"), set()
    for order in ("leftmost", "margin"):
        result = run(order, *scoring, "eval.estimator=path", "sampling=ordered", f"sampling.order={order}")
        sums = [line["nll_sum"] for line in lines(f"{order}/documents.jsonl")]
        assert sums == pytest.approx([s.nll_sum for s in model.score(texts, "path", order=order)], abs=1e-3)
        assert result["options"] == {"order": order} and "nll" in result["upper_bounds"].split()
        found.add(result["nll"])
    wrapped = run("wrap", *scoring, "eval.estimator=path", "data.packing=wrap")
    assert len(found) == 2 and "nll" not in wrapped["upper_bounds"].split()


def test_the_order_random_is_first_hitting_and_has_no_path(refused):
    model = make_model()
    assert generate(model, reveal="ordered", order="random") == generate(model)
    model.save("model")
    options = "sampling=ordered", "sampling.order=random", "eval.estimator=path"
    assert "follows one order" in refused("mode=eval", "checkpoint=model", *options)
    with pytest.raises(bd3lm.UserError, match="follows one order"):
        model.score(["abc"], "path", order="random")
