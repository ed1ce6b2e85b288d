"""The studies in `examples/`: data and rewards against brute force, and the commands at a toy size."""

import itertools
import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import bd3lm
from bd3lm.imports import import_all
from tests.helpers import ROOT, lines, metrics

EXAMPLES = ROOT / "examples"
SHORT = "model.hidden_size=16", "model.n_heads=2", "model.n_blocks=1", "loader.batch_size=4"


def study(name):
    """Copy the example's configs here, and return its module."""
    shutil.copytree(EXAMPLES / name / "configs", "configs")
    for file in (EXAMPLES / name).glob("Makefile"):
        shutil.copy(file, ".")
    Path(f"{name}.py").symlink_to(EXAMPLES / name / f"{name}.py")
    return import_all([f"{name}.py"])[0]


def commands_of_make(target):
    """The arguments of each `bd3lm` command of the target, without the launcher, and with two seeds."""
    printed = subprocess.run(["make", "--dry-run", target], capture_output=True, text=True, check=True).stdout
    commands = map(shlex.split, printed.replace("\\\n", "").replace("seed=1,2,3", "seed=1,2").splitlines())
    return [
        [word for word in words[1:] if "launcher" not in word] for words in commands if words[0] == "bd3lm"
    ]


def obeys_the_rules(grid, size):
    height = {4: 2, 6: 2, 9: 3}[size]
    places = [divmod(cell, size) for cell in range(size**2)]
    kinds = (lambda r, c: r, lambda r, c: c, lambda r, c: (r // height, c // (size // height)))
    return all(len({(kind(*at), x) for at, x in zip(places, grid, strict=True)}) == size**2 for kind in kinds)


def test_a_sudoku_has_one_solution_and_no_clue_to_spare():
    board, rng = study("sudoku").Board(4), random.Random(0)
    rows = ["".join(row) for row in itertools.permutations("1234")]
    tops = [a + b for a in rows for b in rows if {*a[:2]} == {*b[2:]}]
    grids = [a + b for a in tops for b in tops if obeys_the_rules(a + b, 4)]
    assert len(grids) == 288
    for puzzle, solution in (board.record(board.new_puzzle(rng), rng).values() for _ in range(30)):
        assert [grid for grid in grids if re.fullmatch(puzzle, grid)] == [solution]
        for at in (at for at, mark in enumerate(puzzle) if mark != "."):
            assert sum(bool(re.fullmatch(f"{puzzle[:at]}.{puzzle[at + 1 :]}", grid)) for grid in grids) > 1
    assert board.difficulty("." + grids[0][1:]) == (0, 1) and board.difficulty("." * 16) == (16, 0)


@pytest.mark.parametrize("size", [6, 9])
def test_larger_grids_obey_the_rules_and_none_is_both_trained_on_and_held_out(size):
    study("sudoku").write(Path("puzzles"), size, examples=20, originals=2, tests=2)
    train, test = lines("puzzles/train.jsonl"), lines("puzzles/test.jsonl")
    assert all(obeys_the_rules(x["solution"], size) and re.fullmatch(*x.values()) for x in train + test)
    assert len({x["solution"] for x in train + test}) == 22


def test_the_sudoku_study_gives_a_line_for_each_order_and_for_ar(main, capsys):
    study("sudoku").write(Path("puzzles"), 6, examples=20, originals=2, tests=10)
    training, *others = commands_of_make("study")
    main(*training, *SHORT, "trainer.max_steps=2", "checkpointing.keep_every_n_steps=1")
    for command in others:
        main(*command)
    printed = capsys.readouterr().out
    assert "Warning" not in printed and Path("outputs/report/reward_by_step.pdf").exists()
    found = re.findall(r" +(\w*) +[12] +(ar|mdlm) +\d+ +2 ", printed, re.MULTILINE)
    orders = "leftmost", "margin", "random", "top_probability"
    assert found[::2] == [("", "ar"), *((order, "mdlm") for order in orders)]

    further, comparison = commands_of_make("faster")
    main(*further, "loader.batch_size=4", "training.flops_budget=1e7")
    main(*comparison, "tradeoff.levels=[0.1]")
    assert len(Path("outputs/faster/tradeoff.csv").read_text().splitlines()) == 1 + 5 + 1  # One can edit.


def test_a_path_is_the_only_one_to_its_goal_and_held_out_graphs_are_new():
    planning = study("planning")
    planning.write(Path("graphs"), examples=3000, tests=20)
    for edges in (2, 5):
        train, test = (lines(f"graphs/{name}-{edges}.jsonl") for name in ("train", "test"))
        graphs = [{frozenset(re.findall("[a-z]{2}", x["graph"])) for x in part} for part in (train, test)]
        assert not graphs[0] & graphs[1]
        for record in test:
            parent = {b: a for a, b in re.findall("[a-z]{2}", record["graph"])}
            path = [re.search("[A-Z]", record["graph"])[0].lower()]
            while parent[path[0]] != "a":
                path.insert(0, parent[path[0]])
            assert record["path"].split() == path and len(parent) == 2 * len(path) == 2 * edges
    assert planning.right_arm([" b c", " c b", ""], [" b d"] * 3) == [1, 0, 0]


def test_the_planning_study_starts_each_answer_at_a_block_and_draws_each_method(main, capsys):
    study("planning").write(Path("graphs"), examples=1500, tests=2)
    training, report = commands_of_make("study")
    main(*training, *SHORT, "edges=2,5", "seed=1", "training.flops_budget=1e6")
    main(*report)
    assert "no effect" not in capsys.readouterr().out
    assert Path("outputs/report/val_reward_by_edges.pdf").exists()
    runs = [metrics(folder) for folder in sorted(Path("outputs/models").glob("[0-9]"))]
    assert [run["block_size"] for run in runs[::2]] == [1, 2, 3, 4, 18]
    tokenizer = bd3lm.load("outputs/models/1").tokenizer
    for record in lines("graphs/test-5.jsonl"):
        assert [len(tokenizer.backend.encode(text).ids) for text in record.values()] == [11, 5]


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ("44-15=29,79-29=50", True),
        ("79-44=35,35+15=50", True),
        ("44-15=28,79-28=50", False),
        ("44-15=29", False),
        ("44-15=29,79-29=50,50*50=2500", False),
        ("79-15=64,64-14=50", False),
        ("15+15=30,79-30=49", False),
        ("44/0=1", False),
        ("", False),
    ],
)
def test_countdown_takes_any_right_calculation_and_no_other(answer, is_right):
    assert study("countdown").reaches_target(["15,44,79,50"], [answer]) == [is_right]


@pytest.mark.parametrize("method", ["diffusion", "ar"])
def test_the_countdown_config_runs_on_problems_that_its_reward_accepts(run, method):
    countdown = study("countdown")
    countdown.write(Path("problems"), numbers=3, examples=200, tests=3)
    train, test = lines("problems/train.jsonl"), lines("problems/test.jsonl")
    assert all(countdown.is_solution(*record.values()) for record in train + test)
    assert not {x["input"].split(",")[-1] for x in train} & {x["input"].split(",")[-1] for x in test}
    options = "--config-dir=configs", "experiment=countdown", f"method={method}", "trainer.max_steps=2"
    assert run("run", *options, *SHORT)["val_prompts"] == 3


def test_the_nine_by_nine_config_runs_with_its_own_rate(run):
    study("sudoku").write(Path("puzzles9"), 9, examples=20, originals=1, tests=1)
    result = run("run", "--config-dir=configs", "experiment=sudoku9", *SHORT, "trainer.max_steps=1")
    assert (result["length"], result["packing_efficiency"]) == (164, 1)
    assert "lr: 0.001" in Path("run/.hydra/config.yaml").read_text()
