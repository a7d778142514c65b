"""Finds the entries that an edit or another compiler has made useless."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jitkern._base.errors import DamagedEntry
from jitkern._compilers.toolchain import installed_version, installed_versions
from jitkern._declare.kernel import Kernel
from jitkern._declare.tuning.candidates import candidates_of
from jitkern._declare.tuning.problem import Problem
from jitkern._manifest.ecosystems import ecosystems
from jitkern._model.arch import parse_arch
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest
from jitkern._model.kinds import KINDS, DeclaredChoice
from jitkern._storage.store import Store, digest_of

_ANY_PROBLEM = {"gpu": "", "key": "null"}


def _of_the_code(recipe: Mapping[str, Any], path: Path) -> str:
    """The digest without environment variables or a choice's problem, which no edit changes."""
    if isinstance(KINDS.get(recipe["compiler"]), DeclaredChoice):
        return digest({**recipe, "constants": recipe["constants"] | _ANY_PROBLEM})
    if "environment" not in recipe["options"]:
        return digest_of(path)  # reading the entry has checked that name
    options = {name: value for name, value in recipe["options"].items() if name != "environment"}
    return digest({**recipe, "options": options})


def _keys(kernel: Kernel, arch: int, kind: str) -> Iterator[Key]:
    """Those of the kernel's binaries, candidates included, or of its choices."""
    for variant in kernel.variants(arch):
        if kind == kernel.language.choice_kind.name:
            yield Problem(variant, None, "", arch).entry_key
        elif kind == kernel.compiler:
            candidates = candidates_of(variant, arch) if kernel.candidates else [variant]
            yield from (one.key(arch, environment={}) for one in candidates)


def staleness(
    store: Store, kernels: Sequence[Kernel], tell: Callable[[str], object]
) -> Callable[[Path], bool]:
    """A function that says whether an entry is stale. Other projects' entries never are."""
    ecosystems()  # for their kinds

    @cache
    def current(op: str, compiler: str, function: str, file: str, arch: str) -> dict[str, str]:
        """The digest and owner of each key that an entry's kernel has now, if that can be told."""
        try:
            keys = [
                key
                for kernel in kernels
                if (kernel.op, kernel.function) == (op, function)
                for key in _keys(kernel, parse_arch(arch), compiler)
            ]
        except Exception as error:  # an unreadable source, or the user's `options` function
            tell(f"keeping the entries of {op}: {error}")
            return {}
        return {digest(key.recipe()): key.owner for key in keys if next(iter(key.files)) == file}

    @cache
    def our_owners(*origin: str) -> set[str]:
        return set(current(*origin).values())

    was_received = store.received()

    def is_outdated(entry: Entry, path: Path) -> bool:
        recipe = entry.recipe
        if not recipe.get("files") or "entry" not in recipe:
            return is_superseded(entry)
        origin = [recipe[name] for name in ("op", "compiler", "entry")]
        origin += recipe["files"][0][0], recipe["arch"]
        digests = current(*origin)
        edited = bool(digests) and (
            _of_the_code(recipe, path) not in digests or holds_an_unread_variable(recipe)
        )
        if not (edited or is_superseded(entry)):
            return False
        if owners := store.owners(path):
            return owners <= our_owners(*origin)
        # Release 0.1.0 noted no owners, so its entries are judged by their names alone.
        return not (edited and was_received(path))

    def holds_an_unread_variable(recipe: Mapping[str, Any]) -> bool:
        stored = recipe["options"].get("environment", {})
        ours = (k for k in kernels if (k.op, k.function) == (recipe["op"], recipe["entry"]))
        return bool(stored) and all(kernel.variables(stored) != stored for kernel in ours)

    def is_superseded(entry: Entry) -> bool:
        # Until the installed compiler's entry exists, this one serves strict workers.
        compiler = entry.recipe["compiler"]
        version = installed_version(compiler) if compiler in KINDS else None
        if version is None or entry.compiler_version in installed_versions(compiler):
            return False
        return store.read(store.path(entry.recipe, version)) is not None

    def is_stale(path: Path) -> bool:
        with suppress(DamagedEntry):
            if entry := store.read(path):
                return is_outdated(entry, path)
        return False

    return is_stale
