"""DiffusionGemma, against transformers' network and sampler."""

import json

import numpy as np
import pytest
import torch
import transformers

import bd3lm
from bd3lm.data.batch import PackedBatch, Role
from bd3lm.samplers.block import Block
from tests.checkpoints.test_families import OPEN, chats, copy_of, expected
from tests.helpers import lines, metrics

FOLDER = OPEN / "diffusion-gemma"
PROMPTS = [[41, 35, 44], list(range(20, 33))]


def close(found, wanted):
    torch.testing.assert_close(found[..., :98], torch.as_tensor(wanted), atol=1e-4, rtol=0)


@pytest.fixture
def theirs():
    return transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(FOLDER).eval()


@torch.no_grad()
def test_both_passes_give_transformers_log_probs():
    model, cases = bd3lm.load(FOLDER), expected("diffusion-gemma")["cases"]
    assert max(len(case["context"]) for case in cases) > model.backbone.window.size
    for case in cases:
        first = model.block_log_probs(case["context"], case["first"])
        close(first, case["first_log_probs"])
        close(model.block_log_probs(case["context"], case["second"], first), case["second_log_probs"])
    ids = torch.arange(20, 38)
    close(model(ids[None])[0, 12:], model.block_log_probs(ids[:12], ids[12:])[:, :98])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_passes": 5, "entropy_budget": 4.0},
        {"stop_entropy": 2.5, "entropy_budget": 9.0, "stable_passes": 2},
    ],
    ids=str,
)
def test_the_sampler_writes_transformers_tokens_from_the_same_random_numbers(monkeypatch, theirs, settings):
    model = bd3lm.load(FOLDER)
    if "max_passes" not in settings:  # At these random weights each pass would double the rounding errors.
        for part in (model.backbone, theirs.model.decoder):
            part.self_conditioning.down_proj.weight.data *= 0.1
    options = model.config.sampler | settings | {"max_new_tokens": 18, "var_length": False}
    sampler, alone = (bd3lm.BD3LMSampler(**options, batch_size=size) for size in (2, 1))
    assert sampler.generate(model, prompts=PROMPTS, seed=0) == alone.generate(model, prompts=PROMPTS, seed=0)

    recorded = {"noise": [], "uniform": []}
    for name, drawn in recorded.items():
        original = getattr(Block, name)
        monkeypatch.setattr(Block, name, lambda *a, f=original, to=drawn: to.append(f(*a)) or to[-1])
    samples = [sampler.generate(model, prompts=[prompt], seed=0)[0] for prompt in PROMPTS]

    def multinomial(probs, num_samples):
        level = torch.from_numpy(recorded["uniform"].pop(0)).T
        return (probs.double().cumsum(1) <= level * probs.double().sum(1, keepdim=True)).sum(1, keepdim=True)

    monkeypatch.setattr(torch, "multinomial", multinomial)
    monkeypatch.setattr(torch, "randint", lambda **_: torch.from_numpy(recorded["noise"].pop(0)))
    names = {
        "max_passes": "max_denoising_steps",
        "stop_entropy": "confidence_threshold",
        "stable_passes": "stability_threshold",
    }
    options = {names[key]: value for key, value in settings.items() if key in names}
    options["sampler_config"] = transformers.EntropyBoundSamplerConfig(settings.get("entropy_budget", 0.1))
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        written = theirs.generate(torch.tensor([prompt]), max_new_tokens=18, eos_token_id=[-1], **options)
        assert sample.token_ids == written.sequences[0, len(prompt) :].tolist()
    assert recorded == {"noise": [], "uniform": []}
    assert "stop_entropy" not in settings or min(sample.nfe for sample in samples) < 3 * 48


@torch.no_grad()
def test_the_loss_is_a_flat_cross_entropy_on_each_block_plus_the_ar_loss(theirs):
    model, ids = bd3lm.load(FOLDER), torch.arange(20, 41)
    roles = torch.where(torch.arange(21) < 3, Role.GIVEN, Role.TEXT)
    row = PackedBatch.from_boundaries(ids, torch.tensor([0, 21]), roles=roles)
    batch = model.objective.prepare_batch(row, model.noise, [np.random.default_rng(0)], 18)
    noisy, flat = batch.tokens[0, 21:], 0.0
    assert 0 < (noisy != ids).sum() < 18
    for start in (3, 9, 15):
        logits = theirs(ids[None, :start], decoder_input_ids=noisy[None, start : start + 6]).logits[0]
        flat += torch.nn.functional.cross_entropy(logits, ids[start : start + 6]) / 3
    states = theirs.model.encoder(input_ids=ids[None]).last_hidden_state[0, 2:-1]
    ar = torch.nn.functional.cross_entropy(30 * (theirs.lm_head(states) / 30).tanh(), ids[3:])
    entries = model.objective.forward(model.network, batch)
    assert [float(entries[name]) for name in ("ar_loss", "loss")] == pytest.approx(
        [float(ar), float(ar + flat)], abs=1e-4
    )


@pytest.mark.parametrize("rank", [0, 2])
def test_it_fine_tunes_scores_and_samples_from_the_command_line(run, rank):
    start = f"checkpoint={FOLDER}", *chats(), "model.length=24", "eval.num_draws=1"
    before = run("before", "mode=eval", *start)
    quick = "trainer.max_steps=4", "optim.lr=0.01", "lr_scheduler.warmup_steps=0", f"model.lora.rank={rank}"
    asked = "sampling.prompt=w21", "sampling.max_new_tokens=6"
    run("run", "model=pretrained", *start, *quick, "then=[eval,sample]", *asked)
    assert metrics("run/eval")["ar_nll"] < before["ar_nll"] and not before["upper_bounds"]
    assert metrics("run/sample")["sampler"] == "renoising" and lines("run/sample/samples.jsonl")
    saved, live = (bd3lm.load(name) for name in ("run/model", "run/checkpoints/last.ckpt"))
    assert saved.block_log_probs([20], [21] * 6).equal(live.block_log_probs([20], [21] * 6))


def test_its_generation_config_sets_the_sampler(run, refused):
    folder = copy_of("diffusion-gemma")
    own = {
        "max_denoising_steps": 3,
        "t_max": 0.9,
        "sampler_config": {"entropy_bound": 0.3},
        "max_new_tokens": 6,
    }
    (folder / "generation_config.json").write_text(json.dumps(own))
    figures = run("out", "mode=sample", f"checkpoint={folder}", "sampling.prompt=w21")
    assert [figures["options"][key] for key in ("max_passes", "first_temperature", "entropy_budget")] == [
        3,
        0.9,
        0.3,
    ]
    assert bd3lm.load(folder).tokenizer.stop_ids() == {91, 93}
    assert "needs process=uniform" in refused(
        "mode=sample", f"checkpoint={OPEN / 'sdar'}", "sampling=renoising"
    )
