"""Where a setting came from, whether it is used, and when it is checked."""

import shutil
from pathlib import Path

import pytest

import bd3lm
from tests.helpers import PUBLISHED, ROOT, lines, make_model, metrics, toy

SAMPLE = ("mode=sample", f"checkpoint={PUBLISHED}", "sampling.length=3")
GLOBAL = "# @package _global_\n"


def write(files):
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", name).write_text(text)


@pytest.fixture
def warnings(main, capsys):
    def run(*arguments):
        capsys.readouterr()
        main(*arguments)
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning: ")]

    return run


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({"mine.yaml": "defaults: [config, _self_]\nblock_size: 4"}, ["--config-name=mine"]),
        ({"extra/mine.yaml": GLOBAL + "block_size: 4"}, ["+extra=mine"]),
        (
            {"experiment/a.yaml": GLOBAL + "defaults: [b]", "experiment/b.yaml": GLOBAL + "block_size: 4"},
            ["experiment=a"],
        ),
        ({"experiment/a.yaml": GLOBAL + "defaults:\n  - override /algo: bd3lm"}, ["experiment=a"]),
        ({"algo/mine.yaml": "name: bd3lm"}, ["algo=mine"]),
        ({"unused.yaml": ""}, ["algo={name:bd3lm}"]),
    ],
)
def test_a_default_value_in_the_users_own_yaml_wins_over_the_checkpoint(run, files, arguments):
    make_model("mdlm").save("mdlm")
    write(files)
    sample = ("mode=sample", "checkpoint=mdlm", "sampling.length=3")
    assert run("plain", "--config-dir=conf", *sample)["algo"] == "mdlm"
    result = run("out", "--config-dir=conf", *arguments, *sample)
    assert (result["algo"], result["block_size"], result["length"]) == ("bd3lm", 4, 16)


def test_a_copy_of_all_configs_counts_as_defaults_but_for_its_changes(refused, run, warnings):
    make_model(block_size=8).save("model")
    sample = ("mode=sample", "checkpoint=model", "sampling.length=3")
    run("first", *sample)
    again = (f"--config-path={Path('first/.hydra').resolve()}", "hydra.run.dir=again")
    assert not warnings(*again) and metrics("again")["block_size"] == 8
    shutil.copytree(ROOT / "bd3lm/configs", "conf")
    text = Path("conf/config.yaml").read_text().replace("block_size: 4", "block_size: 2")
    write({"config.yaml": text.replace("imports:", "# imports:")})
    assert run("lacking", f"--config-path={Path('conf').resolve()}", *sample)["block_size"] == 2
    write({"config.yaml": text.replace("chat:\n  system: null", "")})
    assert run("older", f"--config-path={Path('conf').resolve()}", *sample)["block_size"] == 2
    write({"config.yaml": text.replace("  - trainer: default\n", "")})
    assert "lacks trainer" in refused(f"--config-path={Path('conf').resolve()}", *sample)
    write({"config.yaml": text})
    assert run("out", f"--config-path={Path('conf').resolve()}", *sample)["block_size"] == 2
    make_model("mdlm").save("mdlm")
    write(
        {
            "config.yaml": (ROOT / "bd3lm/configs/config.yaml").read_text(),
            "experiment/a.yaml": GLOBAL + "block_size: 4",
        }
    )
    tuned = run(
        "tuned", f"--config-path={Path('conf').resolve()}", *sample, "checkpoint=mdlm", "experiment=a"
    )
    assert tuned["algo"] == "bd3lm"


def test_values_that_the_first_release_took_still_run(train, run, monkeypatch):
    nulls = (
        "model.lora.rank=null",
        "data.text_field=null",
        "sampling.temperature=null",
        "sampling.num_steps=null",
    )
    others = (
        "data.vocab_size=256",
        "trainer.gradient_clip_val=false",
        "optim=adamw",
        "optim._target_=torch.optim.Adam",
        "~optim.lr",
    )
    assert train("run", *nulls, *others, "then=[sample]")["step"] == 3
    monkeypatch.setenv("PROMPT", "a, b!")
    run("out", "mode=sample", "checkpoint=run", "sampling.prompt=${oc.env:PROMPT}")
    assert lines("out/samples.jsonl")[0]["prompt"] == "a, b!"
    make_model(family="gpt2").save("converted")
    older = (ROOT / "bd3lm/configs/model/pretrained.yaml").read_text().replace("  backbone: pretrained\n", "")
    write({"model/mine.yaml": older.replace("256", "16")})
    assert (
        run("own", "--config-dir=conf", "mode=sample", "model=mine", "checkpoint=converted")["backbone"]
        == "pretrained"
    )


