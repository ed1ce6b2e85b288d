import csv
import errno
import json
import multiprocessing
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

import bd3lm
from bd3lm.diffusion.noise.clipped import Clipped
from bd3lm.diffusion.noise.count import MaskCount
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.evaluation import interval_search
from bd3lm.evaluation.plots import read_curves
from bd3lm.models.backbones import dit
from bd3lm.models.head import Head
from bd3lm.training import lightning_setup, optimizers
from bd3lm.training.datamodule import StepDataset
from bd3lm.training.module import DiffusionModule
from tests.helpers import (
    PROBE,
    assert_same_state,
    counting_compiler,
    lines,
    make_model,
    make_store,
    objective_entries,
    save_transformer,
    spy,
    state,
    toy,
)


def test_passes_of_2_and_14_tokens_give_the_whole_batchs_gradient(tmp_path):
    model = make_model(packing="documents")
    objective = build_objective(model.config)
    rows = objective.pack(make_store(tmp_path, ["a", "abcdefghiabcd"], model.tokenizer), model.tokenizer)
    assert sorted(rows.counts) == [2, 14]

    def gradients(per_pass):
        batch = StepDataset(rows, objective, per_pass, 2, seed=0)[0, MaskCount()]
        assert batch.tokens == 16 and len(batch.micro_batches) == 2 // per_pass
        return torch.autograd.grad(
            sum(objective_entries(model, part)["loss"] for part in batch.micro_batches),
            list(model.parameters()),
        )

    torch.testing.assert_close(gradients(1), gradients(2))


def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path):
    model = make_model()
    rows = build_objective(model.config).pack(
        make_store(tmp_path, ["abc"] * 28, model.tokenizer), model.tokenizer
    )
    steps = StepDataset(rows, build_objective(model.config), 2, 2, seed=0)
    first, second = np.reshape(
        [steps._shuffled(position, len(rows)) for position in range(14)], (2, 7)
    ).tolist()
    assert sorted(first) == sorted(second) == list(range(7)) and first != second


@pytest.mark.parametrize(
    "options",
    [
        ["loader.num_workers=0", "optim=adamw"],
        ["loader.num_workers=2"],
        ["loader.num_workers=2", "noise=clipped", "noise.search=true", "trainer.val_check_interval=3"],
    ],
    ids=str,
)
def test_3_and_3_steps_equal_6(train, options):
    options = [*options, "model.dropout=0.1", "lr_scheduler.warmup_steps=5", "lr_scheduler.decay_fraction=0"]
    whole = train("whole", *options, "trainer.max_steps=6", "loader.num_workers=0")
    for steps in (3, 6):
        parts = train("parts", *options, f"trainer.max_steps={steps}", PROBE)
    assert options[0] == f"loader.num_workers={parts['workers']:.0f}"
    assert_same_state(state("whole"), state("parts"))
    assert (parts["step"], parts["val_nelbo"]) == (6, whole["val_nelbo"])


def test_activation_checkpointing_runs_each_layer_twice_and_changes_nothing(train, monkeypatch):
    calls = []
    spy(monkeypatch, dit.DiTBlock, "forward", lambda layer, *inputs: calls.append(layer.training))
    for name, passes in (("plain", 1), ("saving", 2)):
        calls.clear()
        train(name, "model.dropout=0.1", f"training.activation_checkpointing={passes == 2}")
        assert sum(calls) == 3 * 2 * passes
    assert_same_state(state("plain"), state("saving"))


SGD = (
    "optim._target_=torch.optim.SGD",
    "optim.momentum=0",
    "lr_scheduler.warmup_steps=0",
    "trainer.max_steps=1",
)


def one_step(train, name, *settings):
    """The weights after one step of plain SGD."""
    train(name, *SGD, "lr_scheduler.decay_fraction=0", *settings)
    return state(name)["state_dict"]


