"""Callbacks, optimisers and the time budget: what they save, and the errors of a user's own code."""

import itertools
import sys
import types
from pathlib import Path

import pytest
import torch

import bd3lm
from bd3lm.training.callbacks import budgets
from tests import parts
from tests.evaluation.test_pages import Page, table
from tests.helpers import assert_same_state, state, toy

OWN = "imports=[tests.parts]"
CALLBACKS = "lightning.pytorch.callbacks"


@pytest.mark.parametrize(
    "options",
    [
        ["optim._target_=tests.parts.Counting"],
        ["optim._target_=torch.optim.SGD"],
        ["optim._target_=torch.optim.NAdam"],
        ["optim._target_=torch.optim.Adagrad"],
        ["optim._target_=torch.optim.Adafactor"],
        ["optim._target_=torch.optim.LBFGS", "+optim.max_iter=2"],
    ],
    ids=lambda options: options[0].rpartition(".")[2],
)
def test_any_optimiser_resumes_exactly(train, options):
    options = [*options, "lr_scheduler.decay_fraction=0"]
    whole = train("whole", *options, "trainer.max_steps=4")
    halves = [train("parts", *options, f"trainer.max_steps={steps}") for steps in (2, 4)]
    torch.testing.assert_close(state("whole")["state_dict"], state("parts")["state_dict"], rtol=0, atol=0)
    assert whole["val_nelbo"] == halves[1]["val_nelbo"] < halves[0]["val_nelbo"]


def test_what_a_callback_logs_reaches_the_metrics_and_the_report_and_its_state_resumes(train, main):
    tally = (
        "+callbacks.tally._target_=tests.parts.Tally",
        "+callbacks.tally.start=10",
        "trainer.val_check_interval=2",
    )
    train("runs/a", *tally, "trainer.max_steps=2")
    result = train("runs/a", *tally, "trainer.max_steps=6")
    logged = {"validations": 13, "by_batch": 0.25, "at_the_end": 7, "<odd>": None, "seed": 1}
    assert {key: result[key] for key in logged} == logged
    curve = [(line["step"], line["validations"]) for line in table("runs/a/logs/version_1/metrics.csv")]
    assert [point for point in curve if point[1]] == [("4", "12.0"), ("6", "13.0")]
    main("mode=report", "report.runs=runs", "hydra.run.dir=report")
    assert table("report/report.csv")[0]["validations"] == "13.0"
    assert "by_batch" in Page("report/report.html").text and "0.250" in Page("report/report.html").text


def test_lightnings_own_callbacks(train):
    stop = f"{{_target_: {CALLBACKS}.EarlyStopping, monitor: train_loss, min_delta: 9, patience: 1}}"
    keep = f"{{_target_: {CALLBACKS}.ModelCheckpoint, monitor: val_nelbo, dirpath: kept, filename: best}}"
    others = (
        f"+callbacks.{name}._target_={CALLBACKS}.{name}"
        for name in ("LearningRateMonitor", "TQDMProgressBar")
    )
    options = ("trainer.max_steps=50", "trainer.val_check_interval=2", "+callbacks.off=null")
    assert train("run", f"+callbacks.stop={stop}", f"+callbacks.keep={keep}", *others, *options)["step"] == 4
    torch.testing.assert_close(
        bd3lm.load("kept/best.ckpt").weights(), bd3lm.load("run").weights(), rtol=0, atol=0
    )


def test_a_state_that_could_not_be_loaded_is_refused_before_the_first_step(corpus):
    with pytest.raises(bd3lm.UserError, match="holds a range"):
        bd3lm.run(*toy(corpus), "hydra.run.dir=run", callbacks=[parts.Tally(range(3))])
    assert not Path("run/logs/version_0/metrics.csv").exists()


def test_the_time_budget_sets_the_steps_and_a_resume_keeps_them(train, corpus, monkeypatch, capsys):
    def run_at(seconds_a_step, *callbacks):
        clock = itertools.count(step=seconds_a_step)
        monkeypatch.setattr(budgets, "time", types.SimpleNamespace(monotonic=clock.__next__))
        arguments = (
            *toy(corpus),
            "trainer.max_steps=99",
            "training.time_budget=47",
            "checkpointing.every_n_steps=4",
        )
        return bd3lm.run(*arguments, "hydra.run.dir=run", callbacks=callbacks)

    class Crash(parts.Tally):
        def on_train_batch_end(self, trainer, *unused):
            assert trainer.global_step < 10

    with pytest.raises(AssertionError):
        run_at(2, Crash())
    assert "A step takes 2.00 seconds" in capsys.readouterr().out
    assert run_at(1).metrics["step"] == 6 + int((47 - 12) / 2 / 1.1) == 21
    train("fixed", "trainer.max_steps=21")
    assert_same_state(state("run"), state("fixed"))


MISTAKES = {
    "on import": ("open('absent.txt')", []),
    "in a constructor": (
        "class Mine(lightning.Callback):\n def __init__(self): int('x')",
        ["+callbacks.a._target_={}.Mine"],
    ),
    "in a hook": (
        "class Mine(lightning.Callback):\n def on_train_start(self, *_): open('absent.txt')",
        ["+callbacks.a._target_={}.Mine"],
    ),
    "in an optimiser": (
        "class Mine(torch.optim.SGD):\n def step(self, closure): len(1)",
        ["optim._target_={}.Mine"],
    ),
    "in a sweep": ("import absent_library", ["-m", "seed=1,2"]),
}


@pytest.mark.parametrize("where", MISTAKES)
def test_an_error_in_the_users_own_code_shows_its_traceback(main, corpus, capsys, monkeypatch, where):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (code, arguments), module = MISTAKES[where], where.replace(" ", "_")
    Path(f"{module}.py").write_text(f"import lightning, torch\n{code}\n")
    with pytest.raises(SystemExit) as stop:
        main(*(argument.format(module) for argument in arguments), *toy(corpus), f"imports=[{module}.py]")
    assert stop.value.code == 1 and f'{module}.py", line ' in capsys.readouterr().err


def test_a_file_is_imported_once_beside_its_neighbours_even_under_a_taken_name(main, corpus, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine").mkdir()
    Path("mine/neighbour.py").write_text("MARK = 'x'")
    Path("mine/json.py").write_text(
        "import neighbour\nwith open('ran', 'a') as file: file.write(neighbour.MARK)"
    )
    main("-m", *toy(corpus), "mode=prepare", "imports=mine/json.py", "seed=1,2")
    assert Path("ran").read_text() == "x" and hasattr(sys.modules["json"], "dumps")
