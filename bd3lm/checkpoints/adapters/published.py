"""The checkpoints of the BD3-LM, MDLM and Duo authors: Hub folders and Lightning files."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bd3lm.checkpoints.adapters import duo
from bd3lm.checkpoints.checkpoint import Checkpoint, exported_settings, parse_config
from bd3lm.checkpoints.history import History
from bd3lm.checkpoints.safe_unpickle import Placeholder
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.objectives.bd3lm import OBJECTIVES
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig

log = logging.getLogger(__name__)

_BUFFERS = ("rotary_emb.inv_freq", "sampling_eps_min", "sampling_eps_max")
_GPT2 = "openai-community/gpt2"


def _without_buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace("_orig_mod.", ""): t for name, t in tensors.items() if not name.endswith(_BUFFERS)}


def _config(source: Path, algo: str, block_size: int, **sizes: Any) -> ModelConfig:
    """MASK is the last id. `with_tokenizer` moves it where the tokenizer has one of its own."""
    block_size = OBJECTIVES[algo].resolve_block_size(block_size, sizes["length"])
    fixed = {"mask_id": sizes["vocab_size"] - 1, "packing": "wrap", "noise": "loglinear"}
    return parse_config({"algo": algo, "block_size": block_size, **fixed, **sizes}, source)


def with_tokenizer(saved: Checkpoint, tokenizer: Tokenizer) -> tuple[Checkpoint, Tokenizer]:
    """Fill in the settings that their formats leave to the tokenizer."""
    config = saved.config
    if config.process == "uniform":
        tokenizer = duo.with_all_tokens(tokenizer, config.mask_id)
    if tokenizer.vocab_size != config.vocab_size:  # Building the model refuses it.
        return saved, tokenizer
    specials = config.row_specials if saved.names_data else tokenizer.bos_id != tokenizer.eos_id
    # Their separator is the first id of the encoded EOS text, which is BOS where the tokenizer adds one.
    if config.packing == "wrap" and tokenizer.adds_bos:
        tokenizer = tokenizer.with_bos_as_eos()
    return replace(saved, config=replace(config, mask_id=tokenizer.mask_id, row_specials=specials)), tokenizer


def describe_folder(
    folder: Path, record: Mapping[str, Any], read: Callable[[], Mapping[str, Tensor]]
) -> Checkpoint:
    kind = str(record.get("model_type")).lower()
    if record.get("causal") or not record.get("adaln", True):
        raise UserError(
            f"{folder} has causal=true or adaln=false; only the published diffusion network loads."
        )
    two_streams = kind == "bd3lm" and record.get("cross_attn", True)
    try:
        config = _config(
            folder,
            "bd3lm" if two_streams else "mdlm",
            record["block_size"] if two_streams else 1,
            length=record["model_length"],
            row_specials=kind == "mdlm",
            hidden_size=record["hidden_dim"],
            dropout=record.get("dropout", 0.1),
            time_conditioning=record.get("time_conditioning", False),
            **{key: record[key] for key in ("vocab_size", "cond_dim", "n_blocks", "n_heads")},
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / 'config.json'} lacks or garbles the setting {error}.") from error
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "vocab.txt"))
    tokenizer = Tokenizer.load(str(folder)) if has_tokenizer else _GPT2
    if "bd3lm" in record:  # We exported it.
        own, tokenizer = exported_settings(record, folder, Tokenizer.load(str(folder)))
        config = parse_config(asdict(config) | own | {"mask_id": record["mask_token_id"]}, folder)
        return Checkpoint(folder, config, tokenizer, lambda: _without_buffers(read()))
    saved = Checkpoint(
        folder, config, tokenizer, lambda: _without_buffers(read()), published=True, names_data=kind == "mdlm"
    )
    if kind != "duo":
        return saved
    if duo.TABLE not in (weights := read()):
        raise UserError(f"{folder} lacks tensor {duo.TABLE}.")
    return duo.from_mdlm(saved, len(weights[duo.TABLE]))


def describe_ckpt(path: Path, content: Any, ema: bool = True) -> Checkpoint:
    """Describe the authors' Lightning file. They evaluate its EMA."""
    try:
        settings = content["hyper_parameters"]["config"]
        weights = _without_buffers(content["state_dict"])
        if ema and content.get("ema"):
            shadow = content["ema"]["shadow_params"]
            if len(shadow) != len(weights):
                raise UserError(f"{path} has {len(shadow)} EMA tensors for {len(weights)} weights.")
            weights = dict(zip(weights, shadow, strict=True))
        if not all(isinstance(tensor, Tensor) for tensor in weights.values()):
            raise TypeError("a weight is not a tensor")

        def setting(key: str, default: object = None) -> Any:
            value = _look_up(settings, key.split("."), path)
            if value is None and default is None:
                raise KeyError(key)
            return default if value is None else value

        # The MDLM repository has no `algo` group, and names the method by its parameterization.
        method = setting("algo.name", "") or setting("parameterization")
        algo = "mdlm" if method in ("subs", *duo.METHODS) else method
        if algo not in ("bd3lm", "mdlm"):
            raise UserError(f"{path} was trained as {method}; only the authors' bd3lm, mdlm and duo load.")
        if not (wraps := setting("data.wrap", True)):
            log.warning("%s was trained on one padded document a row. Here padding is not seen.", path)
        vocab_size, hidden_size = weights["backbone.vocab_embed.embedding"].shape
        config = _config(
            path,
            algo,
            setting("block_size") if algo == "bd3lm" else 1,
            length=setting("model.length"),
            n_heads=setting("model.n_heads"),
            dropout=setting("model.dropout", 0.1),
            time_conditioning=setting("algo.time_conditioning", setting("time_conditioning", False)),
            packing="wrap" if wraps else "documents",
            separator=setting("data.insert_train_eos", True),
            row_specials=setting("data.insert_train_special", True),
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            cond_dim=len(weights["backbone.sigma_map.mlp.0.weight"]),
            n_blocks=sum(name.endswith("attn_qkv.weight") for name in weights),
        )
        names_data = method == "subs" or any(
            setting(f"data.{key}", "") != "" for key in ("train", "insert_train_special")
        )
        tokenizer = str(setting("data.tokenizer_name_or_path"))
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise UserError(
            f"{path} is neither our checkpoint nor one of the BD3-LM or MDLM authors': {error!r}."
        ) from error
    history = History(step if isinstance(step := content.get("global_step"), int) else None)
    saved = Checkpoint(
        path, config, tokenizer, lambda: weights, published=True, names_data=names_data, history=history
    )
    return duo.from_mdlm(saved, vocab_size) if method in duo.METHODS else saved


def _look_up(root: Any, key: list[str], path: Path, depth: int = 0) -> Any:
    """Return a value of a pickled OmegaConf tree.

    Plain references are followed; resolvers are never called.
    """

    def unwrap(node: Any) -> Any:
        state = node.state if isinstance(node, Placeholder) else None
        return state.get("_content", state.get("_val")) if isinstance(state, dict) else node

    value = unwrap(root)
    for part in key:
        value = unwrap(value.get(part)) if isinstance(value, dict) else None
    if not (isinstance(value, str) and "${" in value):
        return value
    reference = re.fullmatch(r"\$\{(\.*)(\w[\w.]*)\}", value)
    if reference is None or depth > 20:
        raise UserError(
            f"{path}: {'.'.join(key)} is computed by {value[:80]}, and we run nothing from a checkpoint."
        )
    parent = key[: -len(reference[1])] if reference[1] else []
    return _look_up(root, parent + reference[2].split("."), path, depth + 1)
