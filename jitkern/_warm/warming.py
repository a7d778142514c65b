"""Warming: build what the cache lacks, or check that it lacks nothing. Neither needs a GPU."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from jitkern._base.errors import JitkernError
from jitkern._base.settings import Settings, current_settings, log
from jitkern._cache.limits import MAX_JOBS, default_jobs
from jitkern._cache.lookup import would_serve
from jitkern._cache.pool import Outcome, build_all
from jitkern._cache.tiers import Tiers
from jitkern._compilers.toolchain import installed_version, missing_compiler
from jitkern._cuda.driver import can_load, gpu_names
from jitkern._declare.declaration import listed
from jitkern._manifest import artifacts
from jitkern._manifest.ecosystems import Note, Row, Spare, Wanted
from jitkern._model.arch import arch_name
from jitkern._model.entry import unlaunched
from jitkern._model.key import Key, digest
from jitkern._storage.eviction import many_writes
from jitkern._storage.store import cache_store
from jitkern._warm.selection import Selection, satisfies, select, select_archs

COUNTS = ("compiled", "cached", "failed", "missing")

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class WarmResult:
    """How many entries `warm` dealt with in each way. True if none failed or is missing."""

    compiled: int
    cached: int
    failed: int
    missing: int
    problems: tuple[str, ...]  # why, in words
    notes: tuple[str, ...] = ()  # how a worker could still miss, and what a check cannot see

    def __bool__(self) -> bool:
        return not (self.failed or self.missing)


def warm(
    arch: object,
    *,
    op: str | Iterable[str] = (),
    dtype: object = (),
    module: Paths = (),
    manifest: Paths = (),
    jobs: int | None = None,
    check: bool = False,
    backward: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
) -> WarmResult:
    """Do what `jitkern warm` does, counting in the kernels that this process has declared.

    `arch`, `op`, `dtype`, `module` and `manifest` each take one value or a list. A bad one is a
    `ValueError`. A kernel that fails or is missing is logged, and makes the result false.
    `backward=False` leaves out the built-in kernels that only gradients need.
    """
    if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise ValueError(f"jobs must be a whole number from 1 to {MAX_JOBS}, not {jobs!r:.80}")
    settings = current_settings(cache_dir)
    archs = select_archs(listed(arch) or [""], cache_store(settings), log.warning)
    ops, dtypes, modules, manifests = map(_texts, (op, dtype, module, manifest))
    selection = select(archs, ops, dtypes, modules, manifests, settings, backward)
    return warm_selection(selection, settings, jobs, check, log.warning)


def _texts(value: object) -> list[str]:
    values = [] if value is None else listed(value)
    return [x.__name__ if isinstance(x, type) else str(x) for x in values]


def warm_selection(
    selection: Selection,
    settings: Settings,
    jobs: int | None,
    check: bool,
    tell: Callable[[str], object],
    track: Callable[[Iterator[Outcome], int], Iterator[Outcome]] = lambda outcomes, total: outcomes,
) -> WarmResult:
    """Build or check a selection. `tell` gets each problem, and `track` shows progress."""
    counts = dict.fromkeys(COUNTS, 0)
    problems: dict[str, object] = {}

    def note(outcome: str, problem: str = "") -> None:
        counts[outcome] += 1
        if problem and problem not in problems:
            problems[problem] = tell(problem)

    for message in selection.errors:
        note("failed", message)
    for gap in selection.gaps:
        note("missing" if check else "failed", gap.message)
    findings = [one for needed in selection.requirements if check for one in needed.unmet()]
    for message in dict.fromkeys(one for one in findings if isinstance(one, str)):
        note("missing", message)
    unseen = [one.message for one in findings if isinstance(one, Note)]
    # What is installed must serve workers that name no manifest.
    builder = settings._replace(strict=False, trust=(), record=None)
    store, tiers = cache_store(settings), Tiers(builder, warming=True)
    spares, lacking = [] if settings.exact else selection.spares, []

    def build(keys: Sequence[Key], refused: str) -> Iterator[Outcome]:
        if keys:
            with closing(build_all(tiers, keys, jobs or default_jobs(), refused)) as outcomes:
                yield from track(outcomes, len(keys))

    cuda: dict[int, int] = {}  # the newest major version that each arch's binaries need
    for one in selection.wanted:
        entry = would_serve(one.key, settings) if check else None
        if satisfies(entry, one, settings) if check else _is_stored(tiers, one):
            note("cached")
            if entry and (major := int(entry.cuda_version.partition(".")[0] or 0)):
                cuda[one.key.arch] = max(major, cuda.get(one.key.arch, 0))
        elif check:
            note("missing", f"missing {one.key}{_why_unusable(tiers, one.key)}")
        else:
            lacking.append(one)
    with many_writes(store, settings.max_size):
        for one in lacking:
            if one.metadata is not None:
                note(*_copy_from_manifest(tiers, one, one.metadata))
            elif one.manifest and one.key.kind.is_artifact:
                note(*_install(tiers, one.key, one.manifest))
        for _, result, error in build([w.key for w in lacking if w.key.kind.backend], "failed"):
            note(result, error)
        for _, result, error in build([] if check else _absent(tiers, spares), "refused"):
            if result == "failed":
                note(result, error)
            elif error:
                log.info("%s", error)
    if not check:
        store.sweep()
        try:
            artifacts.prefer((w.key for w in selection.wanted if w.key.kind.is_artifact), builder)
        except OSError as error:
            note("failed", f"cannot write to the cache {store}: {error.strerror}")
    lacks = (spare.lack for spare in spares if not would_serve(spare.key, settings))
    notes = tuple(
        dict.fromkeys(filter(None, (*selection.notes, *lacks, *unseen, *_unseen_drivers(cuda))))
    )
    for line in notes:
        tell(line)
    return WarmResult(**counts, problems=tuple(problems), notes=notes)


def _absent(tiers: Tiers, spares: Sequence[Spare]) -> list[Key]:
    unique = {digest(spare.key.recipe()): spare.key for spare in spares}
    return [key for key in unique.values() if not tiers.find_local(key)]


def _unseen_drivers(cuda: Mapping[int, int]) -> Iterator[str]:
    for arch, major in sorted(cuda.items()):
        if not gpu_names(arch):
            unseen = f"with no {arch_name(arch)} GPU here, the check cannot see the workers' driver"
            yield f"{unseen}, which must be for CUDA {major} or newer"


def _is_stored(tiers: Tiers, wanted: Wanted) -> bool:
    found = tiers.find_local(wanted.key)
    return satisfies(found and found[0], wanted, tiers.settings)


def _why_unusable(tiers: Tiers, key: Key) -> str:
    found = tiers.find_local(key, any_version=True)
    if found and not can_load((entry := found[0]).cuda_version):
        return f": the driver cannot load what {entry.built_by} built for CUDA {entry.cuda_version}"
    return f": {artifacts.UNTRUSTED}" if found and key.kind.is_artifact else ""


def _install(tiers: Tiers, key: Key, manifest: Path) -> tuple[str, str]:
    try:
        return "compiled" if artifacts.install(tiers, key, manifest) else "cached", ""
    except JitkernError as error:
        return "failed", str(error)


def _copy_from_manifest(tiers: Tiers, wanted: Wanted, metadata: Row) -> tuple[str, str]:
    """Store an autotuning choice in place of any other, whose kernels the manifest lacks."""
    key = wanted.key
    if (version := installed_version(key.compiler)) is None:
        return "failed", str(missing_compiler(key))
    try:
        tiers.put(key, unlaunched(key, version, metadata))
    except JitkernError as error:
        return "failed", str(error)
    if not _is_stored(tiers, wanted):
        return "failed", f"a layer holds another choice for {key} than {wanted.manifest} does"
    return "compiled", ""
