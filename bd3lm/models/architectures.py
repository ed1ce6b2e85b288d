"""Which of transformers' models can be a backbone, and the facts that their configurations state."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
import transformers

from bd3lm.errors import UserError, first_line

_KEYS_WITHOUT_DEFAULT = (
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "head_dim",
    "per_layer_config",
    "quantization_config",
)
_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Encoder:
    """A masked LM.

    Attributes:
        transform: returns the part of its prediction head that comes before the projection.
        positions_follow_padding: its first position is the padding token's id plus 1.
    """

    transform: Callable[[Any], tuple[Any, ...]]
    positions_follow_padding: bool = False


ENCODERS = {
    "modernbert": Encoder(lambda lm: (lm.head,)),
    "bert": Encoder(lambda lm: (lm.cls.predictions.transform,)),
    "roberta": Encoder(lambda lm: (lm.lm_head.dense, F.gelu, lm.lm_head.layer_norm), True),
}


def read_settings(name_or_path: str) -> dict[str, Any]:
    """Return the `config.json` of a folder or Hub id. Of a Gemma 3 with images, take the text's part."""
    try:
        raw, _ = transformers.PreTrainedConfig.get_config_dict(name_or_path)
    except Exception as error:  # transformers and the Hub client have no common base class.
        raise UserError(f"Cannot load model.name_or_path={name_or_path}: {first_line(error)}") from error
    if raw.get("model_type") != "gemma3":
        return raw
    outer = {key: raw[key] for key in ("eos_token_id", "quantization_config") if key in raw}
    # That class does not cap its logits, whatever the text's part says.
    return (
        (raw.get("text_config") or {})
        | outer
        | {"model_type": "gemma3_text", "final_logit_softcapping": None}
    )


def facts_of(raw: dict[str, Any], known_keys_only: bool = False) -> dict[str, Any]:
    """Return the `ModelConfig` fields that the model decides, with its longest `length`.

    MASK is a new last id.
    """
    if known_keys_only:
        usual = parse({"model_type": raw["model_type"]})
        known = {*usual.to_dict(), *usual.attribute_map, *_KEYS_WITHOUT_DEFAULT} - {"architectures"}
        raw = {key: value for key, value in raw.items() if key in known}
    settings = parse(raw)
    return {
        "backbone": "pretrained",
        "transformer": json.loads(settings.to_json_string(use_diff=False)),
        "shifted": settings.model_type not in ENCODERS,
        "length": context_length(settings),
        "vocab_size": settings.vocab_size + 1,
        "mask_id": settings.vocab_size,
        "hidden_size": settings.hidden_size,
        "n_blocks": settings.num_hidden_layers,
        "n_heads": settings.num_attention_heads,
    }


def model_class(kind: Any) -> Any:
    """Return transformers' masked or causal LM for a `model_type`, or None if it has none."""
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        return None
    is_encoder = kind in ENCODERS
    table = (
        transformers.MODEL_FOR_MASKED_LM_MAPPING if is_encoder else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return table.get(transformers.CONFIG_MAPPING[kind], None)


def parse(raw: dict[str, Any]) -> Any:
    """Return transformers' configuration. What cannot be a backbone is refused before it is built."""
    kind = raw.get("model_type")
    if (lm := model_class(kind)) is None:
        raise UserError(
            f"model=pretrained takes a causal LM of transformers {transformers.__version__}, ModernBERT, "
            f"BERT or RoBERTa, and not {kind}. A diffusion model loads with checkpoint=."
        )
    if not lm._supports_attention_backend or lm.config_class.sub_configs:
        raise UserError(
            f"model=pretrained needs a text model whose attention can be replaced, not transformers' {kind}."
        )
    if raw.get("quantization_config") or raw.get("add_cross_attention"):
        raise UserError(f"model=pretrained needs a plain {kind}: not quantized, and without cross-attention.")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(
            copy.deepcopy({key: value for key, value in raw.items() if key not in ("auto_map", "bd3lm")})
        )
    except Exception as error:  # Its checks have no common base class.
        raise UserError(f"This {kind}'s configuration is damaged: {' '.join(str(error).split())}") from error
    if odd := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UserError(f"This {kind} has layers of the type {min(odd)}, which model=pretrained cannot run.")
    if any(rope.get("rope_type") == "dynamic" for rope in _ropes(config)):
        raise UserError(f"This {kind} has dynamic rotary positions, which change with the length of a batch.")
    if kind in ENCODERS and (
        raw.get("is_decoder") or raw.get("position_embedding_type", "absolute") != "absolute"
    ):
        raise UserError(f"model=pretrained needs a plain {kind}: no decoder, and no relative positions.")
    return config


def _ropes(settings: Any) -> list[dict[str, Any]]:
    """Return the rotary settings of each type of layer."""
    rope = getattr(settings, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def first_position(settings: Any) -> int:
    encoder = ENCODERS.get(settings.model_type)
    return settings.pad_token_id + 1 if encoder and encoder.positions_follow_padding else 0


def context_length(settings: Any) -> int:
    """Return the longest row. Past its first limit, LongRoPE would rotate the earlier tokens anew."""
    long_ropes = [rope for rope in _ropes(settings) if rope.get("rope_type") == "longrope"]
    limits = [settings.max_position_embeddings, *(x["original_max_position_embeddings"] for x in long_ropes)]
    return int(min(limits)) - first_position(settings)


def window_size(settings: Any) -> int | None:
    """Return the size of its `Window`, if any layer slides. Mistral has no types, and slides in all."""
    size = getattr(settings, "sliding_window", None)
    if not size or "sliding_attention" not in (getattr(settings, "layer_types", None) or _LAYER_TYPES):
        return None
    return int(size) + (settings.model_type in ENCODERS)  # An encoder's counts the tokens on one side.


def layer_settings(settings: Any) -> list[Any]:
    """Return the configuration of each layer. In Gemma 4 their heads differ."""
    count = settings.num_hidden_layers
    if not getattr(settings, "is_heterogeneous", False):
        return [settings] * count
    return [settings.per_layer_config[index] for index in range(count)]


def key_heads(layer: Any) -> tuple[int, int]:
    """Return the number and the size of a layer's key heads."""
    heads = layer.num_attention_heads
    size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return getattr(layer, "num_key_value_heads", None) or heads, size
