"""The samplers' frequencies against enumerated probabilities."""

import collections
import functools
import itertools
import math

import pytest
import torch

from bd3lm import BD3LMSampler
from bd3lm.diffusion.processes.masked import Masked
from bd3lm.samplers.filters import TokenFilter, draw
from tests import reference
from tests.helpers import make_model

SAMPLES = 6000


@functools.cache
def model_of(**settings):
    model = make_model(**{"n_letters": 2, "scale": 1.5, "length": 8} | settings)
    if not model.config.transformer:  # Flat enough for a nucleus to leave a choice.
        for parameter in model.backbone.output_layer.linear.parameters():
            parameter.data.mul_(0.2)
    return model


def chi_square_z(model, exact, length, prompt="", **settings):
    """Pearson's statistic in standard deviations above its mean, with rare outcomes pooled."""
    sampler = BD3LMSampler(
        length=length, batch_size=SAMPLES, **{"p_nucleus": 1.0, "var_length": False} | settings
    )
    counts = collections.Counter(
        tuple(s.token_ids) for s in sampler.generate(model, num_samples=SAMPLES, prompts=[prompt], seed=0)
    )
    assert sum(exact.values()) == pytest.approx(1)
    assert all(exact[outcome] > 0 for outcome in counts)
    cells = [(counts[outcome], SAMPLES * p) for outcome, p in exact.items() if SAMPLES * p >= 5]
    cells.append((SAMPLES - sum(seen for seen, _ in cells), SAMPLES - sum(due for _, due in cells)))
    assert len(cells) > 3
    statistic = sum((seen - due) ** 2 / max(due, 1) for seen, due in cells)
    return (statistic - len(cells)) / math.sqrt(2 * len(cells))


def first_hitting(model, length, prompt="", p=1.0):
    prefix = [2, *model.tokenizer.encode(prompt)]
    change = (lambda probs: reference.nucleus(probs, p)) if p < 1 else (lambda probs: probs)
    outcomes = itertools.product(range(3), repeat=length - len(prefix))
    return {
        rest: reference.likelihood(model, prefix + list(rest), len(prefix), change)[0] for rest in outcomes
    }


@pytest.mark.parametrize("p", [1.0, 0.9])
@pytest.mark.parametrize(
    "rule",
    [{}, {"reveal": "speculative", "draft_length": 3}, {"reveal": "speculative", "draft_length": 1}],
    ids=str,
)
@pytest.mark.parametrize("family", [None, "llama"])
def test_frequencies_match_f(family, rule, p):
    model = model_of(family=family)
    assert chi_square_z(model, first_hitting(model, 8, "ab", p), 8, "ab", p_nucleus=p, **rule) < 4


@pytest.mark.parametrize(
    "rule", [{}, {"first_hitting": False}, {"reveal": "speculative", "draft_length": 3}], ids=str
)
@pytest.mark.parametrize("algo", ["mdlm", "ar"])
def test_mdlm_and_ar_match_f(algo, rule):
    model = model_of(algo=algo, length=6)
    assert chi_square_z(model, first_hitting(model, 6), 6, **rule) < 4


def test_the_frequency_test_notices_an_approximate_sampler():
    model = model_of(family=None)
    assert (
        chi_square_z(
            model, first_hitting(model, 8, "ab"), 8, "ab", reveal="confidence", confidence_threshold=0
        )
        > 10
    )


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("timed", [False, True])
@torch.no_grad()
def test_ancestral_steps_match_their_enumerated_chain(monkeypatch, timed, planned):
    monkeypatch.setattr(Masked, "absorbing", planned)  # Otherwise each step goes through the posterior.
    model = model_of(time_conditioning=timed, noise="square")
    rates, states = [1.0, 0.7**2, 0.4**2, 0.0], {(2, 3, 3, 3): 1.0}
    for rate, later in itertools.pairwise(rates):
        following = collections.defaultdict(float)
        for state, mass in states.items():
            probs = reference.log_probs(model, state, state, [rate] * 4).exp() * (1 - later / rate)
            probs[:, 3] = later / rate
            options = [
                list(enumerate(probs[i].tolist())) if token == 3 else [(token, 1.0)]
                for i, token in enumerate(state)
            ]
            for choice in itertools.product(*options):
                following[tuple(token for token, _ in choice)] += mass * math.prod(p for _, p in choice)
        states = following
    exact = {state[1:]: mass for state, mass in states.items()}
    assert chi_square_z(model, exact, 4, first_hitting=False, num_steps=3, eps=0.1) < 4


