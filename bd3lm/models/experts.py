"""A mixture of experts inside a transformers model: the experts' products, and what their routers report."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bd3lm.models.fast.layers import linear
from bd3lm.models.mixins import mix_in

STACKS = "gate_up_proj", "down_proj"
EXPERT_LOAD = "expert_load"
_ALIGNMENT = 8  # The grouped product takes rows of a multiple of 16 bytes.


class Experts(nn.Module):
    """Gated MLPs whose matrices are stacked, (experts, outputs, inputs), under transformers' names.

    transformers' own module ignores autocast, and peft's adapters for it would copy each stack in each pass.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter

    def __init__(self, theirs: nn.Module) -> None:
        super().__init__()
        for name in STACKS:
            self.register_parameter(name, theirs.get_parameter(name))
        self.activation = theirs.get_submodule("act_fn")
        self.lora_A, self.lora_B, self.lora_scale = nn.ParameterDict(), nn.ParameterDict(), 0.0

    def add_adapters(self, rank: int, alpha: float) -> None:
        """Give each matrix of each expert a low-rank adapter of its own, which starts as peft's do."""
        self.lora_scale = alpha / rank
        for name in STACKS:
            count, outputs, inputs = self.get_parameter(name).shape
            self.lora_A[name] = torch.empty(count, rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)
            self.lora_B[name] = torch.zeros(count, outputs, rank)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`x` is (tokens, width). Each token's `chosen` experts and their `weights` are (tokens, k)."""
        expert, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(self.down_proj), device=x.device)
        ends = torch.searchsorted(expert, numbers, right=True, out_int32=True)
        rows = x.index_select(0, order // chosen.shape[1])  # The tokens of each expert lie together.
        gate, up = self._project(rows, "gate_up_proj", ends).chunk(2, -1)
        out = self._project(self.activation(gate) * up, "down_proj", ends)
        out = torch.empty_like(out).index_copy(0, order, out).unflatten(0, chosen.shape)
        return (out * weights[..., None]).sum(1).to(x.dtype)

    def _project(self, rows: Tensor, name: str, ends: Tensor) -> Tensor:
        out = grouped_linear(rows, getattr(self, name), ends)
        if not self.lora_scale:
            return out
        down, up = self.lora_A[name], self.lora_B[name]
        spare = -down.shape[1] % _ALIGNMENT
        down, up = F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))
        return out + self.lora_scale * grouped_linear(grouped_linear(rows, down, ends), up, ends)


def has_grouped_kernel(stack: Tensor, dtype: torch.dtype) -> bool:
    """Return whether one kernel serves all experts. Otherwise the host reads how many tokens each has."""
    is_aligned = stack.shape[1] % _ALIGNMENT == stack.shape[2] % _ALIGNMENT == 0
    is_able = not stack.is_cuda or torch.cuda.get_device_capability(stack.device)[0] in (9, 10)
    return dtype == torch.bfloat16 and is_aligned and is_able


def grouped_linear(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Apply matrix i of the `stack` to the `rows` from `ends[i - 1]` to `ends[i]`."""
    kind = rows.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else stack.dtype
    if has_grouped_kernel(stack, dtype):
        return F.grouped_mm(rows.to(dtype), stack.to(dtype).mT, offs=ends)
    return _one_by_one(rows.to(dtype), stack.to(dtype), ends)


def _one_by_one(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    parts = zip(rows.tensor_split(ends[:-1].tolist()), stack.unbind(), strict=True)
    return torch.cat([linear(part, matrix) for part, matrix in parts if len(part)])


class _Router:
    """Mixed into a router. Autocast would round its scores, and so change its choice of experts."""

    choices: list[tuple[Tensor, Tensor]] | None = None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        router: nn.Module = self  # type: ignore[assignment]
        with torch.autocast(x.device.type, enabled=False):
            scores, weights, chosen = super().forward(x.to(next(router.parameters()).dtype))  # type: ignore[misc]
        if self.choices is not None:
            self.choices.append((self._probabilities(scores.float()), chosen))
        return scores, weights, chosen

    def _probabilities(self, scores: Tensor) -> Tensor:
        if hasattr(self, "per_expert_scale"):  # Gemma's router has applied its softmax.
            return scores
        if hasattr(self, "e_score_correction_bias"):  # DeepSeek's kind scores each expert by itself.
            return F.normalize(scores.sigmoid(), p=1, dim=-1)
        return scores.softmax(-1)


class _RoutedLayer:
    """Mixed into a layer that has experts. Called with a list as `bd3lm_choices`, it adds its router's.

    They leave `forward` as a result, which compilation, activation checkpointing and FSDP all follow.
    """

    router_name: str

    def __call__(self, *args: object, bd3lm_choices: list[object] | None = None, **kwargs: object) -> Tensor:
        if bd3lm_choices is None:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        hidden, choice = super().__call__(*args, bd3lm_reports=True, **kwargs)  # type: ignore[misc]
        bd3lm_choices.append(choice)
        return hidden

    def forward(self, *args: object, bd3lm_reports: bool = False, **kwargs: object) -> object:
        if not bd3lm_reports:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        router = self.get_submodule(self.router_name)  # type: ignore[attr-defined]
        router.choices = choices = []  # type: ignore[var-annotated]
        try:
            return super().forward(*args, **kwargs), choices[0]  # type: ignore[misc]
        finally:
            router.choices = None


def adopt_experts(layer: nn.Module) -> None:
    """If a layer of transformers has experts, replace them with ours, and make their router report."""
    for path, block in list(layer.named_modules()):
        if isinstance(theirs := getattr(block, "experts", None), nn.Module):
            block.experts = Experts(theirs)
            router = "router" if hasattr(block, "router") else "gate"
            mix_in(block.get_submodule(router), _Router)
            mix_in(layer, _RoutedLayer)
            vars(layer)["router_name"] = f"{path}.{router}".removeprefix(".")


def routers_of(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if isinstance(module, _Router)]


def router_parts(root: nn.Module) -> set[nn.Module]:
    """Return the routers and the modules inside them. These get no adapters, and are not rounded."""
    return {module for router in routers_of(root) for module in router.modules()}


def balance(choices: list[tuple[Tensor, Tensor]], is_real: Tensor) -> tuple[Tensor, Tensor]:
    """Return the load-balancing loss over the real tokens, and the share of them that each expert gets.

    `choices` has each layer's probabilities, (tokens, experts), and chosen experts, (tokens, k). The loss is
    experts * sum of share * mean probability (Fedus et al., 2022), which is k where the load is even. As in
    transformers, both factors are first averaged over the layers. The shares are (layers, experts).
    """
    probs, chosen = (torch.stack(parts) for parts in zip(*choices, strict=True))
    weight = is_real.flatten().float()[:, None] / is_real.sum().clamp(min=1)
    shares = torch.zeros_like(probs[:, 0]).scatter_add_(
        1, chosen.flatten(1), weight.expand_as(chosen).flatten(1)
    )
    return probs.shape[-1] * (shares.mean(0) * (probs * weight).sum(1).mean(0)).sum(), shares
