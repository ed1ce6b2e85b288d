"""Each algo with each process, noise and sampler: it runs or is refused, as the table in the docs says."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest

from bd3lm import BD3LMSampler, UserError
from bd3lm.diffusion.compatibility import with_noise
from bd3lm.diffusion.noise.base import build_noise
from bd3lm.jobs.keys import CONFIGS
from tests.helpers import ROOT, make_batch, make_model, toy


def choices(group):
    """Those of `model=drafter` and of DiffusionGemma have tests of their own."""
    apart = {"dflash", "drafter", "diffusion_gemma", "renoising"}
    return sorted({path.stem for path in (CONFIGS / group).glob("*.yaml")} - apart)


def documented(algo, process):
    """The noises and the samplers that run. A cell lists them, or says `all` and lists the exceptions."""
    section = (ROOT / "docs" / "configuration.md").read_text().split("## What goes with what")[1]
    rows = [
        line.split("|")[1:-1] for line in section.split("\n## ")[0].splitlines() if line.startswith("| `")
    ]
    (row,) = (row for row in rows if f"`{algo}`" in row[0] and f"`{process}`" in row[1])
    named = [set(re.findall("`(.*?)`", cell)) for cell in row[2:4]]
    return [
        set(choices(group)) - names if cell.lower().split()[0].startswith("all") else names
        for group, cell, names in zip(("noise", "sampling"), row[2:4], named, strict=True)
    ]


def sampler(name):
    quick = {"draft_length": 2} if "speculative" in name else {}
    quick |= {"one_pass": True} if name == "self_speculative" else {}
    return BD3LMSampler(reveal=name, length=7, var_length=False, **quick)


@pytest.mark.parametrize(("algo", "process"), list(itertools.product(choices("algo"), choices("process"))))
def test_each_combination_runs_or_is_refused_as_documented(algo, process):
    noises, samplers = documented(algo, process)
    template = make_model(algo, length=8, process=process, n_blocks=1)
    frozen = {"teacher": make_model(length=8, scale=0.5).network} if algo == "sdtt" else {}
    for noise in choices("noise"):
        if noise not in noises:
            with pytest.raises(UserError, match=f"process={process}"):
                with_noise(template.config, noise, {}, has_prompts=False)
            continue
        model = type(template)(with_noise(template.config, noise, {}, has_prompts=False), template.tokenizer)
        rngs = np.random.default_rng(0).spawn(2)
        inputs = model.objective.prepare_batch(
            make_batch([[8], [8]], 8)[0], build_noise(model.config), rngs, 14
        )
        assert 0 < model.objective.forward(model.network, inputs, **frozen)["loss"].item() < math.inf
        for name in choices("sampling"):
            if name in samplers:
                (sample,) = sampler(name).generate(model, seed=0)
                assert len(sample.token_ids) == 6 and model.config.mask_id not in sample.token_ids
            else:
                with pytest.raises(UserError, match=f"sampling={name}"):
                    sampler(name).stream(model)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("algo=ar process=hybrid", "has no noise"),
        ("process=uniform noise=complementary", "has no time"),
        ("process=hybrid sampling=remasking", "reveals masks"),
        ("process=uniform eval.estimator=path", "cannot serve process=uniform"),
        ("process=hybrid eval.estimator=orders", "cannot serve process=hybrid"),
        ("algo=mdlm sampling=ar", "sampling=ar"),
        ("sampling=confidence eval.estimator=path", "sampling=confidence has none"),
        ("sampling=confidence sampling.regex=a", "from left to right"),
        ("eval.mauve=true", "needs eval.judge"),
    ],
)
def test_the_command_line_refuses_before_any_work(refused, corpus, arguments, reason):
    assert reason in refused(*toy(corpus), *arguments.split(), "then=[eval,sample]", "hydra.run.dir=run")
    assert not Path("cache/bd3lm").exists() and not Path("run/checkpoints").exists()
