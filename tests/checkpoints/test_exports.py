import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import bd3lm
from tests import parts  # noqa: F401
from tests.checkpoints.test_families import OPEN, assert_authors_values, copy_of, expected
from tests.data.reading import write
from tests.helpers import PUBLISHED, joint_model, make_model, metrics, save_transformer, toy

IDS = [9, 3, 1, 4, 1, 5, 2, 6]


@pytest.fixture
def export(run):
    def export(checkpoint, layout, *more):
        if not isinstance(checkpoint, str | Path):
            checkpoint.save("model")
            checkpoint = "model"
        run("out", "mode=export", f"checkpoint={checkpoint}", f"export.format={layout}", *more)
        return Path("out/export")

    return export


def unshifted(family, **settings):
    return make_model(family=family, shifted=False, **settings)


def forget_our_settings(folder):
    record = json.loads((folder / "config.json").read_text())
    del record["bd3lm"]
    (folder / "config.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("transformers", lambda: make_model("ar", family="gpt2")),
        ("sdar", lambda: unshifted("qwen3")),
        ("nemotron", lambda: joint_model("llama")),
        ("nemotron", lambda: joint_model("mistral")),
        ("bd3lm", lambda: make_model(time_conditioning=True, noise="loglinear", packing="documents")),
        ("bd3lm", lambda: make_model("mdlm")),
    ],
)
def test_an_export_loads_back_with_the_same_outputs(export, layout, model):
    folder = export(model := model(), layout)
    again, sampler = bd3lm.load(folder), bd3lm.BD3LMSampler(length=20)
    assert sampler.generate(again, seed=0) == sampler.generate(model, seed=0)
    assert again.score("abcdefg")[0].nelbo_sum == pytest.approx(model.score("abcdefg")[0].nelbo_sum, abs=1e-4)
    if layout != "transformers":  # The layout alone says enough, as it must for an engine.
        forget_our_settings(folder)
        ids = [*IDS[:5], 10, 2, 10]
        torch.testing.assert_close(bd3lm.load(folder).log_probs(ids), model.log_probs(ids), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("family", "layout"), [("sdar", "sdar"), ("nemotron", "nemotron")])
