"""From logits to tokens, in float64: float32 noise cuts the tail and flatters perplexity."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class TokenFilter:
    """Applies the temperature, top-k and the nucleus, in that order. Temperature 0 is greedy.

    `covering` keeps the fewest likeliest tokens whose sum reaches `p_nucleus`, as transformers does.
    `within`, the paper's rule, keeps those whose sum is at most `p_nucleus`, and always the first.
    """

    temperature: float = 1.0
    top_k: int | None = None
    p_nucleus: float = 1.0
    nucleus_rule: str = "covering"

    def __call__(self, logits: Tensor) -> Tensor:
        """Map logits (..., vocabulary) to probabilities."""
        if not self.temperature:
            probs = torch.zeros_like(logits, dtype=torch.float64)
            return probs.scatter_(-1, likeliest(logits)[..., None], 1.0)
        scaled = logits = self._keep_top_k(logits)
        if self.temperature != 1:  # From the largest down, so that it cannot overflow.
            scaled = (logits.double() - logits.amax(-1, keepdim=True)) / self.temperature
        probs = scaled.softmax(-1, dtype=torch.float64)
        if self.p_nucleus == 1:
            return probs
        if _on_host(probs):
            return self._nucleus_by_value(probs)
        return nucleus_by_rank(probs, logits, self.p_nucleus, self.nucleus_rule == "within")

    def _keep_top_k(self, logits: Tensor) -> Tensor:
        """Of equal logits at the edge, those with the lower ids stay."""
        if self.top_k is None or self.top_k >= logits.shape[-1]:
            return logits
        best = logits.topk(self.top_k).values
        is_tied, n_tied = logits == best[..., -1:], (best == best[..., -1:]).sum(-1, keepdim=True)
        is_dropped = (logits < best[..., -1:]) | (is_tied & (is_tied.cumsum(-1) > n_tied))
        return logits.masked_fill(is_dropped, -torch.inf)

    def _nucleus_by_value(self, probs: Tensor) -> Tensor:
        """Do as `nucleus_by_rank` does, on a CPU and without sorting the tail."""
        # Tokens below this floor hold less than 1 - p between them, so the nucleus ends above it.
        ranked = _descending(probs, floor=(1 - self.p_nucleus) / probs.shape[-1] / 2)
        last, total = _edge(ranked.cumsum(-1), self.p_nucleus, self.nucleus_rule == "within")
        least = ranked.gather(-1, last)
        dropped = probs < least
        if (ranked.gather(-1, (last + 1).clamp(max=ranked.shape[-1] - 1)) == least).any():
            tied = probs == least
            dropped |= tied & (tied.cumsum(-1) > last + 1 - (ranked > least).sum(-1, keepdim=True))
        return probs.masked_fill_(dropped, 0).div_(total)


def nucleus_by_rank(
    probs: Tensor, logits: Tensor, p: Tensor | float, is_within: Tensor | bool, top_k: Tensor | None = None
) -> Tensor:
    """Keep the nucleus of each row's `top_k`. Of equal tokens at an edge, those with the lower ids stay."""
    order = logits.argsort(descending=True, stable=True)  # They have half the bits to sort by.
    sums = _running_sums(probs.gather(-1, order))
    last, total = _edge(sums, p, is_within, top_k)
    # Logits are compared, as compiled kernels may each round the same probability differently.
    least = logits.gather(-1, edge := order.gather(-1, last))
    ids = torch.arange(probs.shape[-1], device=probs.device)
    return probs * ((logits > least) | ((logits == least) & (ids <= edge))) / total


def _edge(
    sums: Tensor, p: Tensor | float, is_within: Tensor | bool, top_k: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """From the running sums, likeliest first, return the rank of the last token that stays, and its sum."""
    highest: Any = sums.shape[-1] - 1
    if top_k is not None:
        highest = (top_k.clamp(max=sums.shape[-1]) - 1).long()
        p = torch.where(top_k < sums.shape[-1], p * sums.gather(-1, highest), p)
    reaches_p = (sums < p).sum(-1, keepdim=True).clamp(max=highest)
    is_dropped = (sums.gather(-1, reaches_p) > p) & is_within
    last = (reaches_p - is_dropped.long()).clamp(min=0)
    return last, sums.gather(-1, last)


def likeliest(logits: Tensor) -> Tensor:
    """Return the argmax. Of equal logits the first wins, as in transformers."""
    if _on_host(logits) and logits.dtype == torch.float32 and not torch.compiler.is_compiling():
        return torch.as_tensor(logits.detach().numpy().argmax(-1))  # torch's own is not vectorised.
    return logits.argmax(-1)


def _on_host(probs: Tensor) -> bool:
    """On a GPU, reading the values would make the host wait, and sorting is fast anyway."""
    return probs.is_cpu


def _descending(probs: Tensor, floor: float) -> Tensor:
    """Return each row's largest values in order, down to `floor` at least."""
    values = -probs.numpy()
    wanted = int(np.count_nonzero(values <= -floor, axis=-1).max()) + 1
    if 2 * wanted < values.shape[-1]:
        values.partition(wanted)
        values = values[..., :wanted].copy()
    values.sort()
    return torch.from_numpy(values).neg_()


def _running_sums(probs: Tensor) -> Tensor:
    """torch 2.11 fails to compile `cumsum` over several long rows, so there its own kernel is called."""
    has_several_rows = probs.shape[:-1].numel() > 1
    return (
        _uncompiled_cumsum(probs) if torch.compiler.is_compiling() and has_several_rows else probs.cumsum(-1)
    )


@torch.library.custom_op("bd3lm::cumsum", mutates_args=())
def _uncompiled_cumsum(probs: Tensor) -> Tensor:
    return probs.cumsum(-1).contiguous()


_uncompiled_cumsum.register_fake(lambda probs: probs.new_empty(probs.shape))


def draw(probs: Tensor, uniform: Tensor) -> Tensor:
    """Invert the distribution function of each row, which need not sum to 1, at a uniform in [0, 1)."""
    sums = _running_sums(probs)
    level = (uniform[..., None] * sums[..., -1:]).mul_(1 - 2**-52)
    # NaN falls past the last token. The engine reports it after the block, without waiting for the device.
    return torch.searchsorted(sums, level, right=True)[..., 0] % probs.shape[-1]
