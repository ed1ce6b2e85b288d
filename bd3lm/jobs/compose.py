"""From Hydra's composed config to a `Job`: its values, and where each came from."""

import contextlib
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from bd3lm.errors import UserError, first_line, not_one_of
from bd3lm.evaluation.runs import GROUP_KEYS, TRAINING_MODES
from bd3lm.jobs import keys
from bd3lm.jobs.job import Job
from bd3lm.jobs.resume import resumed
from bd3lm.settings import checked, flatten

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError)
_PACKAGE = "pkg://bd3lm.configs"
# A complete config has these sections. Any other that it lacks, such as a newer mode's, has its defaults.
_NEEDED = {"algo", "process", "noise", "data", "sampling", "optim", "trainer", "model", "loader", "training"}
_TEXTS: tuple[str, ...] = ("sampling.prompt", "sampling.template", "sampling.regex", "rl.regex", "eval.regex")
_TEXTS += ("chat.system", "data.marker")
_PATHS = (
    "checkpoint",
    "resume",
    "data.train",
    "data.valid",
    "data.cache_dir",
    "report.runs",
    "sampling.stop",
)


def _run_name(mode: object, resumable: bool = True) -> str:
    """A requeued Slurm job keeps its id, and so each of its commands finds its own checkpoint."""
    if (job := os.environ.get("SLURM_JOB_ID")) and mode in TRAINING_MODES and resumable:
        command = hashlib.sha256(repr(sys.argv[1:]).encode()).hexdigest()[:8]
        owner = Path(f"outputs/.slurm-{job}")
        owner.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            owner.symlink_to(command)  # Atomic, so the job's first command gets the plain name.
        return f"slurm-{job}" if owner.readlink().name == command else f"slurm-{job}-{command}"
    name = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{re.sub(r'[^a-z_]', '', str(mode))[:20]}-{os.getpid()}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Path("outputs", name).exists())


def rate_in_mode(mode: str, rate: float) -> float:
    """A policy gradient is far noisier than a likelihood's, so mode=rl starts from a lower rate."""
    return rate / 30 if mode == "rl" else rate


def _decay_of(mode: str, target: str, decay: float) -> float:
    """Muon needs weight decay. Another optimiser that inherits the key may read it as a penalty on the loss.

    Under mode=rl, it is the KL term that holds the weights.
    """
    return decay if mode != "rl" and target == "bd3lm.training.optimizers.Muon" else 0.0


# On import, because a launcher's workers import this module and never call `main`.
OmegaConf.register_new_resolver("run_name", _run_name, replace=True, use_cache=True)
OmegaConf.register_new_resolver("bd3lm.if", lambda condition, yes, no: yes if condition else no, replace=True)
OmegaConf.register_new_resolver("bd3lm.rate", rate_in_mode, replace=True)
OmegaConf.register_new_resolver("bd3lm.decay", _decay_of, replace=True)


def _loader(sources: Sequence[tuple[str, str]]) -> ConfigLoaderImpl:
    """Return Hydra's own loader, without its global state."""
    Plugins.instance()  # It registers the kinds of source.
    search_path = ConfigSearchPathImpl()
    for provider, path in sources:
        search_path.append(provider, path)
    return ConfigLoaderImpl(search_path)


def compose(overrides: Sequence[str], config_dir: str | os.PathLike[str] | None) -> Job:
    """Return the job that the command line would make of these arguments."""
    own = [] if config_dir is None else [("command-line", f"file://{Path(config_dir).absolute()}")]
    loader = _loader([("hydra", "pkg://hydra.conf"), ("main", _PACKAGE), *own, ("schema", "structured://")])
    setup_globals()
    checked("overrides", list(overrides), list[str])
    try:
        config = loader.load_configuration("config", list(overrides), RunMode.RUN, from_shell=False)
        if "run_name" in keys.flat(config.hydra.run)["dir"]:  # In one Slurm job, each call is another run.
            config.hydra.run.dir = "outputs/${run_name:${mode},false}"
        jobs, context = [], HydraContext(loader, Callbacks(config))
        result = run_job(
            lambda task: jobs.append(job_of(task)), config, "hydra.run.dir", None, context, False
        )
        if not jobs:
            raise result._return_value
    except HYDRA_ERRORS as error:
        raise UserError(explain(error, overrides)) from None
    return jobs[0]


