import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from bd3lm import BD3LMSampler
from bd3lm.data.batch import PackedBatch, Role, Segment
from bd3lm.diffusion.objectives.dflash import DFlashObjective, target_states
from bd3lm.evaluation.acceptance import expected_rounds
from bd3lm.samplers.filters import TokenFilter
from tests.helpers import fixture_drafter, small_drafter


def segment(prompt, answer):
    return Segment(
        np.array([*prompt, *answer]), np.repeat([Role.GIVEN, Role.TEXT], [len(prompt), len(answer)])
    )


def slow_block(model, target, ids):
    """The drafter's states for the block after `ids`, in float64, one text and one block at a time."""
    shape, size = model.backbone.settings, model.config.draft_block
    w = {name: x.double() for name, x in model.backbone.drafter.named_parameters()}

    def norm(x, name):
        return w[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + shape.rms_norm_eps).sqrt()

    def turned(x, positions):
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * shape.rope_parameters["rope_theta"] ** (
            -torch.arange(half) / half
        )
        z = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([z.real, z.imag], -1)

    with torch.no_grad():
        states = target(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
        x = target.get_input_embeddings()(torch.tensor([ids[-1]] + [shape.mask_token_id] * (size - 1)))
    context = norm(
        torch.cat([states[n + 1][0] for n in shape.target_layers], -1) @ w["fc.weight"].T, "hidden_norm"
    )
    positions = torch.arange(len(ids) - 1 + size).double()
    for layer in (f"layers.{n}" for n in range(shape.n_layers)):
        y, at = norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        sources = {"q": y, "k": torch.cat([context, y]), "v": torch.cat([context, y])}
        q, k, v = (
            (rows @ w[f"{at}.{name}_proj.weight"].T).unflatten(1, (-1, shape.head_dim))
            for name, rows in sources.items()
        )
        q, k = turned(norm(q, f"{at}.q_norm"), positions[-size:]), turned(norm(k, f"{at}.k_norm"), positions)
        k, v = (each.repeat_interleave(shape.n_heads // shape.kv_heads, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) / shape.head_dim**0.5
        x = x + torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1) @ w[f"{at}.o_proj.weight"].T
        z = norm(x, f"{layer}.post_attention_layernorm")
        gate, up, down = (w[f"{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        x = x + (F.silu(z @ gate.T) * (z @ up.T)) @ down.T
    return norm(x, "norm")[0 if shape.from_anchor else 1 :], w


def slow_loss(model, objective, segments):
    target = transformers.AutoModelForCausalLM.from_pretrained(model.config.target.name).double()
    head, listed = target.get_output_embeddings().weight.detach(), model.backbone.drafter.vocabulary
    listed, total = list(range(len(head))) if listed is None else listed.tolist(), 0
    for tokens, roles, _ in segments:
        ids = tokens.tolist()
        theirs = target(torch.tensor([ids])).logits[0, :, listed].detach().softmax(-1)
        for anchor in np.flatnonzero(roles == Role.TEXT)[:-1]:
            states, w = slow_block(model, target, ids[: anchor + 1])
            weights = np.exp(-np.arange(len(states)) / objective.gamma)
            for j, (state, label) in enumerate(zip(states, ids[anchor + 1 :], strict=False)):
                logits, p = head @ state, theirs[anchor + j]
                if has_bigram := "markov_head.markov_w1.weight" in w:
                    previous = w["markov_head.markov_w1.weight"][ids[anchor + j]]
                    logits = logits + w["markov_head.markov_w2.weight"] @ previous
                q = logits[listed].softmax(0)
                cost = (
                    objective.kl_weight * (p * (p / q).log()).sum()
                    + objective.l1_weight * (p - q).abs().sum()
                )
                cost = cost - (objective.ce_weight * q[listed.index(label)].log() if label in listed else 0)
                if has_bigram:
                    logit = w["confidence_head.proj.weight"][0] @ torch.cat([state, previous])
                    sure, overlap = (
                        (logit + w["confidence_head.proj.bias"][0]).sigmoid(),
                        p.minimum(q).sum().detach(),
                    )
                    cost = cost - overlap * sure.log() - (1 - overlap) * (1 - sure).log()
                total = total + weights[j] / weights.sum() * cost
    return total / sum((each.roles == Role.TEXT).sum() for each in segments)


def packed_rows():
    rng = np.random.default_rng(0)
    sizes = [[(3, 9), (2, 14)], [(1, 2), (5, 1), (4, 19)]]
    rows = [[segment(*(rng.integers(9, size=n) for n in pair)) for pair in row] for row in sizes]
    return PackedBatch.from_rows(rows, 32, 9), [each for row in rows for each in row]


@pytest.mark.parametrize(
    "shape", [{}, {"markov_rank": 4, "block_size": 5}, {"vocab_size": 6, "family": "gpt2"}], ids=str
)
def test_the_loss_and_its_gradient_equal_a_slow_reference(tmp_path, shape):
    model, (packed, segments) = small_drafter(tmp_path, n_letters=9, **shape), packed_rows()
    if "vocab_size" in shape:
        model.backbone.drafter.vocabulary.copy_(torch.tensor([0, 2, 3, 5, 7, 8]))
    objective = DFlashObjective(config=model.config, ce_weight=0.2, kl_weight=0.3, l1_weight=0.7, gamma=2.0)
    batch = objective.prepare_batch(packed, None, np.random.default_rng(0).spawn(2), 45)
    trained = [x for x in model.parameters() if x.requires_grad]
    assert len(trained) == len(list(model.backbone.drafter.parameters()))
    ours, expected = objective.forward(model.network, batch)["loss"], slow_loss(model, objective, segments)
    assert float(ours.detach()) == pytest.approx(float(expected.detach()), rel=1e-5)
    gradients = (torch.autograd.grad(loss, trained) for loss in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@torch.no_grad()
def test_a_few_anchors_estimate_the_loss_of_all(tmp_path):
    model, (packed, _) = small_drafter(tmp_path, n_letters=9), packed_rows()

    def loss(anchors, seed):
        objective = DFlashObjective(config=model.config, anchors=anchors)
        batch = objective.prepare_batch(packed, None, np.random.default_rng(seed).spawn(2), 45)
        assert batch.anchors.shape == (2, anchors)
        return float(objective.forward(model.network, batch)["loss"])

    estimates = [loss(5, seed) for seed in range(40)]
    assert 0 < abs(np.mean(estimates) - loss(32, 0)) < 3 * np.std(estimates) / 40**0.5


def predicted(model, prompts, samples, token_filter, length):
    network, counts = model.network, []
    for prompt, sample in zip(prompts, samples, strict=True):
        row = PackedBatch.from_rows([[segment(prompt, sample.token_ids)]], length, 1)
        counts += list(expected_rounds(network, row, token_filter, lambda x: target_states(network, x.text)))
    return np.array(counts)


@pytest.mark.parametrize("name", ["qwen3", "dspark"])
def test_validation_counts_the_rounds_that_greedy_decoding_takes(name):
    model, cases = fixture_drafter(name)
    prompts = [case["context_ids"] for case in cases]
    samples = BD3LMSampler(max_new_tokens=140).generate(model, prompts=prompts)
    counts = predicted(model, prompts, samples, TokenFilter(temperature=0), 192)
    assert counts.tolist() == [[len(sample.accepted), sum(sample.accepted)] for sample in samples]


def test_validation_expects_the_rounds_that_sampling_takes(tmp_path):
    model = small_drafter(tmp_path, markov_rank=4)
    settings = {"temperature": 1.5, "top_k": 3}
    sampler = BD3LMSampler(max_new_tokens=25, var_length=False, batch_size=100, **settings)
    samples = sampler.generate(model, prompts=[[0, 1]], num_samples=100, seed=0)
    counts = predicted(model, [[0, 1]] * 100, samples, TokenFilter(**settings), 32)
    errors = counts - [[len(sample.accepted), sum(sample.accepted)] for sample in samples]
    assert (abs(errors.mean(0)) < 3 * errors.std(0) / 10).all() and (
        errors.std(0) < 0.3 * counts.mean(0)
    ).all()
