"""What a manifest needs of an ecosystem whose kernels are adopted.

Each is a folder of `jitkern._adopt`, found by listing it, so that nothing outside names one. Its
`manifest` module, if it records anything, is an `Ecosystem`. That must import without the library
that it is for.
"""

import pkgutil
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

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
    format: int = 1  # the first to have it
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
    unmet: Callable[[], Iterable[str]]


Finding = Wanted | Gap | Spare | Note | Requirement


class Ecosystem(Protocol):
    SECTIONS: dict[str, Section]

    def wanted(self, manifest: "Manifest", arch: int) -> Iterator[Finding]: ...


@cache
def ecosystems() -> list[Ecosystem]:
    """Every ecosystem. Loading them also adds their kinds to `KINDS`."""
    with importing:
        folders = pkgutil.iter_modules(import_module("jitkern._adopt").__path__)
        names = [f"jitkern._adopt.{folder.name}.manifest" for folder in folders if folder.ispkg]
        return cast(list[Ecosystem], [import_module(name) for name in names if find_spec(name)])
