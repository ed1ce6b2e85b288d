"""The count of FLOPs, the budgets that set a run's steps, and the schedule of block sizes."""

import itertools
import types
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import bd3lm
from bd3lm.data.batch import PackedBatch
from bd3lm.diffusion.objectives.dflash import draft_batch
from bd3lm.evaluation.plots import read_curves
from bd3lm.models.attention_mask import AttentionLayout, Window, dense_mask
from bd3lm.models.flops import PassSize, visible_pairs
from bd3lm.training.callbacks import budgets
from tests.helpers import (
    DRAFTERS,
    ROOT,
    assert_same_state,
    make_batch,
    make_model,
    save_transformer,
    state,
    toy,
)

TARGET = DRAFTERS / "qwen3" / "target"


class Counted(lightning.Callback):
    """Has torch count the FLOPs from each step's start to its optimiser."""

    total = 0

    def on_train_batch_start(self, trainer, module, *unused):
        if not hasattr(self, "gradients"):
            self.gradients, module._gradients = module._gradients, self.count

    def count(self, batch):
        with FlopCounterMode(display=False) as counter:
            metrics = self.gradients(batch)
        self.total += counter.get_total_flops()
        return metrics


class Batches(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, *unused):
        (part,) = batch.micro_batches
        self.seen.append([part.tokens, part.all_targets.weight, *part.layout.coords])


@pytest.mark.parametrize(
    "more",
    [
        (),
        ("algo=mdlm",),
        ("algo=ar",),
        ("algo=joint",),
        ("noise=complementary",),
        ("algo.time_conditioning=true", "model.cond_dim=128"),
        ("model=pretrained", "model.name_or_path=llama"),
        ("model=pretrained", "model.name_or_path=llama", "model.lora.rank=2"),
        ("model=pretrained", "model.name_or_path=qwen3_moe"),
        ("model=pretrained", "model.name_or_path=qwen3_moe", "model.lora.rank=8"),
        ("model=pretrained", "model.name_or_path=modernbert"),
        (f"imports=[{ROOT}/examples/distillation/distill.py]", "algo.name=distill", "+algo.teacher=teacher"),
    ],
    ids=lambda more: " ".join(more)[-40:],
)
def test_the_flops_are_those_that_torch_counts(corpus, more):
    arguments = [*toy(corpus), "loader.batch_size=16", "trainer.max_steps=2", "model.hidden_size=128"]
    if "model=pretrained" in more:
        save_transformer(family := more[1].partition("=")[2], family)
        arguments = [x for x in arguments if not x.startswith(("model.h", "model.n_", "data.tokenizer"))]
    if "+algo.teacher=teacher" in more:
        bd3lm.run(*arguments, "model.hidden_size=192", "trainer.max_steps=1", "hydra.run.dir=teacher")
    metrics = bd3lm.run(*arguments, *more, "hydra.run.dir=run", callbacks=[counted := Counted()]).metrics
    assert metrics["train_flops"] == pytest.approx(counted.total, rel=0.1)
    model = bd3lm.load("run")
    assert "lora" in str(more) or metrics["parameters"] == sum(x.numel() for x in model.parameters())


def test_a_drafters_flops_are_those_that_torch_counts_without_the_target(monkeypatch):
    monkeypatch.setattr(PassSize, "attention", lambda *_: 0)  # torch does not count the CPU's fused kernel.
    Path("prompts.txt").write_text("".join(f"Say {n} things.\n" for n in range(12)))
    data = "data=files", "data.train=prompts.txt", "sampling.max_new_tokens=8", "model.length=32"
    training = "block_size=4", "trainer.max_steps=1", "algo.kl_weight=0", "algo.anchors=4"
    callbacks = [counted := Counted()]
    result = bd3lm.run("model=drafter", f"model.name_or_path={TARGET}", *data, *training, callbacks=callbacks)
    assert result.metrics["train_flops"] == pytest.approx(counted.total, rel=0.01)


def test_attention_counts_as_torchs_does_where_nothing_is_masked():
    q, k, v = (torch.randn(2, 3, 10, 8, requires_grad=True) for _ in range(3))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        torch.nn.functional.scaled_dot_product_attention(q, k, v).sum().backward()
    assert PassSize(20, 20, 0, 2 * 10 * 10, 0, True).attention(3 * 8, 1) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("size", "streams", "causal"),
    [(4, [0, 1], False), (4, [0, 1, 2], True), (16, [1], False), (1, [0], False)],
)
def test_visible_pairs_are_the_masks(size, streams, causal):
    batch = PackedBatch.from_boundaries(torch.zeros(32), torch.tensor([0, 5, 16, 19, 32]), row_length=16)
    layout = AttentionLayout.from_batch(batch, size, streams, causal)
    assert visible_pairs(layout, layout.seq_len) == dense_mask(layout.coords, layout.coords).sum()
    config = types.SimpleNamespace(draft_block=3, mask_id=1, backbone_options={"drafter": {"from_anchor": 0}})
    layout = draft_batch(config, batch, np.array([[1, 2, 7], [4, 4, 9]]), np.ones((2, 3))).layout
    assert visible_pairs(layout, 9) == dense_mask(layout.coords, layout.coords)[:, :, -9:].sum()