def test_a_null_nucleus_is_off(run):
    def samples(value):
        run("out", *SAMPLE, "sampling.length=30", f"sampling.p_nucleus={value}")
        return lines("out/samples.jsonl")

    sampler = bd3lm.BD3LMSampler.from_config({"sampling": {"p_nucleus": None, "length": 30}})
    from_python = [vars(sample) for sample in sampler.generate(bd3lm.load(PUBLISHED), num_samples=4, seed=1)]
    assert samples("null") == samples(1) == from_python != samples(0.9)


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("+max_steps=100", "trainer.max_steps"),
        ("+trainr.lr=1", "optim.lr"),
        ("then=[sample] +sampling.temprature=2", "sampling.temperature"),
    ],
)
def test_a_key_that_does_not_exist_is_refused_before_training(refused, corpus, arguments, meant):
    assert f"Did you mean {meant}?" in refused(*toy(corpus), *arguments.split(), "hydra.run.dir=run")
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["algo=ar", "noise=cosine"], "noise=cosine will have no effect"),
        (["algo=mdlm", "block_size=4"], "block_size will have no effect: algo=mdlm has blocks of 32"),
        (
            ["then=[sample]", "sampling.num_steps=1000"],
            "sampling.num_steps will have no effect: first-hitting",
        ),
        (["then=[eval]", "eval.num_orders=3"], "eval.num_orders will have no effect"),
        (
            ["sampling=confidence", "eval.num_draws=3"],
            "eval.num_draws, sampling=confidence will have no effect: mode=train",
        ),
        (["data.vocab_size=300"], "data.vocab_size will have no effect"),
        (["model.lora.alpha=3"], "model.lora.alpha will have no effect"),
        (["strategy=fsdp"], "strategy will have no effect"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_setting_without_effect_gets_one_warning_and_the_job_runs(warnings, corpus, arguments, expected):
    (warning,) = warnings(*toy(corpus), "trainer.max_steps=1", *arguments, "hydra.run.dir=run")
    assert expected in warning and metrics("run")["step"] == 1


def test_settings_that_are_used_get_no_warning(warnings, corpus):
    write({"experiment/a.yaml": GLOBAL + "width: 16\ntag: x\nmodel: {hidden_size: '${width}'}"})
    own = (
        "--config-dir=conf",
        "experiment=a",
        *toy(corpus)[:4],
        "trainer.max_steps=1",
        "hydra.run.dir=${tag}",
    )
    assert not warnings(*own, "then=[eval,sample]", "sampling=speculative", "noise=clipped", "optim=adamw")
    assert not warnings(*SAMPLE, "sampling.first_hitting=false", "sampling.num_steps=2")
    assert not warnings("mode=eval", "checkpoint=x", *toy(corpus)[:2], "loader.batch_size=2")
    assert not warnings(*SAMPLE, "data=wikitext2", f"data.tokenizer={PUBLISHED}")  # It sets the packing.
    assert not warnings(*toy(corpus), "experiment=compare_ar", "eval.judge=null", "sampling.num_samples=1")
    assert len(warnings(*SAMPLE, "loader.batch_size=2")) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["then=[sample]", "sampling.context_stride=6"], "context_stride"),
        (["then=[sample]", f"sampling.prompt={'a' * 40}"], "already filled"),
        (["then=[sample]", "sampling.template=abc"], "needs gaps"),
        (["then=[sample]", "sampling.prompts_file=absent.txt"], "absent.txt"),
        (["then=[sample]", "sampling.replay=often"], "sampling.replay=often"),
        (["then=[sample]", "sampling=speculative", "algo.time_conditioning=true"], "time conditioning"),
        (["then=[sample]", "sampling.cuda_graph=true", "trainer.accelerator=cpu"], "cuda_graph"),
        (["then=[eval]", "eval.num_draws=0"], "eval.num_draws=0"),
        (["then=[embed]", "embed.pooling=max"], "embed.pooling=max"),
        (["then=[report]"], "then="),
        (["sampling.p_nucleus=2"], "sampling.p_nucleus=2"),
        (["loader.num_workers=many"], "loader.num_workers=many"),
        (["trainer.limit_val_batches=1.5"], "trainer.limit_val_batches=1.5"),
        (["checkpointing.every_n_steps=0"], "checkpointing.every_n_steps=0"),
        (["training.ema=true"], "training.ema=True"),
        (["+model.hiden_size=8"], "Did you mean model.hidden_size?"),
        (["model.hidden_size=null"], "model.hidden_size"),
        (["model.lora.rank=2"], "pretrained backbones only"),
        (["+algo.gamma=2"], "algo.gamma is not a setting of algo=bd3lm"),
        (["optim.betas=[0.9]"], "optim.betas"),
        (["optim._target_=torch.optim.Muon"], "2D parameters"),
        (["optim._target_=torch.optim.Absent"], "optim cannot be made"),
        (["+callbacks.a._target_=absent.Callback"], "imports="),
        (["+callbacks.a._target_=builtins.dict"], "lightning.Callback"),
        (["+callbacks.a.patience=2"], "needs a _target_"),
        (["imports=[absent.py]"], "no file absent.py"),
        (["imports=[absent]"], "no module absent"),
    ],
    ids=lambda value: " ".join(value)[:50] if isinstance(value, list) else "",
)
def test_every_setting_is_checked_before_the_text_is_tokenized(refused, corpus, arguments, message):
    assert message in refused(*toy(corpus), *arguments)
    assert not Path("cache").exists()
