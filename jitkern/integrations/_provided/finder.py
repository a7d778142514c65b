"""`JITKERN_PROVIDE`: finds our stand-ins ahead of any installed package of the same name.

Every process comes here at start-up if the variable is set, so this imports little.
"""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from jitkern._base.environment import PACKAGES, PROVIDE, chosen
from jitkern.integrations._provided import lacks


def install() -> None:
    try:
        finder = _Finder(chosen(PROVIDE, PACKAGES))
    except ValueError as error:
        # Raising here would stop pip and every other script.
        print(f"jitkern: {error}", file=sys.stderr)
        finder = _Finder(PACKAGES, str(error))
    sys.meta_path.insert(0, finder)


class _Finder:
    def __init__(self, packages: Collection[str], mistake: str = "") -> None:
        self.packages, self.mistake = packages, mistake

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        if self.mistake:  # not an ImportError, on which a host would take other kernels
            raise ValueError(self.mistake)
        spec = PathFinder.find_spec(name, path or [os.path.dirname(__file__)])
        # A probe with `importlib.util.find_spec` must get None, and an import the reason.
        if spec is None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(lacks(name))
        return spec

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Only by name, so that pip neither lists a stand-in nor takes it as installed."""
        if (name := (context.name or "").lower().replace("-", "_")) in self.packages:
            from jitkern.integrations._provided.metadata import StandIn

            yield StandIn(name)
