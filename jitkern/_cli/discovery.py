"""Finds declared kernels: the built-in ones, those that packages announce, and `--module`s."""

import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from jitkern._cli.common import BadUsage, Failure
from jitkern._kernel import Kernel, declared
from jitkern._replay import import_declarations

ENTRY_POINT_GROUP = "jitkern.kernels"


def discover(modules: Sequence[str]) -> list[Kernel]:
    with redirect_stdout(sys.stderr):  # what a module prints must not spoil --json
        importlib.import_module("jitkern._builtin")
        for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            try:
                point.load()
            except Exception as error:
                raise Failure(f"cannot load the kernels of {point.value}: {error!r}") from None
        for module in modules:
            try:
                import_declarations(module)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise BadUsage(f"cannot import --module {module}: {cause}") from None
    return list(declared)
