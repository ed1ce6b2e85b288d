"""The joint model's loss and likelihoods against the slow reference."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from bd3lm.data.batch import Role
from bd3lm.diffusion.blocks import Blocks
from bd3lm.diffusion.noise.count import MaskCount
from bd3lm.diffusion.noise.full import Full
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.diffusion.objectives.lora_drafter import LoRADrafter
from bd3lm.model import Model
from bd3lm.models.attention.flex import block_mask
from bd3lm.models.attention_mask import CLEAN, NOISY, dense_mask
from bd3lm.registry import register
from tests import reference
from tests.helpers import joint_model, make_batch, make_store, objective_entries

each_kind = pytest.mark.parametrize("kind", [None, "qwen3", "gpt2 drafter", "llama drafter"])
ROWS = [[7, 3, 4], [11, 2], [16]]


def reference_loss(model, batch, noised, offsets):
    """(AR, diffusion or KL) sums under `count` noise, from the tokens that the network was shown."""
    size, mask_id, totals = model.config.block_size, model.config.mask_id, [0.0, 0.0]
    shown = noised.tokens[:, batch.row_length :].flatten().tolist()
    for start, end in itertools.pairwise(batch.cu_seqlens_padded.tolist()):
        clean, noisy, roles = batch.tokens[start:end].tolist(), shown[start:end], batch.roles[start:end]
        if roles[0] == Role.PAD:
            continue
        offset = offsets[start // batch.row_length]
        ar, guess = (
            reference.next_token(model, clean),
            reference.log_probs(model, clean, noisy, offset=offset),
        )
        for i in range(1, len(clean)):
            totals[0] -= ar[i - 1, clean[i]]
            block = [j for j in range(1, len(clean)) if (j + offset) // size == (i + offset) // size]
            block = [j for j in block if (j + offset) % size or not reference.is_shifted(model)]
            if noisy[i] == mask_id:
                weight = len(block) / sum(noisy[j] == mask_id for j in block)
                divergence = (ar[i - 1, :-1].detach().exp() * (ar[i - 1, :-1].detach() - guess[i, :-1])).sum()
                totals[1] += weight * (divergence if model.config.drafter else -guess[i, clean[i]])
    return totals


@each_kind
@pytest.mark.parametrize("static", [False, True])
def test_loss_and_gradients_equal_the_reference(kind, static):
    model, (batch, _) = joint_model(kind, algo_options={"diffusion_weight": 0.7}), make_batch(ROWS, 16)
    seeds = 3, 1, 0
    offsets = [int(np.random.default_rng(seed).integers(4)) for seed in seeds]
    assert len(set(offsets)) > 1
    noised = model.objective.prepare_batch(
        batch, MaskCount(), [np.random.default_rng(seed) for seed in seeds], 10
    )
    entries, (ar, diffusion) = (
        objective_entries(model, noised, static),
        reference_loss(model, batch, noised, offsets),
    )
    expected = {"loss": ar + 0.7 * diffusion, "ar_loss": ar, "diffusion_loss": diffusion}
    expected = {"loss": diffusion} if model.config.drafter else expected
    assert {k: v.item() for k, v in entries.items()} == pytest.approx(
        {k: v.item() / 10 for k, v in expected.items()}, rel=1e-4
    )
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if model.config.drafter:
        assert all(name.endswith((".up", ".down", "mask_embedding")) for name in trained)
    gradients = (
        torch.autograd.grad(x, list(trained.values())) for x in (entries["loss"], expected["loss"] / 10)
    )
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


def test_the_block_of_an_eos_is_whole_at_every_offset_and_no_later_fill_is_scored(tmp_path):
    model = joint_model(packing="documents")
    store = make_store(tmp_path / "store", ["a", "ab", "abc", "abcd", "abcde"], model.tokenizer)
    rows = build_objective(model.config).pack(store, model.tokenizer)
    batch = rows.batch(range(len(rows)))
    ends = np.flatnonzero((batch.roles == Role.TEXT) & (batch.tokens == model.tokenizer.eos_id))
    assert len(ends) == 5
    for offset in range(4):
        blocks = Blocks(batch, model.config, offset)
        last = np.isin(blocks.block, blocks.block[ends])
        assert (blocks.maskable[batch.roles == Role.FILL] == last[batch.roles == Role.FILL]).all()
        for end in ends:
            distance = batch.offsets()[blocks.block == blocks.block[end]]
            assert (distance[-1] + offset) % 4 == 3


def test_full_noise_masks_every_token_that_can_be():
    blocks = Blocks(make_batch(ROWS, 16)[0], joint_model().config)
    draw = blocks.draw(Full(), np.random.default_rng(0).spawn(3))
    assert (draw.hit == blocks.maskable).all() and (draw.weight[draw.hit] == 1).all()


def test_flex_gets_the_joint_mask():
    batch, _ = make_batch([[150, 60, 40], [256]], 256)
    layout = Blocks(batch, joint_model(length=256).config, np.repeat([1, 3], 256)).layout([CLEAN, NOISY])
    mask, index = block_mask(layout, 512, torch.device("cpu")), torch.arange(512)
    tiles = mask.to_dense().bool().repeat_interleave(128, 2).repeat_interleave(128, 3)
    seen = mask.mask_mod(torch.arange(2)[:, None, None, None], None, index[:, None], index) & tiles
    assert seen.equal(dense_mask(layout.coords, layout.coords))
    places = [(noisy, i) for noisy in (False, True) for i in range(256)]
    assert seen[1, 0, ::7].tolist() == [
        [reference.sees(q, k, 4, True, 3) for k in places] for q in places[::7]
    ]


@each_kind
@torch.no_grad()
def test_scores_and_log_probs_equal_the_reference(kind):
    model, texts = joint_model(kind), ["abcde", "hgfedcbaab", "a"]
    for text, score in zip(texts, model.score(texts, "exact"), strict=True):
        ids = [9, *model.tokenizer.encode(text), 9]
        ar = reference.next_token(model, ids)
        f, e = reference.likelihood(model, ids + [9] * (-len(ids) % 4))
        assert score.ar_nll_sum == pytest.approx(-float(ar[range(len(ids) - 1), ids[1:]].sum()), rel=1e-4)
        assert (score.nelbo_sum, score.nll_sum) == pytest.approx((e, -np.log(f)), rel=1e-4)
        torch.testing.assert_close(model.ar_log_probs(ids).double(), ar, atol=1e-4, rtol=1e-4)
    ids = [9, 0, 1, 2, 3, 4, 5, 6, 7, 10, 2, 10]
    expected = reference.log_probs(model, ids, ids)[[9, 11]]
    torch.testing.assert_close(model.log_probs(ids).double(), expected, atol=1e-4, rtol=1e-4)


@register("doubled_drafter")
class DoubledDrafter(LoRADrafter):
    def loss(self, head, hidden, streams):
        return {"loss": 2 * super().loss(head, hidden, streams)["loss"]}


def test_a_users_loss_for_a_drafter_is_the_one_that_runs():
    model = joint_model("llama drafter")
    config = replace(model.config, algo="doubled_drafter")
    own = Model(config, model.tokenizer, backbone=model.backbone)
    torch.testing.assert_close(own.loss("abcabcab"), 2 * model.loss("abcabcab"))
