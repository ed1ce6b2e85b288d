"""The losses of `certainty`, `self_correcting` and `sdtt` against the float64 reference."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from bd3lm.data.batch import Role
from bd3lm.diffusion.blocks import Blocks
from bd3lm.diffusion.noise.base import NOISES
from bd3lm.diffusion.streams import NoisedBatch
from tests import reference
from tests.diffusion.test_loss import with_gradients
from tests.helpers import make_batch, make_model

LENGTH, TOTAL = 24, 10
NETWORKS = [{}, {"block_size": LENGTH}, {"time_conditioning": True}, {"family": "llama"}]


class Case:
    """A noised batch, and the reference's view of it."""

    def __init__(self, algo, noise=None, **settings):
        self.model = model = make_model(algo, length=LENGTH, n_letters=3, **settings)
        objective, rows = model.objective, [[5, 3, 8], [24], [9, 6]]
        rows = [[size] for row in rows for size in row] if model.config.one_block else rows
        self.batch = make_batch(rows, LENGTH, model.config.block_size, n_letters=3)[0]
        blocks, rngs = Blocks(self.batch, model.config), np.random.default_rng(0).spawn(len(rows))
        draw = blocks.draw(NOISES[noise or objective.default_noise(False)](), rngs)
        self.draws = [each for each in (draw, draw.rest) if each]
        self.inputs = NoisedBatch.from_streams(blocks, objective.streams(blocks, draw, rngs), TOTAL)

    def segments(self):
        """Yield each segment's start, its clean tokens, and in each noisy stream its tokens and rates."""
        bounds, mask_id = self.batch.cu_seqlens_padded.tolist(), self.model.config.mask_id
        for start, stop in itertools.pairwise(bounds):
            if self.batch.roles[start] != Role.PAD:
                clean = self.batch.tokens[start:stop].tolist()
                views = [
                    (np.where(draw.hit[start:stop], mask_id, clean).tolist(), draw.rate[start:stop])
                    for draw in self.draws
                ]
                yield start, clean, views

    def leading(self, clean):
        """The positions that a shifted model predicts from the block before."""
        size = self.model.config.block_size
        return list(range(size, len(clean), size)) if self.model.config.shifted else []

    def masks(self, noisy):
        return [i for i, token in enumerate(noisy) if token == self.model.config.mask_id]

    def assert_equals(self, expected, **frozen):
        loss = self.model.objective.forward(self.model.network, self.inputs, **frozen)["loss"]
        torch.testing.assert_close(
            with_gradients(self.model, loss), with_gradients(self.model, expected), atol=2e-4, rtol=1e-3
        )


@pytest.mark.parametrize("noise", [None, "loglinear"])
@pytest.mark.parametrize("settings", NETWORKS, ids=str)
def test_certainty_adds_the_mean_entropy_of_each_rows_right_predictions(settings, noise):
    case = Case("certainty", noise, algo_options={"entropy_weight": 1.5, "temperature": 0.4}, **settings)
    rows = {}
    for start, clean, views in case.segments():
        for number, (noisy, rates) in enumerate(views):
            log_probs = reference.log_probs(case.model, clean, noisy, rates)[:, :-1]
            scored = case.masks(noisy) + ([] if number else case.leading(clean))
            rows.setdefault(start // LENGTH, []).extend((log_probs[i], clean[i]) for i in scored)
    expected, counts = 0, []
    for scored in rows.values():
        right = [(log_p / 0.4).softmax(0) for log_p, token in scored if log_p.argmax() == token]
        entropy = sum(-(p * p.log()).sum() for p in right) / max(len(right), 1)
        expected += sum(-log_p[token] + 1.5 * entropy for log_p, token in scored) / TOTAL
        counts.append((len(right), len(scored)))
    assert any(0 < right < scored for right, scored in counts)
    case.assert_equals(expected)


def test_halves_mask_each_token_once_and_a_fixed_rate_masks_its_share():
    blocks = Blocks(make_batch([[400]] * 10, 400)[0], make_model(length=400).config)
    halves, fixed = (
        blocks.draw(NOISES[name](), np.random.default_rng(0).spawn(10)) for name in ("halves", "fixed")
    )
    assert (halves.hit.astype(int) + halves.rest.hit == blocks.maskable).all()
    assert (halves.hit.mean(), fixed.hit.mean()) == pytest.approx((0.5, 0.75), abs=0.03)


@pytest.mark.parametrize("noise", [None, "halves"])
@pytest.mark.parametrize("settings", NETWORKS, ids=str)
def test_self_correction_scores_every_position_on_masks_and_on_its_own_guesses(settings, noise):
    case, expected = Case("self_correcting", noise, **settings), 0
    for _, clean, views in case.segments():
        for number, (noisy, rates) in enumerate(views):
            first = reference.log_probs(case.model, clean, noisy, rates)
            guessed = [int(first[i].argmax()) if i in case.masks(noisy) else x for i, x in enumerate(noisy)]
            second = reference.log_probs(case.model, clean, guessed, rates)
            for i in range(1, len(clean)):
                if not (number and i in case.leading(clean)):
                    expected -= (first[i, clean[i]] + second[i, clean[i]]) / 2 / TOTAL
    case.assert_equals(expected)


@pytest.mark.parametrize(("step", "dt"), [(0, 1 / 8), (2, 1 / 8), (3, 1 / 4), (6, 1 / 2), (90, 1 / 2)])
@pytest.mark.parametrize("settings", NETWORKS, ids=str)
def test_sdtt_is_the_kl_to_what_two_steps_of_the_teacher_predict(monkeypatch, settings, step, dt):
    options = {"teacher_steps": 8, "student_steps": 1, "round_length": 3}
    case = Case("sdtt", algo_options=options, **settings)
    case.inputs, teacher = replace(case.inputs, step=step), copy.deepcopy(case.model).requires_grad_(False)
    for weight in teacher.parameters():
        weight += 0.1 * torch.randn_like(weight)
    # Each position of the batch has its two random numbers.
    uniform, width = torch.rand(2, len(case.batch.tokens)).double(), case.inputs.tokens.shape[1]
    index = case.inputs.all_target_index
    monkeypatch.setattr(torch, "rand", lambda *_, **__: uniform[:, index // width * LENGTH + index % LENGTH])

    expected, n_revealed = 0, 0
    for start, clean, [(noisy, rates)] in case.segments():
        first, stepped = reference.log_probs(teacher, clean, noisy, rates), list(noisy)
        for i in case.masks(noisy):
            stays_masked = max(rates[i] - dt, 0) / rates[i]
            if uniform[0, start + i] < 1 - stays_masked:
                stepped[i] = int(torch.searchsorted(first[i].exp().cumsum(0), uniform[1, start + i]))
                n_revealed += 1
        second = reference.log_probs(teacher, clean, stepped, (rates - dt).clip(0))
        student = reference.log_probs(case.model, clean, noisy, rates)
        for i in case.masks(noisy) + case.leading(clean):
            log_p, log_q = (first if stepped[i] != noisy[i] else second)[i, :-1], student[i, :-1]
            expected += (log_q.exp() * (log_q - log_p)).sum() / TOTAL
    assert 0 < n_revealed < sum(draw.hit.sum() for draw in case.draws)
    case.assert_equals(expected, teacher=teacher.network)
