import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import bd3lm
from bd3lm import UserError
from tests.helpers import DRAFTERS, make_model, small_drafter


def edited(source, name, config=(), tensors=lambda name, x: x):
    shutil.copytree(source, name)
    record = json.loads(Path(name, "config.json").read_text()) | dict(config)
    Path(name, "config.json").write_text(json.dumps({k: v for k, v in record.items() if v != "absent"}))
    weights = safetensors.torch.load_file(f"{name}/model.safetensors")
    safetensors.torch.save_file({k: tensors(k, x) for k, x in weights.items()}, f"{name}/model.safetensors")
    return name


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": 48}, "for a model with a width of 48, and .* has a width of 32"),
        ({"num_target_layers": 6}, "for a model with 6 layers"),
        ({"vocab_size": 99}, "for a model with 99 tokens"),
        ({"dflash_config": {"mask_token_id": 63, "target_layer_ids": [0, 7]}}, "cannot read layer 7"),
        ({"dflash_config": {"mask_token_id": 64, "target_layer_ids": [0, 2]}}, "mask_token_id=64"),
        ({"dflash_config": {"mask_token_id": 63, "target_layer_ids": [0]}}, "fc.weight has shape"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding-window layers"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"block_size": "absent"}, "lacks or garbles the setting 'block_size'"),
    ],
)
def test_a_drafter_that_does_not_fit_its_target_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        bd3lm.load(
            edited(DRAFTERS / "llama" / "drafter", "drafter", config), target=DRAFTERS / "llama" / "target"
        )


def test_deepspecs_copies_of_the_tables_give_another_target_away():
    other = edited(DRAFTERS / "dspark" / "target", "other", tensors=lambda name, x: x.flip(0))
    with pytest.raises(UserError, match="trained for another target"):
        bd3lm.load(DRAFTERS / "dspark" / "drafter", target=other)


def test_our_drafter_knows_its_target_wherever_that_lies(tmp_path, run, refused):
    model = small_drafter(tmp_path / "target")
    model.save("drafter")
    expected = model.draft_log_probs([0, 1, 2])
    torch.testing.assert_close(bd3lm.load("drafter").draft_log_probs([0, 1, 2]), expected)
    target = transformers.AutoModelForCausalLM.from_pretrained("target")
    theirs = target(torch.tensor([[0, 1, 2]])).logits[0].log_softmax(-1)
    torch.testing.assert_close(bd3lm.load("drafter").ar_log_probs([0, 1, 2])[:, :-1], theirs)

    Path("target").rename("moved")
    with pytest.raises(UserError, match=r"Name it with model\.name_or_path="):
        bd3lm.load("drafter")
    torch.testing.assert_close(bd3lm.load("drafter", target="moved").draft_log_probs([0, 1, 2]), expected)
    bd3lm.load("drafter", target=edited("moved", "halved", tensors=lambda name, x: x.bfloat16()))
    tuned = edited("moved", "tuned", tensors=lambda name, x: x * 1.1 if "model.norm" in name else x)
    run(".", "mode=export", "checkpoint=drafter", "model.name_or_path=moved", "export.format=dflash")
    for folder in ("drafter", "export"):
        message = refused("mode=sample", f"checkpoint={folder}", f"model.name_or_path={tuned}")
        assert "was trained for another target" in message
    assert "does not say for which model" in refused("mode=sample", "checkpoint=export")
    assert "Use export.format=dflash" in refused(
        "mode=export", "checkpoint=drafter", "model.name_or_path=moved"
    )


def test_only_a_drafter_takes_a_target(refused):
    make_model().save("plain")
    with pytest.raises(UserError, match="is no drafter"):
        bd3lm.load("plain", target=DRAFTERS / "llama" / "target")
    with pytest.raises(UserError, match="needs a drafter"):
        bd3lm.load("plain").draft_log_probs([0])
    assert "model=drafter" in refused("mode=export", "checkpoint=plain", "export.format=dflash")
