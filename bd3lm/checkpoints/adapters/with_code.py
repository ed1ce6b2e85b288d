"""A model that we have exported together with its code. The code is not read."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from bd3lm.checkpoints import migrations
from bd3lm.checkpoints.checkpoint import EXPORT_VERSION, Checkpoint, parse_config
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.storage import check_version

KIND = "block_diffusion"


def describe(
    folder: Path,
    record: Mapping[str, Any],
    files: Mapping[str, str],
    read: Callable[[], Mapping[str, Tensor]],
) -> Checkpoint:
    if not isinstance(own := record.get("bd3lm"), dict):
        raise UserError(f"{folder / 'config.json'} lacks or garbles the setting bd3lm.")
    check_version(own, EXPORT_VERSION, folder)
    settings, files = migrations.upgrade_export(own, files)
    del settings["format_version"]
    # The export's tokenizer adds BOS and pads, and the model's own may not.
    original = json.loads(files["tokenizer.json"]) | {"post_processor": settings.pop("post_processor", None)}
    options = json.loads(files["tokenizer_config.json"]) | {"pad_token": settings.pop("pad_token", None)}
    tokenizer = Tokenizer(
        {**files, "tokenizer.json": json.dumps(original), "tokenizer_config.json": json.dumps(options)}
    )
    return Checkpoint(folder, parse_config(settings, folder), tokenizer, read)
