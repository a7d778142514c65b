"""`jitkern tune`: find and store the fastest candidate of each autotuned kernel on this GPU."""

import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jitkern._base.settings import MAX_TIMEOUT, configure, current_settings
from jitkern._base.units import parse_duration
from jitkern._cache.limits import default_jobs
from jitkern._cli import options
from jitkern._cli.options import AsJson, CacheDir, Dtypes, Jobs, Modules, Ops
from jitkern._cli.output import print_counts, print_json, print_table, progress_bars, tell
from jitkern._cuda.devices import cuda_ordinal, device_info
from jitkern._declare.tuning.candidates import describe_config
from jitkern._declare.tuning.problem import Problem, describe_variant
from jitkern._model.key import canonical_json
from jitkern._warm.selection import Filter

if TYPE_CHECKING:
    from jitkern._warm.tuning import Result

_STATUSES = ("tuned", "stored", "failed", "left")
_TO_END = 0.02  # the share of the time that is kept for stopping and printing


class _OutOfTime(KeyboardInterrupt):
    """Stops the work as Ctrl-C does, which nothing on the way takes for its own failure."""


def tune(
    op: Ops = None,
    dtype: Dtypes = None,
    module: Modules = None,
    manifest: Annotated[
        list[str] | None,
        typer.Option(metavar="F", help="Tune the keys that JITKERN_RECORD wrote to this file."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="Such as cuda:1.")] = "cuda",
    time_limit: Annotated[
        str, typer.Option(metavar="T", help="Stop after this long. The next run resumes.")
    ] = "5 min",
    again: Annotated[
        bool, typer.Option("--again", help="Remove the stored choices first.")
    ] = False,
    jobs: Jobs = None,
    as_json: AsJson = False,
    cache_dir: CacheDir = None,
) -> None:
    """Benchmark the candidates of autotuned kernels on this GPU, and store the fastest."""
    start, store = time.monotonic(), options.open_store()
    seconds = min(options.parse_option("--time-limit", time_limit, parse_duration), MAX_TIMEOUT)
    configure(strict=False)  # like `warm`, this is the step that strict workers rely on
    with options.user_input():
        ordinal = cuda_ordinal(int(device) if device.strip().isdecimal() else device)
        gpu, settings = device_info(ordinal), current_settings()
        from jitkern._warm.tuning import Result, select_problems

        problems = select_problems(gpu, Filter(op, dtype, module, manifest), settings, tell)
    for problem in problems if again else ():
        for path in store.versions(problem.entry_key.recipe()):
            store.remove(path)
    results, exit_status = {one: Result(one, "left") for one in problems}, 0
    try:
        with _stopped_at(start + (1 - _TO_END) * seconds), redirect_stdout(sys.stderr):
            _solve(results, ordinal, jobs or default_jobs())
    except _OutOfTime:
        pass
    except KeyboardInterrupt:
        exit_status = 130
    rows = list(map(_row, results.values()))
    counts = {name: sum(row["status"] == name for row in rows) for name in _STATUSES}
    if as_json:
        print_json(rows)
    else:
        _print_gains([row for row in rows if "config" in row])
        print_counts(counts, store, as_json)
    if counts["left"]:
        tell("stopped early; run the same command, without any --again, to go on")
    elif not rows:
        tell(f"there is nothing to tune on {gpu.name}")
    raise typer.Exit(exit_status or int(counts["failed"] > 0))


@contextmanager
def _stopped_at(deadline: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _OutOfTime

    if (seconds := deadline - time.monotonic()) <= 0:
        stop()
    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _solve(results: dict[Problem, "Result"], ordinal: int, jobs: int) -> None:
    from jitkern._warm.tuning import solve

    with progress_bars() as bars:
        tuning, compiling = bars.add_task("Tuning", total=len(results)), bars.add_task("Compiling")

        def on_compile(done: int, total: int) -> None:
            bars.update(compiling, completed=done, total=total)

        solved = solve(list(results), ordinal, current_settings(), jobs, on_compile)
        with closing(solved):
            for result in solved:
                results[result.problem] = result
                bars.advance(tuning)
                if result.error:
                    tell(result.error)


def _row(result: "Result") -> dict[str, Any]:
    problem, status, entry, error = result
    row = {"op": problem.default.kernel.op, "variant": describe_variant(problem.default)}
    row |= {"key": problem.key_text, "gpu": problem.gpu, "status": status}
    if entry is None:
        return row | ({"error": error} if error else {})
    outcome = entry.metadata  # a choice that came from a manifest has no timings
    times = {canonical_json(config): time for config, time in outcome.get("timings", ())}
    best = times.get(canonical_json(outcome["config"]))
    return row | {"default_us": times.get("{}"), "best_us": best, **outcome}


def _print_gains(rows: Sequence[dict[str, Any]]) -> None:
    table = []
    for row in rows:
        default, best = row["default_us"], row["best_us"]
        times = [f"{default:.1f}", f"{best:.1f}", f"{default / best:.2f}x"] if best else ["-"] * 3
        names = row["op"], row["variant"], row["key"]
        table.append([*names, *times, describe_config(row["config"]), len(row.get("rejected", ()))])
    if table:
        columns = "op", "variant", "key", "default_us", "best_us", "gain", "choice", "rejected"
        print_table(columns, table)
