"""What a manifest needs of an ecosystem whose kernels are adopted.

Each is a folder of `jitkern._adopt`, found by listing it, so that nothing outside names one. Its
`manifest` module, if it records anything, is an `Ecosystem`. That must import without the library
that it is for.
"""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from jitkern._base.environment import adoption_words
from jitkern._base.locking import importing
from jitkern._model.key import Key

Row = dict[str, Any]

if TYPE_CHECKING:
    from jitkern._manifest.format import Manifest


class Section(NamedTuple):
    """The fields of a section's rows."""

    required: dict[str, type]
    optional: dict[str, type]
    check: Callable[[Row], None] | None = None  # raises `ValueError` for what types cannot catch
    outcome: tuple[str, ...] = ("config",)  # a row that differs only in these replaces the other


class Wanted(NamedTuple):
    """An entry that a worker will ask for."""

    key: Key
    manifest: Path | None = None
    metadata: Row | None = None  # all that the entry holds, if no compiler makes it


class Gap(NamedTuple):
    """Something that a worker will ask for and that cannot be built."""

    op: str
    message: str


class Spare(NamedTuple):
    """An entry for calls that were not recorded. It may fail to compile, and is not counted."""

    key: Key
    lack: str  # what to tell the user if it is not cached


class Note(NamedTuple):
    """A way in which a call that was not recorded can miss."""

    op: str
    message: str


class Requirement(NamedTuple):
    """What a worker's installation must be like. Only a check asks, since a build's may differ."""

    op: str
    unmet: Callable[[], Iterable[str | Note]]  # each failure, and a note for what cannot be seen


Finding = Wanted | Gap | Spare | Note | Requirement


class Ecosystem(Protocol):
    SECTIONS: dict[str, Section]

    def wanted(self, manifest: "Manifest", arch: int) -> Iterator[Finding]: ...


@cache
def ecosystems() -> dict[str, Ecosystem]:
    """Each by its name in JITKERN_ADOPT. Loading them also adds their kinds to `KINDS`."""
    with importing:
        folders = pkgutil.iter_modules(import_module("jitkern._adopt").__path__)
        modules = {f.name: f"jitkern._adopt.{f.name}.manifest" for f in folders if f.ispkg}
        return {n: cast(Ecosystem, import_module(m)) for n, m in modules.items() if find_spec(m)}


def is_adopted(name: str, environment: Mapping[str, str]) -> bool:
    """Whether JITKERN_ADOPT names an ecosystem, or another that brings it along."""
    packages = (import_module(f"jitkern._adopt.{one}") for one in ecosystems())
    bringers = (p.__name__.rpartition(".")[2] for p in packages if name in getattr(p, "ALSO", ()))
    return not {name, "all", *bringers}.isdisjoint(adoption_words(environment))
