import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch

from bd3lm import BD3LMSampler, Engine, SamplingParams, UserError
from bd3lm.samplers.cuda_graphs import capture as graphs
from bd3lm.samplers.cuda_graphs import filters, runner
from bd3lm.samplers.filters import TokenFilter
from bd3lm.samplers.runner import ModelRunner
from tests import graph_stand_in
from tests.helpers import counting_compiler, finish, joint_model, make_model, spy
from tests.samplers.test_loop import PROMPTS, RULES, generate

OPTIONS = {"prompts": PROMPTS, "max_new_tokens": 21, "batch_size": 3, "var_length": True}
CASES = [({}, rule) for rule in RULES] + [({"algo": "mdlm"}, rule) for rule in RULES[:4]]
CASES += [({"time_conditioning": True}, rule) for rule in (RULES[0], RULES[1] | {"num_steps": 9})]
CASES += [(settings, {}) for settings in ({"algo": "ar"}, {"family": "qwen2"}, {"algo": "joint"})]
CASES += [({}, {"temperature": 0}), ({}, {"temperature": 0.7, "top_k": 3})]
CASES += [({}, {"template": "a<gap:9>b<gap:2>", "max_new_tokens": None})]


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(runner, "_MIN_SPAN", 8)
    monkeypatch.setattr(runner, "_MAX_SERIES", 4)


@pytest.mark.parametrize(("settings", "rule"), CASES, ids=str)
def test_graphs_change_no_sample_and_are_kept_between_calls(monkeypatch, settings, rule):
    model = make_model(**settings)
    expected = generate(model, **OPTIONS | rule)
    captured = graph_stand_in.install(monkeypatch)
    sampler = BD3LMSampler(cuda_graph=True, **{k: v for k, v in (OPTIONS | rule).items() if k != "prompts"})
    assert sampler.generate(model, prompts=PROMPTS, seed=0) == expected
    sampler.generate(model, prompts=PROMPTS, seed=0)  # The cache has grown meanwhile, which drops graphs.
    count = len(captured)
    assert sampler.generate(model, prompts=PROMPTS, seed=0) == expected
    assert len(captured) == count > 0


@pytest.mark.parametrize("rule", [{}, {"reveal": "ar"}], ids=str)
def test_a_drafter_keeps_its_gate_in_graphs(monkeypatch, rule):
    model = joint_model("gpt2 drafter")
    expected = generate(model, **OPTIONS | rule)
    graph_stand_in.install(monkeypatch)
    assert generate(model, cuda_graph=True, **OPTIONS | rule) == expected


def test_a_planned_block_is_one_replay_and_still_shows_each_step(monkeypatch):
    model, sampler = make_model(), BD3LMSampler(inject_bos=False)
    expected = list(sampler.steps(model, num_samples=2, seed=0))
    captured = graph_stand_in.install(monkeypatch)
    torch.testing.assert_close(list(sampler.steps(model, num_samples=2, seed=0)), expected)
    assert sum(graph.replays for graph in captured) == 16 // 4


def test_a_pass_attends_over_the_text_so_far_and_not_the_whole_cache(monkeypatch):
    captured = graph_stand_in.install(monkeypatch)
    generate(make_model(length=64))
    keys = [
        args[1] for graph in captured for function, args, *_ in graph.calls if "attention" in str(function)
    ]
    assert {each.shape[2] for each in keys} == {8, 16, 32, 64}


def test_the_cache_grows_for_each_request_that_needs_a_longer_span(monkeypatch):
    def texts():
        engine = Engine(make_model(length=64), batch_size=1)
        for length in range(4, 64, 6):
            engine.add_request("", SamplingParams(seed=0, length=length, var_length=False))
        return finish(engine)

    expected = texts()
    graph_stand_in.install(monkeypatch)
    assert texts() == expected


def test_no_span_fills_the_cache_which_would_compile_the_pass_again(monkeypatch):
    captured = graph_stand_in.install(monkeypatch)
    generate(make_model(length=64), length=20)
    keys = [
        args[1] for graph in captured for function, args, *_ in graph.calls if "attention" in str(function)
    ]
    assert max(each.shape[2] for each in keys) == 32 and not any(each.is_contiguous() for each in keys)


