"""Runs a build's commands, from nothing, with every output in a folder of its own.

So no object of an earlier build is trusted by its time, and a build that is killed leaves nothing
in the library's folder.
"""

import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jitkern._adopt.native.commands import DEVICE_ONLY, LIBRARY_FLAGS, Step, Uncacheable
from jitkern._adopt.native.recipe import Recipe
from jitkern._adopt.native.tools import run
from jitkern._cache.limits import default_jobs

_PREREQUISITE = re.compile(r"(?:\\[ #]|\S)+")


class Failed(Exception):
    """A command failed. The message is what the compilers printed."""

    def __init__(self, status: int, output: str) -> None:
        super().__init__(output)
        self.status = status


class Built(NamedTuple):
    binary: bytes
    log: str
    read: set[str]  # the headers and archives
    began: int  # by `time.time_ns`

    def check_unchanged(self, recipe: Recipe) -> None:
        """Else the binary may be of other text than its digests will say."""
        now = time.time_ns()
        for path in self.read:
            if self.began < os.stat(path).st_ctime_ns <= now:
                raise Uncacheable(f"{os.path.basename(path)} changed during the build")
        if Recipe(recipe.build).inputs != recipe.inputs:
            raise Uncacheable("a source changed during the build")


def build(recipe: Recipe) -> Built:
    began, logs, failures = time.time_ns(), list[str](), list[int]()
    with tempfile.TemporaryDirectory(prefix="jitkern-") as scratch:
        moved = {
            step.output: f"{scratch}/{number}-{os.path.basename(step.output)}"
            for number, step in enumerate(recipe.steps)
        }

        def work(step: Step, needed: list[Future[None]]) -> None:
            for future in needed:
                future.result()
            if not failures:
                argv = _command(recipe, step, moved)
                status, *printed = run(argv, recipe.build.environment, recipe.build.folder)
                if status:
                    failures.append(int(status))
                    printed.insert(0, f"FAILED: {shlex.join(argv)}\n")
                logs.append("".join(map(str, printed)))

        with ThreadPoolExecutor(recipe.build.jobs or default_jobs()) as pool:
            futures: dict[str, Future[None]] = {}
            try:
                for step in recipe.steps:
                    needed = [futures[path] for path in step.inputs if path in futures]
                    futures[step.output] = pool.submit(work, step, needed)
                futures[step.output].result()
            except BaseException:
                failures.append(1)  # so that no further command starts
                raise
        if failures:
            raise Failed(failures[0], "".join(logs))
        read = {path for step in recipe.steps for path in _read(recipe, step, moved[step.output])}
        return Built(Path(moved[step.output]).read_bytes(), "".join(logs), read, began)


def _command(recipe: Recipe, step: Step, moved: dict[str, str]) -> list[str]:
    words = [
        word.holding(moved.get(recipe.build.path(word.value), word.value)) for word in step.words
    ]
    # The libraries' own -MMD leaves out the folders of -isystem, where torch's headers are.
    report = ["-MD", "-MF", f"{moved[step.output]}.d"] if step.sources else []
    if step.is_nvcc and DEVICE_ONLY.intersection(words):  # its -MD would preprocess twice
        report = ["-Xcompiler", ",".join(report)]
    return [*step.launcher, step.program, *words, *report]


def _read(recipe: Recipe, step: Step, output: str) -> Iterator[str]:
    if step.sources:
        text = os.fsdecode(Path(f"{output}.d").read_bytes()).replace("\\\n", " ")
        for word in _PREREQUISITE.findall(text.partition(": ")[2]):
            path = recipe.build.path(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word))
            if path not in step.inputs:
                yield path
    folders = [word.value for word in step.words if word.flag in LIBRARY_FLAGS]
    folders += filter(None, recipe.build.environment.get("LIBRARY_PATH", "").split(os.pathsep))
    for name in (word.text[2:] for word in step.words if word.text.startswith("-l")):
        file = name[1:] if name.startswith(":") else f"lib{name}.a"
        archives = (recipe.build.path(f"{folder}/{file}") for folder in folders)
        yield from (path for path in archives if path.endswith(".a") and os.path.isfile(path))
