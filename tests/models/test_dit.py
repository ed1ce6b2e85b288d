import pytest
import safetensors.torch
import torch

import bd3lm
from bd3lm.models import dit, head
from bd3lm.models.linear import FrozenLinear, Linear, linear
from bd3lm.models.visibility import CLEAN, NOISY, Layout
from tests import twin
from tests.helpers import FIXTURES, PUBLISHED, make_model


@torch.no_grad()
def raw_logits(model, clean, noisy):
    rows, length = clean.shape
    batch = bd3lm.PackedBatch.from_boundaries(
        clean.flatten(), torch.arange(rows + 1) * length, row_length=length
    )
    plan = model.processor("scoring", "blocks").plan(Layout.of(batch, 4, (CLEAN, NOISY)), length)
    hidden = model.backbone(torch.cat([clean, noisy], 1), torch.arange(length).repeat(rows, 2), plan)
    return model.backbone.head.projection(hidden).view(rows, length, -1)


def test_the_published_folder_gives_the_authors_logits():
    expected, model = (
        safetensors.torch.load_file(FIXTURES / "expected.safetensors"),
        bd3lm.load(PUBLISHED, "cpu"),
    )
    torch.testing.assert_close(
        raw_logits(model, expected["clean"], expected["noisy"]), expected["logits"], atol=1e-4, rtol=0
    )
    # The twin, which other tests trust, must agree with the authors too.
    slow = twin.log_probs(model, expected["clean"][0].tolist(), expected["noisy"][0].tolist())
    torch.testing.assert_close(
        slow[:, :-1].float(), expected["logits"][0, :, :-1].log_softmax(1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("block", range(3))
def test_labels_do_not_leak_through_the_mask(block):
    model, clean, noisy = make_model(), torch.randint(8, (1, 16)), torch.full((1, 16), 10)
    changed = clean.clone()
    changed[0, 4 * block : 4 * block + 4] += 1
    moved = (raw_logits(model, clean, noisy) - raw_logits(model, changed, noisy)).abs().view(4, -1).amax(1)
    assert not moved[: block + 1].any() and moved[block + 1] > 1e-2


def test_rotary_positions_keep_their_precision_in_bf16():
    positions, x = (torch.tensor([0, 1, 257, 4099, 99_999, 100_000]), torch.randn(6, 2, 64).bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        turned = dit.rotate(x[None], *dit.rotary_tables(positions[None], 64))[0]
    torch.testing.assert_close(turned.double(), twin.rotate(x.double(), positions), atol=1e-5, rtol=2**-8)


def test_the_fused_head_equals_cross_entropy_over_chunks(monkeypatch):
    monkeypatch.setattr(head, "_chunk_rows", lambda weight: 7)
    layer, hidden = Linear(64, 300), torch.randn(20, 64, requires_grad=True)
    targets, weights = torch.randint(6, 300, (20,)), torch.rand(20)
    logits = (hidden @ layer.weight.T + layer.bias).index_fill(1, torch.tensor(5), -torch.inf)
    costs = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    fused = head.Head(layer, mask_id=5)
    results = [
        (loss, *torch.autograd.grad(3 * loss, [hidden, *layer.parameters()]))
        for loss in (fused.loss(hidden, targets, weights), costs @ weights)
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(fused.log_probs(hidden, targets)[0], -costs)


@pytest.mark.parametrize("shape", [(256, 128), (128, 256)])
def test_the_onednn_products_equal_torchs(shape):
    x = torch.randn(2, 10, shape[1], requires_grad=True)
    weight, bias = torch.randn(shape, requires_grad=True), torch.randn(shape[0], requires_grad=True)
    outputs = [f(x[:, 3:], weight, bias) for f in (linear, torch.nn.functional.linear)]
    results = [(out, *torch.autograd.grad(out.sin().sum(), (x, weight, bias))) for out in outputs]
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)
    packed = FrozenLinear(weight, bias, gelu=True)(x[:, 3:].detach())
    torch.testing.assert_close(
        packed, torch.nn.functional.gelu(outputs[1], approximate="tanh"), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", [None, "gpt2"])
@torch.no_grad()
def test_logits_of_a_bf16_model_are_not_rounded_to_bf16(family):
    backbone = make_model(family=family).place(torch.device("cpu"), torch.bfloat16).backbone
    layer, hidden = backbone.head.projection, 50 * torch.randn(3, 32).bfloat16()
    exact = hidden.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias.double())
    for candidate in (backbone, backbone.frozen()):
        with torch.autocast("cpu", torch.bfloat16):
            logits = candidate.head.logits(hidden)
        torch.testing.assert_close(logits[:, :10].double(), exact[:, :10], atol=1e-3, rtol=0)
