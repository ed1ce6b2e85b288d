"""Keeps the target's hidden states on disk. On a CPU, computing them takes longer than training on them."""

import contextlib
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from bd3lm.checkpoints.targets import target_identity
from bd3lm.data.batch import Role
from bd3lm.diffusion.objectives.dflash import DraftBatch, target_states
from bd3lm.models.network import Inputs, Network

_KEEP_FREE = 2 * 10**9  # Bytes of the disk.


class StateCache:
    """One file holds the states of one segment, so that any packing, seed or larger corpus finds them.

    Past `max_bytes`, or when the disk is nearly full, states are computed each time that they are needed.
    """

    def __init__(self, cache_dir: Path, network: Network, dtype: torch.dtype, max_bytes: float) -> None:
        config = network.config
        key = [*target_identity(config), config.backbone_options["drafter"]["target_layers"], dtype]
        self.folder = cache_dir / f"states-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
        self.network, self.max_bytes = network, max_bytes
        self.size = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))

    def of(self, batch: DraftBatch) -> Tensor:
        """Return the batch's `target_states`."""
        if not self.max_bytes:
            return target_states(self.network, batch.text)
        return torch.stack([self._row(batch, row) for row in range(len(batch.tokens))])

    def _segments(self, batch: DraftBatch, row: int) -> Iterator[tuple[slice, Path]]:
        packed, length = batch.packed, batch.packed.row_length
        tokens = packed.tokens if packed.context is None else packed.context
        for start, end in itertools.pairwise(packed.cu_seqlens_padded.tolist()):
            if start // length == row and packed.roles[start] != Role.PAD:
                name = hashlib.sha256(tokens[start:end].numpy().tobytes()).hexdigest()[:24]
                yield slice(start - row * length, end - row * length), self.folder / f"{name}.safetensors"

    def _row(self, batch: DraftBatch, row: int) -> Tensor:
        segments, text = list(self._segments(batch, row)), batch.text
        with contextlib.suppress(OSError, safetensors.SafetensorError):  # A file is missing, or cut off.
            parts = [safetensors.torch.load_file(path)["states"] for _, path in segments]
            padding = parts[0].new_zeros(text.tokens.shape[1] - segments[-1][0].stop, parts[0].shape[1])
            return torch.cat([*parts, padding]).to(text.tokens.device)
        assert text.layout is not None
        own = slice(row, row + 1)
        layout = replace(text.layout, coords=text.layout.coords.map(lambda x: x[own]))
        alone = Inputs(tokens=text.tokens[own], positions=text.positions[own], layout=layout)
        states = target_states(self.network, alone)[0]
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            for columns, path in segments:
                self._store(states[columns].cpu(), path)
        return states

    def _store(self, states: Tensor, path: Path) -> None:
        if self.size + states.nbytes <= self.max_bytes and shutil.disk_usage(self.folder).free > _KEEP_FREE:
            scratch = path.with_suffix(f".{os.getpid()}")  # Other ranks and jobs may write the same file.
            scratch.write_bytes(safetensors.torch.save({"states": states}))
            scratch.replace(path)
            self.size += states.nbytes
