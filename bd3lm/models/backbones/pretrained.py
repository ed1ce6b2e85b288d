"""A causal LM from transformers as a backbone. Its layers are its own; its attention is ours."""

import contextlib
import copy
import functools
import json
from typing import Any, Self, cast

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bd3lm.errors import UserError, first_line
from bd3lm.models.attention_mask import AttentionPlan
from bd3lm.models.backbones.base import Backbone
from bd3lm.models.config import ARCHITECTURES, Drafter, ModelConfig
from bd3lm.models.drafters.lora import Adapted, gated
from bd3lm.models.head import Head
from bd3lm.models.kv_cache import Cache
from bd3lm.models.self_conditioning import SelfConditioning
from bd3lm.models.weights import replace_modules
from bd3lm.registry import register

_ALSO_READ = "rope_theta", "rope_scaling", "head_dim", "quantization_config"
_LOADING = {"attn_implementation": "bd3lm", "dtype": torch.float32, "trust_remote_code": False}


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
    **unused: Any,
) -> tuple[Tensor, None]:
    if bd3lm_cache is not None:
        k, v = bd3lm_cache.extend(module.layer_idx, k, v)
    return bd3lm_plan.attend(q, k, v, scaling), None


transformers.AttentionInterface.register("bd3lm", _attend)


def describe(name_or_path: str) -> dict[str, Any]:
    try:
        raw, _ = transformers.PreTrainedConfig.get_config_dict(name_or_path)
    except Exception as error:  # transformers and the Hub client have no common base class.
        raise UserError(f"Cannot load model.name_or_path={name_or_path}: {first_line(error)}") from error
    return facts_of(raw)


def facts_of(raw: dict[str, Any], known_keys_only: bool = False) -> dict[str, Any]:
    """Return the `ModelConfig` fields that a causal LM decides, with its longest `length`.

    MASK is a new last id.
    """
    if known_keys_only:
        known = {*parse({"model_type": raw["model_type"]}).to_dict(), *_ALSO_READ} - {"architectures"}
        raw = {key: value for key, value in raw.items() if key in known}
    settings = parse(raw)
    return {
        "backbone": "pretrained",
        "transformer": json.loads(settings.to_json_string(use_diff=False)),
        "shifted": True,
        "length": _context_length(settings),
        "vocab_size": settings.vocab_size + 1,
        "mask_id": settings.vocab_size,
        "hidden_size": settings.hidden_size,
        "n_blocks": settings.num_hidden_layers,
        "n_heads": settings.num_attention_heads,
    }


def class_name(kind: str) -> str:
    return str(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]].__name__)


def parse(raw: dict[str, Any]) -> Any:
    kind = raw.get("model_type")
    if kind not in ARCHITECTURES:
        raise UserError(
            f"model=pretrained supports the architectures {', '.join(ARCHITECTURES)}, not {kind}. "
            "A diffusion model loads with checkpoint=."
        )
    if raw.get("quantization_config") or raw.get("add_cross_attention"):
        raise UserError(f"model=pretrained needs a plain {kind}: not quantized, and without cross-attention.")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(
            copy.deepcopy({key: value for key, value in raw.items() if key not in ("auto_map", "bd3lm")})
        )
    except Exception as error:  # Its checks have no common base class.
        raise UserError(f"This {kind}'s configuration is damaged: {' '.join(str(error).split())}") from error
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if rope in ("dynamic", "longrope"):
        raise UserError(f"This {kind} has {rope} rotary positions, which change with the length of a batch.")
    return config


def _context_length(settings: Any) -> int:
    """Return the longest row that the model attends to in full."""
    longest, window = int(settings.max_position_embeddings), getattr(settings, "sliding_window", None)
    # Mistral has no types of layers, and slides in all of them.
    slides = "sliding_attention" in (getattr(settings, "layer_types", None) or ["sliding_attention"])
    return min(longest, window) if window and slides else longest


class _Gating:
    """Mixed into a layer, so that the gate is set again when activation checkpointing repeats it."""

    def forward(self, *args: Any, bd3lm_noisy: Tensor | None, **kwargs: Any) -> Any:
        with gated(bd3lm_noisy):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


@functools.cache
def _gating(kind: Any) -> Any:
    return type(kind.__name__, (_Gating, kind), {})