def test_a_step_is_clipped_to_the_norm_and_only_matrices_decay(train):
    start = one_step(train, "start", "optim.lr=0")
    clipped = one_step(train, "clipped", "optim.lr=1", "trainer.gradient_clip_val=0.01")
    step = torch.cat([(clipped[name] - start[name]).flatten() for name in start])
    assert float(step.norm()) == pytest.approx(0.01, rel=1e-3)
    decayed = one_step(
        train, "decayed", "optim.lr=1", "trainer.gradient_clip_val=0.01", "optim.weight_decay=0.25"
    )
    expected = {name: x - 0.25 * start[name] if x.ndim == 2 else x for name, x in clipped.items()}
    torch.testing.assert_close(decayed, expected)


def test_dropout_drops_its_share_in_training_only(train, monkeypatch):
    dropout, dropped = torch.nn.functional.dropout, []

    def counted(x, share):
        dropped.append(float((dropout(torch.ones(10_000), share) == 0).float().mean()))
        return dropout(x, share)

    monkeypatch.setattr(torch.nn.functional, "dropout", counted)
    train("run", "model.dropout=0.2")
    assert dropped == pytest.approx([0.2] * (3 * 2 * 2), abs=0.02)  # Steps, layers, and two in each.


@pytest.mark.parametrize(("noise", "counts"), [("clipped", {2, 3}), ("auto", {1, 2, 3, 4}), ("full", {4})])
def test_the_noise_decides_how_many_tokens_of_a_block_are_masked(train, monkeypatch, noise, counts):
    seen = set()

    def note(objective, network, batch):
        whole_blocks = (batch.positions[:, 32:] >= 4) & (batch.mask_rate[:, 32:] > 0)
        seen.update(
            (batch.tokens[:, 32:][whole_blocks] == network.config.mask_id).view(-1, 4).sum(1).tolist()
        )

    spy(monkeypatch, bd3lm.Objective, "forward", note)
    train("run", f"noise={noise}")
    assert seen == counts


def test_the_ema_follows_its_formula_and_is_what_is_exported_and_validated(train, run, corpus):
    metrics = train("run", "trainer.val_check_interval=1", "trainer.max_steps=5")
    before, after = state("run", "previous.ckpt"), state("run")
    assert (before["global_step"], after["global_step"]) == (4, 5)
    expected = {
        name: 6 / 15 * before["ema"][name] + 9 / 15 * weight for name, weight in after["state_dict"].items()
    }
    torch.testing.assert_close(after["ema"], expected)
    assert any(not torch.equal(after["ema"][name], weight) for name, weight in after["state_dict"].items())
    for checkpoint in ("run", "run/model", "run/checkpoints/last.ckpt"):
        torch.testing.assert_close(bd3lm.load(checkpoint, "cpu").weights(), after["ema"], rtol=0, atol=0)
    scored = run("eval", *toy(corpus), "mode=eval", "checkpoint=run", "seed=0", "eval.num_draws=2")
    assert scored["nelbo"] == pytest.approx(metrics["val_nelbo"], abs=1e-6)


def test_intervals_count_optimiser_steps_under_accumulation(train):
    Path("seven.json").write_text(json.dumps([letter * 30 for letter in "abcdefgh"]))
    accumulate = ("data.train=seven.json", "loader.batch_size=1", "loader.global_batch_size=3")
    train("run", *accumulate, "trainer.val_check_interval=2", "trainer.max_steps=3")
    train("run", *accumulate, "trainer.val_check_interval=2", "trainer.max_steps=7")
    assert list(read_curves(Path("run"))["val_nelbo"]) == [2, 3, 4, 6, 7]


def test_a_longer_run_takes_the_longer_schedules_rate(train):
    for steps in (5, 10):
        train("run", f"trainer.max_steps={steps}", "optim.lr=0.01", "trainer.log_every_n_steps=1")
    with Path("run/logs/version_1/metrics.csv").open() as file:
        rates = [float(line["lr"]) for line in csv.DictReader(file) if line["lr"]]
    assert rates == pytest.approx([0.01, 0.01, 0.0075, 0.005, 0.0025])


