"""Other groups' checkpoints, against what their authors' code computes."""

import json
import math
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch

import bd3lm
from bd3lm.harness import BD3LMHarness
from tests import graph_stand_in
from tests.helpers import FIXTURES, lines, metrics, save_transformer

OPEN = FIXTURES / "open"
FAMILIES = ["sdar", "fast-dllm-v2", "dllm-qwen3", "llada", "dream", "nemotron", "llada2", "llada-moe"]
ONE_BLOCK, SIZE_UNRECORDED = ("llada", "dream", "llada-moe"), ("dllm-qwen3", "llada2")
each_family = pytest.mark.parametrize("family", FAMILIES)
PROMPTS = [[20], [21, 22, 23], [24, 25, 26, 27], [28, 29, 30, 31, 32, 33], list(range(40, 49))]


def expected(family):
    return json.loads((OPEN / family / "expected.json").read_text())


def load(family, folder=None, **settings):
    size = {"block_size": 4} if family in SIZE_UNRECORDED and "algo" not in settings else {}
    return bd3lm.load(folder or OPEN / family, "cpu", **size | settings).requires_grad_(False)


def without_mask(rows, mask_id):
    return torch.tensor(list(rows.values())).index_fill(1, torch.tensor(mask_id), -math.inf).log_softmax(1)


def assert_authors_values(model, family):
    record = expected(family)
    assert (model.config.mask_id, model.config.shifted) == (record["mask_id"], record["shifted"])
    for case in record["cases"] + record.get("unaligned_cases", []):
        wanted = without_mask(case["log_probs"], record["mask_id"])
        torch.testing.assert_close(model.log_probs(case["token_ids"]), wanted, atol=1e-4, rtol=0)
    if case := record.get("ar_log_probs"):
        wanted = without_mask(case["log_probs"], record["mask_id"])
        torch.testing.assert_close(model.ar_log_probs(case["token_ids"])[:-1], wanted, atol=1e-4, rtol=0)


def copy_of(family, name="copy", **changes):
    shutil.copytree(OPEN / family, name)
    record = json.loads(Path(name, "config.json").read_text()) | changes
    Path(name, "config.json").write_text(json.dumps(record))
    return Path(name)


@each_family
def test_log_probs_are_the_authors(family):
    assert_authors_values(load(family), family)