@register("pretrained")
class PretrainedBackbone(Backbone):
    """A new one has random weights. `checkpoints.adapters` reads a model's own."""

    pretrained = True

    def __init__(self, config: ModelConfig, options: Any, on_meta: bool = False) -> None:
        super().__init__(config, options)
        settings = parse(config.transformer or {})
        with torch.device("meta") if on_meta else contextlib.nullcontext():
            self.lm: Any = transformers.AutoModelForCausalLM.from_config(settings, **_LOADING)
        # No file holds the rotary frequencies, so they are computed again, off the meta device.
        if on_meta and (rotary := getattr(self.lm.base_model, "rotary_emb", None)):
            self.lm.base_model.rotary_emb = type(rotary)(settings)
        slow_gelu = transformers.activations.NewGELUActivation  # The same function, written out in Python.
        replace_modules(self.lm, lambda module: nn.GELU("tanh") if isinstance(module, slow_gelu) else None)
        for module in self.lm.modules():
            if isinstance(module, nn.Dropout):
                module.p = config.dropout
        self.mask_id = config.mask_id
        self.kv_heads = getattr(settings, "num_key_value_heads", config.n_heads)
        self.head_dim = getattr(settings, "head_dim", None) or self.head_dim
        # Apart from the table, so that a tied head has no MASK column and LoRA can train it alone.
        self.mask_embedding = nn.Parameter(self.lm.get_input_embeddings().weight.detach().mean(0))
        if config.self_conditioning:
            self.self_conditioning = SelfConditioning(config.hidden_size)
        self.drafts = config.drafter is not None
        if config.drafter is not None:
            self._add_drafter(config.drafter)

    @classmethod
    def empty(cls, config: ModelConfig) -> Self:
        return cls(config, None, on_meta=True)

    def _add_drafter(self, drafter: Drafter) -> None:
        def adapt(module: nn.Module) -> nn.Module | None:
            if isinstance(module, Conv1D):
                return Adapted(module, module.nx, module.nf, drafter)
            if isinstance(module, nn.Linear):
                return Adapted(module, module.in_features, module.out_features, drafter)
            return None

        self.lm.requires_grad_(False)
        for layer in self.layers:
            replace_modules(layer, adapt)
            layer.__class__ = _gating(cast(Any, type(layer)))

    @classmethod
    def context(cls, config: ModelConfig) -> int:
        return _context_length(parse(config.transformer or {}))

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        settings = parse(config.transformer or {})
        if config.time_conditioning:
            raise UserError("model=pretrained has no time input: set algo.time_conditioning=false.")
        if config.length > (longest := _context_length(settings)):
            raise UserError(
                f"model.length={config.length} is past the {longest} tokens that this model sees."
            )
        if config.dropout and config.drafter:
            raise UserError("A drafter learns from the model as it is: set model.dropout=0.")
        if config.dropout and settings.model_type != "gpt2":
            raise UserError(f"A {settings.model_type} has no dropout: set model.dropout=0.")

    @property
    def head(self) -> Head:
        return Head(self.lm.get_output_embeddings(), self.mask_id)

    @property
    def layers(self) -> list[nn.Module]:
        return list(next(m for m in self.lm.base_model.children() if isinstance(m, nn.ModuleList)))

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
        **for_layers: Any,
    ) -> Tensor:
        masked = tokens == self.mask_id
        embedded = self.lm.get_input_embeddings()(tokens.masked_fill(masked, 0))
        embedded = torch.where(masked[..., None], self.mask_embedding, embedded)
        if previous is not None:
            embedded = self.self_conditioning(embedded, previous)
        gate = {"bd3lm_noisy": None if mask_rate is None else mask_rate[..., None] > 0} if self.drafts else {}
        hidden = self.lm.base_model(
            inputs_embeds=embedded,
            position_ids=positions,
            # A 4D mask is passed on untouched, so transformers builds none. `_attend` ignores it.
            attention_mask=embedded.new_zeros(1, 1, 1, 1),
            use_cache=False,
            bd3lm_plan=plan,
            bd3lm_cache=cache,
            **gate,
            **for_layers,
        ).last_hidden_state
        return self.select(hidden, plan, rows)


def older_weights(name_or_path: str) -> dict[str, Tensor]:
    """Read the weights of a model that has no safetensors files, all at once."""
    transformers.utils.logging.disable_progress_bar()
    try:
        # By default it would fetch kernels from the Hub on a GPU, and run their code.
        lm, report = transformers.AutoModelForCausalLM.from_pretrained(
            name_or_path, use_kernels=False, weights_only=True, output_loading_info=True, **_LOADING
        )
    except Exception as error:
        raise UserError(f"Cannot load model.name_or_path={name_or_path}: {first_line(error)}") from error
    weights = {name: x.detach() for name, x in lm.named_parameters() if name not in report["missing_keys"]}
    return weights | dict.fromkeys(report["unexpected_keys"], torch.empty(0))
