"""DiffusionGemma: Gemma 4's text model with uniform noise, a causal clean stream and self-conditioning."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.adapters.family import Family
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.models import self_conditioning
from bd3lm.models.config import ModelConfig
from bd3lm.models.weights import LazyTensors

_GEMMA4 = {"enable_moe_block": True, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
# The keys of their `generation_config.json`, and ours.
_SAMPLER = {"max_denoising_steps": "max_passes", "t_max": "first_temperature", "t_min": "last_temperature"}
_SAMPLER |= {"confidence_threshold": "stop_entropy", "stability_threshold": "stable_passes"}
_SAMPLER |= {"entropy_bound": "entropy_budget", "max_new_tokens": "max_new_tokens"}
_ENCODER, _DECODER = "model.encoder.language_model.", "model.decoder."


class DiffusionGemma(Family):
    architectures = {"diffusion_gemma": "gemma4_text"}
    conventions = {
        "backbone": "diffusion_gemma",
        "grid": "prompt",
        "process": "uniform",
        "noise": "loglinear",
    }
    conventions |= {"self_conditioning": True, "marks_noisy": True}
    sampler = {"reveal": "renoising", "max_new_tokens": 256}

    def transformer(self) -> dict[str, Any]:
        known = lm.architectures().transformers.CONFIG_MAPPING
        if "diffusion_gemma" not in known:
            raise UserError("DiffusionGemma needs a newer transformers: pip install -U transformers.")
        self.require_values(quantization_config=(None,))
        text = known["diffusion_gemma_text"].from_dict(dict(self.record["text_config"]))
        if text.use_bidirectional_attention == "all":
            raise UserError(
                "This DiffusionGemma's encoder is not causal, and only the published network loads."
            )
        capped = {"final_logit_softcapping": text.final_logit_softcapping}
        return text.to_dict() | _GEMMA4 | capped | {"model_type": "gemma4_text"}

    def method(self) -> tuple[str, int | None]:
        return "diffusion_gemma", self.record.get("canvas_length", 256)

    def mask_id(self, tokenizer: Tokenizer) -> int | None:
        """It has none, so a new last id marks what is yet to be written. The network never sees it."""
        return int(self.transformer()["vocab_size"])

    def own_sampler(self, tokenizer: Tokenizer) -> Mapping[str, Any]:
        theirs = tokenizer.generation_settings()
        theirs |= theirs.get("sampler_config") or {}
        given = {ours: theirs[key] for key, ours in _SAMPLER.items() if theirs.get(key) is not None}
        return {**self.sampler, **given, "inject_bos": tokenizer.adds_bos}

    def rename(self, name: str) -> str:
        """The encoder shares the decoder's weights, but for one number in each layer."""
        scalar = "clean_scalar" if name.startswith(_ENCODER) else "noisy_scalar"
        return re.sub(f"^({_ENCODER}|{_DECODER})", "model.", name).replace("layer_scalar", scalar)

    def tensors(self, theirs: Mapping[str, Tensor], config: ModelConfig) -> Mapping[str, Tensor]:
        own = f"{_DECODER}self_conditioning."
        # The decoder's come last, and so stand for the shared weights.
        text = [name for part in (_ENCODER, _DECODER, lm.HEAD) for name in theirs if name.startswith(part)]
        layers = LazyTensors.renamed(theirs, {name: name for name in text if not name.startswith(own)})
        rest = {name.replace(own, self_conditioning.PREFIX): name for name in text if name.startswith(own)}
        return LazyTensors.renamed(theirs, rest) | super().tensors(layers, config)