def job_of(config: DictConfig) -> Job:
    """Make a `Job` of the config that Hydra is running."""
    hydra, raw = HydraConfig.get(), keys.flat(config)
    typed = {key: text for key, _, text in (line.lstrip("+").partition("=") for line in hydra.overrides.task)}
    if removed := [key[1:] for key in typed if any(keys.is_under(f"~{ours}", key) for ours in keys.base())]:
        raise UserError(f"The setting {removed[0]} cannot be removed.")
    closed = {key.split(".")[0] for key in keys.base() if "." in key} - set(keys.OPEN_SECTIONS)
    for key in raw.keys() - keys.base().keys() - keys.packaged("data/hub").keys():
        if key.split(".")[0] in closed:
            raise UserError(f"There is no setting {key}.{keys.hint(key)}")
    overrides, explicit_keys, references = _origins(raw)
    if lacking := _NEEDED - config.keys():
        raise UserError(
            f"The config lacks {min(lacking)}. To add YAML files of your own to ours, use --config-dir."
        )
    with open_dict(config):  # A key that a complete config of the user's leaves out has its default.
        for key, default in keys.base().items():
            if key not in raw and OmegaConf.select(config, key) is None:
                OmegaConf.update(config, key, default)
    try:
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}. A literal ${{ is written \\${{.") from error
    for key in typed.keys() & {*_TEXTS, *_PATHS}:  # Hydra reads 007, 2024_01 and [a] as data.
        *parents, name = key.split(".")
        section = resolved[parents[0]] if parents else resolved
        if not isinstance(section[name], str | None if key in _TEXTS else str | list | dict | None):
            section[name] = typed[key]
    for key, value in (raw | {"hydra": OmegaConf.to_container(hydra)}).items():
        for dots, name in re.findall(r"\$\{(?:oc\.select:)?(\.*)([\w.]+)", str(value)):
            references.setdefault(key, []).append(".".join([*key.split(".")[: -len(dots)], name]))
    job = Job(
        resolved, overrides, explicit_keys, references, Path(hydra.runtime.output_dir), hydra_files(config)
    )
    if job.config["resume"] is None:
        return job
    return resumed(job, folder_is_named=any("hydra.run.dir=" in line for line in hydra.overrides.hydra))


def hydra_files(config: DictConfig) -> dict[str, str]:
    """Return what Hydra would write into `.hydra/`."""
    parts = {
        "config": config,
        "hydra": HydraConfig.instance().cfg,
        "overrides": HydraConfig.get().overrides.task,
    }
    return {f"{name}.yaml": OmegaConf.to_yaml(part) for name, part in parts.items()}


def _origins(raw: dict[str, Any]) -> tuple[dict[str, str], list[str], dict[str, list[str]]]:
    """Return a job's `overrides` and `explicit_keys`, and the preset that each preset's key comes from."""
    hydra = HydraConfig.get()
    loader = _loader(
        [(each.provider, f"{each.schema}://{each.path}") for each in hydra.runtime.config_sources]
    )
    arguments: Any = OmegaConf.to_container(hydra.overrides.task)
    plan = loader.compute_defaults_list(hydra.job.config_name, arguments, RunMode.RUN)
    used = [default for default in plan.defaults if not str(default.config_path).startswith("hydra/")]
    files: dict[str, Any] = {
        str(d.config_path): loader.repository.load_config(str(d.config_path)) for d in used
    }
    overrides = [key for line in plan.config_overrides for key in flatten({line.key_or_group: line.value()})]
    overrides = ["data.valid" if keys.is_under(key, "data.valid") else key for key in overrides]
    # A copy of all our configs stands in for them: only its changes show what the user meant.
    copied = "config" not in files or files["config"].path != _PACKAGE
    overrides += keys.changed(raw) if copied else []
    presets: dict[str, list[str]] = {}
    for default in used:
        name = str(default.config_path)
        file, group = files[name], name.split("/")[0]
        written = [
            key.lstrip(".") for key in keys.flat(OmegaConf.create({default.package or "": file.config}))
        ]
        ours = file.path == _PACKAGE or (copied and file.provider == "main")
        if not ours or (
            group not in GROUP_KEYS and name != ("config" if not copied else hydra.job.config_name)
        ):
            overrides += written
        elif group in ("algo", "process", "data", "sampling") and name not in keys.BASE_FILES:
            presets |= {key: [GROUP_KEYS[group]] for key in written}
    labels = {key: key for key in overrides if key in raw}
    picked = ["model.name"] if raw.get("model.name") != "micro" else []
    for group, origin in plan.overrides.override_metadata.items():
        if GROUP_KEYS.get(group) in raw:
            picked.append(GROUP_KEYS[group])
            if origin.external_override or files[str(origin.containing_config_path)].path != _PACKAGE:
                labels[GROUP_KEYS[group]] = f"{group}={plan.overrides.override_choices[group]}"
    return labels, sorted({*labels, *presets, *picked}), presets


def explain(error: Exception, arguments: Sequence[str]) -> str:
    """Return why Hydra could not make a job of `arguments`."""
    advice = "\nPut text in quotes, as in 'key=\"a, b\"'. To sweep over values, add -m."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return str(not_one_of(group, choice, error.options, " Add --config-dir for YAML files of your own."))
    if isinstance(error, OverrideParseException):
        return f"Cannot read the argument {error.override}{advice}"
    if isinstance(error, HydraException) and isinstance(error.__cause__, AttributeError):
        key = getattr(error.__cause__, "full_key", "")
        is_open = "." in key and key.split(".")[0] in keys.OPEN_SECTIONS
        advice = f" If it is an option of the part that you chose, write +{key}." if is_open else ""
        return f"There is no setting {key}.{keys.hint(key) or advice}"
    unquoted = isinstance(error, HydraException) and any("," in argument for argument in arguments)
    text = str(error) or str(error.__cause__)
    return first_line(error) + advice if unquoted else " ".join(text.splitlines()[:2])
