"""safetensors files with a checksum. It stands in the header, so a user who edits the weights drops it."""

import functools
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from bd3lm.errors import UserError, first_line
from bd3lm.models.weights import LazyTensors
from bd3lm.storage import read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def checksum(weights: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(weights):
        crc = zlib.crc32(_bytes(weights[name]), crc)
    return f"{crc:08x}"


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    return safetensors.deserialize(safetensors.torch.save({"x": torch.zeros(1, dtype=dtype)}))[0][1]["dtype"]


def write_tensors(weights: Mapping[str, Tensor], path: Path) -> None:
    """Write one tensor at a time. The library's writer would need them all in memory."""
    kinds, crc, end = {}, 0, 0
    for name in sorted(weights):
        tensor = weights[name]
        # Plain values, since even a meta tensor would keep the allocator from reusing this one's memory.
        kinds[name], crc = (tensor.dtype, list(tensor.shape)), zlib.crc32(_bytes(tensor), crc)
        del tensor
    header: dict[str, Any] = {"__metadata__": {"crc32": f"{crc:08x}", "format": "pt"}}
    names = sorted(kinds, key=lambda name: -kinds[name][0].itemsize)  # So that each is aligned.
    for name in names:
        dtype, shape = kinds[name]
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": _type_name(dtype), "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_bytes(weights[name]))


def recorded_checksum(path: Path) -> str | None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("crc32")
    except (OSError, safetensors.SafetensorError):
        return None


def read_tensors(path: Path) -> LazyTensors:
    try:
        file: Any = safetensors.safe_open(path, "pt", backend="pread")
        weights = LazyTensors({name: functools.partial(file.get_tensor, name) for name in file.keys()})  # noqa: SIM118
        recorded = (file.metadata() or {}).get("crc32")
        if recorded is not None and recorded != checksum(weights):
            raise UserError(f"{path} is damaged: its checksum does not match.")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing, cut off or damaged: {first_line(error)}") from error
    return weights


def read_weights(folder: Path) -> LazyTensors:
    """Read a model's weights, from one file or from the shards that an index lists."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return read_tensors(folder / WEIGHTS)
    if not isinstance(shards := read_json(folder / INDEX).get("weight_map"), dict):
        raise UserError(f"{folder / INDEX} has no weight_map.")
    files = (read_tensors(folder / name) for name in sorted({Path(str(x)).name for x in shards.values()}))
    return functools.reduce(LazyTensors.__or__, files, LazyTensors({}))
