import shutil

import lightning
import pytest
import safetensors.torch
import torch

import bd3lm
from tests.helpers import save_transformer, state, toy


def test_a_lora_run_keeps_its_frozen_weights_once_and_its_adapter_loads_in_peft(run, corpus):
    import peft

    for family in ("gpt2", "llama", "qwen3_moe"):
        base = save_transformer(f"{family}-base", family)
        model = (
            "model=pretrained",
            f"model.name_or_path={family}-base",
            "model.lora.rank=2",
            "optim.lr=0.05",
        )
        run(family, *toy(corpus)[:2], *model, "trainer.max_steps=3", "lr_scheduler.warmup_steps=0")
        assert all("lora_" in name or "mask" in name for name in state(family)["state_dict"])
        merged, ids = bd3lm.load(f"{family}/model"), torch.arange(9)[None]
        torch.testing.assert_close(bd3lm.load(f"{family}/checkpoints/last.ckpt").weights(), merged.weights())
        expected = bd3lm.load(family, block_size=1).ar_log_probs(ids[0])[:, :-1]
        assert not torch.allclose(base(ids).logits[0].log_softmax(-1), expected, atol=1e-2)
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(f"{family}/adapter")
        torch.testing.assert_close(adapted(ids).logits[0].log_softmax(-1), expected, atol=1e-4, rtol=0)
    shutil.copy("llama/checkpoints/last.ckpt", "gpt2/checkpoints/other.ckpt")
    with pytest.raises(bd3lm.UserError, match=r"frozen\.safetensors"):
        bd3lm.load("gpt2/checkpoints/other.ckpt")


class Watch(lightning.Callback):
    def on_validation_epoch_end(self, trainer, module):
        live, average = (dict(model.named_parameters()) for model in (module.model, module.average))
        self.frozen = {
            name: (weight.dtype, weight.data_ptr() == average[name].data_ptr())
            for name, weight in live.items()
            if not weight.requires_grad and weight.ndim > 1
        }
        module.average.save("average")


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("32", torch.float32)])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_frozen_matrices_have_the_runs_precision_and_validation_shares_them(corpus, family, precision, dtype):
    save_transformer("base", family)
    arguments = (
        *toy(corpus)[:2],
        "model=pretrained",
        "model.name_or_path=base",
        "model.lora.rank=2",
        "optim.lr=0.05",
    )
    arguments += "hydra.run.dir=run", "lr_scheduler.warmup_steps=0", "trainer.val_check_interval=1"
    figures = bd3lm.run(
        *arguments,
        f"trainer.precision={precision}",
        "trainer.max_steps=2",
        "then=[eval]",
        callbacks=[watch := Watch()],
    ).metrics
    assert set(watch.frozen.values()) == {(dtype, True)}
    assert {x.dtype for x in state("run")["ema"].values()} == {torch.float32}
    weights = bd3lm.load("run").weights()
    torch.testing.assert_close(bd3lm.load("average").weights(), weights, atol=0, rtol=0)

    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/kept.ckpt")
    other = "32" if precision == "bf16" else "bf16"
    later = bd3lm.run(*arguments, f"trainer.precision={other}", "trainer.max_steps=3", "optim.lr=0").metrics
    assert later["val_nelbo"] == pytest.approx(figures["val_nelbo"], abs=0.1)
    torch.testing.assert_close(bd3lm.load("run/checkpoints/kept.ckpt").weights(), weights, atol=0, rtol=0)


def test_a_drafters_model_is_never_rounded(run, corpus):
    original = save_transformer("base", "llama")
    arguments = *toy(corpus)[:2], "model=pretrained", "model.name_or_path=base", "model.lora.noisy_only=true"
    for dtype in (torch.float32, torch.bfloat16):
        original.to(dtype).save_pretrained("base")
        run(str(dtype), *arguments, "trainer.precision=bf16", "trainer.max_steps=1")
        head = safetensors.torch.load_file(f"{dtype}/model/model.safetensors")[
            "backbone.lm.model.embed_tokens.weight"
        ]
        torch.testing.assert_close(head, original.lm_head.weight, atol=0, rtol=0)
