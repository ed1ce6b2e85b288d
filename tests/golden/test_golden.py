"""Release 0.1.0's weights, likelihoods and samples, which every later one gives within rounding."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.golden import cases, surface
from tests.helpers import metrics

# CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {
    "algo.time_conditioning=False",
    "model.default_lr.muon=0.006",
    "optim.lr=0.006",
    "optim.weight_decay=0.0",
    "sampling.nucleus_rule=within",
    "sampling.p_nucleus=0.9",
}
each_case = pytest.mark.parametrize("case", cases.CASES)


def recorded(case):
    return json.loads((cases.RECORDS / case / "results.json").read_text())


def assert_close(got, expected):
    """A step moves a weight by 2e-3 or more. Adam can magnify the rounding of a few tiny gradients."""
    assert got.keys() == expected.keys()
    errors = torch.cat([(got[name] - expected[name]).abs().flatten() for name in expected])
    assert errors.quantile(0.99) < 2e-5 and errors.mean() < 5e-6


@each_case
def test_training_and_resuming_a_released_checkpoint(case, capsys):
    cases.write_inputs(case)
    released = cases.RECORDS / case / "step3.ckpt"
    state = torch.load(released, weights_only=True)
    expected = {f"{part}.{name}": w for part in ("state_dict", "ema") for name, w in state[part].items()}
    assert_close(cases.train(case, 3), expected)

    shutil.rmtree("run")
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(released, "run/checkpoints/last.ckpt")
    assert_close(cases.train(case, 6), safetensors.torch.load_file(released.with_name("step6.safetensors")))
    assert capsys.readouterr().out.count("Release 0.1.0 began this run") == 1
    before, now = recorded(case)["metrics"], metrics("run")
    assert before.keys() <= now.keys()
    steady = [key for key in before if key != "tokens_per_second" and not key.endswith("_version")]
    assert [now[key] for key in steady] == pytest.approx([before[key] for key in steady], abs=1e-4)


@each_case
def test_likelihoods_and_samples(case):
    cases.write_inputs(case)
    checkpoint, expected = cases.RECORDS / case / "step3.ckpt", recorded(case)
    assert cases.scores(case, checkpoint) == {
        name: [pytest.approx(line, abs=1e-3) for line in lines] for name, lines in expected["scores"].items()
    }
    samples = cases.samples(case, checkpoint)
    for name, lines in samples.items():  # The release had no such field.
        accepted = [line.pop("accepted") for line in lines]
        assert name == "speculative" or not any(accepted)
    for drawn in (samples, expected["samples"]):  # The release let a gap draw EOS, which moves each draw.
        drawn["template"] = [line["token_ids"][5:-2] for line in drawn["template"]]
    assert samples == expected["samples"]


@pytest.mark.parametrize("kind", ["arguments", "settings", "outputs"])
def test_everything_released_is_still_there(kind):
    released = json.loads((cases.RECORDS / "surface.json").read_text())[kind]
    gone = set(released) - set(getattr(surface, kind)())
    assert gone == (CHANGED_DEFAULTS if kind == "settings" else set())
