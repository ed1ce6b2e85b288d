"""Samples on disk as soon as they are finished, so that an interrupted job can go on."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from bd3lm import ranks
from bd3lm.samplers.outputs import Sample

FORMAT_VERSION = 1


class PartialResults:
    """Each rank appends to its own file. A line is reused only by a job with the same `key`."""

    def __init__(self, folder: Path, key: str, name: str = "samples.partial") -> None:
        self.folder, self.name, self.stamp = folder, name, {"format_version": FORMAT_VERSION, "key": key}

    def read(self) -> dict[int, Sample]:
        samples = {}
        for path in self.folder.glob(f"{self.name}-*.jsonl"):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A kill may have cut it off.
                    if (record := json.loads(line)).items() >= self.stamp.items():
                        samples[record["index"]] = Sample(**record["sample"])
        return samples

    def add(self, index: int, sample: Sample) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{self.name}-{ranks.rank()}.jsonl").open("a") as file:
            # The line break comes first, to end a line that was cut off.
            file.write("\n" + json.dumps(self.stamp | {"index": index, "sample": asdict(sample)}))

    def remove(self) -> None:
        for path in self.folder.glob(f"{self.name}-*.jsonl"):
            path.unlink()
