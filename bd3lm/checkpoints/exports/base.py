"""What every layout has: settings, tensors, a tokenizer and a model card."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from bd3lm.checkpoints.checkpoint import EXPORT_VERSION, EXPORTED
from bd3lm.checkpoints.tensors import WEIGHTS, write_tensors
from bd3lm.data.chat import Chat
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.models.weights import LazyTensors
from bd3lm.samplers.stops import stop_ids
from bd3lm.storage import write_json


class ExportFormat(ABC):
    """It refuses a model whose conventions it cannot express.

    Attributes:
        usage: Markdown that shows how the export is loaded.
        files: any that it needs besides the usual ones.
    """

    name: ClassVar[str]
    for_drafters: ClassVar[bool] = False
    has_self_conditioning: ClassVar[bool] = False
    usage: str
    files: Mapping[str, str] = {}

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        if config.target is not None and not self.for_drafters:
            raise UserError(
                f"export.format={self.name} would leave the drafter out. Use export.format=dflash."
            )
        if config.self_conditioning and not self.has_self_conditioning:
            raise UserError(
                f"export.format={self.name} has no place for self-conditioning. To export the network "
                "without it, set algo.self_conditioning=false."
            )
        if needs := [remedy for holds, remedy in self.demands() if not holds]:
            raise UserError(
                f"export.format={self.name} needs a model trained with {'; and with '.join(needs)}."
            )

    @abstractmethod
    def demands(self) -> Iterator[tuple[bool, str]]:
        """Return whether each is met, and the setting that would meet it."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return its `config.json`."""

    @abstractmethod
    def tensors(self, ours: Mapping[str, Tensor]) -> Mapping[str, Tensor]: ...

    def caveats(self) -> list[str]:
        """Return what the program that loads it must be told."""
        return []

    def own_settings(self) -> dict[str, Any]:
        """Return what `config.json` keeps for `checkpoint=` alone."""
        own = {key: value for key, value in asdict(self.config).items() if key in EXPORTED}
        return {"format_version": EXPORT_VERSION, **own}

    def load_arguments(self) -> str:
        """Return those of `bd3lm.load`, for the card."""
        return '"export"'

    def example_prompt(self) -> str:
        """Return a prompt for the card, as it stands between quotes. Some tokenizers know few letters."""
        tokenizer, text = self.tokenizer, "Once upon"
        with contextlib.suppress(UserError):
            ids = tokenizer.encode(text)
            if tokenizer.decode(ids).strip().lower() == text.lower() and len(ids) <= self.config.length // 3:
                return text
        first = min(set(tokenizer.backend.get_vocab().values()) - tokenizer.special_ids)
        return json.dumps(tokenizer.decode([first]))[1:-1].replace("`", "\\x60")

    def stop_ids(self) -> list[int]:
        end_of_turn = Chat(self.tokenizer).end_of_turn if self.config.chat else []
        return sorted(stop_ids(self.config, self.tokenizer).union(end_of_turn))

    def write(self, ours: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
        generation = self.tokenizer.generation_settings()
        self.tokenizer.save(folder)
        if self.config.chat and not self.tokenizer.chat_templates:
            (folder / "chat_template.jinja").write_text(Chat(self.tokenizer).standalone_template(), "utf-8")
        # That key names code of the original's, which is not here.
        settings = {key: value for key, value in self.tokenizer.settings.items() if key != "auto_map"}
        write_json(folder / "tokenizer_config.json", settings)
        precision = dict.fromkeys(["dtype", "torch_dtype"], str(dtype).removeprefix("torch."))
        write_json(folder / "config.json", self.record() | precision | {"bd3lm": self.own_settings()})
        write_json(folder / "generation_config.json", generation | {"eos_token_id": self.stop_ids()})
        tensors = self.tensors(ours)
        # A router's bias decides between nearly equal scores, so it is never rounded.
        exact = LazyTensors.renamed(tensors, {x: x for x in tensors if x.endswith("e_score_correction_bias")})
        write_tensors(LazyTensors.mapped(tensors, lambda tensor: tensor.to(dtype)) | exact, folder / WEIGHTS)
        for name, text in self.files.items():
            (folder / name).write_text(text)
