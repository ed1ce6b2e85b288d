"""`sampling=editing`, against LLaDA2.1's own tokens and against its rule written out for one request."""

import json
import re

import pytest
import torch

import bd3lm
from bd3lm.samplers.block import Block
from tests import graph_stand_in, reference
from tests.helpers import FIXTURES, make_model, spy
from tests.samplers.test_loop import PROMPTS, generate

LLADA2 = FIXTURES / "open" / "llada2"
EDITING = {"reveal": "editing", "confidence_threshold": 0.5, "edit_threshold": 0.3}


def test_it_writes_the_authors_tokens():
    model = bd3lm.load(LLADA2, "cpu", block_size=4)
    cases = json.loads((LLADA2 / "expected.json").read_text())["greedy"]
    # Their texts were written with MASK and the unused ids after it ruled out.
    model.backbone.lm.lm_head.register_forward_hook(
        lambda _, __, x: x.index_fill(-1, torch.arange(97, 104), -torch.inf)
    )
    for case in cases:
        options = {name: case[name] for name in ("confidence_threshold", "edit_threshold")}
        options |= {"temperature": 0, "inject_bos": False, "var_length": False}
        length = len(case["token_ids"])
        (sample,) = generate(model, [case["prompt"]], reveal="editing", max_new_tokens=length, **options)
        assert sample.token_ids == case["token_ids"]
    assert cases[0]["token_ids"] != cases[1]["token_ids"]


def greedy_by_the_reference(model, tokens, length, max_edit_passes):
    """Return the tokens, and how often one was replaced. With `max_edit_passes=None`, none ever is."""
    size, mask_id, n_edits = model.config.block_size, model.config.mask_id, 0
    while len(tokens) < length:
        open_positions = list(range(len(tokens), len(tokens) // size * size + size))
        tokens, passes_left = tokens + [mask_id] * len(open_positions), max_edit_passes or 0
        if model.config.shifted and open_positions[0] % size == 0:
            first = open_positions.pop(0)
            tokens[first] = int(reference.log_probs(model, tokens, tokens)[first].argmax())
        while mask_id in tokens or passes_left:
            passes_left -= mask_id not in tokens
            confidence, best = reference.log_probs(model, tokens, tokens).exp().max(1)
            masks = [i for i in open_positions if tokens[i] == mask_id]
            shown = [i for i in masks if confidence[i] > 0.5] or sorted(masks, key=lambda i: -confidence[i])[
                :1
            ]
            edited = [
                i for i in open_positions if i not in masks and confidence[i] > 0.3 and best[i] != tokens[i]
            ]
            edited = [] if max_edit_passes is None else edited
            if not shown + edited:
                break
            tokens = [int(best[i]) if i in shown + edited else token for i, token in enumerate(tokens)]
            n_edits += len(edited)
    return tokens, n_edits


@pytest.mark.parametrize("max_edit_passes", [0, 1, 5])
@pytest.mark.parametrize("settings", [{}, {"block_size": 16}, {"family": "llama"}], ids=str)
def test_a_batch_follows_the_rule_for_each_request(settings, max_edit_passes):
    model, prompts = (
        make_model("self_correcting", scale=2.0, **settings),
        [[9], [9, 1, 2, 3], [9, 4, 5, 0, 1, 2]],
    )
    options = EDITING | {"max_edit_passes": max_edit_passes, "temperature": 0, "inject_bos": False}
    samples = generate(model, prompts, length=16, var_length=False, **options)
    with torch.no_grad():
        expected = [greedy_by_the_reference(model, prompt, 16, max_edit_passes) for prompt in prompts]
    assert [x + sample.token_ids for x, sample in zip(prompts, samples, strict=True)] == [
        x for x, _ in expected
    ]
    assert sum(n_edits for _, n_edits in expected) > 2 or not max_edit_passes


def test_it_ends_although_every_draw_is_an_edit_and_leaves_given_tokens_alone(monkeypatch):
    model, blocks = make_model("self_correcting", scale=0.1), []
    spy(monkeypatch, Block, "result", blocks.append)
    options = EDITING | {"edit_threshold": 0.0, "confidence_threshold": 0.0, "max_edit_passes": 3}
    (sample,) = generate(model, template="ab<gap:4>c<gap:3>d", p_nucleus=1.0, **options)
    assert re.fullmatch("ab.{4}c.{3}d", sample.text)
    assert max(len(block.trace) for block in blocks) == 1 + 3
    for block in blocks:
        written = {int(at) for write in block.trace for at in write.positions[write.chosen]}
        assert written == set(block.masked[0].nonzero()[0].tolist())


def test_the_batch_the_cache_and_graphs_change_no_sample(monkeypatch):
    model, options = (
        make_model("self_correcting", scale=2.0),
        EDITING | {"prompts": PROMPTS, "max_new_tokens": 21},
    )
    alone = generate(model, batch_size=1, **options)
    assert generate(model, batch_size=4, **options) == alone
    assert [x.token_ids for x in generate(model, kv_cache=False, **options)] == [x.token_ids for x in alone]
    captured = graph_stand_in.install(monkeypatch)
    assert generate(model, batch_size=4, cuda_graph=True, **options) == alone and captured


def test_it_is_the_default_after_self_correction_and_the_replay_shows_its_edits(run, tmp_path):
    make_model("self_correcting", scale=2.0).save("model")
    assert run("plain", "mode=sample", "checkpoint=model")["sampler"] == "editing"
    for name, threshold in (("edits", 0.2), ("none", 1.0)):
        options = "sampling=editing", f"sampling.edit_threshold={threshold}", "sampling.replay=true"
        run(name, "mode=sample", "checkpoint=model", *options)
        assert ("data-before=" in (tmp_path / name / "replay.html").read_text()) == (name == "edits")


def test_a_model_that_never_learned_to_edit_gets_a_warning_and_no_likelihood_is_offered(caplog, refused):
    generate(make_model("self_correcting"), reveal="editing")
    assert not caplog.text
    generate(make_model(), reveal="editing")
    assert "algo=self_correcting" in caplog.text
    make_model("self_correcting").save("model")
    assert "has none" in refused("mode=eval", "checkpoint=model", "sampling=editing", "eval.estimator=path")
    with pytest.raises(bd3lm.UserError, match="left to right"):
        generate(make_model("self_correcting"), regex="a+")
