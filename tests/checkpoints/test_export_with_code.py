"""`export.format=transformers` for diffusion models: the exported file against the package."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import bd3lm
from bd3lm.checkpoints.exports.modeling_block_diffusion import BlockDiffusionModel
from bd3lm.samplers.engine import seed_or_random
from tests.checkpoints.test_families import OPEN
from tests.data.reading import write
from tests.helpers import joint_model, make_model, save_transformer, spy, toy
from tests.serving.running import byte_model

NOISY = {"noise": "loglinear", "time_conditioning": True}


def family(name, **settings):
    model = bd3lm.load(OPEN / name, "cpu", **settings)
    if name == "diffusion-gemma":  # On its random weights each pass doubles the rounding errors.
        model.config.sampler.update(max_passes=4, entropy_budget=3.0)
    if name == "duo":
        model.config.sampler.update(num_steps=5)
    return model


MODELS = {
    "bd3lm": make_model,
    "mdlm": lambda: make_model("mdlm"),
    "ar": lambda: make_model("ar"),
    "joint": joint_model,
    "timed": lambda: make_model(**NOISY),
    "self-conditioned": lambda: make_model(self_conditioning=True),
    "uniform": lambda: make_model(
        process="uniform", self_conditioning=True, sampler={"num_steps": 5}, **NOISY
    ),
    "hybrid": lambda: make_model(process="hybrid", **NOISY),
    "gpt2": lambda: make_model(family="gpt2"),
    "llama self-conditioned": lambda: make_model(family="llama", self_conditioning=True),
    "llama mdlm": lambda: make_model("mdlm", family="llama"),
    "llama joint": lambda: joint_model("llama"),
    **{
        name: lambda name=name: make_model(family=name)
        for name in ("gemma3_text", "qwen3_moe", "roberta", "modernbert")
    },
    "bert mdlm": lambda: make_model("mdlm", family="bert", grid="prompt"),
    **{name: lambda name=name: family(name, block_size=4) for name in ("dllm-qwen3", "llada2")},
    **{name: lambda name=name: family(name) for name in ("dream", "nemotron", "diffusion-gemma", "duo")},
}


@pytest.fixture
def export(run):
    def export(model, name="out", *more):
        model.save(f"{name}-model")
        run(name, "mode=export", f"checkpoint={name}-model", "export.keep_diffusion=true", *more)
        return Path(name, "export")

    return export


def our_rows(model, prompts, count, **options):
    """What the package writes, with the seed that `generate` would draw next."""
    settings = dict(model.config.sampler) | {"inject_bos": False, "var_length": False, "entropy_threshold": 0}
    if model.process.absorbing:
        settings |= {"reveal": "confidence", "confidence_threshold": 0.4}
    sampler = bd3lm.BD3LMSampler(**settings | {"max_new_tokens": count} | options)
    with torch.random.fork_rng():
        return sampler.generate(
            model, prompts=prompts, seed=seed_or_random(None), return_tensors=True
        ).tolist()


def example(model):
    ids = torch.tensor([[8, 3, 1, 4, 1, 5, 2, 6, 5, 3, 5, 8, 7, 2]])[:, : model.config.length]
    if model.process.absorbing and model.config.has_noise:
        ids[0, [2, -1, -2]] = model.config.mask_id
    return ids, {} if model.process.absorbing else {"mask_rate": 0.4}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_it_gives_our_logits_and_our_text_and_loads_back(export, name):
    model = MODELS[name]()
    theirs, report = BlockDiffusionModel.from_pretrained(folder := export(model), output_loading_info=True)
    assert not any(report.values())
    ids, rate = example(model)
    torch.testing.assert_close(
        theirs(ids, **rate).logits.log_softmax(-1), model(ids, **rate), atol=1e-4, rtol=0
    )

    count = min(9, model.config.length - 5)
    for prompts in ([[8]], [[8, 1, 2, 3, 4], [8, 5, 6, 7, 0]]):
        for temperature, top_p in ((0, 1.0), (0.8, 0.9)):
            wanted = our_rows(model, prompts, count, temperature=temperature, p_nucleus=top_p)
            options = {"do_sample": temperature > 0, "temperature": temperature or 1.0, "top_p": top_p}
            options["confidence_threshold"] = 0.4 if model.process.absorbing else None
            rows = theirs.generate(torch.tensor(prompts), max_new_tokens=count, eos_token_id=[], **options)
            assert rows.tolist() == wanted

    (folder / "modeling_block_diffusion.py").write_text("raise SystemExit")
    again = bd3lm.load(folder)
    assert again(ids, **rate).equal(bd3lm.load("out-model")(ids, **rate))
    assert again.config == bd3lm.load("out-model").config
    assert (again.tokenizer.adds_bos, again.tokenizer.pad_id) == (
        model.tokenizer.adds_bos,
        model.tokenizer.pad_id,
    )


@pytest.mark.parametrize(("algo", "window"), [("bd3lm", 3), ("mdlm", 5)])
def test_it_follows_the_models_window(export, algo, window):
    model = make_model(algo, family="llama", sampler={"window": window})
    rows = BlockDiffusionModel.from_pretrained(export(model)).generate(
        torch.tensor([[8, 1]]), max_new_tokens=12, confidence_threshold=0.4, eos_token_id=[]
    )
    assert (
        rows.tolist()
        == our_rows(model, [[8, 1]], 12, temperature=0)
        != our_rows(model, [[8, 1]], 12, temperature=0, window=16)
    )


def test_it_uses_its_cache_and_pads_and_refuses_as_transformers_users_expect(export, monkeypatch):
    model, widths = make_model(), []
    theirs = BlockDiffusionModel.from_pretrained(export(model))
    spy(monkeypatch, theirs.backbone, "forward", lambda tokens, *_: widths.append(tokens.shape[1]))
    alone = [
        theirs.generate(torch.tensor([row]), max_new_tokens=12, eos_token_id=[])[0, len(row) :].tolist()
        for row in ([9, 1, 2], [9])
    ]
    assert set(widths) == {4}
    end, ids = alone[0][2], torch.tensor([[9, 1, 2], [0, 0, 9]])
    rows = theirs.generate(
        ids, torch.tensor([[1, 1, 1], [0, 0, 1]]), max_new_tokens=12, eos_token_id=end, pad_token_id=-1
    )
    for row, whole in zip(rows[:, 3:].tolist(), alone, strict=True):
        kept = whole[: whole.index(end) + 1] if end in whole else whole
        assert row == kept + [-1] * (len(row) - len(kept))
    with pytest.raises(ValueError, match="fit into 16 tokens"):
        theirs.generate(ids, max_new_tokens=14)
    with pytest.raises(TypeError, match="num_beams"):
        theirs.generate(ids, num_beams=2)
    with pytest.raises(ValueError, match="from 0 to 1"):
        theirs.generate(ids, max_new_tokens=4, confidence_threshold=90)
    with pytest.raises(ValueError, match="cannot hold MASK"):
        theirs.generate(torch.tensor([[9, theirs.config.mask_token_id]]), max_new_tokens=4)


def test_its_tokenizer_pads_a_batch_and_adds_no_second_bos_to_a_conversation(export):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        export(byte_model(chat=True)), trust_remote_code=False
    )
    asked = {"conversation": [{"role": "user", "content": "Hi"}], "add_generation_prompt": True}
    text = tokenizer.apply_chat_template(**asked, tokenize=False)
    assert tokenizer(text)["input_ids"] == tokenizer.apply_chat_template(**asked)["input_ids"]
    assert tokenizer(["a", "abc"], padding=True)["attention_mask"] == [[0, 0, 1], [1, 1, 1]]


def test_bfloat16_keeps_the_routers_bias_and_runs(export):
    model = family("llada2", block_size=4)
    theirs = BlockDiffusionModel.from_pretrained(export(model, "out", "export.dtype=bfloat16"))
    name = "backbone.lm.model.layers.1.mlp.gate.e_score_correction_bias"
    assert theirs.dtype == torch.bfloat16 and theirs.state_dict()[name].equal(model.weights()[name])
    assert theirs.generate(torch.tensor([[8, 1]]), max_new_tokens=3, eos_token_id=[]).shape == (1, 5)


_ALONE = """
import json, os, re, sys
sys.modules["bd3lm"] = sys.modules["peft"] = None
import torch
results, top = [], os.getcwd()
for name in sys.argv[1:]:
    os.chdir(os.path.join(top, name))
    shown = {}
    exec(re.search("```python\\n(.*?)```", open("export/README.md").read(), re.DOTALL)[1], shown)
    model, ids = shown["model"], shown["inputs"]["input_ids"]
    greedy = model.generate(ids, max_new_tokens=6, confidence_threshold=0.4, eos_token_id=[])
    results.append([ids[0].tolist(), model(greedy).logits.log_softmax(-1).tolist(), greedy.tolist()])
