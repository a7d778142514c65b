"""What a manifest's rows come to on one arch, for `warm` to build or check."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jitkern._model.key import Key


class Wanted(NamedTuple):
    """An entry that a worker will ask for."""

    key: Key
    manifest: Path | None = None
    metadata: dict[str, Any] | None = None  # all that the entry holds, if no compiler makes it
    sha256: str | None = None  # of the host code that the manifest vouches for


class Gap(NamedTuple):
    """Something that a worker will ask for and that cannot be built."""

    op: str
    message: str


class Spare(NamedTuple):
    """An entry for calls that were not recorded. It may fail to compile, and is not counted."""

    key: Key
    lack: str  # what to tell the user if it is not cached
    detail: str = ""  # listed after that, with those of the others that lack the same


class Note(NamedTuple):
    """A way in which a call that was not recorded can miss."""

    op: str
    message: str


class Requirement(NamedTuple):
    """What a worker's installation must be like. Only a check asks, since a build's may differ."""

    op: str
    unmet: Callable[[], Iterable[str | Note]]  # each failure, and a note for what cannot be seen


Finding = Wanted | Gap | Spare | Note | Requirement
