"""Settings that come from an earlier run: `resume=`, `data=run`, and the defaults that a run began with."""

import contextlib
import copy
import importlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from omegaconf import OmegaConf

from bd3lm.checkpoints import migrations
from bd3lm.checkpoints.history import History
from bd3lm.errors import UserError
from bd3lm.evaluation.runs import FORMAT_VERSION, TRAINING_MODES, read_record
from bd3lm.jobs import keys
from bd3lm.jobs.job import Job
from bd3lm.settings import flatten
from bd3lm.storage import atomic, check_version

log = logging.getLogger(__name__)

_PATHS = {"checkpoint", "model.name_or_path", "eval.judge", "sampling.prompts_file", "sampling.json_schema"}
_PATHS |= {f"data.{name}" for name in ("train", "valid", "path", "tokenizer", "cache_dir")}
# For each module whose classes a run folder may name, the class that they must derive from.
_TRUSTED = {
    "bd3lm.training.optimizers": "torch.optim.Optimizer",
    "torch.optim": "torch.optim.Optimizer",
    "lightning.pytorch.callbacks": "lightning.Callback",
}


def resumed(job: Job, folder_is_named: bool) -> Job:
    """Return the job of the run that `resume` names, with what was typed on top."""
    run = Path(str(job.config["resume"])).expanduser().absolute()
    history = _history(run)
    config = _completed_config(history)
    if "mode" in job.overrides and job.config["mode"] != config["mode"]:
        raise UserError(f"resume= goes on with mode={config['mode']}. For another mode, use checkpoint=.")
    typed = flatten(job.config)
    groups = [key.split(".")[0] for key, label in job.overrides.items() if "=" in label]
    for group in groups:
        # A preset brings its own keys. The others of its section, such as the tokenizer, stay the run's.
        fresh = job.config[group]
        shared = {name: config[group][name] for name in fresh if f"{group}.{name}" in keys.packaged("config")}
        config[group] = fresh | shared
    for key in typed.keys() & {
        *job.overrides,
        *(key for key in job.explicit_keys if key.split(".")[0] in groups),
    }:
        keys.put(config, key, typed[key])
    config["resume"] = None
    _refuse_code(config, job, run)
    explicit = _explicit_keys(history, run)
    if not folder_is_named:
        with contextlib.suppress(OSError):
            job.folder.rmdir()  # Hydra has made it.
    elif job.folder.resolve() != run.resolve():
        _branch(run.resolve(), job.folder)
    return replace(
        job,
        config=config,
        explicit_keys=sorted({*explicit, *job.explicit_keys} - {"resume"}),
        folder=job.folder if folder_is_named else run,
        hydra_files=job.hydra_files | {"config.yaml": OmegaConf.to_yaml(_escaped(config))},
    )


def _branch(run: Path, folder: Path) -> None:
    """Copy the run into `folder`, unless the same command has done so before."""
    mark = folder / ".branch-of"
    with FileLock(f"{mark}.lock"):  # Every rank comes here.
        is_used = any((folder / name).exists() for name in ("run.json", "checkpoints"))
        if is_used and not (mark.exists() and mark.read_bytes() == bytes(run)):
            raise UserError(f"{folder} holds another run than a branch of {run}. Use another hydra.run.dir.")
        mark.write_bytes(bytes(run))
        for part in ("logs", "checkpoints"):
            if (run / part).exists() and not (folder / part).exists():
                with atomic(folder / part) as scratch:
                    shutil.copytree(run / part, scratch)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _history(run: Path) -> History:
    if record := read_record(run):
        check_version(record, FORMAT_VERSION, run / "run.json")
    elif (run / "checkpoints").is_dir():
        from bd3lm.checkpoints.training_state import read_metadata

        record = read_metadata(run / "checkpoints").get("run", {})
    if "config" not in record:
        raise UserError(
            f"resume={run} is not a run folder: it has no run.json, nor a checkpoint with settings."
        )
    return History.of(record, run)


def _completed_config(history: History) -> dict[str, Any]:
    """Return a run's config with defaults for the keys that it lacks, and with paths that work from here."""
    config = copy.deepcopy(history.config)
    stored = flatten(config)
    for key, value in keys.base().items():
        if key not in stored and not any(keys.is_under(other, key) for other in stored):
            keys.put(config, key, value)

    def rebased(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(rebased, value))
        if isinstance(value, dict):
            return {name: rebased(item) for name, item in value.items()}
        there = Path(history.cwd or "", re.split(r"[*?[]", str(value))[0].split("/")[0])
        return str(Path(history.cwd or "", value)) if isinstance(value, str) and there.exists() else value

    splits = ("data.train", "data.valid") if stored.get("data.source") == "hub" else ()
    if history.cwd not in (None, str(Path.cwd())):
        options = {
            key: Path(history.cwd or "", str(stored[key])) for key in stored if key.startswith("algo.")
        }
        teachers = {key for key, path in options.items() if _is_checkpoint(path)}
        for key in stored.keys() & (_PATHS - {*splits} | teachers):
            keys.put(config, key, rebased(stored[key]))
    return config


def _is_checkpoint(path: Path) -> bool:
    inside = (path / name for name in ("config.json", "run.json"))
    return path.suffix == ".ckpt" or any(map(os.path.isfile, inside))


def _explicit_keys(history: History, run: Path) -> list[str]:
    """If the run has not recorded them, they are those that were typed or differ from the defaults."""
    if history.chosen is not None:
        return history.chosen
    stored = flatten(history.config)
    return [*keys.changed(stored), *stored.keys() & migrations.typed_keys(run)]


