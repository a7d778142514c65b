"""Builds many keys at once.

Python joins the threads of `concurrent.futures` at exit, so there Ctrl-C would wait for another
process's lock, and then for a whole compile.
"""

import queue
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import NamedTuple

from jitkern._base.errors import CompileError, JitkernError
from jitkern._cache.lookup import obtain
from jitkern._cache.tiers import Tiers
from jitkern._compilers.process import CompilerProcess
from jitkern._model.key import Key


class Outcome(NamedTuple):
    key: Key
    result: str  # which count it goes to
    error: str = ""


def build_all(
    tiers: Tiers, keys: Sequence[Key], jobs: int, refused: str = "failed"
) -> Generator[Outcome, None, None]:
    """Build keys on `jobs` threads, each with its own compiler. A crash fails only one key.

    `refused` is the outcome of a key that does not compile.
    """
    # Longer sources tend to compile slower, and starting those first evens out the finish.
    pending = sorted(keys, key=lambda key: sum(map(len, key.files.values())))
    outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
    processes = [CompilerProcess() for _ in range(min(jobs, len(keys)))]

    def work(process: CompilerProcess) -> None:
        with process, suppress(IndexError):
            while key := pending.pop():
                outcomes.put(_build(tiers, key, process, refused))

    threads = [threading.Thread(target=work, args=[process], daemon=True) for process in processes]
    try:
        for thread in threads:
            thread.start()
        for _ in keys:
            yield outcomes.get()
    finally:
        pending.clear()
        for process in processes:
            process.interrupt()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(timeout=1)


def _build(tiers: Tiers, key: Key, process: CompilerProcess, refused: str) -> Outcome:
    try:
        _, origin = obtain(tiers, key, process.compile)
    except JitkernError as error:
        return Outcome(key, refused if isinstance(error, CompileError) else "failed", str(error))
    except Exception as error:  # a thread that died here would leave the caller waiting
        return Outcome(key, "failed", f"cannot compile {key}: {error!r}")
    return Outcome(key, "compiled" if origin == "made" else "cached")
