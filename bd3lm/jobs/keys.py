"""The keys that our YAML files define, and the nearest one to a key that they do not."""

import difflib
import functools
import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from bd3lm.settings import flatten

CONFIGS = Path(__file__).parent.parent / "configs"
BASE_FILES = (
    "config",
    "algo/bd3lm",
    "process/masked",
    "noise/auto",
    "data/pydoc",
    "sampling/bd3lm",
    "trainer/default",
    "model/micro",
)
# Parts, Lightning and callbacks add keys to these sections, and check them.
OPEN_SECTIONS = ("algo", "process", "noise", "model", "sampling", "optim", "trainer", "callbacks")


def flat(config: Any) -> dict[str, Any]:
    """Flatten a config, with its interpolations as they are written."""
    container: Any = OmegaConf.to_container(config)
    return flatten(container)


@functools.cache
def packaged(*files: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name in files:
        group, settings = name.split("/")[0], OmegaConf.load(CONFIGS / f"{name}.yaml")
        values |= flat(settings if group in ("config", "model") else OmegaConf.create({group: settings}))
    return {
        key: value for key, value in values.items() if not key.startswith("hydra.") and "defaults" not in key
    }


def base() -> dict[str, Any]:
    """Return the keys that every job has, with their defaults."""
    return packaged(*BASE_FILES)


def changed(values: dict[str, Any]) -> list[str]:
    """Return the keys of a complete config that differ from our defaults for its model."""
    model = [name for name in [f"model/{values.get('model.name')}"] if (CONFIGS / f"{name}.yaml").exists()]
    defaults = base() | packaged("optim/muon", *model)
    return [key for key, value in values.items() if defaults.get(key, "") != value]


def put(config: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(config.get(parent), dict):
            config[parent] = {}
        config = config[parent]
    config[name] = value


def is_under(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


def hint(key: str) -> str:
    """Return a sentence that leads from a key which a job lacks to the one meant, if there is one."""
    known = [*base(), *packaged("optim/muon")]
    if key in known:
        return ""
    if re.search(r"(^|\.)(ckpt|checkpoint|model_path|weights)(_?(path|dir|file))?$", key):
        return " Did you mean checkpoint?"
    paths = sorted(CONFIGS.glob("*/*.yaml"), key=lambda path: (path.stem != "hub", path))
    owners = [
        f"{group}={path.stem}"
        for path in paths
        if (group := path.parent.name) in ("algo", "data", "noise", "sampling")
        and key in packaged(f"{group}/{path.stem}")
    ]
    if owners:
        return f" It belongs to {' or '.join(owners[:3])}."
    section, _, name = key.rpartition(".")
    # A key in a real section is looked for there, and any other everywhere.
    near = [each for each in known if is_under(each, section)] or known
    ends = difflib.get_close_matches(name, {each.split(".")[-1] for each in near}, 1, 0.7)
    close = [each for each in near if each.split(".")[-1] in ends] or [
        each for each in known if each.endswith(f".{name}")
    ]
    return f" Did you mean {' or '.join(close)}?" if close else ""
