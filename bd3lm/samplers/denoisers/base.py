"""The base class of denoisers, which the engine asks for logits."""

from collections import abc
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from bd3lm.registry import Registry
from bd3lm.samplers.sequence import Sequence
from bd3lm.settings import Settings


class Denoiser:
    """Holds the text before each sequence's block, in the batch slots 0, 1, ..., and predicts the block.

    This class passes each call on to `inner`. `make_runner()` makes a `ModelRunner`, with a cache of its own.
    """

    class Options(Settings):
        """The denoiser's own `sampling.*` keys."""

        section = "sampling"

    def __init__(self, make_runner: Callable[[], "Denoiser"], options: Any) -> None:
        self.inner, self.options = make_runner(), options

    def open(self, sequences: Mapping[int, Sequence]) -> None:
        """Empty these batch slots, for sequences that start or whose context window has moved."""
        self.inner.open(sequences)

    def commit(self, tokens: abc.Sequence[abc.Sequence[int]]) -> None:
        """Append finished tokens to the text of each slot in use. It is called before each block."""
        self.inner.commit(tokens)

    def predict(self, tokens: Tensor, wanted: Tensor, rate: Tensor) -> Tensor:
        """Return logits (rows, n, vocabulary) for the columns `wanted`, (rows, n).

        Args:
            tokens: (rows, copies * block size), copies of the noisy block that do not see each other.
                There are none where the clean stream is asked for a block's first token.
            rate: (rows,) the mask rate, for time conditioning.
        """
        return self.inner.predict(tokens, wanted, rate)

    def speculate(self, drafts: Tensor, ahead: int, skip: int) -> tuple[Tensor, Tensor]:
        """Run one pass of `sampling=self_speculative`, with `drafts`, (rows, n), after the text.

        Returns the AR stream's logits after `skip`, ..., n drafts, (rows, n + 1 - skip, vocabulary); and
        after 0, ..., n drafts, the noisy stream's for the `ahead` tokens that follow the next one,
        (rows, n + 1, ahead, vocabulary). A denoiser that changes `predict` must change this alike.
        """
        return self.inner.speculate(drafts, ahead, skip)

    def draft(self) -> Tensor:
        """Run a drafter's block, which starts at each text's last token. Return (rows, block size, width)."""
        return self.inner.draft()

    def move(self, source: int, target: int) -> None:
        """Move a sequence's text and cache from batch slot `source` to slot `target`."""
        self.inner.move(source, target)


DENOISERS: Registry[Denoiser] = Registry("sampling.denoiser", Denoiser)
