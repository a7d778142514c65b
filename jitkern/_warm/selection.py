"""Turns the choices of arch, op, dtype, module and manifest into the keys to look for."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from jitkern._base.environment import ADOPT
from jitkern._base.errors import CompileError
from jitkern._base.settings import Settings, current_settings
from jitkern._cache.tiers import Tiers
from jitkern._compilers.process import CompilerProcess
from jitkern._compilers.toolchain import TOOLCHAINS, installed_version
from jitkern._cuda.devices import with_devices_read
from jitkern._cuda.driver import can_load, gpu_names
from jitkern._declare.declaration import families
from jitkern._declare.kernel import Kernel
from jitkern._declare.registry import choose, discover
from jitkern._manifest.ecosystems import ecosystems, is_adopted
from jitkern._manifest.findings import Finding, Gap, Note, Requirement, Spare, Wanted
from jitkern._manifest.format import Manifest, read_manifest
from jitkern._manifest.trust import vouched
from jitkern._model.arch import KNOWN, OLDEST, arch_name, arch_names, listed_archs, parse_archs
from jitkern._model.entry import Entry
from jitkern._model.key import NO_DTYPE, Key, digest
from jitkern._storage.store import Store
from jitkern._warm.choices import recorded_choices, stored_choices
from jitkern._warm.replay import Asked, declared_variants

T = TypeVar("T")
_Item = Asked | Finding


class Filter(NamedTuple):
    """The options that choose kernels, as people type them."""

    ops: Sequence[str] | None
    dtypes: Sequence[str] | None
    modules: Sequence[str] | None
    manifests: Sequence[str] | None

    def read(self) -> tuple[list[Manifest], list[Kernel]]:
        manifests = [read_manifest(Path(file).expanduser()) for file in self.manifests or ()]
        return manifests, discover(self.modules or ())

    def narrowed(self, items: list[T], facts: Callable[[T], tuple[str, str]]) -> list[T]:
        """`facts` gives an item's op and dtype."""
        if self.ops:
            chosen = choose("op", self.ops, (facts(item)[0] for item in items))
            items = [item for item in items if facts(item)[0] in chosen]
        if self.dtypes:
            chosen = choose("dtype", self.dtypes, (facts(item)[1] for item in items))
            items = [item for item in items if facts(item)[1] in {*chosen, NO_DTYPE}]
        return items


class Selection(NamedTuple):
    wanted: list[Wanted]
    gaps: list[Gap]  # what was recorded and cannot be built
    errors: list[str]  # variants that have no key
    spares: list[Spare]
    notes: list[str]
    requirements: list[Requirement]


def select_archs(
    specs: Iterable[object], store: Store, tell: Callable[[str], object]
) -> tuple[int, ...]:
    """Parse archs: the known ones, and any that the cache holds or a compiler here takes."""
    specs = list(map(with_devices_read, specs))
    archs = parse_archs(specs)
    if old := [arch for arch in listed_archs(specs) if arch not in archs]:
        tell(f"skipping {arch_names(old)}: older than sm_{OLDEST}")
    if others := [a for a in archs if a not in KNOWN and not store.has_arch(arch_name(a))]:
        taken = set(KNOWN)
        for name in filter(installed_version, TOOLCHAINS):
            with CompilerProcess() as process, suppress(CompileError):
                taken.update(process.probe(name))
        if unknown := [arch for arch in others if arch not in taken]:
            versions = [f"{name} {installed_version(name) or '(absent)'}" for name in TOOLCHAINS]
            raise ValueError(
                f"unknown arch {arch_names(unknown)}; choose from {arch_names(sorted(taken))} or "
                f"native. A newer GPU needs a newer compiler than {' or '.join(versions)}."
            )
    return archs


def select(
    archs: Sequence[int], only: Filter, settings: Settings, backward: bool = True
) -> Selection:
    manifests, kernels = only.read()
    if manifests:
        items = [item for m in manifests for arch in archs for item in _recorded(m, arch)]
    else:
        items, only = _declared(kernels, archs, only.ops or ()), only._replace(ops=None)
    items = only.narrowed(items, _op_and_dtype)
    if not backward:
        if items and all(map(_is_backward, items)):
            raise ValueError("only backward kernels are chosen, and those are to be left out")
        items = [item for item in items if not _is_backward(item)]
    stored = stored_choices((item for item in items if isinstance(item, Asked)), settings)
    return _with_keys([*stored, *items])  # in this order, so that a manifest's choice prevails


