"""Converts a network's weights, in place, to forms that decode faster. It cannot be trained afterwards."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.errors import UserError
from bd3lm.models.backbones.dit import DiT
from bd3lm.models.fast.fused_block import FusedBlock, can_fuse
from bd3lm.models.fast.layers import DecodingLinear, FastGELU, FastLinear, aligned, wide_linear
from bd3lm.models.fast.llama import fuse_layers
from bd3lm.models.network import Network
from bd3lm.models.weights import has_hooks, replace_modules

_MAX_COPIED = 2**26  # A head with more numbers than this is not copied, to float32 or to another layout.


@torch.no_grad()
def optimize_for_decoding(network: Network) -> None:
    backbone: Any = network.backbone
    if network.decodes_only:
        return
    if has_hooks(network):
        raise UserError("optimize_for_decoding replaces modules, so call it before you add hooks.")
    network.decodes_only = True
    backbone.eval().freeze()
    # A user's backbone may read its layers' weights directly, so only ours are changed from outside.
    if type(backbone) is DiT:
        _fold_constants(backbone, network.config.length)
    elif backbone.pretrained:
        fuse_layers(backbone.lm)
    else:
        return
    head = backbone.head.projection
    replace_modules(backbone, lambda module: _for_head(module) if module is head else None)
    for part in [backbone] if backbone.pretrained else backbone.layers:  # A drafter has more than layers.
        replace_modules(part, lambda module: None if module is head else _for_layer(module))
    backbone.eval()  # The new modules too.


def arrange_weights(network: Network, rows: int, head_rows: int) -> None:
    """Lay converted weights out for passes of so many `rows`, of which the head gets `head_rows`."""
    head = network.head.projection
    for module in network.modules():
        if isinstance(module, DecodingLinear):
            module.arrange(head_rows if module is head else rows)


class _LinearWithGELU(DecodingLinear):
    """A GPU applies tanh-GELU inside the product."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda or self.bias is None or torch.is_autocast_enabled("cuda"):
            return F.gelu(super().forward(x), approximate="tanh")
        out = torch._addmm_activation(self.bias, x.flatten(0, -2), self.weight.T, use_gelu=True)
        return out.view(*x.shape[:-1], -1)


class _AlignedHead(nn.Module):
    """A head whose vocabulary is padded once for a GPU's fast products."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.size, self.weight = len(weight), aligned(weight.detach())
        self.bias = None if bias is None else aligned(bias.detach().float())

    def forward(self, x: Tensor) -> Tensor:
        return wide_linear(x, self.weight, self.bias)[:, : self.size]


def _for_head(layer: Any) -> nn.Module | None:
    if type(layer) is not FastLinear:
        return None
    if not layer.weight.is_cpu:
        return _AlignedHead(layer.weight, layer.bias)
    if layer.weight.dtype != torch.float32 and layer.weight.numel() > _MAX_COPIED:
        return None
    head = DecodingLinear(layer.weight.float(), None if layer.bias is None else layer.bias.float())
    head.is_packable = layer.weight.numel() <= _MAX_COPIED  # It may be the embedding too.
    return head


def _for_layer(module: Any) -> nn.Module | None:
    if type(module).__name__ == "FastConv1D":
        return DecodingLinear(module.weight.T, module.bias)
    if type(module) is nn.Sequential and list(map(type, module)) == [
        DecodingLinear,
        FastGELU,
        DecodingLinear,
    ]:
        up: Any = module[0]
        return nn.Sequential(_LinearWithGELU(up.weight, up.bias), module[2])
    return DecodingLinear(module.weight, module.bias) if type(module) is FastLinear else None


class _FoldedNorm:
    """An `AdaptiveNorm` whose modulation never changes."""

    def __init__(self, gain: Tensor, shift: Tensor) -> None:
        self.gain, self.shift = gain, shift

    def __call__(self, x: Tensor, *unused: Tensor) -> Tensor:
        return F.layer_norm(x, self.gain.shape, self.gain, self.shift)


def _replace(owner: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Put a plain function, which is quicker to call, in the place of a submodule."""
    delattr(owner, name)
    setattr(owner, name, function)


def _fold_constants(dit: Any, length: int) -> None:
    """Compute once what is the same in every pass: the rotary angles and, without time, the modulations."""
    weight = dit.vocab_embed.embedding
    cos, sin = dit.rotary_emb(torch.arange(length, device=weight.device))
    _replace(dit, "rotary_emb", lambda positions: (cos[positions], sin[positions]))
    if dit.time_conditioning:
        return

    def constant(value: Any) -> Callable[..., Any]:
        return lambda *_: value

    def fold(owner: nn.Module, name: str, shift: Tensor, scale: Tensor) -> None:
        _replace(owner, name, _FoldedNorm(getattr(owner, name).weight * (1 + scale), shift))

    condition, output = dit.sigma_map(weight.new_zeros(())), dit.output_layer
    _replace(dit, "sigma_map", constant(condition))
    for block in dit.blocks:
        shift1, scale1, _, shift2, scale2, _ = modulation = block.modulation(condition, weight.dtype)
        fold(block, "norm1", shift1, scale1)
        fold(block, "norm2", shift2, scale2)
        block.modulation = constant(modulation)
        del block.adaLN_modulation
        if can_fuse(block):
            block.__class__ = FusedBlock
    modulation = output.adaLN_modulation(condition)
    fold(output, "norm_final", *modulation.chunk(2))
    _replace(output, "adaLN_modulation", constant(modulation))
