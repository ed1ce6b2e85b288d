"""Block-diffusion language models. The names in `__all__` are the public API; the rest may change."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bd3lm.checkpoints.loading import load
    from bd3lm.data.batch import PackedBatch
    from bd3lm.errors import UserError
    from bd3lm.evaluation.mask_plot import plot_attention_mask
    from bd3lm.samplers.outputs import Sample, TextUpdate
    from bd3lm.samplers.sampler import BD3LMSampler

__version__ = "0.1.0"
__all__ = ["BD3LMSampler", "PackedBatch", "Sample", "TextUpdate", "UserError", "load", "plot_attention_mask"]

# Imported on first use, so that `--help` and a misspelt key do not wait for torch.
_HOMES = {
    "BD3LMSampler": "samplers.sampler",
    "PackedBatch": "data.batch",
    "Sample": "samplers.outputs",
    "TextUpdate": "samplers.outputs",
    "UserError": "errors",
    "load": "checkpoints.loading",
    "plot_attention_mask": "evaluation.mask_plot",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bd3lm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bd3lm.{_HOMES[name]}"), name)
