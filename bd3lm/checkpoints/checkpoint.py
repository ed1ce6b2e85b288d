"""A checkpoint that has been found and described, with its weights still on disk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from bd3lm.checkpoints import migrations
from bd3lm.checkpoints.history import History
from bd3lm.data.record import NO_RECORD, TrainingRecord
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.compatibility import with_all_options
from bd3lm.errors import UserError
from bd3lm.models import self_conditioning
from bd3lm.models.backbones.base import BACKBONES
from bd3lm.models.config import ModelConfig
from bd3lm.models.drafters.lora import with_new_adapters
from bd3lm.models.weights import LazyTensors, WeightLoader, named_weights
from bd3lm.settings import explain
from bd3lm.storage import check_version

if TYPE_CHECKING:
    from bd3lm.model import Model

M = TypeVar("M", bound="Model")

EXPORT_VERSION = 2
EXPORTED = (
    "length", "grid", "sampler", "foreign", "noise", "noise_options", "packing", "separator", "row_specials",
    "prompt_dropout", "chat", "parse_special", "entropy_floors", "alphabet",
)  # fmt: skip


@dataclass(frozen=True)
class Checkpoint:
    """`tokenizer` is a name where the checkpoint does not hold the files.

    Attributes:
        published: whether the authors' code wrote it.
        names_data: whether it says how its rows were made. If not, the tokenizer decides.
        usual_block: its family's block size, if it was only assumed to have one block.
        fresh: the weights whose names start with one of these are new, unless it has them.
        assumed: the fields of `config` that it does not record.
        history: what is known of the training that made it.
        trained_on: the hashes of the data of all its runs.
    """

    path: Path
    config: ModelConfig
    tokenizer: Tokenizer | str
    read_weights: Callable[[], Mapping[str, Tensor]]
    published: bool = False
    names_data: bool = True
    usual_block: int | None = None
    fresh: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    history: History = field(default_factory=History)
    trained_on: TrainingRecord = NO_RECORD

    @property
    def record_to_extend(self) -> TrainingRecord:
        """What a run that learns from it adds its data to. The record of others' weights begins with us."""
        is_theirs = self.published or (self.config.foreign and not self.history.config)
        return TrainingRecord() if is_theirs and self.trained_on is NO_RECORD else self.trained_on

    def resolve_tokenizer(self, name: str | None = None) -> Tokenizer:
        """Return the checkpoint's tokenizer. `name` stands in for a missing one, or must agree."""
        if isinstance(self.tokenizer, str):
            try:
                return Tokenizer.load(name or self.tokenizer)
            except UserError as error:
                raise UserError(f"{self.path} holds no tokenizer; set data.tokenizer. {error}") from error
        if name == "chars" and self.tokenizer.is_of_characters():
            return self.tokenizer
        if name == "chars" or (
            name not in (None, "bpe") and not Tokenizer.load(str(name)).has_vocabulary_of(self.tokenizer)
        ):
            raise UserError(f"data.tokenizer={name} is not the tokenizer of {self.path}. Leave it out.")
        return self.tokenizer

    def build_empty(
        self, kind: type[M], config: ModelConfig, tokenizer: Tokenizer, attn_backend: str = "auto"
    ) -> tuple[M, WeightLoader]:
        """Build the model without its weights, and return it with the loader that has them."""
        weights = self.read_weights()
        with torch.random.fork_rng(devices=[]):
            model = kind(config, tokenizer, attn_backend, BACKBONES[config.backbone].empty(config))
        if config.drafter and not self.config.drafter:
            weights = with_new_adapters(weights, model)
        fresh = self.fresh
        if config.self_conditioning and not self.config.self_conditioning:
            fresh += (self_conditioning.PREFIX,)
        if self.config.self_conditioning and not config.self_conditioning:
            kept = (name for name in weights if not name.startswith(self_conditioning.PREFIX))
            weights = LazyTensors.renamed(weights, {name: name for name in kept})
        if fresh:
            new = {
                name: x.detach().clone() for name, x in named_weights(model).items() if name.startswith(fresh)
            }
            weights = LazyTensors.mapped(new) | weights
        if not config.base_is_frozen:
            model.requires_grad_()
        return model.eval(), WeightLoader(model, weights, self.path)

    def build(
        self,
        kind: type[M],
        config: ModelConfig,
        tokenizer: Tokenizer,
        attn_backend: str = "auto",
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> M:
        model, loader = self.build_empty(kind, config, tokenizer, attn_backend)
        loader.load_weights(model, device, dtype)
        return model.to(device)


def exported_settings(
    record: Mapping[str, Any], folder: Path, tokenizer: Tokenizer
) -> tuple[dict[str, Any], Tokenizer]:
    """Return what an export of ours keeps in its `config.json` that its format has no place for."""
    if not isinstance(own := record.get("bd3lm"), dict):
        return {}, tokenizer
    check_version(own, EXPORT_VERSION, folder)
    settings, files = migrations.upgrade_export(own, tokenizer.files)
    return {name: value for name, value in settings.items() if name in EXPORTED}, Tokenizer(files)


def parse_config(record: Mapping[str, Any], source: Path) -> ModelConfig:
    try:
        return with_all_options(TypeAdapter(ModelConfig).validate_python(record))
    except ValidationError as error:
        raise UserError(f"{source} has damaged model settings. {explain(error, str)}") from None
    except UserError as error:
        raise UserError(f"Cannot load {source}: {error}") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"{source} has damaged model settings: {error}") from error
