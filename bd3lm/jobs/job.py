"""One run's config, from which typed settings are read, and the warning for what none of them read."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from bd3lm.errors import UserError
from bd3lm.imports import import_all
from bd3lm.jobs import keys
from bd3lm.jobs.keys import is_under
from bd3lm.settings import Name, Settings, checked

log = logging.getLogger(__name__)
S = TypeVar("S", bound=Settings)

_ALIASES = {"sample_eval": "sample", "ppl_eval": "eval"}
_ALWAYS_READ = "mode", "resume", "hydra", "sweep_metric", "model.default_lr"
_ABSENT = object()


@dataclass
class Job:
    """The first four fields are plain values, so that they can be handed to other ranks as JSON.

    Attributes:
        overrides: the keys that the user typed or wrote into a YAML file, each with its name in a warning.
        explicit_keys: those, and the keys of the presets that the user picked. They win over a checkpoint's.
        references: for each key, what counts as used with it: the keys that it interpolates, and its preset.
        hydra_files: what goes into `.hydra/`, once the folder is this job's.
        owns_process: whether the job may tune the allocator.
        data_hash: under `data=run`, the hash that the validation documents had in that run.
    """

    config: dict[str, Any]
    overrides: dict[str, str]
    explicit_keys: list[str]
    references: dict[str, list[str]]
    folder: Path
    hydra_files: dict[str, str] = field(default_factory=dict)
    callbacks: Sequence[Any] = ()
    owns_process: bool = True
    data_hash: str | None = None
    _read: set[str] = field(default_factory=lambda: {*_ALWAYS_READ})
    _unused: dict[str, str] = field(default_factory=dict)

    @property
    def mode(self) -> str:
        mode = str(self.config["mode"])
        return _ALIASES.get(mode, mode)

    def record(self) -> dict[str, Any]:
        """Return what `run.json` and a checkpoint keep, for `resume=` and `data=run`."""
        return {"config": self.config, "chosen": self.explicit_keys, "cwd": str(Path.cwd())}

    def _take(self, key: str) -> Any:
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part, _ABSENT) if isinstance(value, dict) else _ABSENT
        self._read.add(key)
        return value

    def read(self, kind: type[S], /, only_explicit: bool = False, **values: Any) -> S:
        """Return the settings of `kind`, with the `values` that are no keys of the config."""
        for name in kind.model_fields.keys() - values.keys():
            value = self._take(kind.key(name))
            if value is not _ABSENT and (kind.key(name) in self.explicit_keys or not only_explicit):
                values[name] = value
        settings = kind(**values)
        self._unused |= settings.unused()
        return settings

    def value(self, key: str, annotation: Any) -> Any:
        """Return a setting that stands alone."""
        return checked(key, self._take(key), annotation)

    def explicit_names(self, section: str) -> list[str]:
        """Return the names within `section` that the user has set."""
        return [
            key.removeprefix(f"{section}.") for key in self.explicit_keys if key.startswith(f"{section}.")
        ]

    def import_modules(self) -> list[ModuleType]:
        """Import what `imports` names. Each module runs only once."""
        names = self.value("imports", Name | list[Name] | None) or []
        return import_all([names] if isinstance(names, str) else names)

    def uses(self, key: str) -> None:
        """Mark a key as used, although another reader has had no use for it."""
        self._unused.pop(key, None)

    def options(self, section: str, *shared: str) -> dict[str, Any]:
        """Return the keys that a part adds to `section`, and the `shared` keys that the user has set."""
        ours = {key.split(".")[1] for key in keys.base() if key.startswith(f"{section}.")}
        ours -= {name for name in shared if f"{section}.{name}" in self.explicit_keys}
        return {
            name: self._take(f"{section}.{name}")
            for name in self.config.get(section) or {}
            if name not in ours
        }

    def warn_of_unused(self, unused: Mapping[str, str]) -> None:
        """Warn once all settings are read. `unused` adds the keys that the model leaves without effect.

        A key that no job has is refused: the job would run without what the user meant by it.
        """
        unused = {**self._unused, **unused}

        def reason(key: str, seen: tuple[str, ...] = ()) -> str | None:
            users = (
                user for user, names in self.references.items() if any(is_under(key, name) for name in names)
            )
            if any(user not in seen and reason(user, (*seen, key)) is None for user in users):
                return None
            if idle := [why for parent, why in unused.items() if is_under(key, parent)]:
                return idle[0]
            return (
                None
                if any(is_under(key, parent) for parent in self._read)
                else f"mode={self.mode} has no use for it"
            )

        labels = defaultdict(list)
        for key, label in self.overrides.items():
            if why := reason(key):
                real = key in keys.base() or key.split(".")[0] in ("data", *keys.OPEN_SECTIONS)
                hint = keys.hint(key) if key in unused or not real else ""
                if not real or hint.startswith(" Did you mean"):
                    raise UserError(f"There is no setting {key}.{hint}")
                labels[why, hint].append(label)
        for (why, hint), names in labels.items():
            log.warning("%s will have no effect: %s.%s", ", ".join(names), why, hint)
