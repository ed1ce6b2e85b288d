"""DiffusionGemma's network. Its encoder is our clean stream, and its decoder our noisy one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.diffusion_gemma.modeling_diffusion_gemma import DiffusionGemmaSelfConditioning

from bd3lm.errors import UserError
from bd3lm.models.attention_mask import Window
from bd3lm.models.backbones.pretrained import PretrainedBackbone
from bd3lm.models.config import ModelConfig
from bd3lm.models.mixins import mix_in
from bd3lm.registry import register


class _ScaledByStream:
    """Mixed into a layer of Gemma 4. It scales each token's output by its stream's number.

    The layer's own `layer_scalar`, which would apply to all tokens, stays at 1.
    """

    clean_scalar: Tensor
    noisy_scalar: Tensor

    def forward(self, *args: Any, bd3lm_noisy: Tensor | None, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)  # type: ignore[misc]
        hidden, *choice = result if isinstance(result, tuple) else (result,)
        scale = self.clean_scalar
        if bd3lm_noisy is not None:
            scale = torch.where(bd3lm_noisy, self.noisy_scalar, scale)
        hidden = hidden * scale.to(hidden.dtype)
        return (hidden, *choice) if choice else hidden


@register("diffusion_gemma")
class DiffusionGemmaBackbone(PretrainedBackbone):
    """Both streams run through the same layers. They differ in a first norm, and in each layer's scale."""

    def __init__(self, config: ModelConfig, options: Any, on_meta: bool = False) -> None:
        super().__init__(config, options, on_meta)
        if self.window is not None:  # A block sees all of itself, and the window before its start.
            self.window = Window(self.window.size, by_block=True)
        if config.self_conditioning:
            self.self_conditioning = DiffusionGemmaSelfConditioning(self.lm.config)
            self.self_conditioning.post_norm = torch.nn.Identity()  # `_embed` has it, for every pass.
        for layer in self.layers:
            mix_in(layer, _ScaledByStream)
            layer.register_buffer("layer_scalar", torch.ones(1), persistent=False)
            for name in ("clean_scalar", "noisy_scalar"):
                layer.register_buffer(name, torch.ones(1))

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        if not (config.marks_noisy and config.is_causal) or config.drafter:
            raise UserError(
                "model.backbone=diffusion_gemma comes with a checkpoint= of that family. It takes "
                "algo=diffusion_gemma, joint or ar, and no drafter."
            )
        super().check(config)

    def _embed(self, tokens: Tensor, previous: Tensor | None, is_noisy: Tensor | None) -> Tensor:
        embedded = noisy = super()._embed(tokens, None, is_noisy)
        if is_noisy is None:
            return embedded
        if previous is not None:
            scale = self.lm.get_input_embeddings().embed_scale.to(previous.dtype)
            noisy = self.self_conditioning(embedded, previous * scale)
        normed = F.rms_norm(noisy.float(), noisy.shape[-1:], eps=self.lm.config.rms_norm_eps)
        return torch.where(is_noisy, normed.to(embedded.dtype), embedded)
