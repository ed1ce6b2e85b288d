import csv
from pathlib import Path

import pytest
import torch

import bd3lm
from bd3lm.evaluation import tradeoff
from bd3lm.modes import tradeoff as tradeoff_mode
from tests.helpers import joint_model, make_model, save_transformer


def test_tradeoff_gives_each_samplers_own_figures_and_two_plots(run, corpus):
    save_transformer("judge", "gpt2")
    joint_model().save("model")
    common = (
        "checkpoint=model",
        "eval.judge=judge",
        "data=files",
        f"data.train={corpus}",
        "sampling.num_samples=3",
    )
    chosen = ("sampling=confidence", "sampling.confidence_threshold=0.03", "sampling.batch_size=2")
    results, alone = (
        run("all", "mode=tradeoff", *common, *chosen),
        run("one", "mode=sample", *common, *chosen),
    )
    table = {(line["sampler"], line["level"]): line for line in results["samplers"]}
    assert table["ar", None]["tokens_per_nfe"] == 1 < table["self_speculative", 3]["tokens_per_nfe"]
    for line in table["confidence", 0.03], table["confidence, as set", None]:
        assert all(line[key] == alone[key] for key in ("gen_ppl", "entropy", "tokens_per_nfe"))
    assert results["reference_gen_ppl"] == alone["reference_gen_ppl"]
    assert len(list(csv.DictReader(Path("all/tradeoff.csv").read_text().splitlines()))) == len(table) > 15
    assert len(list(Path("all").glob("quality_by_tokens_per_*.p*"))) == 4


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (lambda: make_model("ar"), {"ar"}),
        (lambda: joint_model("llama drafter"), {"ar", "self_speculative", "self_speculative, two passes"}),
        (
            lambda: make_model("mdlm", time_conditioning=True),
            {"first-hitting", "ancestral", "confidence", "entropy_bounded", "remasking"}
            | {"ordered, leftmost", "ordered, top_probability", "ordered, margin"},
        ),
        (lambda: make_model(process="hybrid", noise="loglinear"), {"ancestral"}),
    ],
)
def test_tradeoff_takes_the_rules_that_can_serve_a_model(model, names):
    found = tradeoff.entries(bd3lm.BD3LMSampler().settings, model().config, torch.device("cpu"))
    assert {entry.name for entry in found} == names


def test_several_checkpoints_share_one_table_and_one_plot(run, main, monkeypatch):
    make_model(scale=2.0).save("runs/plain")
    make_model("self_correcting", scale=3.0).save("other/mending")
    figures, draw = [], tradeoff_mode.samplers_plot
    monkeypatch.setattr(tradeoff_mode, "samplers_plot", lambda *x: figures.append(draw(*x)) or figures[-1])
    chosen = "tradeoff.samplers=[confidence,editing]", "tradeoff.levels=[0.2,0.6]"
    edits = "sampling=editing", "sampling.edit_threshold=0.1"
    main("mode=tradeoff", "checkpoint=[runs/pl*,other/mending]", *chosen, *edits, "hydra.run.dir=both")
    lines = list(csv.DictReader(Path("both/tradeoff.csv").read_text().splitlines()))
    series = ["runs_plain: confidence", "other_mending: confidence", "other_mending: editing"]
    assert [(f"{x['checkpoint']}: {x['sampler']}", x["level"]) for x in lines] == [
        (name, level) for name in series for level in ("0.2", "0.6")
    ]
    assert [text.get_text() for text in figures[-1].legends[0].texts] == series
    alone = run("one", "mode=sample", "checkpoint=other/mending", *edits, "sampling.confidence_threshold=0.6")
    assert float(lines[-1]["tokens_per_nfe"]) == alone["tokens_per_nfe"]
    assert len(list(Path("both").glob("quality_by_tokens_per_*.p*"))) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["tradeoff.samplers=confidnce"], "tradeoff.samplers"),
        (["tradeoff.levels=[2]"], "Name one"),
        (["tradeoff.samplers=ancestral", "tradeoff.levels=[0.5]"], "sampling.num_steps"),
        (["tradeoff.samplers=ar"], "can serve"),
        (["checkpoint=[]"], "names no checkpoint"),
        (["checkpoint=[model,missing]"], "1 of 2 checkpoints failed"),
    ],
)
def test_a_choice_of_samplers_that_gives_no_curve_is_refused(refused, options, message):
    make_model().save("model")
    assert message in refused("mode=tradeoff", "checkpoint=model", "tradeoff.samplers=null", *options)


def test_a_checkpoint_that_fails_leaves_the_comparison_of_the_others(refused):
    for name in "ab":
        make_model().save(name)
    options = "tradeoff.samplers=confidence", "tradeoff.levels=[0.98,0.99]", "hydra.run.dir=out"
    assert "1 of 3" in refused("mode=tradeoff", "checkpoint=[a,missing,b]", *options)
    assert [line[0] for line in Path("out/tradeoff.csv").read_text().splitlines()[1:]] == list("aabb")


def test_levels_that_give_the_same_speed_stay_one_line():
    point = {"sampler": "confidence", "tokens_per_nfe": 1.0, "reward": 0.5, "reward_stderr": 0.1}
    figure = tradeoff_mode.samplers_plot(
        [point | {"level": x} for x in (0.9, 0.99)], "tokens_per_nfe", {}, ""
    )
    assert figure.axes[0].containers[0].lines[0].get_linestyle() == "-"
