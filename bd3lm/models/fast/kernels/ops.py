"""The Triton kernels as custom operators, which `torch.compile` calls as they are."""

import torch
from torch import Tensor


@torch.library.custom_op("bd3lm::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, n_cached: Tensor, scale: float) -> Tensor:
    from bd3lm.models.fast.kernels import attention

    return attention.attend(q, k, v, mask, n_cached, scale)


@attend.register_fake
def _(q: Tensor, *unused: object) -> Tensor:
    return q.new_empty(q.transpose(1, 2).shape)


@torch.library.custom_op("bd3lm::project_qkv", mutates_args=("keys", "values"))
def project_qkv(
    x: Tensor,
    gain: Tensor,
    shift: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    columns: Tensor,
) -> Tensor:
    from bd3lm.models.fast.kernels import dit

    return dit.project_qkv(x, gain, shift, weight, cos, sin, keys, values, columns)


@torch.library.custom_op("bd3lm::finish_block", mutates_args=())
def finish_block(x: Tensor, attended: Tensor, weights: list[Tensor]) -> Tensor:
    from bd3lm.models.fast.kernels import dit

    return dit.finish_block(x, attended, *weights)


for _op in (project_qkv, finish_block):
    _op.register_fake(lambda x, *unused: x.new_empty(x.shape))


@torch.library.custom_op("bd3lm::draw", mutates_args=())
def draw(logits: Tensor, largest: Tensor, uniform: Tensor, table: Tensor, has_nucleus: bool) -> Tensor:
    from bd3lm.models.fast.kernels import nucleus

    return nucleus.draw(logits, largest, uniform, table, has_nucleus)


@draw.register_fake
def _(logits: Tensor, *unused: object) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.long)
