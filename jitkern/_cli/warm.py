"""`jitkern warm`: compile what the cache lacks, in parallel, with no GPU."""

from collections.abc import Iterator
from typing import Annotated

import typer

from jitkern._base.settings import current_settings
from jitkern._cli.common import (
    AsJson,
    CacheDir,
    Dtypes,
    Manifests,
    Modules,
    open_store,
    print_counts,
    tell,
    user_input,
)
from jitkern._warm.pool import Outcome
from jitkern._warm.selection import select, select_archs
from jitkern._warm.warming import COUNTS, MAX_JOBS, warm_selection


def warm(
    arch: Annotated[
        list[str],
        typer.Option(metavar="A", help="Such as sm_90, 9.0, '8.0;9.0' or native. May repeat."),
    ],
    op: Annotated[list[str] | None, typer.Option(metavar="O", help="Only this op.")] = None,
    dtype: Dtypes = None,
    module: Modules = None,
    manifest: Manifests = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", min=1, max=MAX_JOBS, help="By default, what CPUs and memory allow."
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compile nothing; fail if anything is missing.")
    ] = False,
    as_json: AsJson = False,
    cache_dir: CacheDir = None,
) -> None:
    """Compile the declared or recorded kernels that the cache lacks. Needs no GPU."""
    store = open_store()
    with user_input():
        archs = select_archs(arch, store, tell)
        selection = select(archs, op or [], dtype or [], module or [], manifest or [])
    result = warm_selection(selection, current_settings(), jobs, check, tell, _with_progress)
    print_counts({name: getattr(result, name) for name in COUNTS}, store, as_json)
    if not result:
        raise typer.Exit(1)


def _with_progress(outcomes: Iterator[Outcome], total: int) -> Iterator[Outcome]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        yield from progress.track(outcomes, total=total, description="Compiling")
