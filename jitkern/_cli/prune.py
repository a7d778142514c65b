"""`jitkern prune`: remove entries that are stale, long unused, or over a size."""

import sys
import time
from typing import Annotated

import typer

from jitkern._base.settings import current_settings
from jitkern._base.units import parse_duration, parse_size
from jitkern._cli import options
from jitkern._cli.contents import remove_all
from jitkern._cli.options import AsJson, BadUsage, CacheDir, Modules
from jitkern._cli.output import print_counts, tell
from jitkern._declare.registry import discover
from jitkern._storage.eviction import Usage, excess, usage
from jitkern._warm.staleness import staleness


def prune(
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="S",
            help="Remove the least recently used until the rest fit, such as 2GiB. "
            "By default, JITKERN_MAX_SIZE.",
        ),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="T", help="Remove those unused this long, such as 30d.")
    ] = None,
    stale: Annotated[
        bool,
        typer.Option("--stale", help="Remove those outdated by an edit or by another compiler."),
    ] = False,
    module: Modules = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would go, and remove nothing.")
    ] = False,
    as_json: AsJson = False,
    cache_dir: CacheDir = None,
) -> None:
    """Remove the entries that are stale, long unused, or over a size."""
    store = options.open_contents()
    cap = current_settings().max_size
    cap = cap if max_size is None else options.parse_option("--max-size", max_size, parse_size)
    age = (
        None
        if older_than is None
        else options.parse_option("--older-than", older_than, parse_duration)
    )
    if module and not stale:
        raise BadUsage("--module only has a use with --stale")
    if cap is None and age is None and not stale:
        tell("give --max-size, --older-than or --stale to remove any")

    with options.user_input():
        is_stale = staleness(store, discover(module or []), tell) if stale else lambda path: False
    unused_since = None if age is None else time.time() - age
    chosen: list[Usage] = []
    kept: list[Usage] = []
    for entry in usage(store):
        unused = unused_since is not None and entry.last_used <= unused_since
        (chosen if unused or is_stale(entry.path) else kept).append(entry)
    if cap is not None:
        over = excess(kept, cap)
        chosen, kept = chosen + over, kept[len(over) :]

    if dry_run:
        for entry in chosen:
            print(f"would remove {entry.path}", file=sys.stderr if as_json else sys.stdout)
    else:
        remove_all(store, [entry.path for entry in chosen])
    counts = {
        "removed": len(chosen),
        "removed_bytes": sum(entry.size for entry in chosen),
        "kept": len(kept),
        "kept_bytes": sum(entry.size for entry in kept),
    }
    if as_json:
        print_counts(counts, store, as_json)
    else:
        words = "{removed} {verb} ({removed_bytes} bytes), {kept} kept ({kept_bytes} bytes)"
        print(words.format(verb="to remove" if dry_run else "removed", **counts), "in", store)