def test_muon_agrees_with_torchs():
    ours, theirs = (torch.nn.Parameter(torch.ones(40, 24)) for _ in range(2))
    steppers = [
        optimizers.Muon([{"params": [ours], "in_layers": True}], lr=0.1, weight_decay=0.1),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for grad in torch.randn(3, 40, 24):
        ours.grad, theirs.grad = grad.clone(), grad.clone()
        for stepper in steppers:
            stepper.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - 1).norm()  # torch's iterates in bfloat16.
    large = torch.randn(2, 300, 256)
    assert 0.5 < torch.linalg.svdvals(optimizers.orthogonalise(large)).min() < 1


def test_the_search_takes_the_interval_whose_rows_vary_least(tmp_path, monkeypatch):
    model = make_model()
    rows = build_objective(model.config).pack(
        make_store(tmp_path, ["abcdefgh"] * 60, model.tokenizer), model.tokenizer
    )
    grid = [Clipped(low=low, high=high, redraw=False) for low, high in ((0, 0.1), (0.9, 1), (0.1, 0.5))]
    monkeypatch.setattr(Clipped, "candidates", lambda self: grid)
    scores = interval_search.candidate_scores(model, rows, Clipped(), 8)
    assert interval_search.lowest_variance_noise(Clipped(), scores) == grid[1]


LEARN = "trainer.max_steps=60", "optim.lr=0.02"  # Counting letters would give the unigram entropy.


def test_the_bf16_recipe_computes_in_bf16_and_learns(train, monkeypatch):
    kinds = set()
    spy(monkeypatch, dit.DiTBlock, "_add", lambda layer, x, update, gate: kinds.add(update.dtype))
    result = train("run", "trainer.precision=bf16-mixed", *LEARN)
    assert result["val_nelbo"] < result["unigram_entropy"] - 0.2
    assert kinds == {torch.bfloat16}
    assert {weight.dtype for weight in state("run")["state_dict"].values()} == {torch.float32}


def test_a_time_conditioned_model_gets_its_rates_and_learns(train, monkeypatch):
    rates = set()
    spy(monkeypatch, dit.TimeEmbedding, "forward", lambda layer, rate: rates.update(rate.flatten().tolist()))
    result = train("run", "noise=cosine", "algo.time_conditioning=true", *LEARN)
    assert result["val_nelbo"] < result["unigram_entropy"] - 0.2
    assert len(rates) > 100


def test_masked_training_goes_through_the_fused_loss(train, monkeypatch):
    calls = []
    spy(monkeypatch, Head, "loss", lambda *args: calls.append(1))
    train("run")
    assert len(calls) == 3


@pytest.mark.parametrize("algo", ["bd3lm", "ar"])
def test_a_model_of_short_documents_ends_its_samples(train, run, algo):
    Path("short.json").write_text(json.dumps(["ab" * size + "." for size in range(1, 6)] * 8))
    train(
        "outputs/run",
        f"algo={algo}",
        "data.train=short.json",
        "data.valid=short.json",
        "trainer.max_steps=120",
    )
    run(
        "out",
        "mode=sample",
        "sampling.num_samples=16",
        "sampling.length=64",
        "sampling.nucleus_rule=covering",
    )
    samples = lines("out/samples.jsonl")
    assert all(sample["stop_reason"] == "eos" and sample["token_ids"][-1] == 256 for sample in samples)
    assert len({len(sample["token_ids"]) for sample in samples}) > 1


