"""Finds the entries that an edit or another compiler has made useless."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jitkern._base.errors import DamagedEntry
from jitkern._compilers.toolchain import installed_version
from jitkern._declare.kernel import Kernel
from jitkern._manifest.ecosystems import ecosystems
from jitkern._model.arch import parse_arch
from jitkern._model.entry import Entry
from jitkern._model.key import digest
from jitkern._model.kinds import KINDS
from jitkern._storage.store import Store, digest_of


def _without_environment(recipe: Mapping[str, Any], path: Path) -> str:
    """The digest without the environment variables, since changing those is not an edit."""
    if "environment" not in recipe["options"]:
        return digest_of(path)  # reading the entry has checked that name
    options = {name: value for name, value in recipe["options"].items() if name != "environment"}
    return digest({**recipe, "options": options})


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
                kernel._key(variant, parse_arch(arch), environment={})
                for kernel in kernels
                if (kernel.op, kernel._compiler, kernel._function) == (op, compiler, function)
                for variant in kernel.variants(arch)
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
        edited = bool(digests) and _without_environment(recipe, path) not in digests
        if not (edited or is_superseded(entry)):
            return False
        if owners := store.owners(path):
            return owners <= our_owners(*origin)
        # Release 0.1.0 noted no owners, so its entries are judged by their names alone.
        return not (edited and was_received(path))

    def is_superseded(entry: Entry) -> bool:
        # Until the installed compiler's entry exists, this one serves strict workers.
        compiler = entry.recipe["compiler"]
        version = installed_version(compiler) if compiler in KINDS else None
        if version is None or version == entry.compiler_version:
            return False
        return store.read(store.path(entry.recipe, version)) is not None

    def is_stale(path: Path) -> bool:
        with suppress(DamagedEntry):
            if entry := store.read(path):
                return is_outdated(entry, path)
        return False

    return is_stale