def test_an_engines_graphs_follow_the_filter_the_length_the_weights_and_hooks(monkeypatch):
    def samples(model):
        engine, norm = Engine(model, batch_size=2), model.backbone.output_layer.norm_final

        def draw(**params):
            engine.add_request("", SamplingParams(seed=0, **params))
            return finish(engine).popitem()[1]

        result = [draw(**change) for change in ({"length": 6}, {"temperature": 0.3}, {"p_nucleus": 0.5}, {})]
        norm.weight.data.neg_()
        result.append(draw())
        norm.weight = torch.nn.Parameter(norm.weight.flip(0))
        result.append(draw())
        scale = [1.0]
        norm.register_forward_hook(lambda module, inputs, output: scale[0] * output)
        result.append(draw())
        scale[0] = -1.0
        return [*result, draw()]

    expected = samples(make_model())
    assert len({sample.text for sample in expected[3:]}) == 4  # The hook starts as the identity.
    graph_stand_in.install(monkeypatch)
    assert samples(make_model()) == expected


FILTERS = [
    {"temperature": 0.6, "p_nucleus": 0.8, "top_k": 9},
    {"temperature": 0},
    {"temperature": 1.7},
    {"top_k": 2},
    {"p_nucleus": 0.5, "nucleus_rule": "within"},
]


def served(engine, settings):
    for seed, own in enumerate(settings):
        engine.add_request("ab", SamplingParams(seed=seed, length=16, var_length=False, **own))
    return [sample.token_ids for _, sample in sorted(finish(engine).items())]


@pytest.mark.parametrize("reveal", ["bd3lm", "confidence", "speculative"])
def test_rows_with_different_filters_share_a_graph(monkeypatch, reveal):
    model = make_model()
    expected = served(Engine(model, batch_size=1, reveal=reveal), FILTERS)
    captured = graph_stand_in.install(monkeypatch)
    monkeypatch.setattr(runner, "_MAX_FILTER_ROWS", 16)  # So that filters run outside a graph too.
    assert served(Engine(model, batch_size=6, reveal=reveal), FILTERS) == expected
    assert reveal != "bd3lm" or sum(graph.replays for graph in captured) == 16 // 4


def test_after_one_nucleus_no_filter_captures_or_compiles_anything(monkeypatch):
    model, others = make_model(n_blocks=1), [*FILTERS, {"p_nucleus": 1.0}, {"top_k": 10**400}]
    expected = [served(Engine(model, batch_size=2), [own]) for own in others]
    graph_stand_in.install(monkeypatch, compiles=True)
    monkeypatch.setattr(graphs, "capture", captures := mock.Mock(wraps=graph_stand_in.without_recording))
    compiled, engine = counting_compiler(monkeypatch), Engine(model, batch_size=2)
    served(engine, [{"p_nucleus": 0.9}])
    counts = captures.call_count, len(compiled)
    assert [served(engine, [own]) for own in others] == expected
    assert (captures.call_count, len(compiled)) == counts and all(counts)


def test_each_row_gets_its_own_filter_at_any_level_that_serves_it():
    logits = (2 * torch.randn(2, 301, generator=torch.Generator().manual_seed(0))).round()  # Many ties.
    settings = itertools.product((0, 0.7), (None, 1, 9, 300), (1.0, 0.83), ("covering", "within"))
    for pair in itertools.combinations([TokenFilter(*each) for each in settings], 2):
        expected = torch.stack([own(row) for own, row in zip(pair, logits, strict=True)])
        for level in {filters.level_for(pair, at_least) for at_least in range(4)}:
            found = filters.filter_rows(level, logits, torch.from_numpy(filters.tabulate(pair)))
            assert (found - expected).abs().max() < 1e-12, (pair, level)


def test_logits_for_only_some_rows_are_refused_if_the_filters_differ(monkeypatch):
    graph_stand_in.install(monkeypatch)
    engine = Engine(make_model(), batch_size=3)
    for own in FILTERS[:3]:
        engine.add_request("ab", SamplingParams(**own))
    with pytest.raises(UserError, match="all 3 rows, not 2"):
        engine.step(lambda block: block.filter(torch.zeros(2, 9)))


def test_a_rule_that_asks_for_ever_fewer_positions_compiles_one_pass(monkeypatch):
    graph_stand_in.install(monkeypatch, compiles=True)
    monkeypatch.setattr(graphs, "capture", graph_stand_in.without_recording)
    compiled = counting_compiler(monkeypatch)
    (sample,) = BD3LMSampler(reveal="ordered", order="margin", length=8).generate(
        make_model(n_blocks=1), seed=0
    )
    assert (sample.nfe, len(compiled)) == (7, 1)


