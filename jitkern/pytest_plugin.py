"""The `jitkern_cache` fixture. pytest loads this in every suite, so it imports nothing of ours."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

__all__ = ["TemporaryCache", "jitkern_cache"]


class TemporaryCache:
    """A test's own cache at `path`. The counts are this process's, since the test began."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def hits(self) -> int:
        """Look-ups answered by any tier. Launching a loaded kernel needs no look-up."""
        return _count("hits")

    @property
    def compiles(self) -> int:
        return _count("compiles")

    @property
    def fallbacks(self) -> int:
        """Specialised variants that could not be built or loaded."""
        return _count("fallbacks")

    def clear_memory(self) -> None:
        """Forget what a new process would not know. Files, settings, hooks and counts stay."""
        from jitkern._base.events import counts, hooks
        from jitkern._base.memo import forget
        from jitkern._base.settings import overrides

        forget(keep=[counts, hooks, overrides])


def _count(event: str) -> int:
    from jitkern._base.events import counts

    return int(counts.get(event, 0))


@pytest.fixture
def jitkern_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[TemporaryCache]:
    """An empty kernel cache with default settings, for this test and the processes it starts."""
    from jitkern._adopt._shared.patching import temporary_adoptions
    from jitkern._base.memo import set_aside
    from jitkern._base.settings import VARIABLES, log
    from jitkern._declare.registry import temporary_declarations

    path = tmp_path_factory.mktemp("jitkern")
    level = log.level
    with (
        pytest.MonkeyPatch.context() as patch,
        set_aside(),
        temporary_declarations(),
        temporary_adoptions(),
    ):
        for name, variable in VARIABLES.items():
            if name != "log" and variable in os.environ:
                patch.delenv(variable)
        patch.setenv(VARIABLES["cache_dir"], str(path))
        yield TemporaryCache(path)
    log.setLevel(level)
