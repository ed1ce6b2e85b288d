"""FSDP without a whole model on any rank, and what a model costs in memory."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import bd3lm
from bd3lm.checkpoints.tensors import read_tensors, write_tensors
from bd3lm.models.fast import decoding
from tests.checkpoints.test_families import OPEN, chats
from tests.golden import cases
from tests.helpers import joint_model, state

TWO = "trainer.devices=2", "strategy=fsdp"


@pytest.mark.parametrize("more", [["training.ema=0", "noise=clipped"], ["model.lora.rank=2"]], ids=str)
def test_two_ranks_validate_save_and_resume_in_shards_as_one_process_does_whole(run, refused, more):
    options = [
        *("model=pretrained", f"checkpoint={OPEN / 'sdar'}", *chats(), "model.length=16", "optim.lr=0.01"),
        *("loader.batch_size=1", "loader.global_batch_size=4", "lr_scheduler.decay_fraction=0", *more),
        *("trainer.limit_val_batches=3", "loader.eval_batch_size=1", "checkpointing.keep_every_n_steps=2"),
        *("lr_scheduler.warmup_steps=0", "logging.tensorboard=false"),
    ]
    Path("valid.jsonl").write_text("".join(Path("chats.jsonl").read_text().splitlines(True)[:7]))
    options += ["data.valid=valid.jsonl"]
    search = ["noise.search=true", "loader.eval_batch_size=2"] if "noise=clipped" in more else []
    for steps, first in ((2, search), (4, [])):
        one, two = (
            run(name, *options, *place, *first, f"trainer.max_steps={steps}")
            for name, place in (("one", ()), ("two", TWO))
        )
        assert two["val_nelbo"] == pytest.approx(one["val_nelbo"], abs=1e-3)
        assert two.get("noise_low") == one.get("noise_low")
    shards = sorted(Path("two/checkpoints/last.ckpt").glob("*.safetensors"))
    assert len(shards) == 2 and not list(Path("two").rglob(".metadata"))
    for name in (
        "model",
        "checkpoints/last.ckpt",
        "checkpoints/previous.ckpt",
        "checkpoints/best.ckpt",
        "checkpoints/step-2",
    ):
        torch.testing.assert_close(
            *(bd3lm.load(f"{x}/{name}").weights() for x in ("two", "one")), atol=2e-3, rtol=0
        )
    shutil.copytree("two", "whole")  # One process goes on from the shards, and writes a file in their place.
    longer = [run(name, *options, "trainer.max_steps=5")["val_nelbo"] for name in ("one", "whole")]
    assert longer[1] == pytest.approx(longer[0], abs=1e-3) and Path("whole/checkpoints/last.ckpt").is_file()
    shards[1].write_bytes(shards[1].read_bytes()[:-4] + b"oops")
    assert "is damaged" in refused("mode=sample", "checkpoint=two/checkpoints/last.ckpt")


def test_a_released_checkpoint_resumes_under_fsdp():
    cases.write_inputs("llama")
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(cases.RECORDS / "llama" / "step3.ckpt", "run/checkpoints/last.ckpt")
    cases.run("run", *cases.DATA, *cases.TRAINING, *cases.CASES["llama"], "trainer.max_steps=6", *TWO)
    released = json.loads((cases.RECORDS / "llama" / "results.json").read_text())["metrics"]
    assert state("run")["metrics"]["val_nelbo"] == pytest.approx(released["val_nelbo"], abs=1e-3)


def test_without_an_ema_the_weights_are_kept_once(train):
    for name, decay in (("on", 0.9), ("off", 0)):
        train(name, f"training.ema={decay}")
    on, off = state("on"), state("off")
    torch.testing.assert_close(off["ema"], on["state_dict"], atol=0, rtol=0)
    assert all(off["ema"][name].data_ptr() == x.data_ptr() for name, x in off["state_dict"].items())


def test_loading_in_bf16_makes_no_float32_weight(monkeypatch):
    made, empty = [], torch.empty

    def watched(*args, **kwargs):
        made.append(tensor := empty(*args, **kwargs))
        return tensor

    monkeypatch.setattr(torch, "empty", watched)
    model = bd3lm.load(OPEN / "sdar", "cpu", "bfloat16")
    assert {x.dtype for x in made if not x.is_meta and x.ndim == 2} == {torch.bfloat16}
    assert model.backbone.lm.model.rotary_emb.inv_freq.dtype == torch.float32


def test_a_large_bf16_head_decodes_in_float32_without_a_copy(monkeypatch):
    model, x = joint_model("llama", n_letters=25).bfloat16(), torch.randn(3, 32)
    weight = model.network.head.projection.weight
    monkeypatch.setattr(decoding, "_MAX_COPIED", 0)
    head = model.optimize_for_decoding().network.head
    assert head.projection.weight.data_ptr() == weight.data_ptr()
    with torch.inference_mode():
        torch.testing.assert_close(head.logits(x)[:, :25], (x @ weight.float().T)[:, :25])


def test_the_library_reads_what_we_write_a_tensor_at_a_time():
    weights = {"a": torch.tensor([True]), "b": torch.randn(3, 2).T, "c": torch.ones(3).bfloat16()}
    weights |= {"d": torch.tensor(7), "e": torch.zeros(0, 2)}
    write_tensors(weights, Path("file"))
    for read in (safetensors.torch.load_file, read_tensors):
        torch.testing.assert_close(dict(read(Path("file"))), weights, atol=0, rtol=0)
