"""What a job returns to a sweeper, and the report's curves of a sweep."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

from bd3lm.evaluation import report
from bd3lm.evaluation.plots import read_curves
from tests.helpers import ROOT, metrics, spy, toy

OPTUNA = "-m", "hydra/sweeper=optuna", "hydra.sweep.dir=sweep", "hydra.sweeper.n_jobs=1"


def best():
    return yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())


def test_the_search_of_the_docs_finds_the_rate_with_the_lowest_loss(main, corpus):
    page = (ROOT / "docs/configuration.md").read_text().replace("\\\n", "")
    command = shlex.split(re.search(r"python main.py (.*hydra/sweeper=optuna.*)", page)[1])
    main(*command, *toy(corpus), "hydra.sweeper.n_trials=3", "hydra.sweep.dir=sweep")
    losses = [metrics(f"sweep/{n}")["val_nelbo"] for n in range(3)]
    config = yaml.safe_load(Path(f"sweep/{np.argmin(losses)}/.hydra/config.yaml").read_text())
    assert len(set(losses)) == 3 and best()["best_value"] == min(losses)
    assert best()["best_params"] == {"optim.lr": config["optim"]["lr"]}


@pytest.mark.parametrize(
    ("more", "name"),
    [
        (["trainer.devices=2", "then=[eval]", "sweep_metric=bits_per_byte"], "eval"),
        (["sweep_metric=step", "hydra.sweeper.direction=maximize"], ""),
    ],
)
def test_a_job_that_diverges_is_the_worst_and_the_search_goes_on(main, corpus, more, name):
    grid = "hydra/sweeper/sampler=grid", "optim.lr=choice(1e30,1e-3)", "hydra.sweeper.n_trials=2"
    main(*OPTUNA, *grid, *toy(corpus), *more)
    (finished,) = filter(None, (metrics(f"sweep/{n}/{name}") for n in range(2)))
    assert best()["best_params"] == {"optim.lr": 1e-3}
    assert best()["best_value"] == finished["bits_per_byte" if name else "step"]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("val_nelbow", "Did you mean val_nelbo?"),
        ("val_reward", "hydra.sweeper.direction=maximize"),
        ("val_ppl hydra.sweeper.direction=maximize", "the highest val_ppl"),
    ],
)
def test_a_search_that_would_mean_nothing_ends_at_once(main, corpus, capsys, metric, message):
    with pytest.raises(SystemExit):
        main(*OPTUNA, "optim.lr=interval(1e-4,1e-3)", *toy(corpus), *f"sweep_metric={metric}".split())
    assert message in capsys.readouterr().err and not Path("sweep/1").exists()


def test_a_report_draws_any_figure_against_flops_with_bands_and_groups(
    main, corpus, monkeypatch, refused, capsys
):
    sweep = "block_size=2,4", "optim.lr=1e-3,1e-2", "seed=1,2", "trainer.val_check_interval=1"
    main("-m", *toy(corpus), *sweep, "hydra.sweep.dir=sweep")
    figures, reporting = [], ("mode=report", "report.runs=sweep", "report.metric=val_ppl")
    spy(monkeypatch, report, "image", lambda figure, kind: figures.append(figure))

    def drawn(x, y):
        wanted = (each.axes[0] for each in figures if each.axes[0].get_xlabel() == x)
        return [axes for axes in wanted if axes.get_ylabel() == y][-1]

    main(*reporting, "report.x=train_flops", "hydra.run.dir=flops")
    assert Path("flops/val_ppl_over_train_flops.pdf").read_bytes().startswith(b"%PDF")
    axes = drawn("Training FLOPs", "Validation perplexity")
    curves = [line for line in axes.lines if not line.get_label().startswith("_")]
    assert len(curves) == len(axes.collections) == 4
    assert curves[0].get_label() == "Block size 2, Learning rate 0.001"
    seeds = [read_curves(Path(f"sweep/{n}")) for n in (0, 1)]
    values = [
        np.interp(curves[0].get_xdata(), *(list(run[k].values()) for k in ("train_flops", "val_ppl")))
        for run in seeds
    ]
    np.testing.assert_allclose(curves[0].get_ydata(), np.mean(values, 0))
    assert curves[0].get_xdata()[-1] == min(run["train_flops"][3] for run in seeds)
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx((np.mean(values, 0) + np.std(values, 0, ddof=1)).max())

    capsys.readouterr()
    main(*reporting, "report.x=block_size", "report.group_by=optim.lr", "hydra.run.dir=grouped")
    assert len(drawn("Block size", "Validation perplexity, bound").containers) == 2
    assert "averages runs" not in capsys.readouterr().out
    main(*reporting, "report.group_by=block_size", "hydra.run.dir=pooled")
    axes = drawn("Training step", "Validation perplexity")
    (last, _) = (line.get_ydata()[-1] for line in axes.lines if not line.get_label().startswith("_"))
    assert last == pytest.approx(np.mean([metrics(f"sweep/{n}")["val_ppl"] for n in range(4)]))
    assert "averages runs that differ in optim.lr" in capsys.readouterr().out
    assert "Did you mean block_size?" in refused(*reporting, "report.group_by=blocksize")


def test_a_setting_that_is_off_has_its_name_in_the_legend(main, corpus, monkeypatch):
    main("-m", *toy(corpus), "training.block_size_schedule=null,[[1,2]]", "hydra.sweep.dir=sweep")
    figures = []
    spy(monkeypatch, report, "image", lambda figure, kind: figures.append(figure))
    main("mode=report", "report.runs=sweep", "report.group_by=[algo,training.block_size_schedule]")
    labels = {text.get_text() for text in figures[0].legends[0].get_texts()}
    assert labels == {f"bd3lm, Training block size schedule {x}" for x in ("none", "[[1, 2]]")}
