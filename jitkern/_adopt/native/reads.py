"""The headers and archives that a build read, and whether it would read the same ones now."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from jitkern._adopt.native.commands import Uncacheable
from jitkern._adopt.native.recipe import Recipe, short_hash

_QUERY = re.compile(rb'__has_include(?:_next)?\s*\(\s*["<]([^">\n]+)')
_MOST_SHOWN = 4


class Reads(NamedTuple):
    """Files go by the names that a recipe gives them."""

    files: dict[str, str]  # each one's digest
    toolchain: dict[str, str]  # the same, of those that a worker with no compiler lacks
    # A new file can take a header's place, or answer an `__has_include`. So these say where and
    # under which names one could appear, and which were there already.
    folders: list[str]
    spellings: list[str]
    unread: list[str]

    def objection(self, recipe: Recipe, has_toolchain: bool) -> str:
        if changes := sorted(self._changes(recipe, has_toolchain)):
            more = f"; and {len(changes) - _MOST_SHOWN} more" * (len(changes) > _MOST_SHOWN)
            return f"The nearest entry differs in {'; '.join(changes[:_MOST_SHOWN])}{more}."
        return ""

    def _changes(self, recipe: Recipe, has_toolchain: bool) -> Iterator[str]:
        for name, digest in (self.files | self.toolchain if has_toolchain else self.files).items():
            try:
                if short_hash(_content(path := recipe.path(name))) != digest:
                    yield f"{path} (edited)"
            except OSError:
                if name in self.files:
                    yield f"{recipe.path(name)} (gone)"
        for name in {*self.unread_now(recipe)}.symmetric_difference(self.unread):
            yield f"{recipe.path(name)} ({'gone' if name in self.unread else 'new'})"

    def unread_now(self, recipe: Recipe) -> Iterator[str]:
        by_start = defaultdict(list)
        for spelling in self.spellings:
            by_start[spelling.partition("/")[0]].append(spelling)
        read = {*map(recipe.path, self.files)}
        for name in self.folders:
            folder, present = recipe.path(name), {".."}
            with suppress(OSError):
                present.update(os.listdir(folder))
            for start in present & by_start.keys():
                for spelling in by_start[start]:
                    if (path := f"{folder}/{spelling}") not in read and os.path.isfile(path):
                        yield f"{name}/{spelling}"


def reads_of(recipe: Recipe, paths: Iterable[str], built_in: Sequence[str]) -> Reads:
    """`built_in` has the toolchain's own folders, with their links resolved."""
    own = tuple(f"{folder}/" for folder in built_in)
    # The deepest first. gcc resolves the links in the path of a system header.
    roots = {f"{os.path.realpath(folder)}/": name for folder, name in recipe.folders.items()}
    roots |= {f"{folder}/": name for folder, name in recipe.folders.items()}
    deepest = sorted(roots, key=len, reverse=True)
    real: dict[str, str] = {}

    def is_own(folder: str) -> bool:
        if folder not in real:
            real[folder] = f"{os.path.realpath(folder)}/"
        return real[folder].startswith(own)

    reads, spellings = Reads({}, {}, [], [], []), set[str]()
    sources = {path for step in recipe.steps for path in step.sources}
    for path in sorted({*paths, *sources}):
        content, (folder, file) = _content(path), os.path.split(path)
        if b".incbin" in content:
            raise Uncacheable(f"{file} takes in a file with .incbin, which no compiler reports")
        spellings.update(map(os.fsdecode, _QUERY.findall(content)))
        if path in sources:  # which the recipe holds
            continue
        above = [root for root in deepest if path.startswith(root)]
        name = f"{roots[above[0]]}/{path.removeprefix(above[0])}" if above else path
        (reads.toolchain if is_own(folder) else reads.files)[name] = short_hash(content)
        spellings.update(path.removeprefix(root) for root in above)
        resolved = real[folder] + file
        spellings.update(resolved.removeprefix(root) for root in own if resolved.startswith(root))
    searched = (name for folder, name in recipe.folders.items() if not is_own(folder))
    reads.folders.extend(sorted({*searched, *map(os.path.dirname, reads.files)}))
    reads.spellings.extend(sorted(spellings))
    reads.unread.extend(sorted(reads.unread_now(recipe)))
    return reads


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()