json.dump(results, open(os.path.join(top, "results.json"), "w"))
"""


def test_the_cards_snippet_runs_without_bd3lm_or_peft_and_prompts_as_we_do(run, corpus, monkeypatch):
    save_transformer("llama", "llama")
    save_transformer("bert", "bert")
    asked = [{"role": "user", "content": "Hi"}]
    chats = write("a.jsonl", *({"messages": [*asked, {"role": "assistant", "content": x}]} for x in "ab"))
    quick = (
        "trainer.max_steps=2",
        "validation.num_samples=0",
        "model=pretrained",
        "data=files",
        "optim.lr=0.01",
    )
    runs = {
        "ours": toy(corpus),
        "lora": [*quick, "model.name_or_path=llama", "model.lora.rank=2", f"data.train={chats}"],
        "encoder": [*quick, "model.name_or_path=bert", "algo=mdlm", f"data.train={corpus}"],
    }
    for name, arguments in runs.items():
        run(f"{name}-run", *arguments)
        run(name, "mode=export", f"checkpoint={name}-run")
    monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").absolute()))
    subprocess.run([sys.executable, "-I", "-c", _ALONE, *runs], check=True, stdin=subprocess.DEVNULL)
    for name, (ids, log_probs, greedy) in zip(
        runs, json.loads(Path("results.json").read_text()), strict=True
    ):
        model = bd3lm.load(f"{name}-run")
        (row,) = bd3lm.BD3LMSampler(max_new_tokens=1).generate(
            model, prompts=["Once upon"], return_tensors=True
        )
        assert ids == row[:-1].tolist() and greedy == our_rows(model, [ids], 6, temperature=0)
        torch.testing.assert_close(torch.tensor(log_probs), model(torch.tensor(greedy)), atol=1e-4, rtol=0)
    monkeypatch.chdir("lora")
    exec(re.findall("```python\n(.*?)```", Path("export/README.md").read_text(), re.DOTALL)[1])
