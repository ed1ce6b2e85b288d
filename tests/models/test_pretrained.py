import json
from pathlib import Path

import pytest
import torch

import bd3lm
from bd3lm.data.tokenizer import Tokenizer
from tests import reference
from tests.helpers import FAMILIES, lines, save_transformer, spy, state

CONVERT = ("model=pretrained", "model.name_or_path=original")


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_untrained_at_block_1_is_the_original(run, family):
    original, tokenizer = save_transformer("original", family), Tokenizer.load("bytes")
    texts = ["one", "a second text", "and the third"]
    Path("v.json").write_text(json.dumps(texts))
    run(
        "eval",
        "mode=eval",
        *CONVERT,
        "block_size=1",
        "data=files",
        "data.valid=v.json",
        "eval.estimator=exact",
    )
    for text, line in zip(texts, lines("eval/documents.jsonl"), strict=True):
        ids = torch.tensor([[256, *tokenizer.encode(text), 256]])
        assert line["nll_sum"] / line["tokens"] == pytest.approx(
            float(original(ids, labels=ids).loss), abs=1e-4
        )
    run(
        "sample",
        "mode=sample",
        *CONVERT,
        "block_size=1",
        "sampling.prompt=one",
        "sampling.temperature=0",
        "sampling.max_new_tokens=12",
    )
    greedy = original.generate(
        torch.tensor([[256, *tokenizer.encode("one")]]), do_sample=False, max_new_tokens=12
    )
    assert lines("sample/samples.jsonl")[0]["token_ids"] == greedy[0, 4:].tolist()


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_lora_trains_adapters_and_mask_and_exports_them_merged(run, corpus, family):
    before = dict(save_transformer("original", family).named_parameters())
    data = ("data=files", f"data.train={corpus}")
    arguments = (
        *CONVERT,
        *data,
        "model.lora.rank=2",
        "optim.lr=0.02",
        "lr_scheduler.warmup_steps=0",
        "validation.num_samples=0",
    )
    run("run", *arguments, "trainer.max_steps=2")
    run("run", *arguments, "trainer.max_steps=3")
    Path("original").rename("gone")
    saved, merged = state("run"), bd3lm.load("run", "cpu").weights()
    assert {name for name in saved["ema"] if "lora_" not in name} == {"backbone.mask_embedding"}
    for name, weight in before.items():
        stem, expected = f"backbone.lm.{name.removesuffix('.weight')}", weight
        if f"{stem}.lora_A.default.weight" in saved["ema"]:
            change = (
                2
                * saved["ema"][f"{stem}.lora_B.default.weight"]
                @ saved["ema"][f"{stem}.lora_A.default.weight"]
            )
            assert change.abs().max() > 1e-4
            expected = weight + (change.T if family == "gpt2" else change)
        torch.testing.assert_close(merged[f"backbone.lm.{name}"], expected)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"model_type": "mamba"}, [], "not transformers' mamba"),
        ({}, ["algo=ar", "model.shifted=false"], "cannot go with algo=ar"),
        ({}, ["algo=joint", "model.shifted=true"], "cannot go with algo=joint"),
        ({}, ["algo.time_conditioning=true"], "time"),
        ({}, ["model.length=128"], "past the 64"),
        ({}, ["model.hidden_size=64"], "contradicts"),
        ({"n_layer": 3}, [], "lacks"),
    ],
)
def test_what_cannot_work_is_refused(refused, capsys, change, arguments, message):
    save_transformer("original", "gpt2")
    path = Path("original/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    capsys.readouterr()
    assert message in refused("mode=sample", *CONVERT, *arguments)


@pytest.mark.parametrize(("algo", "shifted"), [("bd3lm", False), ("mdlm", False), ("mdlm", True)])
def test_the_other_recipes_train_and_predict_as_the_reference_does(run, refused, corpus, algo, shifted):
    save_transformer("original", "mistral")
    quick = "data=files", f"data.train={corpus}", "model.length=8", "trainer.max_steps=2", "then=[sample]"
    run("run", *CONVERT, f"algo={algo}", f"model.shifted={shifted}", *quick)
    model, ids = bd3lm.load("run"), [256, 5, 6, 7, 257, 8, 257, 257]
    both = reference.both_streams(model, ids, ids)[len(ids) :].float()
    torch.testing.assert_close(
        model.log_probs(ids), both[[at - shifted for at in (4, 6, 7)]], atol=1e-4, rtol=0
    )
    assert "contradicts" in refused("mode=sample", "checkpoint=run", f"model.shifted={not shifted}")


def test_a_stored_head_wins_over_a_config_that_calls_it_tied(run):
    save_transformer("original", "qwen2")
    run("untied", "mode=sample", *CONVERT, "sampling.length=8")
    path = Path("original/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    run("tied", "mode=sample", *CONVERT, "sampling.length=8")
    assert lines("tied/samples.jsonl") == lines("untied/samples.jsonl")


def test_a_model_without_safetensors_files_converts_too(run):
    torch.save(save_transformer("original", "gpt2").state_dict(), "original/pytorch_model.bin")
    run("new", "mode=sample", *CONVERT, "sampling.length=8")
    Path("original/model.safetensors").unlink()
    run("old", "mode=sample", *CONVERT, "sampling.length=8")
    assert lines("old/samples.jsonl") == lines("new/samples.jsonl")


def test_no_kernels_are_fetched_from_the_hub(monkeypatch):
    import transformers

    from bd3lm.evaluation.quality import Judge
    from bd3lm.models.backbones import pretrained

    save_transformer("original", "llama")
    asked = []
    spy(
        monkeypatch,
        transformers.PreTrainedModel,
        "set_use_kernels",
        lambda model, wanted, *rest, **named: asked.append(wanted),
    )
    pretrained.older_weights("original", "llama")
    Judge("original", torch.device("cpu"))
    assert asked == [False, False]