def test_totals_do_not_depend_on_ranks_micro_batches_or_a_resume(train):
    same = "loader.global_batch_size=4", "lr_scheduler.decay_fraction=0"
    whole = train("whole", *same)
    train("parts", *same, "trainer.max_steps=1", "loader.batch_size=1", "trainer.devices=2")
    parts = train("parts", *same, "loader.batch_size=3")
    assert (parts["train_flops"], parts["train_tokens"]) == (whole["train_flops"], whole["train_tokens"])
    bd3lm.run("resume=whole", "trainer.max_steps=4")
    curve = read_curves(Path("whole"))["train_tokens"]
    assert 4 * 16 < curve[4] - curve[3] < 4 * 32 and curve[3] == whole["train_tokens"]


def budgeted(corpus, *more):
    return [*(x for x in toy(corpus) if "max_steps" not in x), "training.flops_budget=6e8", *more]


def test_a_flops_budget_gives_methods_equal_compute(run, corpus):
    changing = "training.block_size_schedule=[[4,32]]"  # With one block there is one stream.
    runs = [run(f"run{n}", *budgeted(corpus, x)) for n, x in enumerate(["algo=ar", "algo=bd3lm", changing])]
    for n, metrics in enumerate(runs):
        assert abs(metrics["train_flops"] - 6e8) < 0.6 * metrics["train_flops"] / metrics["step"]
        rates = read_curves(Path(f"run{n}"))["lr"]
        assert rates[metrics["step"]] < 3e-3 / 4
    assert runs[0]["step"] > 1.2 * runs[1]["step"] < runs[2]["step"]


def test_a_flops_budget_resumes_exactly_and_yields_to_the_users_steps(run, corpus, capsys):
    arguments = budgeted(corpus, "checkpointing.every_n_steps=5")
    whole = run("whole", *arguments)
    Path("cut/checkpoints").mkdir(parents=True)
    Path("whole/checkpoints/previous.ckpt").rename("cut/checkpoints/last.ckpt")
    assert state("cut")["global_step"] < whole["step"] == run("cut", *arguments)["step"]
    assert_same_state(state("cut"), state("whole"))
    assert run("whole", *arguments) == whole and "nothing is trained" in capsys.readouterr().out
    assert run("short", *arguments, "trainer.max_steps=2")["step"] == 2
    assert "before training.flops_budget is spent" in capsys.readouterr().out


def test_a_time_budget_goes_past_the_default_number_of_steps(corpus, monkeypatch):
    class Chosen(lightning.Callback):
        def on_train_batch_end(self, trainer, *unused):
            self.steps, trainer.should_stop = trainer.max_steps, trainer.global_step == 7

    monkeypatch.setattr(budgets, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    arguments = (x for x in toy(corpus) if "max_steps" not in x)
    bd3lm.run(*arguments, "training.time_budget=2206", callbacks=[chosen := Chosen()])
    assert chosen.steps == pytest.approx(2006, abs=1)


def test_each_step_of_a_schedule_has_the_batch_of_a_run_at_its_size(corpus):
    def batches(*more):
        result = bd3lm.run(*toy(corpus), "noise=count", *more, callbacks=[seen := Batches()])
        return seen.seen, result

    scheduled, result = batches("block_size=4", "training.block_size_schedule=[[1,2],[2,16]]")
    for step, size in enumerate([4, 2, 16]):
        torch.testing.assert_close(scheduled[step], batches(f"block_size={size}")[0][step], rtol=0, atol=0)
    scoring = "mode=eval", f"checkpoint={result.folder}", "seed=0", "eval.num_draws=2"
    assert bd3lm.load(result.folder).config.block_size == 4
    assert bd3lm.run(*scoring).metrics["nelbo"] == pytest.approx(result.metrics["val_nelbo"])
    assert read_curves(result.folder)["block_size"] == {1: 4, 3: 16}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["training.block_size_schedule=[[0,4],[2,5]]"], "from step 2: block_size=5 must divide"),
        (["training.block_size_schedule=[[0,64]]"], "must divide model.length=32"),
        (["training.block_size_schedule=[[2,4],[1,8]]"], "with rising steps"),
        (["training.block_size_schedule=[[2,0]]"], "cannot have [2, 0]"),
        (["training.block_size_schedule=[0,4]"], "takes pairs of a step and a block size"),
        (["training.block_size_schedule=[[0,4]]", "algo=ar"], "algo=ar cannot have block_size=4"),
        (["training.block_size_schedule=[[0,1]]", "algo=joint"], "needs a block_size of at least 2"),
        (["training.flops_budget=1e9", "training.time_budget=5"], "not both"),
        (["training.flops_budget=0"], "greater than 0"),
        (["training.flops_budget=1e9", "mode=rl", "checkpoint=model"], "mode=rl does not take"),
    ],
)
def test_bad_budgets_and_schedules_are_refused_before_the_data_is_read(refused, corpus, more, message):
    make_model().save("model")
    assert message in refused(*toy(corpus), *more)
    assert not list(Path("cache").rglob("tokens-*"))


def test_a_block_size_that_a_run_never_reaches_gets_a_warning(train, capsys):
    train("run", "training.block_size_schedule=[[1,2],[3,8]]")
    output = capsys.readouterr().out
    assert "From step 1 on, the block size is 2" in output and "ended before step 3" in output


@pytest.mark.parametrize("window", [Window(3), Window(6), Window(3, by_block=True)], ids=str)
def test_visible_pairs_are_the_masks_within_a_window(window):
    batch = make_batch([[13, 3], [7]], 16)[0]
    layout = AttentionLayout.from_batch(batch, 4, [0, 1], clean_causal=window.by_block)
    assert visible_pairs(layout, 32, window) == dense_mask(layout.coords, layout.coords, window).sum()
