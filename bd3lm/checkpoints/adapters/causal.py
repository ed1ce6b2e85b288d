"""Causal LMs in transformers' layout: the start of `model=pretrained`, and the tensors of most families."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bd3lm.checkpoints import hub
from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.tensors import read_weights
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models import self_conditioning
from bd3lm.models.config import ModelConfig
from bd3lm.models.weights import LazyTensors

NETWORK, MASK, HEAD = "backbone.lm.", "backbone.mask_embedding", "lm_head.weight"
_BUFFERS = (".attn.bias", ".masked_bias", "rotary_emb.inv_freq")  # Older files hold them.


def pretrained() -> Any:
    """Import the pretrained backbone only now, as transformers is slow to import."""
    return importlib.import_module("bd3lm.models.backbones.pretrained")


def table_of(config: ModelConfig) -> str:
    """Return the name of the embeddings."""
    is_gpt2 = (config.transformer or {})["model_type"] == "gpt2"
    return "transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight"


def converted(name: str, config: ModelConfig) -> Checkpoint:
    """Describe the folder or Hub id `name` as the starting checkpoint of the model `config`."""

    def weights() -> LazyTensors:
        folder = hub.folder_of(name, hub.WEIGHTS)
        is_safetensors = any(folder.glob("model*.safetensors*"))
        return to_ours(
            read_weights(folder) if is_safetensors else pretrained().older_weights(name), config, name
        )

    if (settings := config.transformer or {}).get("tie_word_embeddings"):  # transformers goes by the tensors.
        folder, table = hub.folder_of(name, hub.WEIGHTS), table_of(config)
        theirs = read_weights(folder) if any(folder.glob("model*.safetensors*")) else LazyTensors({})
        if HEAD in theirs and table in theirs and not theirs[HEAD].equal(theirs[table]):
            config = replace(config, transformer=settings | {"tie_word_embeddings": False})
    return Checkpoint(Path(name), config, Tokenizer.load(name), weights, fresh=(self_conditioning.PREFIX,))


def to_ours(theirs: Mapping[str, Tensor], config: ModelConfig, source: object) -> LazyTensors:
    """Rename the tensors.

    MASK's embedding is its row of the table, or the mean of all rows if it has none.
    """
    table, base = table_of(config), table_of(config).split(".")[0] + "."
    prefix = "" if any(name.startswith(base) for name in theirs) else base  # GPT-2's files leave it out.
    names = {prefix * (name != HEAD) + name: name for name in theirs if not name.endswith(_BUFFERS)}
    tied = (config.transformer or {}).get("tie_word_embeddings") and HEAD in names
    if tied and not theirs[names.setdefault(table, HEAD)].equal(theirs[names.pop(HEAD)]):
        raise UserError(
            f"{source} has a head that is not its embeddings. Set tie_word_embeddings=false there."
        )

    weights = LazyTensors.renamed(theirs, {NETWORK + new: old for new, old in names.items()})
    if table not in names:
        raise UserError(f"{source} lacks tensor {table}.")
    rows = theirs[names[table]]  # Now, while there is room for it.
    return weights | {
        MASK: rows[config.mask_id].clone() if config.mask_id < len(rows) else rows.float().mean(0)
    }


def from_ours(ours: Mapping[str, Tensor]) -> LazyTensors:
    """Return the tensors under transformers' names, without MASK's embedding and without a drafter."""
    own = (name for name in ours if name.startswith(NETWORK) and not name.endswith((".up", ".down")))
    return LazyTensors.renamed(
        ours, {name.removeprefix(NETWORK).replace(".base.", "."): name for name in own}
    )