def _targets(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield every value under `key` that Hydra would import or evaluate."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _targets(item, f"{key}.{name}")
    elif key.endswith("._target_") or "${" in str(value):
        yield key, value


def _is_trusted(target: str) -> bool:
    module, _, name = target.rpartition(".")
    # torch and Lightning also name a class by the file that defines it.
    if (home := next(filter(_TRUSTED.get, (module, module.rpartition(".")[0])), None)) is None:
        return False
    package, _, base = _TRUSTED[home].rpartition(".")
    kind = getattr(importlib.import_module(home), name, None)
    is_part = isinstance(kind, type) and issubclass(kind, getattr(importlib.import_module(package), base))
    return is_part and module in (home, kind.__module__)


def _refuse_code(config: dict[str, Any], job: Job, run: Path) -> None:
    again = [f"imports={config['imports']}"] if config["imports"] and "imports" not in job.overrides else []
    for section in ("optim", "callbacks"):
        for key, value in _targets(config[section], section):
            if not (any(keys.is_under(key, typed) for typed in job.overrides) or _is_trusted(str(value))):
                again.append(f"{('+' if key != 'optim._target_' else '')}{key}={value}")
    if again:
        listed = " ".join(again).replace("', '", ",").replace("'", "")
        raise UserError(f"{run} names code to run, and a folder runs none. If you trust it, add: {listed}")


def take_data_of_run(job: Job) -> None:
    """Apply `data=run`, which is also what a job on a checkpoint gets if it names no data.

    The tokenizer is the checkpoint's anyway, and the cache stays this job's.
    """
    config = job.config
    is_asked = config["data"]["source"] == "run"
    is_unnamed = config["data"]["source"] == "pydoc" and "data.name" not in job.explicit_keys
    judges = job.mode in ("sample", "tradeoff") and config["eval"]["judge"] is not None
    judges |= job.mode == "tradeoff" and config["eval"]["reward"] is not None
    reads_data = (judges or job.mode in ("eval", "embed")) and config["model"]["name_or_path"] is None
    if not (is_asked or (is_unnamed and reads_data)):
        return
    from bd3lm.checkpoints.loading import find, newest_run

    if config["checkpoint"] is None and job.mode in TRAINING_MODES:
        raise UserError("data=run needs checkpoint= to name the run.")
    checkpoint = config["checkpoint"] or newest_run(Path("outputs"))
    tokenizer = None if config["data"]["tokenizer"] == "bpe" else config["data"]["tokenizer"]
    history = find(checkpoint, tokenizer, target=config["model"]["name_or_path"])[0].history
    if not history.config and is_asked:
        raise UserError(f"data=run: {checkpoint} has no record of its data. Name the data instead.")
    if not history.config:
        log.info("No data is named, and %s has no record of its own. Using data=pydoc.", checkpoint)
        return
    stored = _completed_config(history)["data"]
    if "data.train" in job.overrides and job.mode not in TRAINING_MODES:
        stored["valid"] = None  # It would be scored in place of the data that is named.
    if "data.train" in job.overrides:
        stored["weights"] = None  # They are those of other files.
    for name, value in stored.items():
        own = (
            name in ("tokenizer", "vocab_size", "bos_as_eos", "cache_dir") or f"data.{name}" in job.overrides
        )
        if name == "name" or not own:
            config["data"][name] = value
    is_changed = any(key.startswith("data.") for key in job.overrides.keys() - {"data.name"})
    # Reinforcement learning hashes its prompts, which no other mode reads as such.
    job.data_hash = None if is_changed or history.config["mode"] == "rl" else history.data_hash


def keep_defaults_of_run(job: Job, started: dict[str, Any]) -> None:
    """If `started` is a checkpoint of the job's own run, a default that has changed since stays as it was."""

    if not started:
        return
    run, data = started["run"], job.config["data"]
    earlier = run.get("config", {}).get("data", started["model_config"])
    kept = {name: earlier[name] for name in ("separator", "row_specials")}
    for name, value in (kept | {"keep_overlap": run["keep_overlap"]}).items():
        if f"data.{name}" not in job.overrides:
            data[name] = value
    for name in ("tokenizer", "vocab_size", "bos_as_eos"):  # The run goes on with the tokenizer that it has.
        before = run.get("config", {}).get("data", {}).get(name, data[name])
        if before != data[name] and f"data.{name}" in (*job.overrides, *run["chosen"]):
            raise UserError(
                f"Cannot resume {job.folder}: the tokenizer has changed, from data.{name}={before} to "
                f"{data[name]}. Undo that, or use another hydra.run.dir."
            )
    if "algo.time_conditioning" not in job.explicit_keys:
        job.config["algo"]["time_conditioning"] = started["model_config"]["time_conditioning"]
    optim = job.config["optim"]
    if "optim._target_" not in job.explicit_keys or optim["_target_"] == run["optim"]:
        stored = {key: value for key, value in run["recipe"].items() if key.startswith("optim.")}
        typed = {key: value for key, value in flatten({"optim": optim}).items() if key in job.explicit_keys}
        # Only the job's own settings may name code, so any other optimiser must be typed again.
        code = (target for key in stored.keys() - typed.keys() for _, target in _targets(stored[key], key))
        if all(_is_trusted(str(target)) for target in code):
            job.config["optim"] = {}
            for key, value in (stored | typed).items():
                keys.put(job.config, key, value)
