"""The commands that show and remove things: `ls`, `ops`, `verify` and `clear`."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from jitkern._base.errors import DamagedEntry
from jitkern._cli.options import AsJson, CacheDir, Modules, open_contents, user_input
from jitkern._cli.output import print_counts, print_json, print_table, tell
from jitkern._declare.registry import discover
from jitkern._manifest.ecosystems import ecosystems
from jitkern._model.entry import Entry
from jitkern._model.key import NO_DTYPE
from jitkern._model.kinds import KINDS
from jitkern._storage.store import Store

_REMOVALS_AT_ONCE = 8
_OF_RECIPE = "op", "dtype", "tile", "arch", "compiler"


def read_all(store: Store) -> Iterator[tuple[Path, Entry | Exception]]:
    for path in store.paths():
        try:
            if entry := store.read(path):
                yield path, entry
        except (DamagedEntry, OSError) as error:
            yield path, error


def remove_all(store: Store, paths: Sequence[Path]) -> None:
    """Remove entries in parallel, since each removal mostly waits for the disk."""
    with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as pool:
        list(pool.map(store.remove, paths))
    store.sweep()


def _values(constants: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in constants.items())


def _runs_on(kind: str) -> str:
    ecosystems()  # for their kinds
    return "unknown" if kind not in KINDS else "host" if KINDS[kind].runs_on_host else "gpu"


def ls(as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """List the entries in the cache."""
    rows: list[dict[str, Any]] = []
    store = open_contents()
    for path, entry in read_all(store):
        if isinstance(entry, Exception):
            tell(f"skipping {path}: {entry}")
            continue
        if (status := store.status(path)) is None:
            continue
        recipe = entry.recipe
        types = {name: dtype for name, dtype in recipe.get("types", {}).items() if name != "T"}
        rows.append(
            {name: recipe[name] for name in _OF_RECIPE}
            | {
                "compiler_version": entry.compiler_version,
                "constants": recipe.get("constants", {}) | types,
                "path": str(path),
                "bytes": status.st_size,
                "runs_on": _runs_on(recipe["compiler"]),
            }
        )
    if as_json:
        print_json(rows)
    else:
        columns = (*_OF_RECIPE, "compiler_version", "bytes", "runs_on")
        table = ([*(row[name] for name in columns), _values(row["constants"])] for row in rows)
        print_table((*columns, "constants"), table)


def ops(module: Modules = None, as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """List the declared ops. With --json, each of their kernels and its variants."""
    with user_input():
        kernels = sorted(discover(module or []), key=lambda kernel: kernel.op)
    rows: list[dict[str, Any]] = [
        {
            "op": kernel.op,
            "source": str(kernel.source),
            "compiler": kernel.compiler,
            "archs": kernel.arch_text(),
            "variants": [{"tile": v.tile, **v.values()} for v in kernel.variants()],
        }
        for kernel in kernels
    ]
    if as_json:
        print_json(rows)
        return

    table = []
    for op, group in itertools.groupby(kernels, key=lambda kernel: kernel.op):
        family = list(group)
        variants = [variant for kernel in family for variant in kernel.variants()]
        dtypes = [v.dtype for v in variants if v.dtype != NO_DTYPE] or [NO_DTYPE]
        # A kernel whose archs are all another's adds nothing.
        widest = [k for k in family if not any({*k.archs} < {*other.archs} for other in family)]
        choices = dtypes, sorted(k.compiler for k in family), [k.arch_text() for k in widest]
        table.append(
            [op, len(family), len(variants), *(", ".join(dict.fromkeys(c)) for c in choices)]
        )
    print_table(("op", "kernels", "variants", "dtypes", "compilers", "archs"), table)


def verify(
    fix: Annotated[bool, typer.Option("--fix", help="Remove the damaged entries.")] = False,
    as_json: AsJson = False,
    cache_dir: CacheDir = None,
) -> None:
    """Check every entry against its checksum."""
    store = open_contents()
    counts = dict.fromkeys(("sound", "damaged", "unreadable", "removed"), 0)
    for path, entry in read_all(store):
        if isinstance(entry, Entry):
            counts["sound"] += 1
            continue
        damaged = isinstance(entry, DamagedEntry)
        counts["damaged" if damaged else "unreadable"] += 1
        print(f"{path}: {entry}", file=sys.stderr if as_json else sys.stdout)
        if fix and damaged:
            store.remove(path)
            counts["removed"] += 1
    if fix:
        store.sweep()
    print_counts(counts, store, as_json)
    if counts["unreadable"] or counts["damaged"] > counts["removed"]:
        raise typer.Exit(1)


def clear(as_json: AsJson = False, cache_dir: CacheDir = None) -> None:
    """Remove every entry, and nothing that is not jitkern's."""
    store = open_contents()
    paths = list(store.paths())
    remove_all(store, paths)
    print_counts({"removed": len(paths)}, store, as_json)
