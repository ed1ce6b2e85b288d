"""Drafters in z-lab's layout for DFlash, and in DeepSpec's for DSpark."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from bd3lm.checkpoints import hub, targets
from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.checkpoint import Checkpoint, exported_settings
from bd3lm.checkpoints.tensors import read_weights
from bd3lm.errors import UserError
from bd3lm.models.weights import LazyTensors

DFLASH, DSPARK = "DFlashDraftModel", "Qwen3DSparkModel"
MASK_VECTOR = "mask_embedding.pt"
# With any other value, the drafter would compute something that ours does not.
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "markov_head_type": "vanilla",
    "use_sliding_window": False,
    "causal": False,
    "is_causal": False,
}


def is_drafter(record: Mapping[str, Any]) -> bool:
    return record.get("architectures") in ([DFLASH], [DSPARK])


def _shape(record: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the `model.drafter.*` keys."""
    for key, value in _SUPPORTED.items():
        if record.get(key) not in (None, value):
            raise UserError(f"{name} has {key}={record[key]}, and only drafters with {value} are supported.")
    if set(record.get("layer_types") or ()) - {"full_attention"}:
        raise UserError(f"{name} has sliding-window layers, which are not supported.")
    is_dspark, rank = record["architectures"] == [DSPARK], record.get("markov_rank") or 0
    has_confidence = bool(record.get("enable_confidence_head"))
    if has_confidence and rank and not record.get("confidence_head_with_markov"):
        raise UserError(f"{name} has confidence_head_with_markov=false, which is not supported.")
    layers = lm.architectures().parse({**record, "model_type": "qwen3"})  # It knows the defaults.
    return {
        "n_layers": record["num_hidden_layers"],
        "target_layers": record["target_layer_ids"],
        "mask_token_id": record["mask_token_id"],
        "markov_rank": rank,
        "from_anchor": record.get("sample_from_anchor", is_dspark),
        "confidence_head": has_confidence,
        "intermediate_size": layers.intermediate_size,
        "n_heads": layers.num_attention_heads,
        "kv_heads": layers.num_key_value_heads,
        "head_dim": layers.head_dim,
        "rms_norm_eps": layers.rms_norm_eps,
        "rope_parameters": layers.rope_parameters,
    }


def describe(folder: Path, record: Mapping[str, Any], name: str, target_name: str | None) -> Checkpoint:
    """Describe the drafter's own weights. `targets.with_target` adds the target's."""
    own = record.get("bd3lm") or {}
    if not (target_name := target_name or own.get("target")):
        raise UserError(f"{name} is a drafter, and does not say for which model. {targets.HOW_TO_NAME}")
    target = targets.find_target(target_name)
    try:
        record = {**record, **(record.get("dflash_config") or {})}
        expected = {"hidden_size": record["hidden_size"], "mask_id": record["vocab_size"]}
        shape, block_size = _shape(record, name), int(record["block_size"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / 'config.json'} lacks or garbles the setting {error}.") from error
    crc = own.get("target_checksum")
    targets.check_fit(target, name, crc, **expected, n_blocks=record.get("num_target_layers"))
    settings, tokenizer = exported_settings(record, folder, target.resolve_tokenizer())
    kept = {key: settings[key] for key in ("length", "chat", "parse_special") if key in settings}
    config = targets.drafter_config(target, shape, block_size, foreign=True, **kept)

    def weights() -> Mapping[str, Tensor]:
        path = hub.folder_of(name, [*hub.WEIGHTS, MASK_VECTOR])
        if (path / MASK_VECTOR).exists():
            raise UserError(f"{name} has a mask vector of its own, {MASK_VECTOR}, which is not supported.")
        theirs, base = read_weights(path), target.read_weights()
        table = lm.NETWORK + lm.names_of(config).table
        head = lm.NETWORK + lm.HEAD
        copies = {"embed_tokens.weight": table, lm.HEAD: head if head in base else table}
        for copy in copies.keys() & theirs.keys():
            if not theirs[copy].bfloat16().equal(base[copies[copy]].bfloat16()):
                raise UserError(f"{name} was trained for another target: its {copy} is not {target_name}'s.")
        return LazyTensors.renamed(
            theirs, {targets.DRAFTER + key: key for key in theirs if key not in copies}
        )

    return Checkpoint(folder, config, tokenizer, weights)
