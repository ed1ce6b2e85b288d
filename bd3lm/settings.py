"""Typed settings. They are checked once, when they are made, and a mistake names its key."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from bd3lm.errors import UserError

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
AutoFlag = bool | Literal["auto"]
# YAML reads a column or a folder called 2024 as a number.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]


class Settings(BaseModel):
    """Annotated attributes are the settings. They are never converted from another type, nor changed.

    Attributes:
        section: the part of the config that holds them.
        config_keys: the full keys of those that stand in another part.
    """

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)
    section: ClassVar[str] = ""
    config_keys: ClassVar[dict[str, str]] = {}

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise explain(error, self.key) from None

    @classmethod
    def key(cls, name: str) -> str:
        return cls.config_keys.get(name, f"{cls.section}.{name}".lstrip("."))

    def unused(self) -> dict[str, str]:
        """Return the keys that the other settings leave without effect, each with the reason."""
        return {}


def checked(key: str, value: object, annotation: Any) -> Any:
    """Check one value by the same rules as a setting."""
    try:
        return TypeAdapter(annotation).validate_python(value, strict=True)
    except ValidationError as error:
        raise explain(error, lambda _: key) from None


def explain(error: ValidationError, key_of: Callable[[str], str]) -> UserError:
    """Word the first mistake as a sentence. A value that may have several types gets the demands of each."""
    first = error.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), UserError):
        return cause
    key = key_of(str(first["loc"][0]) if first["loc"] else "")
    if first["type"] == "missing":
        return UserError(f"The setting {key} cannot be removed or left out. Give it, as in +{key}=...")
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return UserError(f"There is no setting {key}.")
    alike = (problem for problem in error.errors() if key_of(str((*problem["loc"], "")[0])) == key)
    demands = ", or ".join(dict.fromkeys(problem["msg"].removeprefix("Input ") for problem in alike))
    if isinstance(limit := first.get("ctx", {}).get("le"), int):
        demands = demands.replace(str(limit), f"{limit:,}")
    return UserError(f"{key}={first['input']} {demands}.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested config by dotted key. The named sets of `data.valid` stay one value."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= (
            flatten(value, f"{key}.") if isinstance(value, Mapping) and key != "data.valid" else {key: value}
        )
    return flat
