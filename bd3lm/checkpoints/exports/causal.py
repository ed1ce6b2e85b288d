"""The AR stream of a pretrained backbone, as the causal LM that it was made from."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from bd3lm.checkpoints.adapters import lm
from bd3lm.checkpoints.exports.base import ExportFormat
from bd3lm.models.config import ModelConfig


class CausalLM(ExportFormat):
    name = "transformers"
    usage = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained("export"), AutoTokenizer.from_pretrained("export")
print(tokenizer.decode(model.generate(**tokenizer("Once upon", return_tensors="pt"), max_new_tokens=20)[0]))
```"""

    @staticmethod
    def takes(config: ModelConfig) -> bool:
        """Return whether the clean stream is a causal LM of transformers."""
        return (
            config.is_causal
            and config.transformer is not None
            and not (config.marks_noisy or config.self_conditioning)
        )

    def demands(self) -> Iterator[tuple[bool, str]]:
        yield self.takes(self.config), "model=pretrained, and algo=joint or algo=ar"

    def record(self) -> dict[str, Any]:
        settings = dict(self.config.transformer or {})
        own_mask = (
            {"mask_token_id": self.config.mask_id} if self.config.mask_id < settings["vocab_size"] else {}
        )
        name = lm.architectures().model_class(settings["model_type"]).__name__
        return settings | own_mask | {"architectures": [name], "use_cache": True, "_name_or_path": ""}

    def tensors(self, ours: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return lm.from_ours(ours)

    def caveats(self) -> list[str]:
        notes = []
        if self.config.drafter:
            notes.append("This is the frozen model alone. Its drafter is left out.")
        elif self.config.has_noise:
            notes.append(
                "This is the AR stream alone. export.keep_diffusion=true would export the diffusion stream."
            )
        if self.config.chat:
            notes.append("This is a chat model: give it prompts through `tokenizer.apply_chat_template`.")
        elif not (self.config.foreign or self.config.drafter or self.tokenizer.adds_bos):
            notes.append(
                f"Its texts began with token {self.tokenizer.bos_id}, which this tokenizer does not add."
            )
        return notes
