"""Adds what a process uses to the manifest that `JITKERN_RECORD` names."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from jitkern import _manifest, _settings
from jitkern._events import warn_once
from jitkern._key import canonical_json
from jitkern._manifest import Row, Source
from jitkern._memo import Memo

_LOCK_SECONDS = 60

_recorded: Memo[tuple[Path, str], None] = Memo()


def record(section: str, row: Row, sources: Sequence[Source] = ()) -> None:
    """A worker goes on whatever happens to the manifest, and names each row that it loses."""
    if (path := _settings.current().record) is None:
        return

    def add() -> None:
        try:
            _add(Path(os.path.realpath(path)), section, row, sources)
        except (OSError, ValueError) as error:
            warn_once((path, row["op"]), f"cannot record {row['op']} in {path}: {error}")

    _recorded.once((path, canonical_json(row)), add)


def recorded_choice(problem: Row) -> Row | None:
    """The configuration that an earlier recording chose, whose kernels the manifest holds."""
    if path := _settings.current().record:
        with suppress(OSError, ValueError):  # `record` will say so
            for row in _manifest.read_or_start(path).rows["autotuned"]:
                if _manifest.same_problem(row, problem):
                    return dict(row["config"])
    return None


def _add(path: Path, section: str, row: Row, sources: Sequence[Source]) -> None:
    if not _manifest.read_or_start(path).add(section, row):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock"), _LOCK_SECONDS, fallback_to_soft=False):
        manifest = _manifest.read_or_start(path)
        manifest.sources.update((source.name, source) for source in sources)
        if manifest.add(section, row):
            data = manifest.encode()
            if len(data) > _manifest.MAX_BYTES:
                raise ValueError(f"a manifest may be at most {_manifest.MAX_BYTES >> 20} MiB")
            partial = path.with_name(f".{path.name}.part")
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
