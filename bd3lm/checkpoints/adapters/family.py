"""A family of other people's checkpoints, as a transformers architecture and a set of conventions."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from bd3lm.checkpoints import hub
from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.checkpoint import Checkpoint, exported_settings, parse_config
from bd3lm.checkpoints.tensors import read_weights
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.data.tokenizer_files import read_files
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.models.weights import LazyTensors

# The most confident mask of each pass gets its likeliest token.
GREEDY = {"reveal": "confidence", "confidence_threshold": 1.0, "temperature": 0.0}


class Family:
    """`record` is the checkpoint's `config.json`, and `name` what the user called it.

    Attributes:
        architectures: for each `model_type` of theirs, the transformers one with the same arithmetic.
        conventions: fields of `ModelConfig`.
        sampler: the `sampling.*` keys of the authors' own sampler.
        mask_tokens: the spellings of MASK, for where the config has no `mask_token_id`.
        stop_tokens: those that end a text, besides the ones that the files name.
        usual_block: the block size, if a checkpoint that was taken for an MDLM turns out to have blocks.
        length: `model.length`, unless the model's context is shorter.
        tokenizer_class: transformers' stand-in for theirs, for a folder without `tokenizer.json`.
    """

    architectures: ClassVar[Mapping[str, str]]
    conventions: ClassVar[Mapping[str, Any]] = {}
    sampler: ClassVar[Mapping[str, Any]] = GREEDY
    mask_tokens: ClassVar[tuple[str, ...]] = ()
    stop_tokens: ClassVar[tuple[str, ...]] = ()
    usual_block: ClassVar[int | None] = None
    length: ClassVar[int] = 4096
    tokenizer_class: ClassVar[str] = "AutoTokenizer"

    def __init__(self, record: Mapping[str, Any], name: str) -> None:
        self.record, self.source, self.assumed = record, name, list[str]()
        # A folder in the Hub's cache is called by its commit, two levels below its name.
        path = Path(name).expanduser().resolve()
        path = path.parents[1] if path.parent.name == "snapshots" else path
        # A Trainer's.
        self.name = (path.parent if path.name.startswith("checkpoint-") else path).name.lower()

    @classmethod
    def serves(cls, record: Mapping[str, Any]) -> bool:
        return str(record.get("model_type")) in cls.architectures

    def require_values(self, **published: tuple[Any, ...]) -> None:
        """Refuse a setting that has none of these values. With it their code would compute something else."""
        for key, values in published.items():
            if (value := self.record.get(key)) not in values:
                raise UserError(
                    f"This {type(self).__name__} has {key}={value}, and only the published network loads."
                )

    def transformer(self) -> dict[str, Any]:
        """Return its configuration for transformers. Keys that the architecture does not know are dropped."""
        return {**self.record, "model_type": self.architectures[self.record["model_type"]]}

    def method(self) -> tuple[str, int | None]:
        """Return the `algo` and its block size.

        It adds to `assumed` those that the checkpoint does not record.
        """
        return "mdlm", None

    def rename(self, name: str) -> str:
        """Return a tensor's name in transformers."""
        return name

    def tensors(self, theirs: Mapping[str, Tensor], config: ModelConfig) -> Mapping[str, Tensor]:
        """Return the tensors under our names."""
        renamed = LazyTensors.renamed(theirs, {self.rename(name): name for name in theirs})
        return lm.to_ours(renamed, config, self.source)

    def own_sampler(self, tokenizer: Tokenizer) -> Mapping[str, Any]:
        """Return `sampler`, with what this checkpoint's name or files change."""
        return self.sampler

    def template(self, text: str) -> str:
        """Return the chat template, as the authors' code applies it."""
        return text

    def mask_id(self, tokenizer: Tokenizer) -> int | None:
        spelt = map(tokenizer.backend.token_to_id, self.mask_tokens)
        found = (self.record.get("mask_token_id"), *spelt)
        return next((index for index in found if isinstance(index, int) and index >= 0), None)

    def is_chat(self, tokenizer: Tokenizer) -> bool:
        """Base models come with a template too, so only the name tells."""
        words = set(re.split("[^a-z]+", self.name))
        if tokenizer.chat_templates and not words & {"base", "chat", "instruct", "it"}:
            self.assumed.append("chat")
        return bool(tokenizer.chat_templates) and "base" not in words

    def _completed(self, tokenizer: Tokenizer, mask_id: int) -> Tokenizer:
        """Write all that the family knows into the tokenizer's files, so that our own formats keep it."""
        backend, files, settings = tokenizer.backend, dict(tokenizer.files), dict(tokenizer.settings)
        settings["mask_token"] = backend.id_to_token(mask_id)
        record = {**self.record.get("text_config", {}), **self.record}
        if not settings.get("bos_token") and record.get("bos_token_id") is not None:
            settings["bos_token"] = backend.id_to_token(record["bos_token_id"])
        listed = record.get("eos_token_id")
        stops = {
            *(listed if isinstance(listed, list) else [listed]),
            *map(backend.token_to_id, self.stop_tokens),
        }
        files["generation_config.json"] = json.dumps(
            {"eos_token_id": sorted((tokenizer.stop_ids() | stops) - {None})}
        )
        if "default" in tokenizer.chat_templates:
            files["chat_template.jinja"] = self.template(tokenizer.chat_templates["default"])
        return Tokenizer(files | {"tokenizer_config.json": json.dumps(settings)})

    def describe(self, folder: Path) -> Checkpoint:
        name = self.source
        tokenizer = Tokenizer(read_files(str(folder), self.tokenizer_class))
        own, tokenizer = exported_settings(self.record, folder, tokenizer)
        try:
            facts = lm.architectures().facts_of(self.transformer(), known_keys_only=True)
            (algo, size), size_of_table = self.method(), facts["vocab_size"] - 1
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / 'config.json'} lacks or garbles the setting {error}.") from error
        has_masks = self.conventions.get("process", "masked") == "masked"
        # MASK may be a new last id in our own exports, and in a model that is never shown one.
        last_id = size_of_table if own or not has_masks else size_of_table - 1
        if (mask_id := self.mask_id(tokenizer)) is None or mask_id > last_id:
            raise UserError(
                f"{name} has no MASK token among its embeddings. Set mask_token_id in its config.json."
            )
        length = own.get("length") or min(facts["length"], self.length)
        length -= length % size if isinstance(size, int) and 0 < size <= length else 0
        sampler = {"max_new_tokens": 128, "inject_bos": False, "var_length": True, "p_nucleus": 1.0}
        values = facts | {
            "shifted": False,
            "sampler": sampler | dict(self.own_sampler(tokenizer)),
            **self.conventions,
        }
        values |= own or {"chat": self.is_chat(tokenizer), "foreign": True}
        values |= {"algo": algo, "block_size": length if size is None else size, "length": length}
        config = parse_config(
            values | {"mask_id": mask_id, "vocab_size": max(size_of_table, mask_id + 1)}, folder
        )

        def weights() -> Mapping[str, Tensor]:
            return self.tensors(read_weights(hub.folder_of(name, hub.WEIGHTS)), config)

        tokenizer = tokenizer if own else self._completed(tokenizer, mask_id)
        return Checkpoint(
            folder, config, tokenizer, weights, usual_block=self.usual_block, assumed=tuple(self.assumed)
        )
