"""One run's settings, and which of them the user chose."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bd3lm.errors import UserError, check_choice, check_int, first_line
from bd3lm.evaluation.runs import flatten

CONFIGS = Path(__file__).parent.parent / "configs"
MODES = ("train", "sample", "eval", "embed", "prepare", "report")
_TEXTS = ("sampling.prompt", "sampling.template")
_PATHS = ("checkpoint", "data.train", "data.valid", "data.cache_dir", "report.runs")
_OPEN_GROUPS = ("trainer", "optim", "noise", "sampling")  # Their classes check their keys.
_ALIASES = {"sample_eval": "sample", "ppl_eval": "eval"}


@dataclass(frozen=True)
class Job:
    """Plain values only, so that it can be handed to other ranks as JSON.

    Attributes:
        chosen: the keys and groups that the user set. The rest may come from a checkpoint.
    """

    config: dict[str, Any]
    chosen: list[str]
    folder: Path

    def __getitem__(self, key: str) -> Any:
        value: Any = self.config
        for part in key.split("."):
            value = value[part]
        return value

    @property
    def mode(self) -> str:
        mode = str(self["mode"])
        return _ALIASES.get(mode, mode)

    def check(self) -> None:
        check_choice("strategy", self["strategy"], ("auto", "ddp", "fsdp"))
        if self["then"] and self.mode != "train":
            raise UserError("then= goes with mode=train.")
        if self["checkpoint"] == "":
            raise UserError("This run needs checkpoint= to name a model folder, a run or a .ckpt.")
        check_int("seed", self["seed"], 0, 2**63 - 1)

    @classmethod
    def from_hydra(cls, config: DictConfig) -> "Job":
        hydra = HydraConfig.get()
        typed = {
            key.lstrip("+~"): text for key, _, text in (line.partition("=") for line in hydra.overrides.task)
        }
        raw = _flat(config)
        model = CONFIGS / "model" / f"{hydra.runtime.choices.get('model')}.yaml"
        _check_keys(raw)
        defaults = _packaged("config", "algo/bd3lm", "data/pydoc")
        defaults |= _flat(OmegaConf.load(model)) if model.exists() else {}
        chosen = {*typed, *(key for key, value in defaults.items() if raw.get(key, value) != value)}
        folders = [
            CONFIGS,
            *(Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"),
        ]
        for folder in folders:  # An experiment may set a key to its default, and mean it.
            if (
                experiment := folder / "experiment" / f"{hydra.runtime.choices.get('experiment')}.yaml"
            ).exists():
                chosen.update(_flat(OmegaConf.load(experiment)))
        if raw.get("model.name") != "micro":
            chosen.add("model")
        try:
            resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise UserError(
                f"{error.full_key}: {first_line(error)}. A literal ${{ is written \\${{."
            ) from error
        for key in _TEXTS + _PATHS:  # Hydra reads 007, 2024_01 and [a] as data.
            *parents, name = key.split(".")
            section = resolved[parents[0]] if parents else resolved
            if key in typed and not isinstance(
                section[name], str | None if key in _TEXTS else str | list | None
            ):
                section[name] = typed[key]
        return cls(resolved, sorted(chosen), Path(hydra.runtime.output_dir))


def _packaged(*names: str) -> dict[str, Any]:
    """The flat settings of some of our config files."""
    flat: dict[str, Any] = {}
    for name in names:
        group = name.split("/")[0]
        prefix = "" if group in ("config", "model") else f"{group}."
        flat |= {
            prefix + key: value for key, value in _flat(OmegaConf.load(CONFIGS / f"{name}.yaml")).items()
        }
    return {key: value for key, value in flat.items() if key.split(".")[0] not in ("defaults", "hydra")}


def _required() -> dict[str, Any]:
    return _packaged("config", "algo/bd3lm", "data/pydoc", "model/micro", "trainer/default", "sampling/bd3lm")


def no_such_setting(key: str) -> UserError:
    for path in sorted(CONFIGS.glob("*/*.yaml"), key=lambda path: path.stem != "hub"):
        group = path.parent.name
        if group in ("data", "noise", "sampling") and key in _packaged(f"{group}/{path.stem}"):
            return UserError(f"{key} is a setting of {group}={path.stem}: add that.")
    close = difflib.get_close_matches(key, [*_required(), "optim.lr"], n=1, cutoff=0.8)
    other = (
        f"Lightning's other arguments are added as +{key}." if key.startswith("trainer.") else "See --help."
    )
    return UserError(f"There is no setting {key}. " + (f"Did you mean {close[0]}?" if close else other))


def _check_keys(flat: dict[str, Any]) -> None:
    """With + and ~, Hydra adds keys that nothing reads and removes ones that we need."""
    required = _required()
    if missing := [key for key in [*required, "noise.name", "optim._target_"] if key not in flat]:
        raise UserError(f"The setting {missing[0]} cannot be removed.")
    known = required | _packaged("data/hub")
    closed = {key.split(".")[0] for key in required if "." in key} - set(_OPEN_GROUPS)
    if unknown := [key for key in flat if key.split(".")[0] in closed and key not in known]:
        raise no_such_setting(unknown[0])


def _flat(config: Any) -> dict[str, Any]:
    container: Any = OmegaConf.to_container(config)
    return flatten(container)
