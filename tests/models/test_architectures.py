"""Sliding windows, capped logits and encoders against transformers, and what can be converted."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import bd3lm
from bd3lm.data.tokenizer import Tokenizer
from tests import graph_stand_in, reference
from tests.helpers import ENCODERS, WINDOW, from_hub, lines, make_model, metrics, randomise, save_transformer
from tests.samplers.test_editing import greedy_by_the_reference

SLIDING = ["gemma3_text", "phi3", "smollm3", "qwen3_moe", "modernbert"]
IDS = torch.randint(256, (40,), generator=torch.Generator().manual_seed(0))


def close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=1e-4, rtol=0)


@torch.no_grad()
def assert_is_the_original(original, **settings):
    model = bd3lm.load("original", "cpu", algo="ar", **settings)
    ids = IDS[: model.config.length]
    close(model.ar_log_probs(ids)[:, :-1], original(ids[None]).logits[0].log_softmax(-1))
    return model


def save(kind, **settings):
    sizes = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    ids = {"pad_token_id": None, "bos_token_id": 256, "eos_token_id": 256}
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | settings)
    original = randomise(transformers.AutoModelForCausalLM.from_config(config)).eval()
    original.save_pretrained("original")
    Tokenizer.load("bytes").save(Path("original"))
    return original


@pytest.mark.parametrize("family", [*SLIDING, "bert", "roberta"])
@pytest.mark.parametrize("size", [4, 8])
@torch.no_grad()
def test_blocks_and_the_cache_follow_the_reference_past_the_window(monkeypatch, family, size):
    model = make_model(block_size=size, length=24, family=family, scale=2.0)
    assert (model.backbone.window is not None) == (family in SLIDING)
    ids = [*(IDS[:21] % 9).tolist(), 10, 3, 10]
    close(model.log_probs(ids), reference.log_probs(model, ids, ids)[[21, 23]])

    prompts = [[9, 1], ids[:13]]
    wanted = [greedy_by_the_reference(model, prompt, 24, None)[0][len(prompt) :] for prompt in prompts]
    settings = {"reveal": "confidence", "confidence_threshold": 0.5, "temperature": 0, "length": 24}
    for changes in ({}, {"kv_cache": False}, {"cuda_graph": True}):
        if "cuda_graph" in changes:
            graph_stand_in.install(monkeypatch)
            changes = {} if family == "qwen3_moe" else changes  # Experts have graphs in bfloat16 only.
        sampler = bd3lm.BD3LMSampler(**settings | changes, inject_bos=False, var_length=False)
        assert [sample.token_ids for sample in sampler.generate(model, prompts=prompts)] == wanted


@pytest.mark.parametrize("family", ["gemma3_text", "modernbert"])
@torch.no_grad()
def test_scores_follow_the_reference_past_the_window(family):
    model, text = make_model(length=12, family=family), "abcdefghia"
    chance, nelbo = reference.likelihood(model, [9, *model.tokenizer.encode(text), 9])
    (score,) = model.score(text, "exact")
    assert (score.nll_sum, score.nelbo_sum) == pytest.approx((-np.log(chance), nelbo), abs=1e-3)


@pytest.mark.parametrize("one_pass", [True, False])
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_speculation_keeps_the_text_past_the_window(family, one_pass):
    model, options = (
        make_model("joint", length=24, family=family, scale=2.0),
        {"temperature": 0, "length": 24},
    )
    samplers = {"reveal": "ar"}, {"reveal": "self_speculative", "one_pass": one_pass}
    plain, drafted = (
        bd3lm.BD3LMSampler(**rule, **options, var_length=False).generate(model)[0] for rule in samplers
    )
    assert plain.token_ids == drafted.token_ids and len(plain.token_ids) > 3 * WINDOW


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": 3}),
        ("mixtral", {"num_local_experts": 3}),
        ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2}),
        ("gemma", {"head_dim": 8}),
        ("gemma2", {"head_dim": 8, "sliding_window": 3, "attn_logit_softcapping": None}),
        ("starcoder2", {"sliding_window": 3}),
        ("gpt_neox", {}),
    ],
)
def test_families_that_no_code_names_convert_too(kind, settings):
    assert_is_the_original(save(kind, **settings))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gemma2", {"head_dim": 8}, "caps its attention scores"),
        ("granite", {"logits_scaling": 4.0}, "other logits"),
        ("cohere", {}, "other logits"),
        ("gemma3_text", {"head_dim": 8, "use_bidirectional_attention": True}, "other logits"),
        ("gpt_oss", {"head_dim": 8, "num_local_experts": 4}, "cannot run this gpt_oss"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "type conv"),
        ("bloom", {}, "attention can be replaced"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_what_would_run_wrongly_is_refused(kind, settings, message):
    save(kind, **settings)
    with pytest.raises(bd3lm.UserError, match=message):
        bd3lm.load("original", algo="bd3lm")


def test_long_rope_is_served_up_to_its_first_limit():
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0] * 4}
    original = save("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    assert assert_is_the_original(original).config.length == 16
    with pytest.raises(bd3lm.UserError, match="past the 16"):
        bd3lm.load("original", algo="ar", length=20)


def test_gemma_3_with_images_gives_its_text_model_and_loses_its_image_token():
    text = save_transformer("text", "gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, image_token_index=257)
    original = randomise(transformers.Gemma3ForConditionalGeneration(config)).eval()
    original.save_pretrained("original")
    tokenizer = Tokenizer.load("bytes")
    tokenizer.backend.add_special_tokens(["<image_soft_token>"])
    Tokenizer(tokenizer.files | {"tokenizer.json": tokenizer.backend.to_str()}).save(Path("original"))
    assert_is_the_original(original).save("saved")
    assert bd3lm.load("saved").tokenizer.mask_id == 257


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_the_export_of_a_new_family_loads_in_transformers_and_here(run, family):
    original = save_transformer("original", family)
    bd3lm.load("original", algo="ar").save("model")
    run("out", "mode=export", "checkpoint=model")
    exported = transformers.AutoModelForCausalLM.from_pretrained("out/export")
    close(exported(IDS[None]).logits, original(IDS[None]).logits)
    close(bd3lm.load("out/export").ar_log_probs(IDS)[:, :-1], original(IDS[None]).logits[0].log_softmax(-1))


def masked_log_probs(original, ids, mask_id):
    logits = original(torch.tensor([ids])).logits[0, torch.tensor(ids) == mask_id]
    return logits.index_fill(1, torch.tensor(mask_id), -torch.inf).log_softmax(-1)


@pytest.mark.parametrize(
    "name", ["answerdotai/ModernBERT-base", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"]
)
@torch.no_grad()
def test_real_encoders_give_transformers_log_probs_at_their_masks(name):
    folder = from_hub(name, "*.txt", "model.safetensors")
    model = bd3lm.load(folder, "cpu", algo="mdlm")
    tokenizer, original = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoTokenizer, transformers.AutoModelForMaskedLM)
    )
    ids = tokenizer("The capital of France is Paris, which lies on the Seine. " * 12)["input_ids"]
    ids[6] = ids[30] = ids[-3] = tokenizer.mask_token_id
    assert len(ids) > 130 and model.config.mask_id == tokenizer.mask_token_id
    found = model.log_probs(ids)
    close(found, masked_log_probs(original, ids, tokenizer.mask_token_id))
    assert tokenizer.decode(found[0].argmax()).strip().lower() == "paris"
    ids = tokenizer(f"The capital of France is {tokenizer.mask_token}.")["input_ids"]
    template = "The capital of France is <gap:1>."
    close(model.log_probs(template), masked_log_probs(original, ids, tokenizer.mask_token_id))
    (filled,) = bd3lm.BD3LMSampler(template=template, temperature=0).generate(model)
    assert filled.text.lower() == "the capital of france is paris."


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize(("algo", "rank"), [("mdlm", 0), ("bd3lm", 2)])
def test_an_encoder_learns_writes_fills_in_and_embeds(run, corpus, family, algo, rank):
    original, ids = save_transformer("original", family), [256, 257, *IDS[:12].tolist(), 257]
    with torch.no_grad():
        close(bd3lm.load("original", algo="mdlm").log_probs(ids), masked_log_probs(original, ids, 257))
    start = "model=pretrained", "model.name_or_path=original", f"algo={algo}", "model.length=16"
    start += "data=files", f"data.train={corpus}", "eval.num_draws=2"
    run("before", "mode=eval", *start)
    quick = "trainer.max_steps=4", "optim.lr=0.01", "lr_scheduler.warmup_steps=0", f"model.lora.rank={rank}"
    run("run", *start, *quick, "then=[eval,sample,embed]", "sampling.template='a <gap:2> b'")
    assert metrics("run/eval")["nelbo"] < metrics("before")["nelbo"]
    assert lines("run/sample/samples.jsonl")[0]["text"].endswith(" b")


def test_an_encoders_embeddings_are_its_last_hidden_states(run):
    original = save_transformer("original", "bert")
    Path("v.json").write_text(json.dumps(["one text"]))
    run(
        "out",
        "mode=embed",
        "model=pretrained",
        "model.name_or_path=original",
        "algo=mdlm",
        "data=files",
        "data.valid=v.json",
    )
    ids = torch.tensor([[256, *Tokenizer.load("bytes").encode("one text"), 256]])
    close(torch.from_numpy(np.load("out/embeddings.npy")), original.bert(ids).last_hidden_state.mean(1))


def test_an_encoder_is_refused_where_it_cannot_serve(refused):
    save_transformer("original", "roberta", positions=18)
    convert = "mode=sample", "model=pretrained", "model.name_or_path=original"
    for wrong in ("algo=ar", "algo=joint", "model.shifted=true"):
        assert "predicts its masks" in refused(*convert, wrong)
    assert "past the 16" in refused(*convert, "algo=mdlm", "model.length=17")
    with pytest.raises(bd3lm.UserError, match="an algo"):
        bd3lm.load("original")
    weights = safetensors.torch.load_file("original/model.safetensors")
    safetensors.torch.save_file(
        {k: x for k, x in weights.items() if "lm_head" not in k}, "original/model.safetensors"
    )
    assert "lacks tensor backbone.lm.lm_head" in refused(*convert)
    Tokenizer.load("bytes").save(Path("original"))
    assert "has no MASK" in refused(*convert)
