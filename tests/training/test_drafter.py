import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import bd3lm
from bd3lm.samplers.partial_results import PartialResults
from bd3lm.training.drafter import states
from tests.helpers import DRAFTERS, PROBE, assert_same_state, lines, sentences, spy, state, write_records

TARGET = DRAFTERS / "qwen3" / "target"
PROMPTS = list(dict.fromkeys(sentences(30)))[:24]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
)


@pytest.fixture
def arguments():
    write_records("prompts.jsonl", [{"prompt": text} for text in PROMPTS])
    return [
        *("model=drafter", f"model.name_or_path={TARGET}", "data=files", "data.train=prompts.jsonl"),
        *("model.length=64", "sampling.max_new_tokens=16", "block_size=4", "data.valid_fraction=0.2"),
        *("trainer.max_steps=3", "lr_scheduler.warmup_steps=2", "logging.tensorboard=false"),
    ]


@pytest.fixture
def written(monkeypatch):
    """The answers that the target writes, in order."""
    samples = []
    spy(monkeypatch, PartialResults, "add", lambda self, index, sample: samples.append(sample))
    return samples


def greedy(prompt, count=16, target=TARGET):
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    rows = transformers.AutoModelForCausalLM.from_pretrained(target).generate(ids, max_new_tokens=count)
    return rows[0, ids.shape[1] :].tolist()


def test_a_drafter_learns_and_transformers_accepts_the_same_drafts_from_its_export(run, arguments, written):
    overlap = "data.valid=prompts.jsonl", "optim.lr=0.02", "trainer.max_steps=40", "training.ema=0"
    trained = run("run", *arguments, *overlap)
    assert trained["val_acceptance_length"] > 1.7 and trained["block_size"] == 4
    assert next(x.token_ids for x in written if x.prompt == PROMPTS[0]) == greedy(PROMPTS[0])

    asked = "sampling.prompts_file=prompts.jsonl", "sampling.num_samples=1", "sampling.max_new_tokens=16"
    sampled = run("sample", "mode=sample", "checkpoint=run", *asked)
    assert sampled["acceptance_length"] == pytest.approx(trained["val_acceptance_length"])
    assert sampled["seen_in_training"] == len(PROMPTS)
    for saved in (state("run")["state_dict"], safetensors.torch.load_file("run/model/model.safetensors")):
        assert all(name.startswith("backbone.drafter.") for name in saved)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]

    run(".", "mode=export", "checkpoint=run", "export.format=dflash")
    card, space = Path("export/README.md").read_text(), {}
    assert str(TARGET) not in card + Path("export/config.json").read_text()
    assert "--spec-draft-n-max 3" in card and "Validation acceptance length" in card
    Path("TARGET_FOLDER").symlink_to(TARGET)
    for snippet in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(snippet.replace("Once upon", "once upon"), space)
    passes = []
    space["target"].register_forward_hook(lambda *_: passes.append(1))
    for sample in lines("sample/samples.jsonl")[:6]:
        inputs, drafting = space["tokenizer"](sample["prompt"], return_tensors="pt"), space["drafter"]
        passes.clear()
        ids = space["target"].generate(
            **inputs, assistant_model=drafting, speculation_type="dflash", max_new_tokens=16
        )
        assert ids[0, inputs.input_ids.shape[1] :].tolist()[:16] == sample["token_ids"]
        assert len(passes) == 1 + len(sample["accepted"])
    torch.testing.assert_close(
        space["model"].draft_log_probs([2, 3]), bd3lm.load("run").draft_log_probs([2, 3])
    )


def test_answers_are_written_once_and_an_interrupted_job_goes_on(run, arguments, monkeypatch, written):
    sampled = *arguments, "sampling.temperature=1.0"

    def interrupt(*unused):
        if len(written) == 10:
            written.append(None)
            raise KeyboardInterrupt

    spy(monkeypatch, PartialResults, "add", interrupt)
    with pytest.raises(SystemExit):
        run("parts", *sampled)
    parts = run("parts", *sampled)
    assert len(written) == len(PROMPTS) + 1
    run("seed", *sampled, "seed=2", "block_size=3")
    assert len(written) == len(PROMPTS) + 1
    whole = run("whole", *sampled, "data.cache_dir=elsewhere", "sampling.batch_size=5")
    assert len(written) == 2 * len(PROMPTS) + 1
    assert whole["val_acceptance_length"] == pytest.approx(parts["val_acceptance_length"], abs=1e-5)


