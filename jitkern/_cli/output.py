"""What the commands print: results to stdout, and progress and errors to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Fitting a table to the terminal is slow, and no help with one that scrolls far off it.
_MOST_FOLDED_ROWS = 500


def tell(message: object) -> None:
    sys.stderr.write(f"jitkern: {message}\n")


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
