"""The options that commands share, and the cache that they name."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, TypeVar

import typer

from jitkern._base.errors import DriverError, JitkernError
from jitkern._base.settings import configure, current_settings
from jitkern._cache.limits import MAX_JOBS
from jitkern._cli.output import tell
from jitkern._storage.store import Store, cache_store

T = TypeVar("T")


class BadUsage(JitkernError):
    """The user's mistake, which exits with status 2."""


@contextmanager
def user_input() -> Iterator[None]:
    """Inside, a `ValueError` is bad usage, and what the user's modules print goes to stderr."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (ValueError, DriverError) as error:
        raise BadUsage(error) from None


def _use_cache_dir(directory: str | None) -> None:
    if directory is not None:
        with user_input():
            configure(cache_dir=directory)


CacheDir = Annotated[
    str | None,
    typer.Option(
        "--cache-dir",
        metavar="DIR",
        callback=_use_cache_dir,
        help="The cache, in place of JITKERN_CACHE_DIR.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Dtypes = Annotated[list[str] | None, typer.Option("--dtype", metavar="D", help="Only this dtype.")]
Ops = Annotated[list[str] | None, typer.Option("--op", metavar="O", help="Only this op.")]
Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs", "-j", min=1, max=MAX_JOBS, help="By default, what CPUs and memory allow."
    ),
]
Manifests = Annotated[
    list[str] | None,
    typer.Option("--manifest", metavar="F", help="Only what JITKERN_RECORD wrote to this file."),
]
Modules = Annotated[
    list[str] | None,
    typer.Option(
        "--module", metavar="M", help="Add the kernels that a module or .py file declares."
    ),
]


def parse_option(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as wanted:
        raise BadUsage(f"{flag} must be {wanted}, not {text!r:.80}") from None


def open_store() -> Store:
    with user_input():
        return cache_store(current_settings())


def open_contents(*, required: bool = False) -> Store:
    """The cache, to read. An absent one counts as empty, with a note in case of a mistyped path."""
    store = open_store()
    if not store.directory.exists():
        absent = f"the cache {store} does not exist"
        if required:
            raise JitkernError(f"{absent}; run `jitkern warm` first")
        tell(absent)
    return store