def test_the_authors_checkpoint_comes_out_as_it_went_in(export, family, layout):
    folder = export(OPEN / family, layout, "export.dtype=bfloat16")
    theirs, ours = (
        safetensors.torch.load_file(each / "model.safetensors") for each in (OPEN / family, folder)
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    theirs, ours = (json.loads((each / "config.json").read_text()) for each in (OPEN / family, folder))
    for key in {"architectures", "model_type", "rope_theta", "rope_parameters", "head_dim"} & theirs.keys():
        assert ours[key] == theirs[key] or ours[key].items() >= theirs[key].items()
    forget_our_settings(folder)
    assert_authors_values(bd3lm.load(folder), family)


def test_the_papers_layout_has_the_authors_names_and_buffers(export):
    folder = export(PUBLISHED, "bd3lm")
    theirs, ours = (safetensors.torch.load_file(each / "model.safetensors") for each in (PUBLISHED, folder))
    torch.testing.assert_close(ours, theirs)
    theirs, ours = (json.loads((each / "config.json").read_text()) for each in (PUBLISHED, folder))
    assert ours.items() >= (theirs | {"attn_backend": "sdpa"}).items()


def test_mask_takes_the_first_row_that_no_token_has(export, capsys):
    model = unshifted("qwen3", n_letters=12)
    model.tokenizer = make_model().tokenizer
    again = bd3lm.load(export(model, "sdar"))
    assert (again.config.mask_id, again.config.vocab_size, again.tokenizer.spelling(10)) == (
        10,
        13,
        "<|MASK|>",
    )
    wanted = model.log_probs([*IDS[:6], 13])[:, :13].index_fill(1, torch.tensor(10), -math.inf).log_softmax(1)
    torch.testing.assert_close(again.log_probs([*IDS[:6], 10]), wanted, atol=1e-5, rtol=0)
    assert "SGLang has 151669" in capsys.readouterr().out


_ALONE = """
import json, sys
sys.modules["bd3lm"] = sys.modules["peft"] = None
import torch, transformers
for name in sys.argv[2:]:
    if name.startswith("sdar"):
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=True)
        transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=True)
        print(json.dumps([settings.model_type, settings.head_dim]))
        continue
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    assert not any(report.values()) and transformers.AutoTokenizer.from_pretrained(name).eos_token, report
    print(json.dumps(model(torch.tensor([json.loads(sys.argv[1])])).logits[0].tolist()))
"""


def test_transformers_alone_gives_the_same_logits(export, monkeypatch):
    models = [joint_model("qwen2"), joint_model("gpt2 drafter"), bd3lm.load(OPEN / "nemotron")]
    for number, model in enumerate(models):
        shutil.move(export(model, "transformers"), f"plain{number}")
    settings = copy_of("sdar") / "tokenizer_config.json"  # The real one names a class of its own.
    own = {"auto_map": {"AutoTokenizer": ["tokenization_qwen2.Qwen2Tokenizer", None]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))
    shutil.move(export("copy", "sdar"), "sdar")
    monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").absolute()))
    command = [sys.executable, "-I", "-c", _ALONE, str(IDS), "plain0", "plain1", "plain2", "sdar"]
    *logits, settings = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    for model, theirs in zip(models, map(torch.tensor, logits), strict=True):
        theirs[:, model.config.mask_id :][:, :1] = -math.inf
        ours = model.ar_log_probs(IDS)[:, : theirs.shape[1]]
        torch.testing.assert_close(theirs.log_softmax(1), ours, atol=1e-5, rtol=0)
    assert settings == ["sdar", 16]
    assert bd3lm.load("plain2").config.mask_id == expected("nemotron")["mask_id"]


@pytest.mark.parametrize(
    ("layout", "model", "remedy"),
    [
        (
            "transformers",
            lambda: make_model(process="replace", noise="loglinear"),
            "a process that bd3lm comes with",
        ),
        ("sdar", lambda: make_model(family="qwen3"), "model.shifted=false"),
        ("sdar", lambda: unshifted("qwen2"), "Qwen 3"),
        ("sdar", lambda: joint_model("qwen3"), "algo=bd3lm"),
        ("nemotron", lambda: joint_model("llama drafter"), "noisy_only=false"),
        ("nemotron", lambda: unshifted("llama"), "algo=joint"),
        ("bd3lm", lambda: make_model(process="uniform", noise="loglinear"), "process=masked"),
        ("bd3lm", lambda: make_model("ar"), "algo=bd3lm or algo=mdlm"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_setting_that_would(refused, layout, model, remedy):
    model().save("model")
    assert remedy in refused(
        "mode=export", "checkpoint=model", f"export.format={layout}", "hydra.run.dir=out"
    )
    assert not Path("out/export").exists()


def test_the_card_has_the_method_the_data_the_figures_and_snippets_that_run(run, export, corpus, monkeypatch):
    save_transformer("base", "llama")
    data = [
        argument for argument in toy(corpus) if not re.search("hidden|n_blocks|n_heads|tokenizer", argument)
    ]
    run("run", "model=pretrained", "model.name_or_path=base", "algo=joint", "model.lora.rank=2", *data)
    card = (export("run", "transformers") / "README.md").read_text()
    assert "| algo | `joint` |" in card and "`corpus.jsonl`" in card and str(corpus.parent) not in card
    assert f"≤ {metrics('run')['val_nelbo']:.3f} ±" in card
    monkeypatch.chdir("out")
    snippets = re.findall("```python\n(.*?)```", card, re.DOTALL)
    assert len(snippets) == 2
    for snippet in snippets:
        exec(snippet)


@pytest.mark.parametrize(
    ("layout", "model", "algorithm"),
    [
        ("sdar", lambda: unshifted("qwen3"), "LowConfidence"),
        ("nemotron", lambda: joint_model("llama"), "FastDiffuser"),
    ],
)
def test_sglang_gets_the_models_rope_theta_block_size_and_decoder(export, layout, model, algorithm):
    import transformers

    model = model()
    model.config.transformer["rope_parameters"]["rope_theta"] = 1e6
    folder = export(model, layout)
    (code,), defined = folder.glob("configuration_*.py"), {}
    exec(code.read_text(), defined)
    *_, kind = (each for each in defined.values() if isinstance(each, type))
    assert issubclass(kind, transformers.PretrainedConfig) and kind.from_pretrained(folder).rope_theta == 1e6
    assert "block_size: 4\n" in (folder / "sglang.yaml").read_text()
    assert f"--dllm-algorithm {algorithm} " in (folder / "README.md").read_text()


def test_the_plain_chat_template_is_exported(run, export):
    import transformers

    save_transformer("base", "llama")
    asked = [{"role": "user", "content": "Hi"}]
    chats = write("a.jsonl", *({"messages": [*asked, {"role": "assistant", "content": x}]} for x in "ab"))
    data = "data=files", f"data.train={chats}", "trainer.max_steps=1", "validation.num_samples=0"
    run("run", "model=pretrained", "model.name_or_path=base", "algo=ar", "model.length=64", *data)
    theirs = transformers.AutoTokenizer.from_pretrained(export("run", "transformers"))
    ours = bd3lm.BD3LMSampler(max_new_tokens=1).generate(
        bd3lm.load("run"), prompts=[asked], return_tensors=True
    )
    assert theirs.apply_chat_template(asked, add_generation_prompt=True)["input_ids"] == ours[0, :-1].tolist()
