"""A backbone with its configuration and tokenizer: what `bd3lm.load` returns."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError, check_choice
from bd3lm.models.attention.processor import BACKENDS, AttentionProcessor, Task
from bd3lm.models.backbone import Backbone
from bd3lm.models.config import ModelConfig
from bd3lm.models.dit import DiT


class LanguageModel(nn.Module):
    """Its weights are random, unless `name_or_path` names a pretrained transformer to take them from."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        attn_backend: str = "auto",
        name_or_path: str | None = None,
    ) -> None:
        super().__init__()
        check_choice("model.attn_backend", attn_backend, BACKENDS)
        self.config, self.tokenizer, self.attn_backend = config, tokenizer, attn_backend
        self.backbone: Backbone
        if config.transformer is None:
            fits = (tokenizer.vocab_size, tokenizer.mask_id) == (config.vocab_size, config.mask_id)
            self.backbone = DiT(config)
        else:
            from bd3lm.models.pretrained import PretrainedBackbone  # transformers is slow to import.

            fits = tokenizer.vocab_size <= config.vocab_size
            self.backbone = PretrainedBackbone(config, name_or_path)
        if not fits:
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size} tokens with MASK, and the model "
                f"{config.vocab_size}. Give the model's own as data.tokenizer."
            )

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The type that attention runs in, autocast considered."""
        kind = self.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if autocast else next(self.parameters()).dtype

    def processor(self, task: Task, pattern: str, static: bool = False) -> AttentionProcessor:
        return AttentionProcessor(
            self.attn_backend, task, pattern, self.device, self.dtype, self.backbone.head_dim, static
        )

    def place(self, device: torch.device, dtype: torch.dtype) -> "LanguageModel":
        """Move to `device`. Only weights are cast: rotary frequencies must keep their precision."""
        self.to(device)
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype)
        return self

    def weights(self) -> dict[str, Tensor]:
        """Each parameter once, by name. A tied one goes by its first name."""
        return {name: parameter.detach() for name, parameter in self.named_parameters()}

    def load_weights(self, weights: Mapping[str, Tensor], source: object) -> None:
        own = self.weights()
        for problem, names in (("lacks", own.keys() - weights), ("has the unknown", weights.keys() - own)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise UserError(f"{source} {problem} tensor {min(names)}{more}.")
        for name, tensor in weights.items():
            if tensor.shape != own[name].shape:
                raise UserError(
                    f"{source}: tensor {name} has shape {tuple(tensor.shape)}, "
                    f"and the configuration calls for {tuple(own[name].shape)}."
                )
            if not bool(own[name].copy_(tensor).sum().isfinite()):
                raise UserError(f"{source}: tensor {name} holds NaN or infinity.")
