"""Finds the entries that may stand in for a key, without reading an op's other entries.

A kind sorts its keys into *families*. `v1/catalog/<arch>/<op>` has a line for each key: its folder,
its family and a summary. The file only saves time: the folders say what is cached, and a key that
has no line, as after an import, is read and given one.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from jitkern._base.errors import DamagedEntry
from jitkern._base.files import replacing
from jitkern._base.memo import Memo
from jitkern._base.settings import current_settings
from jitkern._model.key import Key
from jitkern._model.kinds import KINDS
from jitkern._storage.store import ROOT, Store, folder_name, local_stores

T = TypeVar("T")

_NO_FAMILY = "-"
_SPARE_LINES = 1000  # of removed entries, beyond which the file is written anew


def _line(recipe: Mapping[str, Any]) -> str:
    describe = getattr(KINDS.get(recipe["compiler"]), "catalogued", None)
    family, summary = describe(recipe) if describe else (_NO_FAMILY, None)
    return f"{folder_name(recipe).rpartition('/')[2]} {family} {json.dumps(summary)}\n"


def _file(store: Store, arch: str, op: str) -> Path:
    return store.directory / ROOT / "catalog" / arch / op


def _append(path: Path, lines: Iterable[str]) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.makedirs(path.parent, exist_ok=True)
        with open(path, "a") as file:
            file.write("".join(lines))


def add(store: Store, recipe: Mapping[str, Any]) -> None:
    _append(_file(store, recipe["arch"], recipe["op"]), [_line(recipe)])


class _Catalog:
    """That of one op on one arch, in one directory."""

    def __init__(self, store: Store, arch: str, op: str, may_write: bool) -> None:
        self._store, self._may_write = store, may_write
        self._folder, self._file = store.directory / ROOT / arch / op, _file(store, arch, op)
        self._state: object = None
        self._lines: dict[str, str] | None = None
        self._present: dict[str, str] = {}  # each folder's family
        self._unread: set[str] = set()  # a writer makes the folder before the entry
        self.families: dict[str, dict[str, str]] = defaultdict(dict)  # each folder's summary
        self.changes: dict[str, int] = defaultdict(int)  # of each family

    def refresh(self) -> None:
        names, state = set(), None
        with suppress(OSError):
            status = self._folder.stat()
            if (state := (status.st_mtime_ns, status.st_nlink, status.st_size)) != self._state:
                names = set(os.listdir(self._folder))
        if state != self._state:
            self._state, self._unread = state, names - self._present.keys()
            for name in self._present.keys() - names:
                del self.families[family := self._present.pop(name)][name]
                self.changes[family] += 1
        if self._unread:
            self._take_in()

    def _take_in(self) -> None:
        lines, new = self._listed(), []
        for name in list(self._unread):
            if name not in lines and (line := self._read(name)):
                lines[name] = line.partition(" ")[2].rstrip()
                new.append(line)
            if name in lines:
                family, _, summary = lines[name].partition(" ")
                self._present[name], self.families[family][name] = family, summary
                self.changes[family] += 1
                self._unread.remove(name)
        if self._may_write and new:
            _append(self._file, new)
        if self._may_write and len(lines) > 2 * len(self._present) + _SPARE_LINES:
            self._lines = {name: lines[name] for name in self._present}
            partial = self._file.with_name(f".{os.urandom(8).hex()}")
            with suppress(OSError), replacing(self._file, partial) as file:
                file.write("".join(f"{name} {lines[name]}\n" for name in self._present).encode())

    def _listed(self) -> dict[str, str]:
        if self._lines is None:
            self._lines = {}
            with suppress(OSError, ValueError):
                parts = (line.partition(" ") for line in self._file.read_text().split("\n")[:-1])
                self._lines = {name: rest for name, _, rest in parts}
        return self._lines

    def _read(self, name: str) -> str | None:
        with suppress(OSError):
            for file in os.listdir(self._folder / name):
                with suppress(DamagedEntry):
                    if entry := self._store.read(self._folder / name / file):
                        return _line(entry.recipe)
        return None

    def summaries(self, family: str) -> dict[str, Any]:
        texts = self.families[family]
        with suppress(ValueError):
            return dict(zip(texts, json.loads(f"[{','.join(texts.values())}]"), strict=True))
        lines = ((name, self._read(name)) for name in texts)  # a line was cut short
        return {name: json.loads(line.split(" ", 2)[2]) for name, line in lines if line}


_catalogs: Memo[object, _Catalog] = Memo()
_tables: Memo[object, tuple[object, Any]] = Memo()


def family_of(key: Key, arrange: Callable[[list[Any]], T]) -> T:
    """`arrange` of the summaries in a key's family. It is called again only after a change."""
    recipe, settings = key.recipe(), current_settings()
    family, place = _line(recipe).split(" ")[1], (recipe["arch"], key.op)
    with _catalogs.lock(place):
        catalogs = []
        for store in local_stores(settings):
            if (at := (store.directory, *place)) not in _catalogs:
                _catalogs[at] = _Catalog(store, *place, store.directory == settings.cache_dir)
            catalogs.append(_catalogs[at])
            catalogs[-1].refresh()
        state = [(catalog, catalog.changes[family]) for catalog in catalogs]
        if _tables.get((family, *place), (None, None))[0] != state:
            found = {n: s for catalog in catalogs for n, s in catalog.summaries(family).items()}
            _tables[family, *place] = state, arrange([found[name] for name in sorted(found)])
        table: T = _tables[family, *place][1]
    return table
