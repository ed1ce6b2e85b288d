"""Model folders: `config.json`, `model.safetensors`, the tokenizer's files and the training's records."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from bd3lm.checkpoints import history, hub, migrations, record_file
from bd3lm.checkpoints.adapters import (
    dflash,
    diffusion_gemma,
    dllm,
    dream,
    fast_dllm,
    llada,
    llada2,
    llada_moe,
    nemotron,
    published,
    sdar,
    with_code,
)
from bd3lm.checkpoints.adapters.plain import Plain
from bd3lm.checkpoints.checkpoint import Checkpoint, parse_config
from bd3lm.checkpoints.history import History
from bd3lm.checkpoints.targets import without_target
from bd3lm.checkpoints.tensors import WEIGHTS, read_weights, write_tensors
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.data.tokenizer_files import FILES, files_in
from bd3lm.errors import UserError, first_line
from bd3lm.storage import atomic, check_version, read_json, write_json

FORMAT_VERSION = 3
OWN_FILES = ("config.json", WEIGHTS, history.FILE, record_file.FILE, *(name.split("/")[0] for name in FILES))
_FAMILIES = (
    *(sdar.SDAR, fast_dllm.FastDLLM, dllm.DLLM, llada_moe.LLaDAMoE, llada.LLaDA, llada2.LLaDA2),
    *(dream.Dream, nemotron.Nemotron, diffusion_gemma.DiffusionGemma),
)


class NotACheckpoint(UserError):
    """The folder holds another kind of model, which may yet be one to convert."""


def write_folder(saved: Checkpoint, folder: Path) -> None:
    with atomic(folder, own_files=OWN_FILES) as scratch:
        saved.resolve_tokenizer().save(scratch)
        if saved.history != History():
            saved.history.save(scratch)
        record_file.write_record(saved.trained_on, scratch)
        write_json(scratch / "config.json", {"format_version": FORMAT_VERSION, **asdict(saved.config)})
        write_tensors(without_target(saved.read_weights(), saved.config), scratch / WEIGHTS)


def _tokenizer_files(folder: Path) -> Mapping[str, str]:
    try:
        return Tokenizer(files_in(folder)).files
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the tokenizer of {folder}: {first_line(error)}") from error


def read_folder(name: str, target: str | None = None) -> Checkpoint:
    """Describe a folder or Hub id, ours or in a format that has an adapter. Weights are fetched when read.

    `target` is for a drafter that does not name its own.
    """
    folder = hub.folder_of(name, hub.SETTINGS)
    record = read_json(folder / "config.json")

    def weights() -> Mapping[str, Tensor]:
        return read_weights(hub.folder_of(name, hub.WEIGHTS))

    if "format_version" in record:
        check_version(record, FORMAT_VERSION, folder)
        version = record.pop("format_version")
        record, files = migrations.upgrade_model(record, _tokenizer_files(folder), version)
        return Checkpoint(
            folder,
            parse_config(record, folder),
            Tokenizer(files),
            weights,
            history=History.of_folder(folder),
            trained_on=record_file.record_of_folder(folder),
        )
    if dflash.is_drafter(record):
        return dflash.describe(folder, record, name, target)
    kind = str(record.get("model_type"))
    if kind == with_code.KIND:
        return with_code.describe(folder, record, _tokenizer_files(folder), weights)
    if kind.lower() in ("bd3lm", "mdlm", "duo"):
        return published.describe_folder(folder, record, weights)
    for family in _FAMILIES:
        if family.serves(record):
            return family(record, name).describe(folder)
    if "bd3lm" in record:
        return Plain(record, name).describe(folder)
    known = ", ".join(dict.fromkeys(kind for family in _FAMILIES for kind in family.architectures))
    raise NotACheckpoint(
        f"{name} holds a model of type {kind}, not a bd3lm checkpoint or one of {known}. To convert a "
        "causal or masked LM, use model=pretrained model.name_or_path=..., or give bd3lm.load an algo."
    )
