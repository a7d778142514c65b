"""Asks the cache for a build, and puts the result where the library expects it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jitkern._adopt._shared import slots, uncached
from jitkern._adopt._shared.targets import key_of, targets_in
from jitkern._adopt.native.answers import keep_answers
from jitkern._adopt.native.commands import Build, Uncacheable
from jitkern._adopt.native.compilers import built_in_folders, compilers_of, version_of
from jitkern._adopt.native.keys import NativeBuild
from jitkern._adopt.native.reads import Reads, reads_of
from jitkern._adopt.native.recipe import Recipe
from jitkern._adopt.native.tools import Reply
from jitkern._base.errors import CompilerMissing
from jitkern._base.events import records_everything
from jitkern._base.files import replacing
from jitkern._manifest.ecosystems import Row
from jitkern._model.entry import Entry
from jitkern._model.key import digest


class Artifact(NamedTuple):
    """All of this is in the entry's bytes, so that their digest vouches for all of it."""

    binary: bytes
    log: str
    compilers: dict[str, str]  # each one's version
    reads: Reads

    def encode(self) -> bytes:
        return json.dumps(self[1:]).encode() + b"\n" + self.binary

    @classmethod
    def decode(cls, content: bytes) -> "Artifact":
        header, _, binary = content.partition(b"\n")
        log, compilers, reads = json.loads(header)
        return cls(binary, log, compilers, Reads(*reads))


class _Unkept(Exception):
    """A build has ended with nothing that the cache may keep."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def serve(build: Build) -> Reply | None:
    """Leave the build's output in its place. `None` if the tool itself must run."""
    try:
        recipe = Recipe(build)
    except OSError:
        return None  # which will say what it cannot read
    except Uncacheable as reason:
        uncached.forbid_if_strict(build.op, _title(build), str(reason))
        uncached.note(build.op, _title(build), str(reason))
        return None
    slot = _Slot(recipe)
    try:
        artifact = Artifact.decode(slot.get(slot.make, slot.objection))
    except _Unkept as unkept:
        return unkept.reply
    if records_everything():
        keep_answers()
    _restore(recipe, artifact.binary, [*map(recipe.path, artifact.reads.files)])
    return _reply(build, 0, artifact.log)


class _Slot(slots.Slot):
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._environment = recipe, recipe.build.environment
        identity = recipe.identity()
        row: Row = {"op": recipe.build.op, "id": digest(identity), "needs": identity["needs"]}
        row |= targets_in(flag for flag in identity["flags"] if not flag.startswith("-D"))
        super().__init__(key_of(NativeBuild.name, row), "native", row, identity)
        compilers = compilers_of(recipe)
        self._installed = {name: path for name, path in compilers.items() if path}
        self._absent = [name for name, path in compilers.items() if not path]
        self._versions = {n: version_of(p, self._environment) for n, p in self._installed.items()}

    def objection(self, content: bytes) -> str:
        artifact = Artifact.decode(content)
        for name, here in self._versions.items():
            if here != (there := artifact.compilers.get(name)):
                return f"The nearest entry differs in {name} ({here} here, {there} cached)."
        return artifact.reads.objection(self._recipe, has_toolchain=not self._absent)

    def make(self) -> bytes:
        from jitkern._adopt.native import building

        recipe, build = self._recipe, self._recipe.build
        if self._absent:
            raise CompilerMissing(
                f"{self.key} is not in the cache, and {self._absent[0]} is not installed. Record "
                "it where that is. With JITKERN_STRICT=1, this error says why it missed."
            )
        try:
            built = building.build(recipe)
        except building.Failed as failure:
            raise _Unkept(_reply(build, failure.status, str(failure))) from None
        try:
            own = built_in_folders(self._installed, self._environment)
            reads = reads_of(recipe, built.read, own)
            built.check_unchanged(recipe)
        except (Uncacheable, OSError) as reason:
            uncached.note(build.op, _title(build), str(reason))
            _restore(recipe, built.binary, sorted(built.read))
            raise _Unkept(_reply(build, 0, built.log)) from None
        keep_answers()
        return Artifact(built.binary, built.log, self._versions, reads).encode()

    def row_of(self, entry: Entry) -> Row:
        from jitkern._adopt.native.check import origins

        read = map(self._recipe.path, Artifact.decode(entry.cubin).reads.files)
        return super().row_of(entry) | origins(self._recipe, read)


def _title(build: Build) -> str:
    return f"the build of {build.op}"


def _reply(build: Build, status: int, log: str) -> Reply:
    return Reply(status, stdout=log) if build.through_ninja else Reply(status, stderr=log)


def _restore(recipe: Recipe, binary: bytes, read: list[str]) -> None:
    if recipe.build.through_ninja:
        # Or a later run of the real ninja would take this output for that of its last command.
        Path(recipe.build.folder, ".ninja_log").unlink(missing_ok=True)
    for step in recipe.steps:
        if step.depfile:
            paths = (path.replace(" ", "\\ ") for path in (*step.inputs, *read))
            _write(step.depfile, os.fsencode(f"{step.output}: {' '.join(paths)}\n"))
    _write(recipe.steps[-1].output, binary)


def _write(place: str, content: bytes) -> None:
    path = Path(place)
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, path.with_name(f".{os.urandom(8).hex()}.part")) as file:
        file.write(content)
