"""Workers share a cache while they are killed, its files are damaged, and it is pruned.

Exits 1 on any wrong binary, hang or error. The seed fixes the events; their timing is the system's.
Every tier is in play: a layer and a shared tier each hold some of the keys, and there is a cap.

Compiling for each miss would leave few races in a run. So the real compiler builds each key once,
and the workers get that entry after a pause, unless --real-compiler is given.
"""

import argparse
import ctypes
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock  # noqa: F401 (imported once here, and not by each of hundreds of workers)
import fsspec  # noqa: F401

import jitkern
from jitkern._base.events import hooks
from jitkern._base.memo import forget
from jitkern._base.settings import VARIABLES, log, overrides
from jitkern._cli import main as run_cli
from jitkern._compilers.process import CompilerProcess
from jitkern._storage import remote  # noqa: F401
from jitkern._storage.eviction import usage
from jitkern._storage.store import Store

HANG_SECONDS = 120
LOOK_UPS_BETWEEN_EVENTS = 8
COUNTED = (
    "layer_hits",
    "cache_hits",
    "remote_hits",
    "compiles",
    "lock_waits",
    "repairs",
    "evictions",
)
EXPECTED_WARNINGS = ("ignoring ", "JITKERN_MAX_SIZE")
SOURCE = """
import triton
import triton.language as tl

@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)
"""
PRUNES = (
    ["prune", "--max-size", "20kB"],
    ["prune", "--older-than", "0.1s"],
    ["prune", "--stale"],
    ["clear"],
    ["verify", "--fix"],
)

forking = multiprocessing.get_context("fork")


class Stalled(Exception):
    pass


