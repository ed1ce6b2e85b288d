"""Duo: MDLM's network and files, with uniform noise and a time input. It has no MASK."""

import json
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.compatibility import with_all_options

METHODS = "duo", "duo_base", "distillation"  # The names of `algo` in their Lightning files.
TABLE = "backbone.vocab_embed.embedding"
_BY_TOKEN = TABLE, "backbone.output_layer.linear.weight", "backbone.output_layer.linear.bias"


def from_mdlm(saved: Checkpoint, size: int) -> Checkpoint:
    """Describe a checkpoint of `size` tokens that was read as an MDLM's. Our MASK is a new last id."""
    config = replace(
        saved.config, vocab_size=size + 1, mask_id=size, time_conditioning=True, row_specials=True
    )
    config = replace(config, process="uniform", noise="duo", sampler={"p_nucleus": 1.0, "num_steps": 1000})

    def weights() -> Mapping[str, Tensor]:
        theirs = saved.read_weights()
        grown = {name: theirs[name] for name in _BY_TOKEN if name in theirs}
        return {**theirs, **{name: torch.cat([x, torch.zeros_like(x[:1])]) for name, x in grown.items()}}

    return replace(saved, config=with_all_options(config), read_weights=weights, names_data=True)


def with_all_tokens(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """Their code adds a padding token to GPT-2's tokenizer, and takes BERT's MASK for a real token."""
    backend = type(tokenizer.backend).from_str(tokenizer.files["tokenizer.json"])
    settings = tokenizer.settings | {"mask_token": None}
    if backend.get_vocab_size() == size - 1 and tokenizer.pad_id is None:
        backend.add_special_tokens(["[PAD]"])
        settings["pad_token"] = "[PAD]"
    changed = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return Tokenizer(tokenizer.files | changed)
