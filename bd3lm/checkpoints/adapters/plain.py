"""A causal LM that we have exported. Any other comes in through `model=pretrained`."""

from typing import Any

from bd3lm.checkpoints.adapters.family import Family
from bd3lm.data.tokenizer import Tokenizer


class Plain(Family):
    conventions = {"shifted": True}

    def transformer(self) -> dict[str, Any]:
        return dict(self.record)

    def method(self) -> tuple[str, int | None]:
        return "ar", 1

    def mask_id(self, tokenizer: Tokenizer) -> int | None:
        return self.record.get("mask_token_id", self.record["vocab_size"])