def test_two_streams_of_one_model_do_not_share_a_cache(monkeypatch):
    model, sampler = make_model(), BD3LMSampler()
    expected = [sampler.generate(model, seed=seed)[0] for seed in (0, 1)]
    graph_stand_in.install(monkeypatch)
    *_, last = zip(*(sampler.stream(model, seed=seed) for seed in (0, 1)), strict=True)
    assert [update.sample for update in last] == expected


def test_nothing_but_the_sampler_keeps_the_model(monkeypatch):
    graph_stand_in.install(monkeypatch)
    generate(model := make_model())
    kept = weakref.ref(model.backbone)
    del model
    gc.collect()
    assert kept() is None


def test_logits_that_are_not_finite_are_reported_from_a_graph(monkeypatch):
    graph_stand_in.install(monkeypatch)
    model = make_model()
    model.backbone.output_layer.linear.bias.data[0] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        generate(model)


def test_a_graph_that_fails_names_its_switch(monkeypatch):
    def capture(*unused):
        raise RuntimeError("no capture")

    graph_stand_in.install(monkeypatch)
    monkeypatch.setattr(graphs, "capture", capture)
    with pytest.raises(UserError, match=r"no capture.*cuda_graph=false"):
        generate(make_model())
    assert generate(make_model(), cuda_graph=False)


@pytest.mark.parametrize("backend", ["sdpa", "flash"])
def test_the_pass_is_compiled_once_for_all_widths_and_lengths(monkeypatch, fake_flash, backend):
    model = make_model(length=32, n_blocks=1).place(torch.device("cpu"), torch.float16)
    model.network.attn_backend, options = backend, [{"length": n, "prompts": ["abcde"]} for n in (14, 40)]
    graph_stand_in.install(monkeypatch, compiles=True)
    expected = [generate(model, compile=False, **each) for each in options]
    monkeypatch.setattr(graphs, "capture", graph_stand_in.without_recording)
    compiled = counting_compiler(monkeypatch)
    assert [generate(model, compile=True, **each) for each in options] == expected
    assert len(compiled) == 2  # The pass; and the filter with the draw.


def test_a_block_as_long_as_its_request_is_compiled_once_for_all_lengths(monkeypatch):
    model = make_model("mdlm", length=32, n_blocks=1, grid="prompt")
    options = [{"max_new_tokens": n, "prompts": ["abc"]} for n in (5, 9, 20)]
    expected = [generate(model, **each) for each in options]
    graph_stand_in.install(monkeypatch, compiles=True)
    monkeypatch.setattr(graphs, "capture", graph_stand_in.without_recording)
    compiled = counting_compiler(monkeypatch)
    assert [generate(model, **each) for each in options] == expected
    assert len(compiled) == 2


def test_a_compiler_that_fails_names_its_switch(monkeypatch):
    model, compile_ = make_model(n_blocks=1), torch.compile
    expected = generate(model)
    graph_stand_in.install(monkeypatch, compiles=True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=lambda *_: 1 / 0))
    with pytest.raises(UserError, match=r"sampling\.compile=false"):
        generate(model)
    assert generate(model, compile=False) == expected


def test_logits_outlast_the_next_pass_although_graphs_share_their_memory(monkeypatch):
    captured, seen = graph_stand_in.install(monkeypatch), []
    predict = ModelRunner.predict

    def keeping(*args):
        seen.append((logits := predict(*args), logits.clone()))
        return logits

    monkeypatch.setattr(ModelRunner, "predict", keeping)
    generate(make_model(length=32), reveal="confidence")
    assert all(kept.equal(copy) for kept, copy in seen)
    outputs = [graph.calls[-1][3] for graph in captured if "attention" in str([c[0] for c in graph.calls])]
    assert len({x.data_ptr() for x in outputs}) == len({x.shape for x in outputs}) < len(outputs)


def test_a_stream_keeps_the_autocast_of_its_call(monkeypatch):
    model, sampler, seen = make_model(), BD3LMSampler(), []
    spy(monkeypatch, ModelRunner, "predict", lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    plain = sampler.stream(model)
    with torch.autocast("cpu"):
        list(plain)
        mixed = sampler.stream(model)
    list(mixed)
    assert seen == [False] * 15 + [True] * 15
