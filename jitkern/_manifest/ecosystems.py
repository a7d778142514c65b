"""What a manifest needs of an ecosystem whose kernels are adopted.

Each is a folder of `jitkern._adopt`, found by listing it, so that nothing outside names one. If it
records anything, its `manifest` module has `SECTIONS`, by name, and `wanted(manifest, arch)`, which
yields findings. That must import without the library that it is for.
"""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from jitkern._base.environment import adoption_words, ecosystem_names
from jitkern._base.locking import importing

Row = dict[str, Any]


class Section(NamedTuple):
    """The fields of a section's rows."""

    required: dict[str, type]
    optional: dict[str, type]
    check: Callable[[Row], None] | None = None  # raises `ValueError` for what types cannot catch
    outcome: tuple[str, ...] = ("config",)  # a row that differs only in these replaces the other


@cache
def ecosystems() -> dict[str, ModuleType]:
    """Each by its name in JITKERN_ADOPT. Loading them also adds their kinds to `KINDS`."""
    modules = {name: f"jitkern._adopt.{name}.manifest" for name in ecosystem_names()}
    with importing:
        return {name: import_module(one) for name, one in modules.items() if find_spec(one)}


def is_adopted(name: str, environment: Mapping[str, str]) -> bool:
    """Whether JITKERN_ADOPT names an ecosystem, or another that brings it along."""
    packages = (import_module(f"jitkern._adopt.{one}") for one in ecosystems())
    bringers = (p.__name__.rpartition(".")[2] for p in packages if name in getattr(p, "ALSO", ()))
    return not {name, "all", *bringers}.isdisjoint(adoption_words(environment))
