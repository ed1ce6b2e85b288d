import os

# The suite runs on two workers. Only `helpers.from_hub` goes online, into the user's own cache.
os.environ.setdefault(
    "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface")
)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
os.environ.update(TOKENIZERS_PARALLELISM="false", COLUMNS="200")
os.environ["BD3LM_MATMUL"] = "torch"  # Each test has an empty cache, and would time the products again.

import collections
import gc
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from bd3lm import cli
from bd3lm.jobs import launch
from bd3lm.models.attention import backends, flash
from bd3lm.models.fast.compiling import compiled
from bd3lm.modes import train as train_mode
from tests import flash_stand_in, forking, helpers, quick_hydra

quick_hydra.install()
os.fsync = forking.skip_fsync
gc.set_threshold(50_000)  # Hydra and the sampler make many small objects.


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    gc.collect()
    gc.freeze()  # Each full collection would walk all objects of the libraries, which takes a second.


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(
        launch, "subprocess", types.SimpleNamespace(Popen=forking.Popen, PIPE=subprocess.PIPE)
    )
    torch.manual_seed(0)
    for function in (backends.choose_backend, backends.announce, flash.has_library, compiled):
        function.cache_clear()


@pytest.fixture(autouse=True)
def undrawn_loss_plot(request, monkeypatch):
    """Drawing it is a third of a toy run's time. The tests of `test_cli` draw it."""
    if request.path.name != "test_cli.py":
        monkeypatch.setattr(train_mode, "image", lambda figure: b"")


@pytest.fixture
def fake_flash(monkeypatch):
    """Returns the count of the calls of each of the stand-in's functions."""
    calls = collections.Counter()
    for name in ("flash_attn_varlen_func", "flash_attn_with_kvcache"):
        helpers.spy(monkeypatch, flash_stand_in, name, lambda *_, name=name, **__: calls.update([name]))
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in)
    monkeypatch.setattr(flash, "unavailable", lambda device, dtype: None)
    return calls


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in helpers.sentences(120)))
    return path


@pytest.fixture
def main(monkeypatch):
    """Run the command line in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bd3lm", *map(str, arguments)])
        cli.main()

    return run


@pytest.fixture
def run(main):
    """Run one job into `folder`, and return its metrics."""

    def run(folder, *arguments):
        main(*arguments, f"hydra.run.dir={folder}")
        return helpers.metrics(Path(folder))

    return run


@pytest.fixture
def train(run, corpus):
    return lambda folder, *arguments: run(folder, *helpers.toy(corpus), *arguments)


@pytest.fixture
def refused(main, capsys):
    """Run a command that must fail, and return its short message."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(*arguments)
        message = capsys.readouterr().err
        assert stop.value.code == 1
        assert 1 <= len(message.strip().splitlines()) <= 2, message
        return message

    return run
