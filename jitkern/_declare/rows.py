"""The rows of a manifest's "declared" section, as a recording writes them."""

import os
from contextlib import suppress
from pathlib import Path

from jitkern._base.errors import CompileError
from jitkern._base.events import warn_once
from jitkern._declare.declaration import Declaration, families
from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import arch_name


def variant_row(kernel: Declaration, tile: str, values: Row, arch: int, manifest: Path) -> Row:
    row: Row = {"op": kernel.op, "dtype": values["dtype"], "tile": tile}
    if choices := {name: values[name] for name in (*kernel.constants, *kernel.types)}:
        row["values"] = choices
    row |= {"arch": arch_name(arch), "source": kernel.source.name}
    with suppress(CompileError):  # the source of a kernel for another arch may be absent
        if environment := kernel.variables():
            row["environment"] = environment
    if kernel.is_built_in:
        if (revision := families[kernel.op].revision) > 1:
            row["revision"] = revision
    elif kernel.module is None:
        reason = "no module declares it as it is imported, so `jitkern warm` will need --module"
        warn_once((kernel, manifest), f"{kernel.op} cannot be replayed alone: {reason}")
    elif os.path.isabs(kernel.module):
        row["module"] = os.path.relpath(kernel.module, os.path.realpath(manifest.parent))
    else:
        row["module"] = kernel.module
    return row
