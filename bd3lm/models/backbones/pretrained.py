"""A causal or masked LM from transformers as a backbone. Its layers are its own; its attention is ours."""

import contextlib
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bd3lm.errors import UserError, first_line
from bd3lm.models import architectures, experts
from bd3lm.models.architectures import ENCODERS, parse
from bd3lm.models.attention_mask import AttentionPlan, SlidingPlan, Window
from bd3lm.models.backbones.base import Backbone
from bd3lm.models.config import Drafter, ModelConfig
from bd3lm.models.drafters.lora import Adapted, gated
from bd3lm.models.flops import PassSize
from bd3lm.models.head import Head
from bd3lm.models.kv_cache import Cache
from bd3lm.models.mixins import mix_in
from bd3lm.models.self_conditioning import SelfConditioning
from bd3lm.models.weights import named_weights, replace_modules
from bd3lm.registry import register


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    *,
    bd3lm_plan: AttentionPlan,
    bd3lm_cache: Cache | None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    if softcap:
        raise UserError("it caps its attention scores")
    if bd3lm_cache is not None:
        k, v = bd3lm_cache.extend(module.layer_idx, k, v)
    plan = bd3lm_plan.sliding if sliding_window and isinstance(bd3lm_plan, SlidingPlan) else bd3lm_plan
    return plan.attend(q, k, v, scaling), None


transformers.AttentionInterface.register("bd3lm", _attend)


def _options(attention: str) -> dict[str, Any]:
    """A configuration may name kernels on the Hub, whose code transformers would fetch and run."""
    return {"attn_implementation": attention, "experts_implementation": "eager", "dtype": torch.float32}


def build_lm(settings: Any, on_meta: bool = False, attention: str = "bd3lm") -> Any:
    with torch.device("meta") if on_meta else contextlib.nullcontext():
        lm = architectures.model_class(settings.model_type)._from_config(settings, **_options(attention))
    if on_meta:  # No file holds such buffers as the rotary frequencies, so they are computed off that device.
        for module in lm.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
            if any(True for _ in module.buffers(recurse=False)):
                lm._init_weights(module)
    return lm


class _Gating:
    """Mixed into a layer, so that the gate is set again when activation checkpointing repeats it."""

    def forward(self, *args: Any, bd3lm_noisy: Tensor | None, **kwargs: Any) -> Any:
        with gated(bd3lm_noisy):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