@pytest.mark.parametrize("backbone", ["dit", "pretrained"])
def test_fine_tuning_on_pairs_answers_held_out_prompts(train, run, corpus, backbone):
    """The task: say the prompt's last letter twice, in capitals."""
    prompts = [a + b + c for a in "abcd" for b in "abcd" for c in "abcd"]
    held_out = prompts[::9]
    pairs = [{"q": prompt + "?", "a": prompt[-1].upper() * 2} for prompt in prompts if prompt not in held_out]
    Path("pairs.json").write_text(json.dumps(pairs))
    Path("prompts.txt").write_text("".join(f"{prompt}?\n" for prompt in held_out))
    options = [
        "data.train=pairs.json",
        "data.prompt_field=q",
        "data.response_field=a",
        "trainer.max_steps=150",
    ]
    if backbone == "pretrained":
        save_transformer("original", "llama")
        options += ["model=pretrained", "model.name_or_path=original", "model.n_heads=4", "optim.lr=5e-3"]
    train("run", *options)
    run("out", "mode=sample", "checkpoint=run", "sampling.prompts_file=prompts.txt", "sampling.num_samples=1")
    assert [(s["text"], s["stop_reason"]) for s in lines("out/samples.jsonl")] == [
        (p[-1].upper() * 2, "eos") for p in held_out
    ]


def test_a_model_trained_on_conversations_samples_with_the_template(train):
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": "ok"}]} for q in "abcd"
    ]
    Path("chats.json").write_text(json.dumps(chats))
    train("run", "data.train=chats.json")
    model = bd3lm.load("run")
    row = bd3lm.BD3LMSampler(max_new_tokens=1).generate(model, prompts=["hi"], return_tensors=True)[0]
    assert model.tokenizer.decode(row[1:-1].tolist()) == "User:\nhi\n\nAssistant:\n"


def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(train, refused, corpus, monkeypatch):
    step = DiffusionModule.training_step

    def poisoned(self, batch):
        if batch.step == 3:
            self.model.backbone.blocks[0].attn_qkv.weight.data.fill_(torch.nan)
        return step(self, batch)

    train("run", "trainer.max_steps=1")
    monkeypatch.setattr(DiffusionModule, "training_step", poisoned)
    assert "NaN" in refused(
        *toy(corpus), "trainer.max_steps=9", "checkpointing.every_n_steps=2", "hydra.run.dir=run"
    )
    assert state("run")["global_step"] == 2
    # The run's model is that checkpoint, not the export of step 1.
    torch.testing.assert_close(bd3lm.load("run", "cpu").weights(), state("run")["ema"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:200_000] + bytes(4000) + b[204_000:]]
)
def test_a_damaged_last_checkpoint_falls_back_to_the_one_before(train, capsys, damage):
    options = ("trainer.max_steps=4", "checkpointing.every_n_steps=2")
    train("run", *options)
    expected, path = state("run"), Path("run/checkpoints/last.ckpt")
    path.write_bytes(damage(path.read_bytes()))
    train("run", *options)
    assert "Falling back to previous.ckpt, at step 2" in capsys.readouterr().out
    assert_same_state(state("run"), expected)


def test_a_full_disk_keeps_the_older_checkpoint(train, refused, corpus, monkeypatch):
    train("run")
    save = torch.save

    class Full:
        def __init__(self, file):
            self.file = file

        def write(self, data):
            if self.file.tell() > 5000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

        def flush(self):
            pass

    monkeypatch.setattr(torch, "save", lambda value, file: save(value, Full(file)))
    assert "No space left" in refused(*toy(corpus), "trainer.max_steps=5", "hydra.run.dir=run")
    assert state("run")["global_step"] == 3 and not list(Path("run/checkpoints").glob(".*"))


def test_the_default_noise_follows_the_block_size_and_a_resumed_run_keeps_its_own(train, monkeypatch):
    options = "model.length=32", "block_size=16"
    assert train("new", *options)["noise"] == "complementary"
    assert train("small", "model.length=32", "block_size=8")["noise"] == "count"
    with monkeypatch.context() as earlier:
        earlier.setattr(bd3lm.Objective, "default_noise", lambda self, has_prompts: "clipped")
        train("old", *options, "trainer.max_steps=2")
    assert train("old", *options, "trainer.max_steps=4")["noise"] == "clipped"


