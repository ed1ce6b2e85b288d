"""The examples, copied out of the checkout and run against the installed wheel, as their users would."""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bd3lm
from tests.helpers import ROOT, lines, metrics, start, toy

EXAMPLES = ROOT / "examples"
FOLDERS = ["backbone", "callback", "loss", "sampler"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "bd3lm", folder / "source/bd3lm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "./source"], cwd=folder, check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target=site", *folder.glob("*.whl")], cwd=folder, check=True
    )
    return folder / "site"


@pytest.fixture
def installed(site):
    """Run a program in `user/`, with the wheel in front of the checkout."""

    def run(*command, status=0):
        environment = os.environ | {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}:{os.environ['PATH']}"}
        done = subprocess.run(command, cwd="user", env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("name", sorted(path.parent.name for path in EXAMPLES.glob("*/configs")))
def test_an_example_is_short_and_uses_public_names_only(name):
    (source,) = (path.read_text() for path in (EXAMPLES / name).glob("*.py"))
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    assert {node.attr for node in nodes if getattr(node.value, "id", "") == "bd3lm"} <= set(bd3lm.__all__)
    assert all(node.attr == "__init__" or node.attr[0] != "_" for node in nodes)
    assert "from bd3lm" not in source and "import bd3lm." not in source
    assert len(source.splitlines()) <= (150 if name in ("sudoku", "planning", "countdown") else 60)


def forked(*arguments):
    """Run the checkout's command line in `user/`, which saves the start of a new Python."""
    process = start(*arguments, cwd="user")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def copied(name):
    """Put an example into the user's folder, and return the arguments that its docstring gives."""
    shutil.copytree(EXAMPLES / name, "user", dirs_exist_ok=True)
    Path("user/data").mkdir(exist_ok=True)
    Path("user/models.py").write_text("raise SystemExit('the wrong models.py')")
    (file,) = (EXAMPLES / name).glob("*.py")
    program, *typed = shlex.split(ast.get_docstring(ast.parse(file.read_text())).splitlines()[-1])
    assert program == "bd3lm"
    return typed


def shown(folder):
    """The examples that a run shows the signs of."""
    figures, samples = metrics(folder), lines(f"{folder}/sample/samples.jsonl")
    signs = {
        "backbone": figures["backbone"] == "gated",
        "callback": "distinct_pairs" in figures,
        "loss": figures["algo"] == "focal",
        "sampler": max(sample["nfe"] for sample in samples) == 2 * 32 // 4,
    }
    return [name for name, sign in signs.items() if sign]


@pytest.mark.parametrize("name", FOLDERS)
def test_an_example_runs_as_its_docstring_says(refused, corpus, name):
    typed = [*copied(name), *toy(corpus), "then=[sample]", "sampling.replay=true"]
    assert "Warning" not in forked(*typed, "hydra.run.dir=one") and shown("user/one") == [name]
    # A checkpoint holds its objective and its backbone. A sampler and a callback belong to a command.
    if name in ("loss", "backbone"):
        assert "imports=" in refused("mode=sample", "checkpoint=user/one")
    else:
        bd3lm.load("user/one")


def test_the_examples_together_on_one_and_two_ranks_in_a_joblib_sweep(installed, corpus):
    words = [word for name in FOLDERS for word in copied(name)]
    imports = (
        f"imports=[{','.join(path.name for name in FOLDERS for path in (EXAMPLES / name).glob('*.py'))}]"
    )
    choices = [word for word in words if word.split("=")[0] in ("algo", "model", "sampling", "experiment")]
    options = (*toy(corpus), "loader.global_batch_size=4", "then=[sample]", "trainer.devices=1,2")
    sweep = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep")
    installed("bd3lm", "-m", "--config-dir=configs", imports, *choices, *options, *sweep)
    one, two = metrics("user/sweep/0"), metrics("user/sweep/1")
    assert shown("user/sweep/0") == shown("user/sweep/1") == FOLDERS
    assert two["val_nelbo"] == pytest.approx(one["val_nelbo"], abs=1e-4)
    assert two["distinct_pairs"] == pytest.approx(one["distinct_pairs"], abs=0.1)
    again = ("mode=sample", "checkpoint=sweep/0", "sampling=margin", "hydra.run.dir=again")
    forked("--config-dir=configs", imports, *again)
    assert lines("user/again/samples.jsonl") == lines("user/sweep/0/sample/samples.jsonl")


def test_the_sorting_example_learns_from_rewards_as_its_docstring_says(installed):
    last = copied("sorting")
    write, supervised, _ = ast.get_docstring(ast.parse(Path("user/sorting.py").read_text())).splitlines()[-3:]
    installed(sys.executable, *write.split()[1:])
    forked(*supervised.split()[1:])
    own = "imports=[sorting.py]", "rl.reward=[exact_match,share_right]", "rl.reward_weights=[1,0.5]"
    assert "Warning" not in forked(*last, *own, "trainer.max_steps=25", "hydra.run.dir=run")
    assert metrics("user/run")["val_reward"] > metrics("user/run")["val_reward_start"] + 0.03


def test_the_notebook_runs(installed, corpus, site):
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    quick = code.replace('"training.time_budget=60"', f"*{toy(corpus)}")
    Path("user").mkdir()
    checks = f"assert after < 0.8 * before and bd3lm.__file__.startswith({str(site)!r})"
    assert quick != code and "nats per token" in installed(sys.executable, "-c", f"{quick}\n{checks}")
