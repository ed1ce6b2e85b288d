"""A drafter's target: the causal LM whose weights join the drafter's own when that is loaded."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.tensors import checksum
from bd3lm.data.tokenizer_files import looks_like_hub_id
from bd3lm.diffusion.compatibility import with_all_options
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig, Target
from bd3lm.models.weights import LazyTensors

DRAFTER = "backbone.drafter."
HOW_TO_NAME = "Name it with model.name_or_path=, or in Python with target=."
_FACTS = {"hidden_size": "a width of {}", "n_blocks": "{} layers", "mask_id": "{} tokens"}
_checksums: dict[object, str] = {}  # A job finds its target several times, and a checksum reads all of it.


def find_target(name: str) -> Checkpoint:
    """Describe a transformers model as an AR model, with itself as its `config.target`."""
    path = Path(name).expanduser()
    if not (path.is_dir() or looks_like_hub_id(name)):
        raise UserError(f"The drafter's target {name} is neither a folder nor a Hub id. {HOW_TO_NAME}")
    name = str(path.resolve()) if path.is_dir() else name
    found = lm.converted(name, ModelConfig(**lm.describe(name), algo="ar", block_size=1))
    config, weights = found.config, found.read_weights()
    files = sorted(path.glob("*.safetensors")) + sorted(path.glob("*.bin"))
    stamp = name, *((file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in files)
    if stamp not in _checksums:  # In bfloat16, so that a copy which was saved in that type still matches.
        own = LazyTensors.renamed(weights, {key: key for key in weights if key != lm.MASK})
        _checksums[stamp] = checksum(LazyTensors.mapped(own, Tensor.bfloat16))
    config = replace(config, target=Target(name, _checksums[stamp], config.length))
    return replace(found, config=config, read_weights=lambda: weights)


def check_fit(target: Checkpoint, drafter: object, crc: str | None, **expected: Any) -> None:
    """Refuse a target that is not the drafter's. `expected` has `ModelConfig` fields, or None if unknown."""
    for name, value in expected.items():
        if value not in (None, actual := getattr(target.config, name)):
            raise UserError(
                f"{drafter} is a drafter for a model with {_FACTS[name].format(value)}, and {target.path} "
                f"has {_FACTS[name].format(actual)}. A drafter serves only the model that it was trained for."
            )
    assert target.config.target is not None
    if crc not in (None, target.config.target.checksum):
        raise UserError(
            f"{drafter} was trained for another target: the weights of {target.path} are not those it read."
        )


def drafter_config(target: Checkpoint, shape: Mapping[str, Any], block_size: int, **more: Any) -> ModelConfig:
    """Return the config of a drafter whose `model.drafter.*` keys are `shape`."""
    from bd3lm.models.drafters.dflash import DrafterSettings  # It imports transformers, which is slow.

    settings = DrafterSettings(**shape).for_target(lm.architectures().parse(target.config.transformer))
    values: dict[str, Any] = {
        "algo": "dflash",
        "chat": bool(target.resolve_tokenizer().chat_templates),
    } | more
    values |= {"backbone": "drafter", "backbone_options": {"drafter": dict(settings)}}
    values["length"] = min(values.get("length") or 512, target.config.length)
    return with_all_options(replace(target.config, draft_block=block_size, **values))


def with_target(saved: Checkpoint, name: str | None) -> Checkpoint:
    """Add the target's weights to a drafter's. `name` takes the place of the one that it records."""
    config = saved.config
    if config.target is None:
        if name is not None:
            raise UserError(f"{saved.path} is no drafter, so it takes no target and no model.name_or_path.")
        return saved
    try:
        target = find_target(name or config.target.name)
    except UserError as error:
        if name is not None or HOW_TO_NAME in str(error):
            raise
        raise UserError(
            f"{saved.path} needs its target, {config.target.name}. {HOW_TO_NAME} {error}"
        ) from error
    check_fit(target, saved.path, config.target.checksum, **{key: getattr(config, key) for key in _FACTS})
    return replace(
        saved,
        config=replace(config, target=target.config.target),
        read_weights=lambda: LazyTensors.mapped(target.read_weights()) | saved.read_weights(),
    )


def without_target(weights: Mapping[str, Tensor], config: ModelConfig) -> Mapping[str, Tensor]:
    """Return those of a model's weights that its checkpoints hold."""
    if config.target is None:
        return weights
    return LazyTensors.renamed(weights, {name: name for name in weights if name.startswith(DRAFTER)})


def target_identity(config: ModelConfig) -> list[object]:
    """Return what decides the target's outputs, for the key of a cache."""
    assert config.target is not None and config.transformer is not None
    return [config.target.checksum, config.transformer.get("rope_parameters")]
