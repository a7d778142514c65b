"""What a row says of a build's files, so that `warm --check` can tell that a worker would miss."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from jitkern._adopt._shared.targets import AGAIN
from jitkern._adopt.native.answers import Answers
from jitkern._adopt.native.commands import SOURCE_ENDINGS
from jitkern._adopt.native.recipe import Recipe, installation, short_hash
from jitkern._adopt.native.tools import ask, usual
from jitkern._base.memo import Memo
from jitkern._base.settings import current_settings
from jitkern._compilers.builds import build_of, wheel_of
from jitkern._compilers.toolchain import package_of
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.findings import Note

_ENDINGS = *SOURCE_ENDINGS, ".h", ".hpp", ".inl", ".inc", ".jinja"

_digests: Memo[str, str | None] = Memo()


def origins(recipe: Recipe, read: Iterable[str]) -> Row:
    """The wheels that it read from, and the files that lie below the manifest's folder."""
    manifest, made = current_settings().record, {step.output for step in recipe.steps}
    assert manifest
    sources = {path for step in recipe.steps for path in step.inputs} - made
    # A library writes these beside its output, and may use the same name for another build.
    generated = {path for path in sources if os.path.dirname(path) in map(os.path.dirname, made)}
    places = [f"{os.path.abspath(place)}/" for place in sys.path]
    home, packages, files = f"{manifest.parent}/", dict[str, str](), {}
    for path in sorted({*map(os.path.normpath, (*sources - generated, *read))}):
        names = (path[len(place) :].partition("/")[0] for place in places if path.startswith(place))
        if wheels := {name: digest for name in names if (digest := _digest_of(name))}:
            packages |= wheels
        elif path.startswith(home):
            files[path.removeprefix(home)] = short_hash(Path(path).read_bytes())
    return {name: found for name, found in (("packages", packages), ("files", files)) if found}


def unmet(manifest: Path, row: Row) -> Iterator[str | Note]:
    op, here = row["op"], installation()
    for name, value in row["needs"].items():
        if name not in here:
            yield Note(op, f"{op} was built for the recording's {name}, and misses on another")
        elif here[name] != value:
            yield f"{op} was recorded with {name} {value}, and this is {here[name]}. {AGAIN}"
    for name, digest in row.get("packages", {}).items():
        if _digest_of(name) != digest:
            yield f"{op} was recorded with sources of {name} that are not installed here. {AGAIN}"
    for name, digest in row.get("files", {}).items():
        with suppress(OSError):  # the manifest may have been copied by itself
            if (path := manifest.parent / name).is_file() and short_hash(
                path.read_bytes()
            ) != digest:
                yield f"{name} has changed since {op} was recorded. {AGAIN}"


def other_compilers(answers: Answers) -> Iterator[str | Note]:
    for tool in ("nvcc", "c++"):
        said, real = answers.get(tool, {}).get("--version"), usual(tool, os.environ)
        if said and not real:
            yield Note(tool, f"{tool} is not installed, so a build that was not recorded will fail")
        elif said and real and ask(real, "--version", os.environ).stdout != said[0]:
            yield f"{real} is not the {tool} that native builds were recorded with. {AGAIN}"


def _digest_of(name: str) -> str | None:
    def digest() -> str | None:
        package = package_of(name) if name.isidentifier() else None
        wheel = package and wheel_of(package)
        return build_of(package, _ENDINGS, wheel=wheel).digest if package and wheel else None

    return _digests.once(name, digest)