@pytest.mark.parametrize("chat", [False, True])
def test_only_records_without_an_answer_are_answered(run, arguments, written, tmp_path, chat):
    shutil.copytree(TARGET, "target")
    if chat:
        Path("target/chat_template.jinja").write_text(TEMPLATE)
    ask, say = {"role": "user", "content": "two?"}, {"role": "assistant", "content": "given."}
    records = [
        {"prompt": "one?"},
        {"messages": [ask]},
        {"messages": [ask | {"content": "ten?"}, say | {"content": ""}]},
        {"instruction": "three?"},
        {"prompt": "four?", "answer": "4"},
    ]
    records += [{"prompt": "five?", key: "given."} for key in ("completion", "response", "text")]
    records += [{"messages": [ask, say]}, {"instruction": "six?", "output": "given."}, {"text": "given."}]
    Path("more.txt").write_text("seven?\n\neight?\n")
    write_records("mixed.jsonl", [*records, {"prompt": ""}])
    write_records("valid.jsonl", [{"question": "nine?"}])
    run(
        "run",
        *arguments,
        "model.name_or_path=target",
        "data.train=[mixed.jsonl,more.txt]",
        "data.valid=valid.jsonl",
    )
    words = sorted(re.search(r"[a-z]+\?", sample.prompt)[0] for sample in written)
    assert words == sorted(["one?", "two?", "three?", "four?", "seven?", "eight?", "nine?", "ten?"])
    caches = (json.loads(path.read_text()) for path in tmp_path.glob("cache/bd3lm/tokens-*/meta.json"))
    assert sorted((meta["documents"], meta["skipped"]) for meta in caches) == [(1, 0), (13, 1)]
    asked = next(sample for sample in written if sample.prompt == "one?")
    assert asked.token_ids == greedy("<s>one?</s><s>" if chat else "one?", target="target")


def test_a_target_with_other_weights_or_stops_answers_anew(run, arguments, written):
    shutil.copytree(TARGET, "target")
    prepare = *arguments, "mode=prepare", "model.name_or_path=target"
    run("first", *prepare)
    first = run("trained", *arguments)
    assert len(written) == len(PROMPTS)
    Path("target/generation_config.json").write_text(f'{{"eos_token_id": [1, {written[0].token_ids[3]}]}}')
    assert run("stops", *prepare, "mode=train")["data_hash"] != first["data_hash"]
    weights = safetensors.torch.load_file("target/model.safetensors")
    safetensors.torch.save_file(
        weights | {"lm_head.weight": -weights["lm_head.weight"]}, "target/model.safetensors"
    )
    run("weights", *prepare)
    assert len(written) == 3 * len(PROMPTS)


def test_named_fields_choose_the_prompt_and_the_answer(run, refused, arguments, written):
    write_records("done.jsonl", [{"prompt": text, "completion": "given.", "a": "too."} for text in PROMPTS])
    for number, field in enumerate(["data.prompt_field=prompt", "data.response_field=a"]):
        run(f"done-{number}", *arguments, "mode=prepare", "data.train=done.jsonl", field)
    assert not written
    write_records("qa.jsonl", [{"q": text, "a": "given." * (n % 2)} for n, text in enumerate(PROMPTS)])
    run("pairs", *arguments, "data.train=qa.jsonl", "data.prompt_field=q", "data.response_field=a")
    assert sorted(sample.prompt for sample in written) == sorted(PROMPTS[::2])
    assert "Choose with data.prompt_field" in refused(*arguments, "data.train=qa.jsonl")
    run("prompts", *arguments, "data.train=qa.jsonl", "data.prompt_field=q")
    assert sorted(sample.prompt for sample in written) == sorted(PROMPTS)


