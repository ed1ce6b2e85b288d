"""Decides whether a causal LM can be converted, by running it in miniature here and in transformers.

So there is no list of families. One that mixes tokens outside attention, or treats its logits or its experts
in a way that we do not know, gives other numbers here and is refused.
"""

import functools
import json
from typing import Any

import torch

from bd3lm.data.batch import PackedBatch
from bd3lm.errors import UserError, first_line
from bd3lm.models import architectures
from bd3lm.models.attention_mask import CLEAN, AttentionLayout
from bd3lm.models.backbones.pretrained import PretrainedBackbone, build_lm
from bd3lm.models.config import ModelConfig
from bd3lm.models.network import Inputs, Network
from bd3lm.models.weights import WeightLoader, named_weights

_LENGTH, _VOCABULARY, _MOST_PARAMETERS = 12, 32, 10**8
_SMALL = {"vocab_size": _VOCABULARY, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4}


def check_architecture(transformer: dict[str, Any]) -> None:
    if problem := _problem(json.dumps(transformer)):
        raise UserError(f"model=pretrained cannot run this {transformer['model_type']}: {problem}.")


@functools.cache
def _problem(settings: str) -> str | None:
    with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        try:
            distance = _distance(_miniature(json.loads(settings)))
        except UserError as error:
            return str(error).removesuffix(".")
        except Exception as error:  # Any failure of another project's code means the same.
            return (
                f"a small copy of it fails under our attention ({type(error).__name__}: {first_line(error)})"
            )
    return None if distance < 1e-3 else "a small copy of it gives other logits here than in transformers"


def _miniature(raw: dict[str, Any]) -> dict[str, Any]:
    """Shrink the widths and the window. The layers, the size of a head and all options stay as they are."""
    settings = architectures.parse(raw)
    head_dim = architectures.key_heads(architectures.layer_settings(settings)[0])[1]
    sizes = _SMALL | {"hidden_size": 2 * head_dim}
    sizes = {settings.attribute_map.get(key, key): size for key, size in sizes.items()}
    sizes |= {key: 8 for key in raw if key.endswith("intermediate_size") or key == "n_inner"}
    small = raw | {key: size for key, size in sizes.items() if raw.get(key)}
    return small | {key: 0 for key, value in raw.items() if key.endswith("_token_id") and value is not None}


def _distance(raw: dict[str, Any]) -> float:
    """Return how far our log-probabilities lie from transformers', for the second document of a row."""
    config = ModelConfig(**architectures.facts_of(raw), algo="ar", block_size=1)
    backbone = PretrainedBackbone.empty(config).eval()
    if sum(weight.numel() for weight in backbone.parameters()) > _MOST_PARAMETERS:
        raise UserError("it has sizes that we cannot shrink, to check it in miniature")
    theirs = build_lm(architectures.parse(raw), on_meta=True, attention="eager").eval()
    weights = {name: _random_like(weight) for name, weight in named_weights(theirs).items()}
    for module in (theirs, backbone.lm):
        WeightLoader(module, weights, "its miniature").load_weights(module)
    backbone.mask_embedding = torch.nn.Parameter(torch.zeros(config.hidden_size))

    tokens = torch.randint(_VOCABULARY, (2, min(_LENGTH, config.length)))
    row = PackedBatch.from_boundaries(tokens.flatten(), torch.arange(3) * tokens.shape[1])
    network, layout = Network(config, backbone), AttentionLayout.from_batch(row, 1, [CLEAN])
    inputs = Inputs(tokens=row.tokens[None], positions=row.position_ids[None])
    hidden = network(inputs, plan=network.sdpa_plan(layout)).hidden[0].chunk(2)[1]
    expected = theirs(tokens[1:], use_cache=False).logits[0].log_softmax(-1)
    return float((network.head.logits(hidden).log_softmax(-1) - expected).abs().max())


def _random_like(weight: torch.Tensor) -> torch.Tensor:
    """Every weight matters at these scales, and rounding errors do not grow from layer to layer."""
    noise = torch.rand(weight.shape) * 2 - 1
    return noise * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5 + 0.3 * noise