class Soak:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.options = options
        self.random = random.Random(options.seed)
        self.failures = folder / "failures"
        self.failures.touch()
        self.cache, self.layer, self.tier = (Store(folder / n) for n in ("cache", "layer", "tier"))
        (folder / "fill.py").write_text(SOURCE)
        values = {"VALUE": range(options.keys)}
        kernel = jitkern.Kernel(
            "fill", source=folder / "fill.py", args={"out": "*i32"}, constants=values
        )
        self.variants = kernel.variants()
        with CompilerProcess() as compiler:
            self.entries = [compiler.compile(v.key(90)) for v in self.variants]
        assert len({entry.cubin for entry in self.entries}) == options.keys
        self.restock()
        self.sound_files = [entry.encode() for entry in self.entries]
        self.cap = sum(map(len, self.sound_files)) // 2
        jitkern.configure(
            cache_dir=self.cache.directory,
            cache_layers=self.layer.directory,
            remote=self.tier.directory,
            remote_timeout=HANG_SECONDS,
            max_size=self.cap,
            lock_timeout=10 * HANG_SECONDS,  # a lock that is never freed must show as a hang
        )
        # A row for each worker, with no lock for a killed one to keep.
        self.look_ups = forking.RawArray(ctypes.c_long, options.processes)
        self.counts = [forking.RawArray(ctypes.c_long, len(COUNTED)) for _ in self.look_ups]
        self.progress = [(0, time.monotonic())] * options.processes
        self.stopping = forking.RawValue(ctypes.c_bool)
        self.workers = [self.start(self.work, slot) for slot in range(options.processes)]
        self.pruners: list[multiprocessing.Process] = []

    def restock(self) -> None:
        for store, entries in (self.layer, self.entries[::6]), (self.tier, self.entries[1::4]):
            for entry in entries:
                store.publish(entry)

    def fail(self, message: str) -> None:
        with self.failures.open("a") as file:
            print(json.dumps(message), file=file)

    def start(self, target, argument) -> multiprocessing.Process:
        process = forking.Process(target=target, args=[argument], daemon=True)
        process.start()
        return process

    def work(self, slot: int) -> None:
        chance = random.Random(f"{self.options.seed} {slot} {self.look_ups[slot]}")

        def compile_again(process, key):
            time.sleep(chance.uniform(0, 0.02))
            return self.entries[key.constants["VALUE"]]

        def count(event: jitkern.Event) -> None:
            if event.name in COUNTED:
                self.counts[slot][COUNTED.index(event.name)] += 1

        def judge(record: logging.LogRecord) -> bool:
            if not any(words in record.getMessage() for words in EXPECTED_WARNINGS):
                self.fail(f"warning: {record.getMessage()}")
            return False

        if not self.options.real_compiler:
            CompilerProcess.compile = compile_again
        jitkern.subscribe(count)
        log.addFilter(judge)
        while not self.stopping.value:
            number = chance.randrange(len(self.variants))
            if self.variants[number].compile(90) != self.entries[number].cubin:
                self.fail(f"wrong binary for {self.variants[number]}")
            self.look_ups[slot] += 1
            forget(keep=[overrides, hooks])

    def run_command(self, words: list[str]) -> None:
        with open(os.devnull, "w") as sys.stdout:
            sys.argv[1:] = words
            run_cli()

    def kill(self) -> None:
        slot, pause = self.random.randrange(len(self.workers)), self.random.uniform(0, 0.02)
        # Killing a worker that hangs would hide the hang, so it first has to show that it does not.
        done = self.look_ups[slot]
        self.wait_until(lambda: self.look_ups[slot] > done)
        time.sleep(pause)
        self.workers[slot].kill()
        self.reap(self.workers[slot], "a worker", -signal.SIGKILL)
        self.workers[slot] = self.start(self.work, slot)

    def corrupt(self) -> None:
        store = self.random.choices([self.cache, self.layer, self.tier], [6, 1, 1])[0]
        manner, which, where = self.random.randrange(4), self.random.random(), self.random.random()
        if store is not self.cache:
            self.restock()

        def damage_one() -> bool:
            paths = list(store.paths())  # it may be empty, or any of them gone by now
            with (
                suppress(FileNotFoundError, IndexError),
                paths[int(which * len(paths))].open("r+b") as file,
            ):
                data = file.read()
                at = int(where * len(data))
                flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
                others = [other for other in self.sound_files if other != data]
                file.seek(0)
                file.write([b"", data[:at], flipped, others[int(where * len(others))]][manner])
                file.truncate()
                return True
            return False

        self.wait_until(damage_one)

    def prune(self) -> None:
        if len(self.pruners) == 2:
            self.reap(self.pruners.pop(0), "a prune")
        self.pruners.append(self.start(self.run_command, self.random.choice(PRUNES)))

    def reap(self, process: multiprocessing.Process, what: str, status: int = 0) -> None:
        process.join(HANG_SECONDS)
        if process.exitcode != status:
            self.fail(
                f"{what} hangs" if process.is_alive() else f"{what} exited with {process.exitcode}"
            )
        process.kill()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            for slot, done in enumerate(self.look_ups):
                if not self.workers[slot].is_alive():
                    raise Stalled(f"worker {slot} died")
                if done != self.progress[slot][0]:
                    self.progress[slot] = done, time.monotonic()
                elif time.monotonic() - self.progress[slot][1] > HANG_SECONDS:
                    raise Stalled(f"worker {slot} hangs")
            time.sleep(0.005)

    def let_workers_run(self) -> None:
        goal = sum(self.look_ups) + LOOK_UPS_BETWEEN_EVENTS
        self.wait_until(lambda: sum(self.look_ups) >= goal)

    def run(self) -> dict[str, object]:
        events: Counter[str] = Counter()
        try:
            for _ in range(self.options.events):
                event = self.random.choice([self.kill, self.corrupt, self.prune])
                event()
                events[event.__name__] += 1
                self.let_workers_run()
        except Stalled as stall:
            self.fail(str(stall))
        self.stopping.value = True
        for what, processes in ("a worker", self.workers), ("a prune", self.pruners):
            for process in processes:
                self.reap(process, what)
        self.check_the_cap()
        counts = dict(zip(COUNTED, map(sum, zip(*self.counts, strict=True)), strict=True))
        failures = [json.loads(line) for line in self.failures.read_text().splitlines()]
        return {**events, "look_ups": sum(self.look_ups), **counts, "failures": failures}

    def check_the_cap(self) -> None:
        # A writer that is killed before it evicts leaves that to the next, so make sure of one.
        for path in self.cache.versions(self.entries[2].recipe):
            self.cache.remove(path)
        self.variants[2].compile(90)
        if (size := sum(entry.size for entry in usage(self.cache))) > self.cap:
            self.fail(f"the cache holds {size} bytes, over its cap of {self.cap}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"processes": 16, "events": 1000, "keys": 12, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--real-compiler", action="store_true")
    options = parser.parse_args()
    if options.keys < 4 or options.processes < 1:
        parser.error("it takes at least 4 keys and 1 process")
    for variable in VARIABLES.values():
        os.environ.pop(variable, None)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tempfile.tempdir = folder  # a killed worker's compiler leaves its own folder behind
        report = Soak(Path(folder), options).run()
    times = {"seconds": round(time.monotonic() - start), "cpu_seconds": round(sum(os.times()[:4]))}
    print(json.dumps(report | times, indent=2))
    sys.exit(bool(report["failures"]))


if __name__ == "__main__":
    main()
