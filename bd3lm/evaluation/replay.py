"""A page that replays how samples were revealed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bd3lm.evaluation.pages import render
from bd3lm.models.model import LanguageModel
from bd3lm.samplers.block import Block
from bd3lm.samplers.rows import Row

SAMPLES, TOKENS = 8, 2048


class Replay:
    """Watches the loop, and keeps for each token the pass that revealed it and the start of its block."""

    def __init__(self, model: LanguageModel, rows: Sequence[Row]) -> None:
        self.model, self.rows = model, rows[:SAMPLES]
        self._turns: dict[tuple[int, int], int] = defaultdict(int)
        self._revealed: dict[tuple[int, int], dict[int, tuple[int, int]]] = defaultdict(dict)

    def observe(self, block: Block) -> None:
        for row, tokens in zip(block.rows, block.tokens.tolist(), strict=True):
            if row.index > self.rows[-1].index:
                continue
            key = row.index, row.attempts
            known, revealed = row.tokens, self._revealed[key]
            fresh = [
                at
                for at, token in enumerate(tokens, start=row.block_start)
                if token != block.mask_id
                and at not in revealed
                and (at >= len(known) or known[at] == block.mask_id)
            ]
            self._turns[key] += bool(fresh)
            revealed.update(dict.fromkeys(fresh, (self._turns[key], row.block_start)))

    def page(self) -> str:
        samples = [self._blocks(row) for row in self.rows]
        turns = max(turn for blocks in samples for block in blocks for _, turn in block["tokens"])
        return render("replay.html", samples=samples, turns=turns)

    def _blocks(self, row: Row) -> list[dict[str, Any]]:
        """The kept attempt's blocks. Given tokens have turn 0."""
        revealed, size = self._revealed[row.index, row.attempts], self.model.config.block_size
        blocks: dict[int, dict[str, Any]] = {}
        held = 0  # A character that spans tokens is shown with its last.
        for at in range(min(row.done, TOKENS)):
            text = self.model.tokenizer.decode_after(
                row.tokens[max(held - 4, 0) : held], row.tokens[held : at + 1]
            )
            text, held = ("", held) if text.endswith("\ufffd") and at - held < 3 else (text, at + 1)
            turn, start = revealed.get(at, (0, at // size * size))
            block = blocks.setdefault(start, {"opens": turn, "tokens": []})
            block["opens"] = min(block["opens"], turn)
            block["tokens"].append((text, turn))
        return list(blocks.values())
