"""What a backbone knows of attention: one call, whatever the back end and the mask."""

from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class AttentionPlan(Protocol):
    @property
    def read(self) -> int:
        """How many of a row's last positions have an output that anybody reads."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """(rows, heads, q, dim) and twice (rows, kv heads, k, dim) -> (rows, q, heads, dim).

        The queries are all those planned for, or the last `read` of them.
        """


@dataclass(frozen=True)
class DensePlan:
    """SDPA with a 4D mask: for decoding, where queries are few, and for compiled graphs."""

    mask: Tensor
    read: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        mask = self.mask[:, :, -q.shape[2] :]
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped).transpose(1, 2)
