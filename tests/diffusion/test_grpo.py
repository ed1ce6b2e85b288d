"""The policy gradient, against the enumerated gradient of the expected reward."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from bd3lm import BD3LMSampler
from bd3lm.data.batch import Role, Segment
from bd3lm.diffusion.objectives.grpo import GRPO, Rollout
from bd3lm.samplers import block as block_module
from bd3lm.samplers.engine import Engine
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.requests import make_requests
from bd3lm.samplers.sampler import make_sequences
from bd3lm.training.rl.rollouts import roll_out
from tests import reference
from tests.helpers import joint_model, make_model, spy

MASK, TEMPERATURE = 3, 0.8


def gradient(model, value):
    return torch.cat([x.flatten() for x in torch.autograd.grad(value, list(model.parameters()))]).double()


def undecided(model):
    """Give every text a fair chance, so that no single path makes up the gradient."""
    for parameter in () if model.config.transformer else model.backbone.output_layer.linear.parameters():
        parameter.data.mul_(0.1)
    return model


def two_blocks():
    return undecided(make_model(n_letters=2, block_size=2, length=4, scale=1.5))


def paths(model):
    """Each text of two blocks with each order, and its probability under first-hitting, with gradients."""
    seen = {}

    def chance(noisy, at, token):
        if (key := tuple(noisy[: at // 2 * 2 + 2])) not in seen:
            seen[key] = (reference.log_probs(model, key, key) / TEMPERATURE).softmax(1)
        return seen[key][at, token]

    for text, order in itertools.product(itertools.product(range(3), repeat=3), [(1, 2, 3), (1, 3, 2)]):
        noisy, steps, p = [2, MASK, MASK, MASK], np.zeros(4, int), 0.5
        for step, at in enumerate(order, start=1):
            p = p * chance(noisy, at, text[at - 1])
            noisy[at], steps[at] = text[at - 1], step
        yield Rollout(Segment(np.array(noisy), np.array([Role.GIVEN] + [Role.TEXT] * 3)), steps), p


@pytest.mark.parametrize("estimator", ["trace", "elbo", "one_step"])
def test_only_the_trace_gives_the_gradient_of_the_expected_reward(estimator):
    model = two_blocks()
    grpo = GRPO(estimator=estimator, group_size=2, kl=0, temperature=TEMPERATURE, config=model.config)
    rollouts, chances = zip(*paths(model), strict=True)
    rewards = np.array(
        [float(x.segment.tokens[2] == x.segment.tokens[3] != x.segment.tokens[1]) for x in rollouts]
    )
    chances = torch.stack(chances)
    exact, p = gradient(model, chances @ torch.from_numpy(rewards)), chances.detach().numpy()
    assert p.sum() == pytest.approx(1) and p.max() < 0.2
    # Each rollout's advantage, averaged over every partner that it can have in a group of two.
    pairs = grpo.advantages(np.array(list(itertools.product(rewards, repeat=2))))[::2].reshape(len(p), -1)
    weighted = p * (pairs @ p)
    # The ELBO's masks are enumerated too: either token of the second block a quarter of the time, or both.
    by_masks = {}
    for seed in range(20):
        inputs = grpo.replay(rollouts, weighted, [np.random.default_rng(seed) for _ in p], 1)
        by_masks[tuple(inputs.output_index[inputs.all_targets.weight > 0].tolist())] = inputs
    shares = [(len(masks) // len(p) - 1) / 4 if estimator == "elbo" else 1 for masks in by_masks]
    assert sum(shares) == 1
    mean = -sum(
        share * gradient(model, grpo.forward(model.network, inputs, reference=model.network)["loss"])
        for share, inputs in zip(shares, by_masks.values(), strict=True)
    )
    error = float((mean - exact).norm() / exact.norm())
    assert error < 1e-4 if estimator == "trace" else error > 0.02


RULES = [{}, {"reveal": "ordered", "order": "margin"}, {"reveal": "entropy_bounded", "entropy_budget": 2.0}]
CASES = [(make_model, {}, rule) for rule in [*RULES, {"first_hitting": False, "num_steps": 2}, {"window": 3}]]
CASES += [(make_model, each, {}) for each in ({"family": "llama"}, {"grid": "prompt"}, {"algo": "ar"})]
CASES += [(make_model, {"algo": "mdlm", "grid": grid}, {"window": 4}) for grid in ("start", "prompt")]
CASES += [(joint_model, {}, {"reveal": "ar"})]


@pytest.mark.parametrize(("make", "settings", "rule"), CASES, ids=lambda x: getattr(x, "__name__", str(x)))
@torch.no_grad()
def test_replayed_log_probabilities_are_those_that_the_sampler_drew_with(monkeypatch, make, settings, rule):
    model, filtered, drawn = undecided(make(n_letters=4, **settings)), [], {}
    options = {"p_nucleus": 1, "temperature": TEMPERATURE, "max_new_tokens": 7, "var_length": True}
    options |= {"batch_size": 4, "seed": 0}
    sampling = BD3LMSampler(**options | rule).settings
    requests = make_requests(sampling, model.config, model.tokenizer, ["a", "abc", "abcda"] * 2)

    def written(block, positions, tokens, chosen):
        log_probs = (filtered[-1] / TEMPERATURE).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        for row, values, marked in zip(block.sequences, log_probs, chosen, strict=True):
            drawn.setdefault(row.index, []).extend(values[marked].tolist())

    spy(monkeypatch, TokenFilter, "__call__", lambda self, logits: filtered.append(logits))
    spy(monkeypatch, block_module.Block, "write", written)
    rows = make_sequences(sampling, requests)
    rollouts = roll_out(Engine(model, sampling), rows)
    grpo = GRPO(temperature=TEMPERATURE, config=model.config)
    inputs = grpo.replay(rollouts, np.zeros(len(rows)), [], 1)
    replayed = grpo.log_probs(model.network, inputs)
    for row in rows:
        own = replayed[
            (inputs.output_index // inputs.n_outputs == row.index) & (inputs.all_targets.weight > 0)
        ]
        assert sorted(own.tolist()) == pytest.approx(sorted(drawn[row.index]), abs=1e-4)
    assert "eos" in {row.stop_reason for row in rows}


def test_a_backbones_own_loss_is_averaged_over_the_rollouts_whatever_their_length():
    model = two_blocks()
    rollouts = [next(paths(model))[0]] * 2
    assert GRPO(config=model.config).replay(rollouts, np.zeros(2), [], total=8).token_fraction == 1 / 4


def test_a_ratio_past_the_clip_gives_no_gradient_and_the_kl_term_pulls_back():
    model = two_blocks()
    rollout = next(paths(model))[0]

    def run(advantage, old=0.0, start=0.0, kl=0.0):
        grpo = GRPO(kl=kl, config=model.config)
        inputs = grpo.replay([rollout], np.array([advantage]), [], 1)
        now = grpo.log_probs(model.network, inputs).detach()
        entries = grpo.forward(model.network, replace(inputs, reference=now + start, old=now + old))
        return (
            gradient(model, entries["loss"]),
            float(entries["clipped"] / entries["scored"]),
            entries["kl"].item(),
        )

    plain = run(1.0)[0]
    for advantage, old in ((1.0, -0.3), (-1.0, 0.3)):
        assert not run(advantage, old)[0].any() and run(advantage, old)[1] == 1
    torch.testing.assert_close(run(1.0, 0.3)[0], plain * np.exp(-0.3), atol=1e-5, rtol=1e-4)
    pulled, _, kl = run(0.0, start=0.5, kl=1.0)
    torch.testing.assert_close(pulled, plain * np.expm1(0.5), atol=1e-5, rtol=1e-4)
    assert kl == pytest.approx(3 * (np.expm1(0.5) - 0.5), rel=1e-4)


@pytest.mark.parametrize("one_pass", [True, False])
def test_a_self_speculative_rollout_holds_the_accepted_tokens_and_no_draft(one_pass):
    model = undecided(joint_model(n_letters=4))
    options = {"reveal": "self_speculative", "draft_length": 3, "one_pass": one_pass, "p_nucleus": 1}
    sampling = BD3LMSampler(**options, max_new_tokens=7, var_length=True, batch_size=4, seed=0).settings
    requests = make_requests(sampling, model.config, model.tokenizer, ["a", "abc", "abcda"] * 4)
    rows = make_sequences(sampling, requests)
    for row, (segment, _) in zip(rows, roll_out(Engine(model, sampling), rows), strict=True):
        assert segment.tokens.tolist() == [*row.request.prefix, *row.continuation]
        assert (segment.roles == Role.TEXT).sum() == len(row.continuation)
    assert {row.stop_reason for row in rows} == {"eos", "length"}
