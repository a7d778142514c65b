"""Warming: build what the cache lacks, or check that it lacks nothing. Neither needs a GPU."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

from jitkern._base.errors import JitkernError
from jitkern._base.settings import Settings, current_settings, log
from jitkern._cache.explain import diagnose
from jitkern._cache.limits import MAX_JOBS, default_jobs
from jitkern._cache.pool import Outcome, build_all
from jitkern._cache.tiers import Tiers
from jitkern._compilers.toolchain import installed_version, missing_compiler
from jitkern._cuda.driver import can_load, gpu_names
from jitkern._declare.declaration import listed
from jitkern._manifest.findings import Note, Spare, Wanted
from jitkern._model.arch import arch_name
from jitkern._model.entry import unlaunched
from jitkern._model.key import Key, digest
from jitkern._storage.eviction import many_writes
from jitkern._storage.store import cache_store
from jitkern._warm import host_code
from jitkern._warm.selection import Filter, Selection, satisfies, select, select_archs, would_serve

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
    only = Filter(*map(_texts, (op, dtype, module, manifest)))
    selection = select(archs, only, settings, backward)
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
        entry = would_serve(one, settings) if check else None
        if entry if check else _is_stored(tiers, one):
            note("cached")
            if entry and (major := int(entry.cuda_version.partition(".")[0] or 0)):
                cuda[one.key.arch] = max(major, cuda.get(one.key.arch, 0))
        elif check:
            note("missing", f"missing {one.key}{_why_unusable(one.key, builder)}")
        else:
            lacking.append(one)
    with many_writes(store, settings.max_size):
        unbuilt = []
        for one in lacking:
            try:
                if outcome := _from_manifest(tiers, one):
                    note(outcome)
                else:
                    unbuilt.append(one.key)
            except JitkernError as error:
                note("failed", str(error))
        for _, result, cause in build(unbuilt, "failed"):
            note(result, cause)
        for _, result, cause in build([] if check else _absent(tiers, spares), "refused"):
            if result == "failed":
                note(result, cause)
            elif cause:
                log.info("%s", cause)
    if not check:
        store.sweep()
        try:
            host_code.prefer(tiers, selection.wanted)
        except OSError as error:
            note("failed", f"cannot write to the cache {store}: {error.strerror}")
    lacks = _lacks(one for one in spares if not would_serve(Wanted(one.key), settings))
    notes = tuple(
        dict.fromkeys(filter(None, (*selection.notes, *lacks, *unseen, *_unseen_drivers(cuda))))
    )
    for line in notes:
        tell(line)
    return WarmResult(**counts, problems=tuple(problems), notes=notes)


def _lacks(spares: Iterable[Spare]) -> list[str]:
    details: dict[str, set[str]] = {}
    for spare in spares:
        details.setdefault(spare.lack, set()).add(spare.detail)
    return [lack + ", ".join(sorted(some)) for lack, some in details.items()]


def _absent(tiers: Tiers, spares: Sequence[Spare]) -> list[Key]:
    unique = {digest(spare.key.recipe()): spare.key for spare in spares}
    return [key for key in unique.values() if not tiers.find(key, local=True)]


def _unseen_drivers(cuda: Mapping[int, int]) -> Iterator[str]:
    for arch, major in sorted(cuda.items()):
        if not gpu_names(arch):
            unseen = f"with no {arch_name(arch)} GPU here, the check cannot see the workers' driver"
            yield f"{unseen}, which must be for CUDA {major} or newer"


def _is_stored(tiers: Tiers, wanted: Wanted) -> bool:
    found = tiers.find(wanted.key, local=True)
    return found is not None and satisfies(found[0], wanted)


def _why_unusable(key: Key, settings: Settings) -> str:
    found = Tiers(settings._replace(strict=True)).find(key, local=True)
    if found and not can_load((entry := found[0]).cuda_version):
        return f": the driver cannot load what {entry.built_by} built for CUDA {entry.cuda_version}"
    return f". {diagnose(key, settings).reason}" if key.kind.runs_on_host else ""


def _from_manifest(tiers: Tiers, wanted: Wanted) -> str | None:
    """Store what a recording made. Returns its count, or `None` if a compiler must make it."""
    if wanted.metadata is None:
        return host_code.install(tiers, wanted) if wanted.sha256 else None
    # A choice takes the place of any other, whose kernels the manifest lacks.
    if (version := installed_version((key := wanted.key).compiler)) is None:
        raise missing_compiler(key)
    tiers.put(key, unlaunched(key, version, wanted.metadata))
    if not _is_stored(tiers, wanted):
        raise JitkernError(f"a layer holds another choice for {key} than {wanted.manifest} does")
    return "compiled"
