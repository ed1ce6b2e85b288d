"""Duo, against what its authors' code computes."""

import safetensors.torch
import torch

import bd3lm
from tests.checkpoints.test_families import OPEN, expected
from tests.helpers import lines, metrics, write_records

FOLDER = OPEN / "duo"


@torch.no_grad()
def assert_authors_values(model):
    for case in expected("duo")["cases"]:
        rate, next_rate = (float(model.noise.mask_rate(case[name])) for name in "ts")
        clean, noisy = torch.tensor(case["clean"]), torch.tensor(case["noisy"])
        log_probs = model(noisy[None], mask_rate=rate)[0].double()
        found = {
            "log_probs": log_probs[:, :-1],
            "posterior": model.process.posterior(log_probs.exp(), noisy, rate, next_rate)[:, :-1],
            "loss": 0.999 * model.process.cost(log_probs, clean, noisy, torch.full((8,), rate).double()),
        }
        for name, values in found.items():
            torch.testing.assert_close(
                values.float(), torch.tensor(case[name]), atol=1e-4, rtol=1e-4 * (name == "loss")
            )


def test_its_log_probs_posterior_and_loss_are_the_authors():
    model = bd3lm.load(FOLDER)
    assert model.tokenizer.spelling(10) == "[PAD]" and model.config.mask_id == 11
    assert_authors_values(model)
    model.save("saved")
    assert_authors_values(bd3lm.load("saved"))


def test_their_lightning_file_loads_too():
    settings = {"algo": {"name": "duo_base"}, "model": {"length": 8, "n_heads": 2}}
    settings["data"] = {"tokenizer_name_or_path": str(FOLDER)}
    weights = safetensors.torch.load_file(FOLDER / "model.safetensors")
    torch.save({"hyper_parameters": {"config": settings}, "state_dict": weights}, "duo.ckpt")
    assert_authors_values(bd3lm.load("duo.ckpt"))


def test_it_samples_as_its_authors_do_and_scores_and_fine_tunes(run):
    write_records("texts.jsonl", [{"text": "abc" * (1 + n % 7) + "abcdefg"[: n // 7]} for n in range(49)])
    start = f"checkpoint={FOLDER}", "data=files", "data.train=texts.jsonl", "data.valid_fraction=0.2"
    before = run("before", "mode=eval", *start)
    run("run", *start, "trainer.max_steps=8", "optim.lr=0.02", "lr_scheduler.warmup_steps=0", "then=[eval]")
    assert metrics("run/eval")["nelbo"] < before["nelbo"]
    figures = run("out", "mode=sample", f"checkpoint={FOLDER}", "sampling.num_samples=1")
    assert figures["p_nucleus"] == 1 and lines("out/samples.jsonl")[0]["nfe"] == 1000
