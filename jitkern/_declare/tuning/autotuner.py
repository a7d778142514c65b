"""Gives each call of an autotuned function its candidate: the stored choice, or the default."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from jitkern._base.errors import DriverError, Untunable
from jitkern._base.events import warn_once
from jitkern._base.locking import importing
from jitkern._base.settings import current_settings, until_configured
from jitkern._cache.lookup import get, look_up
from jitkern._compilers.toolchain import installed_version
from jitkern._cuda.arguments import describe_array
from jitkern._cuda.devices import cuda_ordinal
from jitkern._cuda.driver import device_facts, gpu_names
from jitkern._declare.declaration import Declaration, listed
from jitkern._declare.tuning.problem import Problem
from jitkern._declare.variant import Variant
from jitkern._model.entry import Entry, unlaunched
from jitkern._model.key import Key

Arguments = tuple[Sequence[Any], dict[str, Any]]  # by position, and by name

autotuners: dict[Declaration, "Autotuner"] = {}


class Autotuner:
    """What `Kernel.autotune` was given. Making one gives it to the kernel, which has only one."""

    def __init__(
        self,
        kernel: Declaration,
        run: Callable[..., Any],
        example: Callable[[Variant, Any], Sequence[Any]] | None,
        typical: Iterable[Hashable] | Callable[[dict[str, Any]], Iterable[Hashable]],
        tolerance: float | None = None,
    ) -> None:
        self.kernel, self.run, self.example, self.tolerance = kernel, run, example, tolerance
        self._typical = typical if callable(typical) else listed(typical)
        if not kernel.candidates:
            raise ValueError(f"kernel {kernel.op}: autotune needs its declaration's `candidates`")
        if self._typical and example is None:
            raise ValueError(f"kernel {kernel.op}: `typical` needs an `example` to run on")
        if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise ValueError(f"kernel {kernel.op}: tolerance must be 0 or more: {tolerance!r:.80}")
        # One of the same name is the function's new text, from a reload or a notebook.
        if (earlier := autotuners.get(kernel)) and _name(earlier.run) != _name(run):
            raise ValueError(f"kernel {kernel.op} is already autotuned by {_name(earlier.run)}")
        autotuners[kernel] = self

    def typical_keys(self, default: Variant, arch: int) -> list[Hashable]:
        keys = self._typical
        return listed(keys({**default.values(), "arch": arch})) if callable(keys) else keys

    def wrap(self, key_of: Callable[..., Hashable]) -> Callable[..., Any]:
        with importing:
            from jitkern._declare.tuning.wrapper import wrapper

        def choose(default: Variant, key: Hashable, /, *args: Any, **named: Any) -> Variant:
            return self.choose(default, key, _ordinal_of([*args, *named.values()]), (args, named))

        return wrapper(self.run, key_of, until_configured, choose)

    def choose(
        self, default: Variant, key: Hashable, ordinal: int, call: Arguments | None = None
    ) -> Variant:
        """The candidate to run. If that takes a benchmark, it is on `call` or on an example."""
        try:
            found: Variant | None = until_configured.get((default, key, ordinal))
        except TypeError:
            raise TypeError(f"{self.kernel.op}: the key {key!r:.80} is not hashable") from None
        if found:
            return found
        if not isinstance(default, Variant) or default.kernel is not self.kernel:
            what = f"a variant of {self.kernel.op} as its first argument, not {default!r:.80}"
            raise TypeError(f"{_name(self.run)} takes {what}")
        if default.config:  # already a candidate, in a call that the function makes of itself
            return default
        device, may_tune = device_facts(ordinal), current_settings().tune
        problem = Problem(default, key, device.name, device.arch)
        entry = look_up(problem.entry_key)
        if entry is None and may_tune:
            with importing:
                from jitkern._declare.tuning.trial import is_capturing
            if is_capturing(ordinal):
                return default  # and a later call tunes
            try:
                entry = self.tune(problem, ordinal, call)
            except Untunable as obstacle:
                warn_once((self, "untunable"), f"{obstacle}; the default runs")
        problem.record(winner := problem.winner(entry))
        if winner is None or not _is_ready(winner, problem, ordinal):
            winner = default
        until_configured[default, key, ordinal] = winner
        if len(gpu_names()) == 1:  # then a call need not find out which device it is on
            until_configured[default, key] = winner
        return winner

    def tune(self, problem: Problem, ordinal: int, call: Arguments | None = None) -> Entry:
        """The problem's choice. If no tier has it, one process benchmarks and stores it."""

        def make(key: Key) -> Entry:
            if call is None and self.example is None:
                raise Untunable(f"{problem} has no `example`; run your program with JITKERN_TUNE=1")
            with importing:
                from jitkern._declare.tuning.benchmark import benchmark

            outcome = benchmark(problem, self.run, call or self.example, self.tolerance, ordinal)
            return unlaunched(key, str(installed_version(key.compiler)), outcome)

        return get(problem.entry_key, make)


def _is_ready(winner: Variant, problem: Problem, ordinal: int) -> bool:
    """Load a stored choice, unless a request would have to wait for it to compile."""
    if not winner.config:
        return True
    cause: object = "its binary is not cached, and `jitkern warm` builds it"
    if look_up(winner.key(problem.arch)):
        try:
            winner.load(ordinal)
            return True
        except DriverError as error:
            cause = error
    warn_once(winner, f"{problem} runs the default in place of its stored choice: {cause}")
    return False


def _ordinal_of(values: Iterable[object]) -> int:
    for value in values:
        with suppress(TypeError, ValueError):
            return describe_array(value).ordinal
    return cuda_ordinal("cuda")


def _name(function: object) -> str:
    return str(getattr(function, "__qualname__", function))
