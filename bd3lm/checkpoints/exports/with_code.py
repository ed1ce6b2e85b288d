"""Any model, with the one file of code through which transformers loads it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.adapters.with_code import KIND
from bd3lm.checkpoints.checkpoint import EXPORT_VERSION
from bd3lm.checkpoints.exports.base import ExportFormat
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.diffusion.objectives.bd3lm import build_objective
from bd3lm.models.config import ModelConfig
from bd3lm.samplers.params import SamplerSettings
from bd3lm.samplers.rules.ancestral import Ancestral
from bd3lm.samplers.rules.parallel import Confidence

CODE = Path(__file__).with_name(f"modeling_{KIND}.py")
_USAGE = """```python
from transformers import AutoModel, AutoTokenizer

model = AutoModel.from_pretrained("export", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("export", trust_remote_code=True)
inputs = {inputs}
rows = model.generate(**inputs, max_new_tokens={count}, do_sample=True, top_p=0.9)
print(tokenizer.decode(rows[0]))
```

`generate` also takes `temperature`, and under masking `confidence_threshold`. MASK's id is
`model.config.mask_token_id`. The code is `{code}`."""
_PLAIN = 'tokenizer("{text}", return_tensors="pt")'
_CHAT = """tokenizer.apply_chat_template(
    [{{"role": "user", "content": "{text}"}}], add_generation_prompt=True, return_tensors="pt"
)"""


class WithCode(ExportFormat):
    name, has_self_conditioning = "transformers", True

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.files = {CODE.name: CODE.read_text("utf-8")}
        self._post_processor = json.loads(tokenizer.files["tokenizer.json"]).get("post_processor")
        self._pad_token = tokenizer.settings.get("pad_token")
        # A chat template writes its own BOS, if it wants one.
        wants_bos = tokenizer.adds_bos if config.chat else config.sampler.get("inject_bos", True)
        self.tokenizer = _for_prompts(tokenizer, wants_bos)
        inputs = (_CHAT if config.chat else _PLAIN).format(text=self.example_prompt())
        self.usage = _USAGE.format(inputs=inputs, count=min(32, max(config.length // 4, 1)), code=CODE.name)

    def demands(self) -> Iterator[tuple[bool, str]]:
        config = self.config
        yield (
            config.backbone in ("dit", "pretrained", "diffusion_gemma"),
            "a model.backbone that bd3lm comes with",
        )
        yield config.process in ("masked", "uniform", "hybrid"), "a process that bd3lm comes with"
        yield config.drafter is None, "model.lora.noisy_only=false"

    def record(self) -> dict[str, Any]:
        classes = {"AutoConfig": "BlockDiffusionConfig", "AutoModel": "BlockDiffusionModel"}
        return {
            "model_type": KIND,
            "architectures": [classes["AutoModel"]],
            "auto_map": {auto: f"{CODE.stem}.{name}" for auto, name in classes.items()},
            "mask_token_id": self.config.mask_id,
            "decoding": self._decoding(),
        }

    def _decoding(self) -> dict[str, Any]:
        """Return the model's own sampler, as far as the exported code has it."""
        config = self.config
        settings = SamplerSettings().with_model_defaults(config, self.tokenizer, explicit=())
        rule = settings.parts(absorbing=config.process == "masked")[0].resolve(config)
        decoding = (
            dict(Confidence())
            | dict(rule)
            | {key: getattr(settings, key) for key in ("reveal", "window", "ar_first")}
        )
        decoding |= {"eos_token_id": self.stop_ids(), "pad_token_id": self.tokenizer.eos_id}
        if isinstance(rule, Ancestral):
            decoding["rates"] = rule.rates(config).tolist()
        if config.transformer is not None:
            architectures = lm.architectures()
            decoding["class"] = architectures.model_class(config.transformer["model_type"]).__name__
            decoding["first_position"] = architectures.first_position(architectures.parse(config.transformer))
        return decoding

    def own_settings(self) -> dict[str, Any]:
        return {
            "format_version": EXPORT_VERSION,
            **asdict(self.config),
            "post_processor": self._post_processor,
            "pad_token": self._pad_token,
        }

    def tensors(self, ours: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return ours

    def caveats(self) -> list[str]:
        if (self.config.sampler.get("reveal") or build_objective(self.config).default_rule()) == "editing":
            return [
                "Its `generate` reveals by confidence. Unlike this model's own sampler, it edits no token."
            ]
        return []


def _for_prompts(tokenizer: Tokenizer, wants_bos: bool) -> Tokenizer:
    """Make `tokenizer(text)` give the ids that the model is prompted with: BOS first, and no EOS last."""
    backend, bos = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"]), tokenizer.bos_id
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="BOS $A" if wants_bos else "$A",
        special_tokens=[{"id": "BOS", "ids": [bos], "tokens": [tokenizer.spelling(bos)]}],
    )
    backend.no_truncation()
    backend.no_padding()
    # This class takes `tokenizer.json` as it is. A model's own would build some steps anew.
    settings = tokenizer.settings | {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left"}
    settings = {
        key: value for key, value in settings.items() if key not in ("add_bos_token", "add_eos_token")
    }
    settings["pad_token"] = tokenizer.spelling(
        tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id
    )
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    changed = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return Tokenizer(tokenizer.files | changed)
