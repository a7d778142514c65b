"""What the commands share: options, exit statuses and output."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from jitkern._base.errors import DriverError, JitkernError
from jitkern._base.settings import configure, current_settings
from jitkern._cache.limits import MAX_JOBS
from jitkern._storage.store import Store, cache_store

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

# Fitting a table to the terminal is slow, and no help with one that scrolls far off it.
_MOST_FOLDED_ROWS = 500


class BadUsage(JitkernError):
    """The user's mistake, which exits with status 2."""


def tell(message: object) -> None:
    sys.stderr.write(f"jitkern: {message}\n")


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


def progress_bars() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False)


def print_json(rows: Sequence[object]) -> None:
    print(json.dumps(rows, indent=2))


def print_counts(counts: dict[str, int], place: object, as_json: bool) -> None:
    words = ", ".join(f"{count} {name}" for name, count in counts.items())
    print(json.dumps(counts) if as_json else f"{words} in {place}")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(map(str, row)) for row in rows]
    if sys.stdout.isatty() and len(cells) <= _MOST_FOLDED_ROWS:
        _print_folded(columns, cells)
        return
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    for row in (columns, *cells):  # one row a line, for grep
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_folded(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)
