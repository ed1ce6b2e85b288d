"""Brings what earlier releases stored up to today's formats. No other file knows those releases.

Release 0.1.0 wrote version 1 of the model folder and the `.ckpt`. Release 0.2.0 wrote version 2 of those,
and version 1 of the exports.
"""

import contextlib
import json
import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bd3lm.data import token_store
from bd3lm.data.chat import PLAIN_TEMPLATE
from bd3lm.data.documents import EMPTY
from bd3lm.data.token_store import INDEX, TokenStore, blank_index, map_cache_file
from bd3lm.data.tokenizer import Tokenizer
from bd3lm.errors import UserError
from bd3lm.storage import check_version, read_json

log = logging.getLogger(__name__)

Files = Mapping[str, str]


def upgrade_model(record: Mapping[str, Any], files: Files, version: int) -> tuple[dict[str, Any], Files]:
    """Upgrade a model's config, and its tokenizer's files."""
    record = dict(record)
    if version == 1:  # It had two backbones and no options, and the shift went without saying.
        pretrained = record.get("transformer") is not None
        record["backbone"] = "pretrained" if pretrained else "dit"
        record["shifted"] = pretrained or record.get("algo") == "ar"
        record["chat_revision"] = 1 if record.get("chat") else 2
    if version < 3:  # These were first percentiles of single windows, which long texts fall below.
        with contextlib.suppress(TypeError, ValueError):  # Damage is reported when the config is parsed.
            floors = record.get("entropy_floors", ())
            record["entropy_floors"] = [(window, 1, floor * 2 / 3) for window, floor in floors]
    if isinstance(options := record.get("noise_options"), dict) and record.get("noise") == "clipped":
        record["noise_options"] = {name: value for name, value in options.items() if name != "revision"}
    if record.pop("chat_revision", 2) == 1:
        files = _with_first_chat_template(files)
    return record, files


def upgrade_export(settings: Mapping[str, Any], files: Files) -> tuple[dict[str, Any], Files]:
    """Upgrade the settings that an export keeps under `bd3lm` in its `config.json`."""
    return upgrade_model(settings, files, version=settings["format_version"] + 1)


def _with_first_chat_template(files: Files) -> Files:
    """Release 0.1.0 rendered the template without `bos_token`, and put BOS first unless it stood there."""
    tokenizer = Tokenizer(files)
    template = files.get("chat_template.jinja", tokenizer.settings.get("chat_template"))
    bos = json.dumps(tokenizer.spelling(tokenizer.bos_id), ensure_ascii=False)
    if not isinstance(template, str):
        template = PLAIN_TEMPLATE
    body = template.removesuffix("\n")
    # It encoded the text apart from BOS, so a tokenizer that starts each text with a space did so here too.
    apart, together = [tokenizer.bos_id, *tokenizer.encode("a")], tokenizer.parse([f"{json.loads(bos)}a"])[0]
    space = "" if apart == together else " "
    wrapped = (
        f'{{% set bos_token = "" %}}{{% set rendered %}}{body}{{% endset %}}'
        f"{{% if not rendered.startswith({bos}) %}}{{{{ {bos} }}}}{space}{{% endif %}}{{{{ rendered }}}}"
    )
    return {**files, "chat_template.jinja": wrapped}


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a `.ckpt`. Its tensors stay as they are."""
    version = state["format_version"]
    config, files = upgrade_model(state["model_config"], state["tokenizer"], version)
    run = dict(state.get("run", {}))  # The file of a user's `ModelCheckpoint` has none.
    reading = run.pop("reading", 1)
    if version < 3:
        run["keep_overlap"] = True  # The hashes alone chose what was held out.
        run["cache_version"] = 2 if reading == 2 else None
        run["read_by_first_release"] = reading == 1
        run |= {"data_weights": None, "monitor": "auto"}
    return state | {"model_config": config, "tokenizer": files, "run": run}


def continue_run(state: dict[str, Any], identity: Mapping[str, Any], folder: Path) -> None:
    """Prepare an upgraded `.ckpt` for the job that resumes it, whose data hashes are in `identity`."""
    run, metrics = state["run"], folder / "metrics.json"
    if "stopped_early" not in state:  # An export of this very step shows that a callback had ended the run.
        exported = metrics.exists() and read_json(metrics).get("step") == state["global_step"]
        state["stopped_early"] = exported and bool(state.get("callbacks", {}).keys() - {"Budget"})
    if run.pop("read_by_first_release", False):
        log.warning(
            "Release 0.1.0 began this run. It goes on with its weights, EMA, optimiser and step, but with "
            "today's reading of the data and today's noise. CHANGELOG.md lists what differs."
        )
        if run["data_hash"] != identity["data_hash"]:
            state["best_val_nelbo"] = math.inf
        run |= {key: identity[key] for key in ("data_hash", "train_data_hash")}


def open_token_cache(folder: Path) -> TokenStore:
    """Open a token cache of any version. Versions 1 and 2 lack the last fields of today's index."""
    meta = read_json(folder / "meta.json")
    check_version(meta, token_store.FORMAT_VERSION, folder)
    fields = list(INDEX.names or ())[: {1: 5, 2: 7}.get(meta["format_version"])]
    stored = np.dtype([(name, INDEX[name]) for name in fields])
    index = blank_index(meta["documents"])
    index[fields] = map_cache_file(folder, "index.bin", meta, stored, len(index))
    return replace(TokenStore.open(folder, index), meta={"notes": {EMPTY: meta.get("skipped")}} | meta)


def earlier_token_cache(run: Mapping[str, Any], folder_of: Callable[[int], Path]) -> TokenStore | None:
    """Return the cache that a resumed `run` began with, if it is of an earlier version and still there."""
    version = run.get("cache_version")
    return open_token_cache(folder_of(version)) if version and folder_of(version).exists() else None


def upgrade_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a job's config, as `run.json`, `training.json` and a `.ckpt` hold it."""
    if not isinstance(data := config.get("data"), dict):
        return dict(config)
    data = {"keep_overlap": True} | {name: value for name, value in data.items() if name != "reading"}
    return {"callbacks": {}, **config, "data": data}


def settings_for_report(config: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a finished job's config, and keep what sets release 0.1.0's figures apart from later ones.

    That release read the same files into other tokens. It also took a null `p_nucleus` for 0.9, not for off.
    """
    upgraded, data = upgrade_settings(config), config.get("data")
    if not isinstance(data, dict):
        return upgraded
    reading = data.get("reading", 2 if "keep_overlap" in data else 1)
    upgraded["data"]["reading"] = reading
    if (sampling := config.get("sampling", {})).get("p_nucleus", 1) is None:
        upgraded["sampling"] = sampling | {"p_nucleus": 0.9 if reading == 1 else 1.0}
    return upgraded


def record_of_run(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint of release 0.1.0 has no record of its training, but the run that it lies in has one."""
    path, record = checkpoint.absolute(), dict[str, Any]()
    if path.name == "model" or path.parent.name == "checkpoints":
        run = path.parent if path.name == "model" else path.parents[1]
        for name in ("run.json", "metrics.json"):
            with contextlib.suppress(UserError):
                record |= read_json(run / name)
    return record if record.get("mode") == "train" else {}


def typed_keys(run: Path) -> list[str]:
    """Release 0.1.0 did not record which keys the user had set, but Hydra's own file has the typed ones."""
    with contextlib.suppress(OSError):
        typed = (run / ".hydra" / "overrides.yaml").read_text("utf-8")
        return re.findall(r"^- \W*([\w.]+)=", typed, re.MULTILINE)
    return []