def greedy_reference(model, family, prompt, new, window):
    """The most confident mask first, with each family's blocks and windows written out, and no cache."""
    mask, ids, end = model.config.mask_id, list(prompt), len(prompt) + new
    while len(ids) < end:
        first = len(ids) if family in (*ONE_BLOCK, "dllm-qwen3", "nemotron") else len(ids) // 4 * 4
        stop = end if family in ONE_BLOCK else first + 4
        if family == "nemotron" or (family == "fast-dllm-v2" and first == len(ids)):
            leading = (
                model.ar_log_probs(ids)[-1] if family == "nemotron" else model.log_probs([*ids, mask])[0]
            )
            ids.append(int(leading.argmax()))
        ids += [mask] * (stop - len(ids))
        while masks := [at for at, token in enumerate(ids) if token == mask]:
            due = [at for at in masks if (at - first) // window == (masks[0] - first) // window]
            best = model.log_probs(ids)[: len(due)].max(1)
            ids[due[best.values.argmax()]] = int(best.indices[best.values.argmax()])
    return ids[len(prompt) : end]


@each_family
@pytest.mark.parametrize("window", [3, 8])
def test_cached_sampling_agrees_with_log_probs_for_prompts_of_any_length(monkeypatch, family, window):
    model = load(family)
    settings = model.config.sampler | {"reveal": "confidence", "confidence_threshold": 1.0, "temperature": 0}
    settings |= {"max_new_tokens": 11, "window": window, "var_length": False, "inject_bos": False}
    wanted = [greedy_reference(model, family, prompt, 11, window) for prompt in PROMPTS]
    for changes in ({"batch_size": 1}, {"batch_size": 3}, {"kv_cache": False}, {"cuda_graph": True}):
        if "cuda_graph" in changes:
            graph_stand_in.install(monkeypatch)
            changes = {} if model.backbone.has_router_loss else changes  # They have graphs in bfloat16 only.
        samples = bd3lm.BD3LMSampler(**settings | changes).generate(model, prompts=PROMPTS)
        assert [sample.token_ids for sample in samples] == wanted


@pytest.mark.parametrize("family", ["dllm-qwen3", "nemotron", "llada"])
@pytest.mark.parametrize("rule", [{}, {"reveal": "speculative", "draft_length": 2}], ids=str)
def test_the_batch_changes_no_sample_when_the_window_slides(family, rule):
    model, options = load(family, length=12), {"max_new_tokens": 17, "var_length": False, "window": 3} | rule
    alone, together = (
        bd3lm.BD3LMSampler(batch_size=size, **options).generate(model, prompts=PROMPTS, seed=0)
        for size in (1, 3)
    )
    assert alone == together and {len(sample.token_ids) for sample in alone} == {17}


def test_a_short_first_block_reaches_flash_attention_rightly(fake_flash):
    model, sampler = (
        load("dllm-qwen3").place("cpu", torch.float16),
        bd3lm.BD3LMSampler(max_new_tokens=9, temperature=0),
    )
    wanted = sampler.generate(model, prompts=PROMPTS, seed=0)
    model.network.attn_backend = "flash"
    assert (
        sampler.generate(model, prompts=PROMPTS, seed=0) == wanted
        and fake_flash["flash_attn_with_kvcache"] > 9
    )


@pytest.mark.parametrize("one_pass", [True, False])
def test_nemotron_speculates_to_its_ar_streams_tokens(one_pass):
    model, wanted = load("nemotron"), [list(prompt) for prompt in PROMPTS]
    for ids in wanted * 20:
        ids.append(int(model.ar_log_probs(ids)[-1].argmax()))
    rule = {"reveal": "self_speculative", "draft_length": 3, "one_pass": one_pass}
    sampler = bd3lm.BD3LMSampler(max_new_tokens=20, temperature=0, inject_bos=False, var_length=False, **rule)
    assert [s.token_ids for s in sampler.generate(model, prompts=PROMPTS)] == [ids[-20:] for ids in wanted]


@each_family
def test_the_harness_scores_by_each_familys_blocks_and_generates(family):
    model, mask = load(family), expected(family)["mask_id"]
    harness = BD3LMHarness(
        str(OPEN / family), block_size=4 if family in SIZE_UNRECORDED else None, estimator="path"
    )
    context, rest, total = [30, 31, 32, 33, 34], [35, 36, 37, 38, 39, 40], 0.0
    for n, token in enumerate(rest):
        follows = family in ("dllm-qwen3", "nemotron")
        masks = len(rest) - n if family in ONE_BLOCK else 4 - n % 4 if follows else 1
        total += float(model.log_probs(context + rest[:n] + [mask] * masks)[0, token])
    pairs = [(None, context, rest), (None, context[:2], rest * 2)]
    assert harness._loglikelihood_tokens(pairs)[0][0] == pytest.approx(total, abs=1e-3)
    options = {"until": [], "max_gen_toks": 6}
    ((_, text),) = harness._generate(["w30 w31 w32"], options)
    own = model.config.sampler | {"max_new_tokens": 6, "temperature": 0}
    (sample,) = bd3lm.BD3LMSampler(**own).generate(model, prompts=[[30, 31, 32]], seed=0)
    assert text == model.tokenizer.backend.decode(sample.token_ids) != ""


def chats():
    turns = [
        [
            {"role": "user", "content": f"w{n} w{n + 1}" + " w30" * (n % 3)},
            {"role": "assistant", "content": f"w{n + 2} w50"},
        ]
        for n in range(20, 60)
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    return "data=files", "data.train=chats.jsonl", "data.valid=chats.jsonl"


@each_family
@pytest.mark.parametrize("rank", [0, 2])
def test_fine_tuning_learns_and_the_result_loads_with_the_same_conventions(run, family, rank):
    size = ["block_size=4"] * (family in SIZE_UNRECORDED)
    start = "model=pretrained", f"checkpoint={OPEN / family}", *size, *chats(), "model.length=24"
    start += "eval.num_draws=2", "validation.num_samples=0", "trainer.limit_val_batches=1"
    quick = "trainer.max_steps=4", "lr_scheduler.warmup_steps=1", "logging.tensorboard=false", "optim.lr=0.01"
    run("before", *start, *quick[1:3], "trainer.max_steps=1", "optim.lr=0", "then=[eval]")
    before = metrics("before/eval")
    then = "then=[eval,sample,embed]", "sampling.prompt=w21", "sampling.max_new_tokens=5"
    run("run", *start, *quick, f"model.lora.rank={rank}", *then, "validation.num_samples=1")
    assert metrics("run/eval")["nelbo"] < before["nelbo"] and Path("run/embed/embeddings.npy").exists()
    models = [bd3lm.load(name) for name in ("run/model", "run/checkpoints/last.ckpt")]
    models[0].save("again")
    original, ids = load(family), expected(family)["cases"][1]["token_ids"]
    for model in (models[1], bd3lm.load("again")):
        assert model.log_probs(ids).equal(models[0].log_probs(ids))
        assert model.tokenizer.stop_ids() == original.tokenizer.stop_ids()
        for name in ("mask_id", "vocab_size", "shifted", "grid", "sampler", "algo"):
            assert getattr(model.config, name) == getattr(original.config, name)


@pytest.mark.parametrize(
    ("family", "stops", "bos"),
    [
        ("sdar", {84, 86}, 84),
        ("fast-dllm-v2", {85, 87}, 85),
        ("dllm-qwen3", {86}, 84),
        ("llada", {83, 91}, 82),
        ("dream", {84, 86}, 90),
        ("nemotron", {11}, 1),
    ],
)
def test_stops_and_bos(family, stops, bos):
    tokenizer = load(family).tokenizer
    assert (tokenizer.stop_ids(), tokenizer.bos_id) == (stops, bos)
    assert tokenizer.mask_id == expected(family)["mask_id"]


def test_the_command_line_takes_the_authors_sampler_unless_told_otherwise(run, capsys):
    asked = "mode=sample", f"checkpoint={OPEN / 'llada'}", "sampling.prompt=w20", "sampling.max_new_tokens=6"
    theirs = run("theirs", *asked)
    assert (
        "comes with" in capsys.readouterr().out
        and len({x["text"] for x in lines("theirs/samples.jsonl")}) == 1
    )
    warm, ours = run("warm", *asked, "sampling.temperature=1"), run("ours", *asked, "sampling=bd3lm")
    assert [(m["sampler"], m["temperature"], m["p_nucleus"], m["window"]) for m in (theirs, warm, ours)] == [
        ("confidence", 0, 1, 32),
        ("confidence", 1, 1, 32),
        ("bd3lm", 1, 0.9, 32),
    ]


def test_no_eos_fill_is_charged_without_a_word(run, corpus, capsys):
    def scored(name, family, *more):
        return run(name, "mode=eval", f"checkpoint={OPEN / family}", "eval.num_draws=1", *more)

    text = "data=files", f"data.valid={corpus}", "model.length=64"
    assert scored("text", "dllm-qwen3", *text)["packing"] == "wrap" and "EOS" not in capsys.readouterr().out
    scored("documents", "dllm-qwen3", *text, "data.packing=documents")
    assert "up to 31 EOS" in capsys.readouterr().out
    short, long = (
        scored(f"n{n}", "llada", *chats(), f"model.length={n}", "eval.estimator=path") for n in (32, 64)
    )
    assert short["nll"] == pytest.approx(long["nll"], abs=1e-4)


def test_a_model_that_is_fine_tuned_on_plain_text_is_then_asked_with_bos(run, corpus):
    quick = "data=files", f"data.train={corpus}", "model.length=16", "trainer.max_steps=1"
    run("run", "model=pretrained", f"checkpoint={OPEN / 'sdar'}", *quick)
    config = bd3lm.load("run").config
    assert config.sampler["inject_bos"] and not (config.chat or config.foreign)


def test_what_is_assumed_is_said_and_can_be_set(caplog):
    assert bd3lm.load(OPEN / "dllm-qwen3").config.block_size == 32
    assert "Assuming algo=bd3lm block_size=32 model.chat=true" in caplog.text
    assert bd3lm.load(copy_of("dllm-qwen3", "Qwen3-diffusion-mdlm-v0.1")).config.variable_length_block
    assert bd3lm.load("Qwen3-diffusion-mdlm-v0.1", algo="bd3lm").config.block_size == 32
    assert bd3lm.load(copy_of("dllm-qwen3", "my-mdlm/checkpoint-final")).config.one_block
    assert bd3lm.load(copy_of("sdar", "SDAR-8B-Chat-b32")).config.block_size == 32
    caplog.clear()
    assert not bd3lm.load(copy_of("llada", "LLaDA-8B-Base")).config.chat
    assert bd3lm.load(copy_of("sdar", "SDAR-Chat", block_size=8)).config.block_size == 8
    model = bd3lm.load(OPEN / "dllm-qwen3", algo="mdlm", chat=False)
    assert model.config.one_block and not model.config.chat and not caplog.text


def test_shards_a_tied_head_and_a_hub_id_load_and_no_code_is_fetched_or_run(monkeypatch):
    folder = copy_of("dllm-qwen3")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        safetensors.torch.save_file(
            {name: weights[name] for name in files if files[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "modeling_qwen3.py").write_text("raise SystemExit")

    def download(name, allow_patterns):
        Path("cached").mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, "cached")
        return "cached"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for name in (folder, "dllm-hub/tiny"):
        assert_authors_values(load("dllm-qwen3", name), "dllm-qwen3")
    assert not list(Path("cached").glob("*.py"))
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(bd3lm.UserError, match=r"00002\.safetensors is missing"):
        load("dllm-qwen3", folder)


def test_a_fresh_dllm_folder_gets_the_next_id_as_its_mask_and_does_not_think():
    folder = copy_of("dllm-qwen3")
    parts, settings = (json.loads((folder / f"tokenizer{x}.json").read_text()) for x in ("", "_config"))
    del parts["added_tokens"][-1], parts["model"]["vocab"]["<|mask|>"], settings["mask_token"]
    settings["chat_template"] += (
        "{% if enable_thinking is defined and not enable_thinking %}<think>{% endif %}"
    )
    for name, record in (("", parts), ("_config", settings)):
        (folder / f"tokenizer{name}.json").write_text(json.dumps(record))
    assert_authors_values(model := load("dllm-qwen3", folder), "dllm-qwen3")
    (row,) = bd3lm.BD3LMSampler(max_new_tokens=1).generate(model, prompts=["w20"], return_tensors=True)
    assert row[-2] == 88


def test_dreams_tokenizer_is_read_without_its_code():
    folder, backend = copy_of("dream"), tokenizers.ByteLevelBPETokenizer()
    (folder / "tokenizer.json").unlink()
    backend._tokenizer.train_from_iterator(
        ["it is 12 cats"] * 3, tokenizers.trainers.BpeTrainer(vocab_size=20)
    )
    backend.save_model(str(folder))
    size, names = backend.get_vocab_size(), ["<|endoftext|>", "<|beginoftext|>", "<|mask|>"]
    settings = dict(zip(["eos_token", "bos_token", "mask_token"], names, strict=True)) | {
        "tokenizer_class": "DreamTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]},
        "added_tokens_decoder": {
            size + n: {"content": name, "special": True} for n, name in enumerate(names)
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = bd3lm.load(folder).tokenizer
    assert tokenizer.bos_id == size + 1
    assert list(map(tokenizer.spelling, tokenizer.encode("it is 12")))[-3:] == ["Ġ", "1", "2"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llada", {"alibi": True}, "alibi=True"),
        ("llada", {"n_layers": 3}, "lacks tensor .*layers.2"),
        ("sdar", {"model_type": "sdar_vl"}, "type sdar_vl"),
        ("llada2", {"expert_capacity": 8}, r"is LLaDA2\.2"),
        ("llada2", {"score_function": "softmax"}, "score_function=softmax"),
        ("llada2", {"num_experts": 11}, "has shape"),
        ("llada-moe", {"clip_qkv": 8.0}, "clip_qkv=8"),
        ("sdar", {"quantization_config": {"bits": 4}}, "not quantized"),
        ("sdar", {"mask_token_id": 96}, "no MASK token"),
        ("sdar", {"tie_word_embeddings": True}, "lm_head.weight that is not its"),
        ("nemotron", {"hidden_size": "wide"}, "damaged"),
        ("fast-dllm-v2", {"bd_size": "four"}, "damaged"),
    ],
)
def test_what_would_load_wrongly_is_refused(family, changes, message):
    with pytest.raises(bd3lm.UserError, match=message):
        bd3lm.load(copy_of(family, **changes))


def test_llada2_takes_its_version_from_its_name():
    rules = [bd3lm.load(copy_of("llada2", f"LLaDA2.{n}-mini")).config.sampler["reveal"] for n in (0, 1)]
    assert rules == ["confidence", "editing"]
    with pytest.raises(bd3lm.UserError, match=r"is LLaDA2\.2"):
        bd3lm.load(copy_of("llada2", "LLaDA2.2-flash"))


@torch.no_grad()
def test_sdars_experts_are_qwen_3s_under_a_block_causal_mask():
    original, path = save_transformer("SDAR-30B-A3B-Chat", "qwen3_moe"), Path("SDAR-30B-A3B-Chat/config.json")
    record = json.loads(path.read_text()) | {
        "model_type": "sdar_moe",
        "mask_token_id": 7,
        "use_sliding_window": False,
    }
    record["num_experts"] = record.pop("num_local_experts", 4)  # As transformers 4 wrote it.
    path.write_text(json.dumps(record))
    ids, blocks = torch.tensor([1, 2, 3, 4, 5, 6, 8, 9, 10, 7, 11, 7]), torch.arange(12) // 4
    mask = torch.where(blocks[:, None] >= blocks, 0.0, -torch.inf)[None, None]
    logits = original(ids[None], attention_mask=mask).logits[0, ids == 7]
    wanted = logits.index_fill(1, torch.tensor(7), -torch.inf).log_softmax(1)
    model = bd3lm.load(path.parent)
    torch.testing.assert_close(model.log_probs(ids), wanted, atol=1e-4, rtol=0)
    assert model.config.sampler["confidence_threshold"] == 0.85
