"""`jitkern explain`: why a worker would miss, and the command that would prevent it."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from jitkern._base.errors import DriverError
from jitkern._base.settings import Settings, current_settings
from jitkern._cache.explain import diagnose, remedy, warm_command
from jitkern._cli import options
from jitkern._cli.options import AsJson, CacheDir, Dtypes, Manifests, Modules
from jitkern._cli.output import print_json, tell
from jitkern._cuda.devices import arch_of
from jitkern._manifest.findings import Wanted
from jitkern._model.arch import KNOWN, arch_name
from jitkern._model.kinds import DeclaredChoice
from jitkern._storage.store import local_stores
from jitkern._warm.selection import Filter, select, select_archs, would_serve


def explain(
    op: Annotated[str, typer.Argument(metavar="OP", help="An op, or a function such as na3d.")],
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="A", help="By default the GPU's; with no GPU, those in the cache."),
    ] = None,
    dtype: Dtypes = None,
    tile: Annotated[str | None, typer.Option(metavar="T", help="Only this tile, as 64x32.")] = None,
    module: Modules = None,
    manifest: Manifests = None,
    as_json: AsJson = False,
    cache_dir: CacheDir = None,
) -> None:
    """Say which of an op's variants would miss, and how each differs from the nearest entry."""
    store = options.open_store()
    with options.user_input():
        archs = select_archs(arch, store, tell) if arch else _likely_archs()
        only, settings = Filter([op], dtype, module, manifest), current_settings()
        wanted, gaps, errors, *_ = select(archs, only, settings)
        if tile is not None:
            tiles = ", ".join(dict.fromkeys(one.key.tile for one in wanted))
            if not (wanted := [one for one in wanted if one.key.tile == tile.strip().lower()]):
                raise ValueError(f"unknown tile {tile!r:.80}; choose from {tiles}")
    rows = [_row(one, settings) for one in wanted]
    problems = [*dict.fromkeys(errors), *(gap.message for gap in gaps)]
    if as_json:
        print_json(rows + [{"op": op, "cached": False, "reason": text} for text in problems])
        return
    for one, row in zip(wanted, rows, strict=True):
        verdict = "cached" if row["cached"] else f"would miss. {row['reason']}"
        print(f"{one.key}{_values(one)}: {verdict}")
    missed = [one for one, row in zip(wanted, rows, strict=True) if not row["cached"]]
    remedies = (remedy(one.key, settings, one.manifest) for one in missed)
    for line in (*problems, *dict.fromkeys(remedies)):
        print(line)


def _likely_archs() -> tuple[int, ...]:
    with suppress(DriverError, ValueError):
        return (arch_of("native"),)
    stores = local_stores(current_settings())
    if archs := tuple(a for a in KNOWN if any(s.has_arch(arch_name(a)) for s in stores)):
        return archs
    raise ValueError("there is no GPU and the cache is empty, so give --arch")


def _values(wanted: Wanted) -> str:
    key = wanted.key
    values = {name: x for field in key.kind.listed for name, x in getattr(key, field).items()}
    if isinstance(key.kind, DeclaredChoice) and wanted.metadata:
        values = wanted.metadata["config"]
    hidden = "T" if key.args else None  # the label gives a declared kernel's dtype
    return "".join(f" {name}={value}" for name, value in values.items() if name != hidden)


def _row(wanted: Wanted, settings: Settings) -> dict[str, Any]:
    key = wanted.key
    row = {"op": key.op, "dtype": key.dtype, "tile": key.tile, "arch": arch_name(key.arch)}
    cached = would_serve(wanted, settings) is not None
    result: dict[str, Any] = {**row, "constants": key.constants, "cached": cached}
    if not cached:
        reason, nearest, differences = diagnose(key, settings)
        if wanted.metadata and nearest and not differences:
            reason = "The cache holds another choice than the manifest."
        result |= {"reason": reason, "nearest": nearest and str(nearest)}
        result |= {"differences": differences, "fix": warm_command(key, settings, wanted.manifest)}
    return result