def test_a_changed_model_or_corpus_cannot_resume(train, refused, corpus):
    train("run")
    again = (*toy(corpus), "hydra.run.dir=run")
    assert "hidden_size" in refused(*again, "model.hidden_size=64")
    assert "block_size" in refused(*again, "block_size=8")
    assert "optim.lr from 0.003 to 0.1" in refused(*again, "optim.lr=0.1")
    assert "at step 3" in refused(*again, "trainer.max_steps=2")
    assert "mode=train" in refused(*again, "mode=sample", "checkpoint=run")
    corpus.write_text(corpus.read_text().replace("cat", "bat"))
    assert "training data" in refused(*again)
    assert json.loads(Path("run/run.json").read_text())["status"] == "finished"


def test_a_model_folder_that_is_not_this_runs_is_left_alone(refused, corpus):
    Path("mine/model").mkdir(parents=True)
    assert "would replace" in refused(*toy(corpus), "hydra.run.dir=mine")


def test_the_compiled_path_trains_as_the_eager_one(train, monkeypatch):
    compile_, ran = torch.compile, []

    def backend(graph, inputs):
        built = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *values: ran.append(1) or built(*values)

    monkeypatch.setattr(
        torch, "compile", lambda function, **_: compile_(function, backend=backend, fullgraph=True)
    )
    compiled = train("compiled", "training.compile=true", "training.activation_checkpointing=true")
    assert len(ran) == 3 * (2 * 2 + 1)  # In each step both layers twice, and the loss.
    assert compiled["val_nelbo"] == pytest.approx(train("eager")["val_nelbo"], abs=1e-4)


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"], ["model.lora.noisy_only=true"]], ids=str)
def test_a_pretrained_layer_is_one_graph_under_activation_checkpointing(run, corpus, monkeypatch, more):
    save_transformer("llama", "llama")
    graphs, settings = counting_compiler(monkeypatch), ["model=pretrained", "model.name_or_path=llama", *more]
    settings += [each for each in toy(corpus) if not each.startswith(("model.", "data.tokenizer"))]
    run(
        "run", *settings, "model.length=32", "training.compile=true", "training.activation_checkpointing=true"
    )
    assert sum("scaled_dot_product" in graph.code for graph in graphs) == 1


def test_ddp_is_built_without_a_side_stream(monkeypatch):
    """Lightning's own strategy, which makes one, shows that the test would notice."""
    monkeypatch.setattr(torch.cuda, "Stream", lambda: 1 / 0)
    monkeypatch.setattr(DDPStrategy, "determine_ddp_device_ids", lambda self: [])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ZeroDivisionError):
            DDPStrategy()._setup_model(torch.nn.Linear(2, 1))
        wrapped = lightning_setup._DDP()._setup_model(torch.nn.Linear(2, 1, bias=False))
        wrapped(torch.ones(1, 2)).backward()
        assert wrapped.module.weight.grad.tolist() == [[1, 1]]
        del wrapped  # If it outlived the group, it would wait for gloo's thread while it holds the GIL.
    finally:
        torch.distributed.destroy_process_group()


def test_a_compiler_that_fails_names_its_switch(refused, corpus, monkeypatch):
    compile_ = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=lambda *_: 1 / 0))
    assert "set training.compile=false" in refused(*toy(corpus), "training.compile=true")


def test_loader_workers_end_with_a_run_that_fails(corpus):
    class Failing(lightning.Callback):
        def on_validation_batch_start(self, *unused):
            raise ZeroDivisionError

    before = multiprocessing.active_children()
    with pytest.raises(ZeroDivisionError) as kept:  # Its traceback holds the loader.
        bd3lm.run(*toy(corpus), "loader.num_workers=1", "trainer.val_check_interval=1", callbacks=[Failing()])
    left = set(multiprocessing.active_children()) - set(before)
    for worker in left:
        worker.kill()
    assert kept.value and not left
