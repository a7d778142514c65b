"""`jitkern tune`'s work: which problems there are on this GPU, and solving them a few at a time."""

from collections.abc import Callable, Generator, Sequence
from importlib import import_module
from typing import NamedTuple

from jitkern._base.errors import JitkernError
from jitkern._base.settings import Settings
from jitkern._cache.lookup import get, look_up
from jitkern._cuda.driver import DeviceInfo, is_device_fault
from jitkern._declare.declaration import Declaration
from jitkern._declare.kernel import Kernel
from jitkern._declare.tuning.autotuner import autotuners
from jitkern._declare.tuning.benchmark import build, unbuilt
from jitkern._declare.tuning.problem import Problem
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest
from jitkern._warm.choices import recorded_problems
from jitkern._warm.replay import Replay
from jitkern._warm.selection import Filter

_WAVES = 4  # of compiles in a batch: few enough that a run that is cut short has results


class Result(NamedTuple):
    problem: Problem
    status: str  # "tuned", "stored" by an earlier run, "failed", or "left" for the next
    entry: Entry | None = None
    error: str = ""


def select_problems(
    device: DeviceInfo, only: Filter, settings: Settings, tell: Callable[[str], object]
) -> list[Problem]:
    """Those of the manifests, from whichever GPU they were recorded on, or else the typical."""
    import_module("jitkern.ops")  # which says how to run the built-in kernels
    (manifests, kernels), problems = only.read(), list[Problem]()
    for manifest in manifests:
        replay = Replay(manifest, device.arch)
        for number, row in enumerate(manifest.rows["tuned"], 1):
            try:
                if not (found := recorded_problems(replay, row, device.name)):
                    tell(f"skipping {row['op']} of {manifest.path}: {replay.absence(row)}")
            except (TypeError, ValueError) as error:
                raise ValueError(f'{manifest.path}: "tuned", row {number}: {error}') from None
            problems += found
    for kernel in [] if manifests else kernels:
        if tuner := autotuners.get(kernel):
            for default in kernel.variants(device.arch):
                keys = tuner.typical_keys(default, device.arch)
                problems += (Problem(default, key, device.name, device.arch) for key in keys)
    if problems:
        problems = only.narrowed(problems, _op_and_dtype)
    if not (manifests or settings.portable):
        tunable = {one.default.kernel for one in problems}
        idle = {kernel for kernel in tunable if _is_idle(kernel, kernels, device)}
        problems = [one for one in problems if one.default.kernel not in idle]
        if names := ", ".join(sorted({kernel.op for kernel in idle})):
            what = "this GPU runs their CUDA C++ kernels, which need no tuning"
            tell(f"skipping {names}: {what}. JITKERN_PORTABLE=1 tunes the portable ones.")
    unique = {digest(one.entry_key.recipe()): one for one in problems}
    # Each kernel's first dtype comes first, in case time runs out.
    return sorted(unique.values(), key=_dtype_rank)


def _op_and_dtype(problem: Problem) -> tuple[str, str]:
    return problem.default.kernel.op, problem.default.dtype


def _dtype_rank(problem: Problem) -> int:
    dtypes = problem.default.kernel.dtypes
    return dtypes.index(problem.default.dtype) if dtypes else 0


def _is_idle(kernel: Declaration, known: Sequence[Kernel], device: DeviceInfo) -> bool:
    """Whether a built-in kernel's calls go to a CUDA C++ one for this very arch."""
    rivals = [k for k in known if k.op == kernel.op and k.compiler != kernel.compiler]
    return kernel.is_built_in and any(k.variants()[0].is_available(device.arch) for k in rivals)


def solve(
    problems: Sequence[Problem],
    ordinal: int,
    settings: Settings,
    jobs: int,
    on_compile: Callable[[int, int], object],
) -> Generator[Result, None, None]:
    """Each problem's result. `on_compile` is told how many of a batch of how many are done."""
    pending = []
    for problem in problems:
        if look_up(problem.entry_key):
            yield _solved(problem, ordinal, "stored")
        else:
            pending.append(problem)
    while pending:
        batch, keys = [], dict[str, Key]()
        while pending and len(keys) < _WAVES * jobs:
            batch.append(pending.pop(0))
            keys |= unbuilt(batch[-1], settings)
        for done, _ in enumerate(build(list(keys.values()), settings, jobs), 1):
            on_compile(done, len(keys))
        yield from (_solved(problem, ordinal, "tuned") for problem in batch)


def _solved(problem: Problem, ordinal: int, status: str) -> Result:
    kernel = problem.default.kernel
    try:
        if kernel not in autotuners:
            raise JitkernError(f"cannot tune {problem}: add the --module that autotunes it")
        entry = autotuners[kernel].tune(problem, ordinal)
        problem.record(winner := problem.winner(entry))
        if winner:
            get(winner.key(problem.arch))  # it may have been evicted since
    except JitkernError as error:
        return Result(problem, "failed", error=str(error))
    except Exception as error:  # the author's own functions may raise anything
        message = " ".join([f"cannot tune {problem}: {error!r}", *getattr(error, "__notes__", ())])
        if is_device_fault(error):
            raise JitkernError(message) from None
        return Result(problem, "failed", error=message)
    return Result(problem, status, entry)
