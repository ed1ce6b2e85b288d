"""Checks a user's backbone for the faults that would give wrong numbers without an error."""

import torch
from torch import Tensor

from bd3lm.data.batch import PackedBatch
from bd3lm.errors import UserError
from bd3lm.models.attention_mask import CLEAN, AttentionLayout
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.models.kv_cache import Cache
from bd3lm.models.network import Inputs, Network


class _Recorder:
    def __init__(self) -> None:
        self.indices: list[int] = []

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.indices.append(layer)
        return k, v


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def check_backbone(config: ModelConfig) -> None:
    kind, name = BACKBONES[config.backbone], f"model.backbone={config.backbone}"
    if kind.__module__ in [f"bd3lm.models.backbones.{ours}" for ours in ("dit", "pretrained", "drafter")]:
        return
    backbone, again = kind.build(config).eval(), dict(kind.build(config).named_buffers())
    for key, buffer in backbone.named_buffers():
        if key not in backbone.state_dict() and not buffer.equal(again[key]):
            raise UserError(
                f"{name} draws its buffer {key} at random, and does not save it. Make it persistent."
            )
    for parameter in backbone.parameters():  # Weights that start at zero would hide a leak.
        parameter.add_(torch.randn_like(parameter), alpha=0.02)

    def run(tokens: Tensor, bounds: list[int], cache: Cache | None = None) -> Tensor:
        batch = PackedBatch.from_boundaries(tokens, torch.tensor(bounds))
        network = Network(config, backbone)
        plan = network.sdpa_plan(AttentionLayout.from_batch(batch, 1, [CLEAN]))
        inputs = Inputs(
            tokens=tokens[None], positions=batch.position_ids[None], mask_rate=torch.zeros(1, len(tokens))
        )
        return network(inputs, plan=plan, cache=cache).hidden[0]

    tokens, recorder = torch.randint(config.vocab_size, (4,)), _Recorder()
    packed, alone = run(tokens, [0, 2, 4])[2], run(tokens[2:3], [0, 1], recorder)[0]
    if sorted(recorder.indices) != list(range(len(backbone.layers))):
        raise UserError(
            f"{name} calls cache.extend with the indices {recorder.indices}. It must use each index below "
            f"len(layers) = {len(backbone.layers)} once: list a layer that runs twice two times in `layers`."
        )
    if not torch.allclose(packed, alone, atol=1e-3 * float(alone.abs().max())):
        raise UserError(
            f"{name} lets a token see other documents, later tokens or its index in the row, so its "
            "likelihoods would be wrong. Tokens must meet in plan.attend only, at the given positions."
        )