def _declared(kernels: Sequence[Kernel], archs: Sequence[int], ops: Sequence[str]) -> list[_Item]:
    if ops:
        try:
            chosen = choose("op", ops, (kernel.op for kernel in kernels))
        except ValueError as error:
            raise ValueError(f"{error}, or add --module or --manifest") from None
        kernels = [kernel for kernel in kernels if kernel.op in chosen]
    items: list[_Item] = [Asked(v, a) for a in archs for k in kernels for v in k.variants(a)]
    if not items:
        declared = "; ".join(f"{kernel.op} needs {kernel.arch_text()}" for kernel in kernels)
        raise ValueError(f"no chosen kernel runs on {arch_names(archs)}: {declared}")
    return items


def _recorded(manifest: Manifest, arch: int) -> Iterator[_Item]:
    yield from declared_variants(manifest, arch)
    yield from recorded_choices(manifest, arch)
    for name, ecosystem in ecosystems().items():
        yield from ecosystem.wanted(manifest, arch)
        for op in {row["op"] for section in ecosystem.SECTIONS for row in manifest.rows[section]}:
            yield Requirement(op, partial(_unadopted, name, manifest))
    for row in manifest.rows["unrecorded"]:
        yield Gap(row["op"], f"{row['op']} could not be recorded: {row['reason']}")


def _unadopted(name: str, manifest: Manifest) -> Iterator[str | Note]:
    """A worker that does not adopt a library compiles its kernels, even in strict mode."""
    if is_adopted(name, os.environ):
        return
    lack = f"{ADOPT} does not name {name} here"
    if {"op": name} in manifest.rows["adopted_by_call"]:
        yield Note(
            name, f"{lack}, so the program must call adopt_{name}(), as when it was recorded."
        )
    elif (settings := current_settings()).expects_hits:
        worker = "strict worker" if settings.strict else "server"
        yield f"{lack}, so a {worker} would compile what was recorded. Set it in the image."
    else:
        yield Note(name, f"{lack}. A worker needs it, to use what was recorded.")


def _is_backward(item: _Item) -> bool:
    kernel = item.variant.kernel if isinstance(item, Asked) else None
    return bool(kernel and kernel.is_built_in and families[kernel.op].is_backward)


def _op_and_dtype(item: _Item) -> tuple[str, str]:
    if isinstance(item, Asked):
        return item.variant.kernel.op, item.variant.dtype
    if isinstance(item, Wanted | Spare):
        return item.key.op, item.key.dtype
    return item.op, NO_DTYPE


def _with_keys(items: Sequence[_Item]) -> Selection:
    wanted: list[Wanted] = []
    errors = []
    for item in items:
        if isinstance(item, Wanted):
            wanted.append(item)
        elif isinstance(item, Asked):
            try:
                wanted += (Wanted(key, item.manifest) for key in _keys(item))
            except Exception as error:  # an unreadable source, or the user's `options` function
                errors.append(f"cannot compile {item.variant.kernel.op}: {error}")
    unique = {digest(one.key.recipe()): one for one in wanted}
    gaps = dict.fromkeys(item for item in items if isinstance(item, Gap))
    spares = [s for s in items if isinstance(s, Spare) and digest(s.key.recipe()) not in unique]
    notes = [item.message for item in items if isinstance(item, Note)]
    requirements = [item for item in items if isinstance(item, Requirement)]
    return Selection(list(unique.values()), list(gaps), errors, spares, notes, requirements)


def _keys(asked: Asked) -> list[Key]:
    """The variant's key in the recorded environment, and in this one if that sets any too."""
    variant, arch, manifest, environment = asked
    here = variant.key(arch)
    if not (environment or (manifest and "environment" in here.options)):
        return [here]
    then = variant.key(arch, environment)
    return [then, here] if "environment" in here.options else [then]


def would_serve(wanted: Wanted, settings: Settings) -> Entry | None:
    """The entry that a new worker on this machine would run, with no shared tier to ask."""
    found = Tiers(settings).find(vouched(wanted.key, settings), local=True)
    if found is None or not satisfies(entry := found[0], wanted):
        return None
    # A build machine's driver says nothing of the workers' unless it has their GPU.
    return entry if can_load(entry.cuda_version) or not gpu_names(wanted.key.arch) else None


def satisfies(entry: Entry, wanted: Wanted) -> bool:
    """A choice must be the recorded one."""
    return (wanted.metadata or {}).items() <= entry.metadata.items()
