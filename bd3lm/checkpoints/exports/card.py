"""An export's model card."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bd3lm
from bd3lm.checkpoints.checkpoint import Checkpoint
from bd3lm.checkpoints.exports.base import ExportFormat
from bd3lm.errors import UserError
from bd3lm.models.config import ModelConfig
from bd3lm.storage import read_json
from bd3lm.terminal import printable

_USAGE = """With bd3lm:

```python
import bd3lm

model = bd3lm.load(ARGUMENTS)
sampler = bd3lm.BD3LMSampler(**{"max_new_tokens": 32} | model.config.sampler)
print(sampler.generate(model, prompts=["PROMPT"])[0].text)
```"""
_SHAPING = "algo", "process", "block_size", "length", "packing"
_FIGURES = {
    "val_nelbo": "Validation NELBO, nats per token",
    "val_ar_nll": "Validation NLL of the AR stream, nats per token",
    "val_reward": "Validation reward",
    "val_acceptance_length": "Validation acceptance length, before the export",
    "nelbo": "NELBO, nats per token",
    "nll": "NLL, nats per token",
    "ar_nll": "NLL of the AR stream, nats per token",
    "bits_per_byte": "Bits per byte",
    "gen_ppl": "Generative perplexity",
}


def _code(value: object) -> str:
    """Format a user's text as code, so that it stays text. Of a file's path, only the name is published."""
    if isinstance(value, list):
        return ", ".join(map(_code, value))
    text = (
        Path(value).name
        if isinstance(value, str) and not re.fullmatch(r"\w[\w.-]*/[\w-]+(\.\d\w*)*", value)
        else value
    )
    return "`" + re.sub(r"[`|<\s]", " ", printable(str(text))) + "`"


def _measurements(saved: Checkpoint, config: ModelConfig) -> Iterator[dict[str, Any]]:
    """Yield the `metrics.json` files of the checkpoint's own job that have the settings of `config`."""
    path, history = saved.path.absolute(), saved.history
    if history.step is None or not (path.name == "model" or path.parent.name == "checkpoints"):
        return
    run = path.parents[path.parent.name == "checkpoints"]
    # A subfolder with a record of its own is another job, which had its own data.
    parts = [run / mode for mode in ("eval", "sample") if not (run / mode / "run.json").exists()]
    expected = {key: getattr(config, key) for key in _SHAPING}
    expected["block_size"] = config.draft_block or config.block_size
    expected |= {"step": history.step, "seed": history.config.get("seed")}
    for folder in (run, *parts):
        with contextlib.suppress(UserError):
            found = read_json(folder / "metrics.json")
            if all(found.get(key, value) == value for key, value in expected.items()):
                yield found


def _figures(saved: Checkpoint, config: ModelConfig) -> dict[str, str]:
    rows = {}
    for found in _measurements(saved, config):
        seen = found.get("seen_in_training")
        for key in [key for key in _FIGURES if found.get(key) is not None]:
            bound, error = key in str(found.get("upper_bounds")).split(), found.get(f"{key}_stderr")
            figure = ("≤ " if bound else "") + f"{found[key]:.3f}" + (f" ± {error:.3f}" if error else "")
            if key == "gen_ppl":
                rows[_FIGURES[key]] = f"{figure}, judged by {_code(found.get('judge'))}"
            else:
                rows[_FIGURES[key]] = f"{figure} (seen_in_training: {'unknown' if seen is None else seen})"
    return rows


def _table(rows: dict[str, Any]) -> str:
    return "| | |\n|---|---|\n" + "\n".join(f"| {name} | {value} |" for name, value in rows.items())


def model_card(saved: Checkpoint, export: ExportFormat) -> str:
    config, training = export.config, saved.history.config
    keys = "algo", "block_size", "length", "shifted", "process", "noise", "packing", "chat"
    method = {key: _code(getattr(config, key)) for key in keys}
    if config.draft_block:
        method = {key: method[key] for key in ("algo", "chat")} | {"block_size": _code(config.draft_block)}
    method["architecture"] = _code((config.transformer or {}).get("model_type", config.backbone))
    start = training.get("checkpoint") or training.get("model", {}).get("name_or_path")
    data = training.get("data", {})
    facts = {"Started from": start, "Steps": saved.history.step, "Data": data.get("name")}
    facts |= {f"data.{key}": data.get(key) for key in ("path", "subset", "train", "valid")}
    known = {name: _code(value) for name, value in facts.items() if value is not None}
    metrics = _figures(saved, config)
    legend = "\n\n≤ marks an upper bound, and ± one standard error. "
    legend += "seen_in_training counts the scored documents that the model has trained on."
    sections = [
        "---\npipeline_tag: text-generation\ntags: [bd3lm, diffusion]\n---",
        f"# A bd3lm model in the `{export.name}` layout",
        f"bd3lm {bd3lm.__version__} exported it. The licences of its starting weights and its data apply.",
        f"## Method\n\n{_table(method)}",
        "## Data\n\n" + (_table(known) if training else "The checkpoint has no record of its training."),
        "## Figures\n\n"
        + (_table(metrics) + legend if metrics else "None were recorded for these settings."),
        f"## Use\n\n{export.usage}",
        *export.caveats(),
        _USAGE.replace("ARGUMENTS", export.load_arguments()).replace("PROMPT", export.example_prompt()),
    ]
    return "\n\n".join(sections) + "\n"
