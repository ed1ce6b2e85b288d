"""The folder of results. Each job has a log, and a file with a line of JSON for each result."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path("outputs/gpu-check")
# The titles of the decoders that the others are compared with.
OUR_AR, PEER = "Our AR", "transformers' GPT-2, static cache and `torch.compile`"


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_folder(folder: Path) -> list[dict[str, Any]]:
    return [line for path in sorted(folder.glob("*/*.jsonl")) for line in read_lines(path)]