@torch.no_grad()
def test_first_hitting_with_time_matches_quadrature():
    """Of two masks, the first falls at the larger of two uniform rates, and the second at the smaller."""
    model, exact = model_of(time_conditioning=True, noise="square"), collections.defaultdict(float)
    grid = [(index + 0.5) / 60 for index in range(60)]
    probs = functools.cache(lambda state, rate: reference.log_probs(model, state, state, [rate] * 4).exp())
    for (first, second), (a, b) in itertools.product([(2, 3), (3, 2)], itertools.product(range(3), repeat=2)):
        state, final = [2, 0, 3, 3], {first: a, second: b}
        state[first] = a
        early = [float(probs((2, 0, 3, 3), rate)[first, a]) for rate in grid]
        late = [float(probs(tuple(state), rate)[second, b]) for rate in grid]
        exact[final[2], final[3]] += (
            sum(early[i] * late[j] * (1 if j < i else 0.5) for i in range(60) for j in range(i + 1)) / 3600
        )
    assert chi_square_z(model, exact, 4, "a") < 4


@pytest.mark.parametrize("rule", ["within", "covering"])
@pytest.mark.parametrize("p", [0.01, 0.52, 0.9, 0.999])
@pytest.mark.parametrize("sharpness", [0, 1, 8])
@pytest.mark.parametrize("on_host", [True, False])
def test_filters_equal_a_full_sort(monkeypatch, rule, p, sharpness, on_host):
    monkeypatch.setattr("bd3lm.samplers.filters._on_host", lambda probs: on_host)
    logits = (torch.randn(3, 301) * sharpness).round(decimals=1)  # Rounded, so that there are ties.
    expected = [reference.nucleus((row.double() / 0.7).softmax(0), p, rule) for row in logits]
    torch.testing.assert_close(
        TokenFilter(temperature=0.7, p_nucleus=p, nucleus_rule=rule)(logits), torch.stack(expected)
    )


def test_of_equal_logits_top_k_keeps_the_lower_ids():
    logits = torch.zeros(300).index_fill(0, torch.tensor([7, 200]), 1.0)
    assert TokenFilter(top_k=5)(logits).nonzero().flatten().tolist() == [0, 1, 2, 7, 200]


def test_top_k_comes_before_the_nucleus():
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    assert TokenFilter(top_k=3, p_nucleus=0.42)(logits).tolist() == [0, 1, 0, 0]
    assert TokenFilter(top_k=3, p_nucleus=0.75)(logits).tolist() == pytest.approx([0, 4 / 7, 0, 3 / 7])


def test_draws_reach_a_tail_that_float32_would_cut_and_tell_large_ids_apart():
    probs = torch.zeros(3, 151_003, dtype=torch.float64)
    probs[:, 151_000], probs[:, 151_001] = 1 - 1e-12, 1e-12
    uniform = torch.tensor([0, 1 - 1e-11, 1 - 2**-53], dtype=torch.float64)
    assert draw(probs, uniform).tolist() == [151_000, 151_000, 151_001]


def test_a_compiled_draw_of_several_rows_keeps_cumsum_from_the_compiler(monkeypatch):
    monkeypatch.setattr("bd3lm.samplers.filters._on_host", lambda probs: False)
    logits, uniform, graphs = torch.randn(3, 1, 50), torch.rand(3, 1, dtype=torch.float64), []

    def drawn(logits):
        return draw(TokenFilter(p_nucleus=0.9)(logits), uniform)

    traced = torch.compile(drawn, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    assert torch.equal(traced(logits), drawn(logits))
    assert graphs[0].count("torch.ops.bd3lm.cumsum") == 2 and ".cumsum(-1)" not in graphs[0]
