"""Finds the cached entry that differs least from a key, without comparing the key with each."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from jitkern._base.errors import DamagedEntry
from jitkern._base.memo import Memo
from jitkern._compilers.toolchain import TOOLCHAINS
from jitkern._model.dtypes import DTYPES
from jitkern._model.key import id_of
from jitkern._model.kinds import KINDS, Facts, Kind
from jitkern._storage.store import ROOT, Store

MOST_READ = 2000  # of one op on one arch

_SHORTHANDS = {"constants": "", "types": "", "options": "option "}
_FILE, _VARIABLE = "source file ", "variable "
_UNSHOWN = (_VARIABLE, "option ptx_options")  # a variable's value may be a secret
_ID, _SORT = "\0id", "\0sort"  # facts that no constant can be named like, and no message shows


class Cached(NamedTuple):
    path: Path
    facts: Facts


class Index:
    """One op's entries. Entry i is bit i of each set, so one operation compares a fact with all."""

    def __init__(self, stores: Sequence[Store], op: str) -> None:
        self._stores, self._op = stores, op
        self._entries: list[Cached] = []
        self._present = 0
        self._named: dict[str, int] = defaultdict(int)
        self._valued: dict[tuple[str, str], int] = defaultdict(int)
        self._states: dict[Path, object] = {}
        self._folders: dict[Path, dict[str, int]] = defaultdict(dict)  # each key's entries
        self._numbers: dict[Path, int] = {}

    def refresh(self) -> None:
        """Read the keys that have come, and drop those that have gone."""
        for store in self._stores:
            root = store.directory / ROOT
            folders = {folder for folder in self._states if folder.parents[1] == root}
            with suppress(OSError):
                folders |= {root / a / self._op for a in os.listdir(root) if a.startswith("sm_")}
            for folder in sorted(folders):
                self._refresh(store, folder)

    def _refresh(self, store: Store, folder: Path) -> None:
        names, state = set(), None
        with suppress(OSError):
            status = folder.stat()
            state = status.st_mtime_ns, status.st_nlink, status.st_size
            if state == self._states.get(folder):
                return
            names = set(os.listdir(folder))
        self._states[folder], known = state, self._folders[folder]
        for name in known.keys() - names:
            self._present &= ~known.pop(name)
        for name in sorted(names - known.keys())[: max(MOST_READ - len(known), 0)]:
            with suppress(DamagedEntry, OSError):
                for file in sorted(os.listdir(folder / name)):
                    self.add(store, folder / name / file)

    def add(self, store: Store, path: Path) -> None:
        """Index the entry at `path`. Raises as `Store.read` does."""
        if path.suffix != ".jkc" or (entry := store.read(path)) is None:
            return
        bit = 1 << self._numbers.setdefault(path, len(self._entries))
        if bit >> len(self._entries):
            found = facts(entry.recipe, entry.compiler_version, entry.metadata)
            self._entries.append(Cached(path, found))
            for name, value in found.items():
                self._named[name] |= bit
                self._valued[name, value] |= bit
        self._present |= bit
        known = self._folders[path.parents[1]]
        known[path.parent.name] = known.get(path.parent.name, 0) | bit

    def nearest(self, wanted: Facts, decisive: Sequence[str]) -> Cached | None:
        """The entry that differs least, among the binaries, the choices or the host code."""
        candidates = self._present & self._valued.get((_SORT, wanted[_SORT]), 0)
        for name in (_ID, *decisive):
            candidates = (
                candidates & self._valued.get((name, wanted.get(name, "")), 0) or candidates
            )
        digits: list[int] = []  # of each entry's count of differences, the lowest first
        for name in self._named.keys() | wanted.keys():
            if name in wanted:
                carry = candidates & ~self._valued.get((name, wanted[name]), 0)
            else:
                carry = candidates & self._named[name]
            for place, digit in enumerate(digits):
                digits[place], carry = digit ^ carry, digit & carry
            if carry:
                digits.append(carry)
        for digit in reversed(digits):
            candidates = candidates & ~digit or candidates
        same_arch = candidates & self._valued.get(("arch", wanted["arch"]), 0) or candidates
        return self._entries[(same_arch & -same_arch).bit_length() - 1] if candidates else None


_indexes: Memo[tuple[object, ...], Index] = Memo()


@contextmanager
def index_of(op: str, stores: Sequence[Store]) -> Iterator[Index]:
    """The op's index, up to date, for this thread alone."""
    place = op, *(store.directory for store in stores)
    with _indexes.lock(place):
        index = _indexes.once(place, lambda: Index(stores, op))
        index.refresh()
        yield index


def is_for_the_same(wanted: Facts, cached: Facts) -> bool:
    return all(wanted[name] == cached[name] for name in (_ID, "compiler"))


def differences(kind: Kind, wanted: Facts, cached: Facts) -> Iterator[str]:
    for name in sorted({**wanted, **cached}, key=lambda name: name.startswith(_FILE)):
        if (here := wanted.get(name)) == (there := cached.get(name)) or name == _ID:
            continue
        if name.startswith(_FILE):
            yield f"{name} ({'edited' if here and there else 'new' if here else 'no longer used'})"
        elif name.startswith(_UNSHOWN):
            state = "another value" if here and there else "set" if here else "not set"
            yield f"{name} ({state} here)"
        else:
            here, there = ("none" if value is None else value for value in (here, there))
            here, there = kind.contrast(here, there), kind.contrast(there, here)
            yield f"{name} ({here:.200} wanted, {there:.200} cached)" if here or there else name


def facts(recipe: Mapping[str, Any], version: str | None, metadata: Mapping[str, Any]) -> Facts:
    """An entry as named facts to compare, leaving out those that follow from others."""
    kind = KINDS.get(recipe["compiler"])
    found = (kind and kind.facts(recipe, metadata)) or _settings_of(recipe)
    found |= {"arch": recipe["arch"], "compiler": f"{recipe['compiler']} {version}"}
    found |= {_ID: id_of(recipe), _SORT: str(kind and (kind.can_be_rebuilt, kind.runs_on_host))}
    return found | {_FILE + name.removeprefix("project/"): sha for name, sha in recipe["files"]}


def _settings_of(recipe: Mapping[str, Any]) -> Facts:
    found = {name: recipe[name] for name in ("arch", "dtype", "tile")}
    found["function"] = recipe["entry"]
    for group, prefix in _SHORTHANDS.items():
        for name, value in recipe[group].items():
            if name == "environment" and prefix:
                found.update((_VARIABLE + variable, repr(text)) for variable, text in value.items())
            elif isinstance(value, dict):
                found.update((variable, str(setting)) for variable, setting in value.items())
            elif (group, name) != ("types", "T") and not (prefix and name in TOOLCHAINS):
                found[prefix + name] = str(value)
    for position, arg in enumerate(recipe["args"], 1):
        dtype = "T" if arg["dtype"] == recipe["types"].get("T") else arg["dtype"]
        text = f"{'*' * (arg['kind'] == 'pointer')}{dtype}"
        if arg["kind"] == "tensor_map":
            text = f"a tensor map of {dtype} {arg['box']} with swizzle {arg['swizzle']}"
        elif arg["multiple"] > _natural_multiple(arg):
            text += f":{arg['multiple']}"
        found[f"argument {position}"] = f"{arg['name']}: {text}"
    return found


def _natural_multiple(arg: Mapping[str, Any]) -> int:
    dtype = DTYPES.get(arg["dtype"])  # a later release may have written the entry
    return dtype.size if dtype and arg["kind"] == "pointer" else 1