@register("pretrained")
class PretrainedBackbone(Backbone):
    """A new one has random weights. `checkpoints.adapters` reads a model's own."""

    pretrained = True

    def __init__(self, config: ModelConfig, options: Any, on_meta: bool = False) -> None:
        super().__init__(config, options)
        settings = parse(config.transformer or {})
        self.lm: Any = build_lm(settings, on_meta)
        slow_gelu = transformers.activations.NewGELUActivation  # The same function, written out in Python.
        replace_modules(self.lm, lambda module: nn.GELU("tanh") if isinstance(module, slow_gelu) else None)
        dropouts = [module for module in self.lm.modules() if isinstance(module, nn.Dropout)]
        if config.dropout and not dropouts:
            raise UserError(f"A {settings.model_type} has no dropout: set model.dropout=0.")
        for module in dropouts:
            module.p = config.dropout
        self.mask_id, self._first_position = config.mask_id, architectures.first_position(settings)
        self._encoder = ENCODERS.get(settings.model_type)
        self._cap = getattr(settings, "final_logit_softcapping", None)
        self._key_heads = list(map(architectures.key_heads, architectures.layer_settings(settings)))
        self.kv_heads, self.head_dim = max(self._key_heads, key=lambda heads: heads[1])
        size = architectures.window_size(settings)
        if size and size < (self.context(config) if config.base_is_frozen else config.length):
            self.window = Window(size)
        self._adopt_experts(config)
        # Apart from the table, so that a tied head has no MASK column and LoRA can train it alone.
        self.mask_embedding = nn.Parameter(self.embedding_table.detach().mean(0))
        if config.self_conditioning:
            self.self_conditioning = SelfConditioning(config.hidden_size)
        self._layers_need_stream = config.takes_mask_rate
        if config.drafter is not None:
            self._add_drafter(config.drafter)

    def _adopt_experts(self, config: ModelConfig) -> None:
        for layer in self._own_layers:
            experts.adopt_experts(layer)
        self.has_router_loss = bool(experts.routers_of(self.lm)) and not config.base_is_frozen
        own = getattr(self.lm.config, "router_aux_loss_coef", None) or 0.0
        self.router_loss_weight = own if config.router_loss_weight is None else config.router_loss_weight

    @classmethod
    def empty(cls, config: ModelConfig) -> Self:
        return cls(config, None, on_meta=True)

    def _add_drafter(self, drafter: Drafter) -> None:
        in_routers = experts.router_parts(self.lm)

        def adapt(module: nn.Module) -> nn.Module | None:
            if module in in_routers:
                return None
            if isinstance(module, Conv1D):
                return Adapted(module, module.nx, module.nf, drafter)
            if isinstance(module, nn.Linear):
                return Adapted(module, module.in_features, module.out_features, drafter)
            return None

        self.lm.requires_grad_(False)
        for layer in self.layers:
            replace_modules(layer, adapt)
            mix_in(layer, _Gating)

    @classmethod
    def context(cls, config: ModelConfig) -> int:
        return architectures.context_length(parse(config.transformer or {}))

    @classmethod
    def is_masked_lm(cls, config: ModelConfig) -> bool:
        return (config.transformer or {})["model_type"] in ENCODERS

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        settings = parse(config.transformer or {})
        if config.time_conditioning:
            raise UserError("model=pretrained has no time input: set algo.time_conditioning=false.")
        if config.length > (longest := architectures.context_length(settings)):
            raise UserError(
                f"model.length={config.length} is past the {longest} tokens that this model sees."
            )
        if config.dropout and config.drafter:
            raise UserError("A drafter learns from the model as it is: set model.dropout=0.")
        if settings.model_type in ENCODERS and (config.shifted or config.clean_causal):
            raise UserError(
                f"A {settings.model_type} predicts its masks, and not the next token. Convert it with "
                "algo=mdlm or algo=bd3lm, and without model.shifted=true or a drafter."
            )

    @property
    def head(self) -> Head:
        transform = self._encoder.transform(self.lm) if self._encoder else ()
        return Head(self.lm.get_output_embeddings(), self.mask_id, transform=transform, cap=self._cap)

    @property
    def _own_layers(self) -> list[nn.Module]:
        return list(next(m for m in self.lm.base_model.modules() if isinstance(m, nn.ModuleList)))

    @property
    def layers(self) -> list[nn.Module]:
        return self._own_layers

    def cache_shapes(self) -> list[tuple[int, int]]:
        return self._key_heads

    def _stacks(self) -> list[Tensor]:
        return [weight for weight in self.lm.parameters() if weight.ndim == 3]

    def layer_matrices(self) -> set[Tensor]:
        return super().layer_matrices() | set(self._stacks())

    def waits_for_device(self, dtype: torch.dtype) -> bool:
        return not all(experts.has_grouped_kernel(stack, dtype) for stack in self._stacks())

    def flops(self, size: PassSize) -> int:
        """A token meets only its chosen experts, and a layer that slides only the keys in its window."""
        settings, head = self.lm.config, self.head
        chosen = getattr(settings, "num_experts_per_tok", None) or getattr(settings, "top_k_experts", 0)
        total = 0
        for weight in (x for layer in self.layers for x in layer.parameters() if x.ndim > 1):
            flops = size.products(weight, size.tokens)
            total += flops if weight.ndim == 2 else flops * chosen // len(weight)
        types = getattr(settings, "layer_types", None) or ["sliding_attention"] * len(self.layers)
        for (_, head_dim), kind in zip(self._key_heads, types, strict=True):
            total += size.attention(self.query_heads * head_dim, 1, slides=kind == "sliding_attention")
        parts = [part for part in (*head.transform, head.projection) if isinstance(part, nn.Module)]
        return total + sum(size.products(part, size.outputs) for part in parts)

    @property
    def embedding_table(self) -> Tensor:
        return self.lm.get_input_embeddings().weight

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        plan: AttentionPlan,
        mask_rate: Tensor | None = None,
        cache: Cache | None = None,
        rows: Tensor | None = None,
        *,
        previous: Tensor | None = None,
        is_real: Tensor | None = None,
        **for_layers: Any,
    ) -> Any:
        if self.window is not None and not isinstance(plan, SlidingPlan):
            raise UserError("This model has a sliding window, so its plan must come from `network.plan`.")
        if self._layers_need_stream:
            for_layers["bd3lm_noisy"] = None if mask_rate is None else mask_rate[..., None] > 0
        choices: list[tuple[Tensor, Tensor]] = []
        if is_real is not None:
            for_layers["bd3lm_choices"] = choices
        embedded = self._embed(tokens, previous, for_layers.get("bd3lm_noisy"))
        hidden = self.lm.base_model(
            inputs_embeds=embedded,
            position_ids=positions + self._first_position if self._first_position else positions,
            # A 4D mask is passed on untouched, so transformers builds none. `_attend` ignores it.
            attention_mask=embedded.new_zeros(1, 1, 1, 1),
            use_cache=False,
            bd3lm_plan=plan,
            bd3lm_cache=cache,
            **for_layers,
        ).last_hidden_state
        if is_real is None:
            return self.select(hidden, plan, rows)
        loss, shares = experts.balance(choices, is_real)
        aux = {"router_loss": self.router_loss_weight * loss, experts.EXPERT_LOAD: shares}
        return self.select(hidden, plan, rows), aux

    def _embed(self, tokens: Tensor, previous: Tensor | None, is_noisy: Tensor | None) -> Tensor:
        masked, table = tokens == self.mask_id, self.lm.get_input_embeddings()
        mask: Tensor = self.mask_embedding
        if hasattr(table, "embed_scale"):  # Gemma's table scales its rows.
            mask = mask * table.embed_scale
        embedded = torch.where(masked[..., None], mask, table(tokens.masked_fill(masked, 0)))
        return embedded if previous is None else self.self_conditioning(embedded, previous)


def older_weights(name_or_path: str, kind: str) -> dict[str, Tensor]:
    """Read the weights of a model that has no safetensors files, all at once."""
    transformers.utils.logging.disable_progress_bar()
    try:
        # By default it would fetch kernels from the Hub on a GPU, and run their code.
        lm, report = architectures.model_class(kind).from_pretrained(
            name_or_path, use_kernels=False, weights_only=True, output_loading_info=True, **_options("bd3lm")
        )
    except Exception as error:
        raise UserError(f"Cannot load model.name_or_path={name_or_path}: {first_line(error)}") from error
    weights = {
        name: x.detach() for name, x in named_weights(lm).items() if name not in report["missing_keys"]
    }
    return weights | dict.fromkeys(report["unexpected_keys"], torch.empty(0))
