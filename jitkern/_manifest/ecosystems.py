"""What a manifest needs of an ecosystem whose kernels are adopted.

Each is a folder of `jitkern._adopt`, found by listing it, so that nothing outside names one. Its
`manifest` module is an `Ecosystem`, and must import without the library that it is for.
"""

import pkgutil
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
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


Finding = Wanted | Gap | Spare | Note


class Ecosystem(Protocol):
    SECTIONS: dict[str, Section]

    def wanted(self, manifest: "Manifest", arch: int) -> Iterator[Finding]: ...


@cache
def ecosystems() -> list[Ecosystem]:
    """Every ecosystem. Loading them also adds their kinds to `KINDS`."""
    with importing:
        folders = pkgutil.iter_modules(import_module("jitkern._adopt").__path__)
        names = [f"jitkern._adopt.{folder.name}.manifest" for folder in folders if folder.ispkg]
        return cast(list[Ecosystem], list(map(import_module, names)))
