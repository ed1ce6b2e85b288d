"""The weights of `algo.self_conditioning`, in the form that DiffusionGemma has."""

import torch.nn.functional as F
from torch import Tensor, nn

PREFIX = "backbone.self_conditioning."  # Of their names in a checkpoint.


class SelfConditioning(nn.Module):
    """A gated MLP that turns the previous pass's prediction into something to add to a token's embedding.

    It has no bias, so a token without a prediction gets nothing. A block's first pass is then the plain
    network's, and the clean stream never changes. `down` starts at zero, so a checkpoint begins unchanged.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(hidden_size, hidden_size, bias=False) for _ in range(3))
        nn.init.zeros_(self.down.weight)

    def forward(self, embedded: Tensor, previous: Tensor) -> Tensor:
        """Both are (batch, seq, hidden size). `previous` is the embedding that the last pass expected."""
        x = F.rms_norm(previous.float(), previous.shape[-1:], eps=1e-6).to(embedded.dtype)
        return embedded + self.down(F.silu(self.gate(x)) * self.up(x))
