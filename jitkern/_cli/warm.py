"""`jitkern warm`: compile what the cache lacks, in parallel, with no GPU."""

from collections.abc import Iterator
from typing import Annotated

import typer

from jitkern._base.settings import configure, current_settings
from jitkern._cache.pool import Outcome
from jitkern._cli import options
from jitkern._cli.options import AsJson, CacheDir, Dtypes, Jobs, Manifests, Modules, Ops
from jitkern._cli.output import print_counts, progress_bars, tell
from jitkern._warm.selection import Filter, select, select_archs
from jitkern._warm.warming import COUNTS, warm_selection


def warm(
    arch: Annotated[
        list[str],
        typer.Option(metavar="A", help="Such as sm_90, 9.0, '8.0;9.0' or native. May repeat."),
    ],
    op: Ops = None,
    dtype: Dtypes = None,
    module: Modules = None,
    manifest: Manifests = None,
    jobs: Jobs = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compile nothing; fail if anything is missing.")
    ] = False,
    backward: Annotated[
        bool, typer.Option(help="Include the built-in kernels that only gradients need.")
    ] = True,
    neighbors: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="How many unrecorded variants of each Triton kernel to add."
        ),
    ] = None,
    as_json: AsJson = False,
    cache_dir: CacheDir = None,
) -> None:
    """Compile the declared or recorded kernels that the cache lacks. Needs no GPU."""
    store = options.open_store()
    with options.user_input():
        configure(neighbors=neighbors)
        archs = select_archs(arch, store, tell)
        settings = current_settings()
        selection = select(archs, Filter(op, dtype, module, manifest), settings, backward)
    result = warm_selection(selection, settings, jobs, check, tell, _with_progress)
    print_counts({name: getattr(result, name) for name in COUNTS}, store, as_json)
    if not result:
        raise typer.Exit(1)


def _with_progress(outcomes: Iterator[Outcome], total: int) -> Iterator[Outcome]:
    with progress_bars() as progress:
        yield from progress.track(outcomes, total=total, description="Compiling")
