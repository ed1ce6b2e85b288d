"""`mode=export`: writes a checkpoint in a layout that another program loads."""

import filecmp
import itertools
import logging
import shutil
from pathlib import Path
from typing import Literal

import torch

from bd3lm.checkpoints.exports import causal, dflash, published, served, with_code
from bd3lm.checkpoints.exports.base import ExportFormat
from bd3lm.checkpoints.exports.card import model_card
from bd3lm.checkpoints.folder import OWN_FILES
from bd3lm.checkpoints.tensors import WEIGHTS
from bd3lm.errors import UserError
from bd3lm.jobs.initial_model import initial_model
from bd3lm.jobs.job import Job
from bd3lm.models.config import ModelConfig
from bd3lm.settings import Settings
from bd3lm.storage import atomic

log = logging.getLogger(__name__)

_LAYOUTS = {
    kind.name: kind
    for kind in (
        with_code.WithCode,
        served.SDARFormat,
        served.NemotronFormat,
        published.Published,
        dflash.DFlashFormat,
    )
}
_OWN_FILES = {
    "README.md",
    "sglang.yaml",
    with_code.CODE.name,
    *OWN_FILES,
    *(f"configuration_{each.kind}.py" for each in (served.SDARFormat, served.NemotronFormat)),
}


def _keep_replaced_texts(run: Path, new: Path) -> None:
    """Copy the card and the settings of an earlier export to `earlier/`: the user may have edited them."""
    old = run / "export"
    files = [path for name in _OWN_FILES - {WEIGHTS} for path in (old / name, *(old / name).rglob("*"))]
    names = [path.relative_to(old) for path in files if path.is_file()]
    folders = (run / "earlier" / f"export-{number}" for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    for name in names:
        if not ((new / name).exists() and filecmp.cmp(old / name, new / name, shallow=False)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old / name, folder / name)
    if folder.exists():
        log.info("The files of the earlier export that differ are kept in %s.", folder.relative_to(run))


class Export(Settings):
    section = "export"

    format: Literal["transformers", "sdar", "nemotron", "bd3lm", "dflash"]
    dtype: Literal["float32", "bfloat16"]
    keep_diffusion: bool

    def layout(self, config: ModelConfig) -> type[ExportFormat]:
        is_plain = self.format == "transformers" and causal.CausalLM.takes(config) and not self.keep_diffusion
        return causal.CausalLM if is_plain else _LAYOUTS[self.format]

    def unused(self) -> dict[str, str]:
        return (
            {}
            if self.format == "transformers"
            else {"export.keep_diffusion": "it is for export.format=transformers"}
        )


def main(job: Job) -> None:
    export, initial = job.read(Export), initial_model(job, learns=False, has_prompts=False)
    if initial.saved is None or initial.tokenizer is None:
        raise UserError("mode=export needs checkpoint= to name a trained model.")
    job.warn_of_unused(initial.unused())
    layout = export.layout(initial.config)(initial.config, initial.tokenizer)
    loader = initial.build_empty()[1]  # Which checks the tensors' names.
    with atomic(job.folder / "export", own_files=_OWN_FILES) as scratch:
        layout.write(loader.checked(), scratch, getattr(torch, export.dtype))
        (scratch / "README.md").write_text(model_card(initial.saved, layout), "utf-8")
        _keep_replaced_texts(job.folder, scratch)
    for caveat in layout.caveats():
        log.warning("%s", caveat)
    log.info("Wrote export/, in the %s layout.", export.format)