def test_dspark_resumes_exactly_runs_under_ddp_and_exports(run, arguments, refused):
    options = *arguments, "model.drafter.markov_rank=4", "model.drafter.vocab_size=40", "loader.batch_size=2"
    options += (
        "loader.global_batch_size=4",
        "lr_scheduler.decay_fraction=0",
        "sampling.temperature=1.0",
        PROBE,
    )
    two = run("ddp", *options, "trainer.devices=2", "strategy=ddp", "data.cache_dir=shared")
    one = run("whole", *options)
    assert two["ranks"] == 2 and two["val_acceptance_length"] == pytest.approx(
        one["val_acceptance_length"], abs=1e-3
    )
    run("parts", *options, "trainer.max_steps=1")
    run("parts", *options)
    assert_same_state(state("parts"), state("whole"))
    message = refused(*options, "hydra.run.dir=parts", "trainer.max_steps=5", "sampling.temperature=0.5")
    assert "sampling.* settings has changed" in message

    run(".", "mode=export", "checkpoint=whole", "export.format=dflash")
    ours, theirs = (
        bd3lm.load(name, target=TARGET).draft_log_probs([2, 3])[0] for name in ("whole", "export")
    )
    drafted = ours.isfinite()
    assert drafted.sum() == 40
    torch.testing.assert_close(ours[drafted], theirs[drafted].log_softmax(0))


def test_kept_states_change_nothing_and_stay_within_their_limit(run, arguments, monkeypatch, tmp_path):
    passes = []
    spy(monkeypatch, states, "target_states", lambda *_: passes.append(1))
    run("none", *arguments, "training.target_cache_gb=0")
    assert passes and not list(tmp_path.glob("cache/bd3lm/states-*"))
    run("small", *arguments, "training.target_cache_gb=0.00005")
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("cache/bd3lm/states-*/*")) < 52_000
    run("all", *arguments)
    next(tmp_path.glob("cache/bd3lm/states-*/*")).write_bytes(b"cut")
    passes.clear()
    run("again", *arguments)
    assert len(passes) == 1
    for folder in ("small", "all", "again"):
        torch.testing.assert_close(
            state(folder)["state_dict"], state("none")["state_dict"], atol=1e-4, rtol=0
        )


def test_another_groups_drafter_trains_on_and_serves_every_mode(run, arguments, monkeypatch, main):
    start = f"checkpoint={DRAFTERS / 'qwen3' / 'drafter'}"
    run("run", start, *(x for x in arguments[1:] if not x.startswith("block_size")), "optim.lr=0")
    tuned = bd3lm.load("run")
    theirs = bd3lm.load(DRAFTERS / "qwen3" / "drafter", target=TARGET)
    torch.testing.assert_close(tuned.draft_log_probs([2, 3]), theirs.draft_log_probs([2, 3]))
    prompt = json.loads((DRAFTERS / "qwen3" / "expected.json").read_text())["cases"][0]["context_text"]
    asked = (
        f"sampling.prompts_file={write_records('one.jsonl', [{'prompt': prompt}])}",
        "sampling.max_new_tokens=24",
    )
    points = run("tradeoff", "mode=tradeoff", "checkpoint=run", "sampling.num_samples=1", *asked)["samplers"]
    assert [(x["sampler"], x["level"]) for x in points] == [
        ("ar", None),
        *(("drafter", n) for n in (1, 3, 7)),
    ]
    assert 1 < points[1]["acceptance_length"] < points[3]["acceptance_length"]
    assert len({x["text"] for x in lines("tradeoff/samples.jsonl")}) == 1
    run("report", "mode=report", "report.runs=run")
    assert Path("report/acceptance.png").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["model.drafter.target_layers=[1,9]"], "cannot read layer 9"),
        (["model.drafter.target_layers=[4]"], "the last one is never read"),
        (["model.hidden_size=64"], "model.hidden_size=64 contradicts"),
        (["+model.drafter.layers=3"], "There is no setting model.drafter.layers"),
        (["block_size=1"], "block_size must be from 2 to 64"),
        (["algo=joint"], "leave out algo="),
        (["strategy=fsdp"], "Use strategy=ddp"),
        (["model.lora.rank=4"], "neither"),
        (["then=[eval]"], "mode=eval would score the target"),
        (["mode=sample"], "needs its checkpoint="),
        (["model.name_or_path=null"], "model=drafter needs model.name_or_path"),
    ],
)
def test_bad_settings_are_refused_before_any_answer(refused, arguments, written, more, message):
    assert message in refused(*arguments, *more)
    assert not written
