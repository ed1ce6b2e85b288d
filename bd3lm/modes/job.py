"""One run's settings, and which of them the user chose."""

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
        check_choice("mode", self.mode, MODES)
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
        defaults = _flat(OmegaConf.load(CONFIGS / "config.yaml")) | {
            "algo.name": "bd3lm",
            "data.name": "pydoc",
        }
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
        for key in ("sampling.prompt", "sampling.template", "checkpoint"):  # Hydra reads 007 and [a] as data.
            *parents, name = key.split(".")
            section = resolved[parents[0]] if parents else resolved
            if key in typed and not isinstance(section[name], str | None):
                section[name] = typed[key]
        return cls(resolved, sorted(chosen), Path(hydra.runtime.output_dir))


def _flat(config: Any) -> dict[str, Any]:
    container: Any = OmegaConf.to_container(config)
    return flatten(container)
