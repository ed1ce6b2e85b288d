"""Models in transformers' layout: the start of `model=pretrained`, and the tensors of most families."""

import functools
import importlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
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
# Buffers that older files hold, an encoder's heads for other tasks, and Gemma 3's parts for images.
_UNUSED = re.compile(
    r"(\.attn\.bias|\.attention\.bias|\.masked_bias|rotary_emb\.inv_freq|embeddings\.position_ids)$"
    r"|(^|\.)(pooler|seq_relationship|vision_tower|multi_modal_projector)\."
)
# Names in files, which transformers changes as it loads them: BERT's, Gemma 3's, Mixtral's and Pythia's.
_RENAMED = {
    r"^embed_out\.": "lm_head.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^language_model\.": "",
    r"^model\.language_model\.(model\.)?": "model.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"(?<=\d)\.w1\.": ".gate_proj.",
    r"(?<=\d)\.w3\.": ".up_proj.",
    r"(?<=\d)\.w2\.": ".down_proj.",
}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def architectures() -> Any:
    """Import it only now, as transformers is slow to import."""
    return importlib.import_module("bd3lm.models.architectures")


class TensorNames(NamedTuple):
    """`table` is that of the embeddings. `tied` maps each further name of a weight to its first."""

    prefix: str
    table: str
    head: str
    tied: dict[str, str]


def names_of(config: ModelConfig) -> TensorNames:
    return _names(json.dumps(config.transformer))


@functools.cache
def _names(settings: str) -> TensorNames:
    from bd3lm.models.backbones.pretrained import build_lm

    lm = build_lm(architectures().parse(json.loads(settings)), on_meta=True)
    first = {weight: name for name, weight in lm.named_parameters()}
    tied = {name: first[x] for name, x in lm.named_parameters(remove_duplicate=False) if name != first[x]}
    head = next(name for name, module in lm.named_modules() if module is lm.get_output_embeddings())
    return TensorNames(
        f"{lm.base_model_prefix}.", first[lm.get_input_embeddings().weight], f"{head}.weight", tied
    )


def describe(name: str) -> dict[str, Any]:
    """Return the `ModelConfig` fields of the folder or Hub id `name`. An encoder keeps its own MASK."""
    from bd3lm.models.check_architecture import check_architecture

    facts: dict[str, Any] = architectures().facts_of(architectures().read_settings(name))
    if facts["transformer"]["model_type"] not in architectures().ENCODERS:
        check_architecture(facts["transformer"])
        return facts
    size, tokenizer = facts["mask_id"], Tokenizer.load(name)
    if tokenizer.backend.id_to_token(tokenizer.mask_id) is None or tokenizer.mask_id >= size:
        raise UserError(
            f"{name} has no MASK among its embeddings. Set mask_token in its tokenizer_config.json."
        )
    # It has never seen a text that is followed by a whole row of masks, and would fill in its gaps badly.
    return facts | {"vocab_size": size, "mask_id": tokenizer.mask_id, "grid": "prompt"}


def converted(name: str, config: ModelConfig) -> Checkpoint:
    """Describe the folder or Hub id `name` as the starting checkpoint of the model `config`."""
    settings = config.transformer or {}

    def weights() -> LazyTensors:
        from bd3lm.models.backbones.pretrained import older_weights

        theirs = _safetensors(name) or older_weights(name, settings["model_type"])
        return to_ours(theirs, config, name)

    if settings.get("tie_word_embeddings"):  # transformers goes by the tensors.
        theirs, names = _safetensors(name), names_of(config)
        if (
            names.head in theirs
            and names.table in theirs
            and not theirs[names.head].equal(theirs[names.table])
        ):
            config = replace(config, transformer=settings | {"tie_word_embeddings": False})
    tokenizer = Tokenizer.load(name).without_spare_tokens(settings["vocab_size"])
    return Checkpoint(Path(name), config, tokenizer, weights, fresh=(self_conditioning.PREFIX,))


def _safetensors(name: str) -> Mapping[str, Tensor]:
    folder = hub.folder_of(name, hub.WEIGHTS)
    return read_weights(folder) if any(folder.glob("model*.safetensors*")) else {}


def to_ours(theirs: Mapping[str, Tensor], config: ModelConfig, source: object) -> LazyTensors:
    """Rename the tensors, and stack those of the experts.

    MASK's embedding is its row of the table, or the mean of all rows if it has none.
    """
    own = names_of(config)
    names = {_usual_name(name): name for name in theirs if not _UNUSED.search(name)}
    if not any(name.startswith(own.prefix) for name in names):  # GPT-2's files leave it out.
        names = {name if name == own.head else own.prefix + name: old for name, old in names.items()}
    for further, first in own.tied.items():
        if further in names and not theirs[names.setdefault(first, names[further])].equal(
            theirs[names.pop(further)]
        ):
            raise UserError(
                f"{source} has a {further} that is not its {first}. Set tie_word_embeddings=false there."
            )
    if own.table not in names:
        raise UserError(f"{source} lacks tensor {own.table}.")
    weights = LazyTensors.renamed(theirs, {NETWORK + new: old for new, old in names.items()})
    rows = theirs[names[own.table]]  # Now, while there is room for it.
    mask = rows[config.mask_id].clone() if config.mask_id < len(rows) else rows.float().mean(0)
    return _with_stacked_experts(weights, source) | {MASK: mask}


def _usual_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _with_stacked_experts(weights: LazyTensors, source: object) -> LazyTensors:
    """Files have three matrices for each expert. In memory a layer has two stacks of them."""
    counts: dict[str, int] = defaultdict(int)
    for match in filter(None, map(_EXPERT.fullmatch, weights)):
        counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)

    def stack(owner: str, *parts: str) -> Tensor:
        names = [f"{owner}.{number}.{part}_proj.weight" for number in range(counts[owner]) for part in parts]
        if absent := [name for name in names if name not in weights]:
            raise UserError(f"{source} lacks tensor {absent[0].removeprefix(NETWORK)}.")
        return torch.cat([weights[name] for name in names]).unflatten(0, (counts[owner], -1))

    readers = {name: read for name, read in weights.readers.items() if not _EXPERT.fullmatch(name)}
    for owner in counts:
        readers[f"{owner}.gate_up_proj"] = functools.partial(stack, owner, "gate", "up")
        readers[f"{owner}.down_proj"] = functools.partial(stack, owner, "down")
    return LazyTensors(readers)


def from_ours(ours: Mapping[str, Tensor]) -> LazyTensors:
    """Return the tensors under transformers' names, without MASK's embedding and without a drafter."""
    own = (name for name in ours if name.startswith(NETWORK) and not name.endswith((".up", ".down")))
    return LazyTensors.renamed(
        ours, {name.removeprefix(NETWORK).replace(".base.", "."): name for name in own}
    )
