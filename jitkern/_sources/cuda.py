"""The snapshot of a CUDA C++ source: it, and every project header that it names."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from jitkern._base.errors import CompileError
from jitkern._model.key import Snapshot
from jitkern._sources.cuda_directives import (
    Directive,
    NotPlain,
    directives,
    plain_includes,
    rewrite,
)
from jitkern._sources.files import Sources, add_file, is_file

IsProvided = Callable[[str, Path], bool]  # of a header's spelling and its file


def snapshot_cuda(
    source: Path,
    include_dirs: Sequence[Path],
    function: str,
    text: str | None = None,
    is_provided: IsProvided = lambda spelling, path: False,
    replaced: Mapping[str, Path] = {},
) -> Sources:
    """Read a source and its headers, with each `#include` rewritten to the snapshot's name.

    NVRTC matches in-memory headers by spelling alone. Two folders may each hold a `util.cuh`, and
    a project's `info.h` must not stand in for NVIDIA's. `text` is for a source that is in no file.

    A header that `is_provided` by the compiler is left out. Those in `replaced` do stand in for the
    compiler's, wherever they are included under that spelling.
    """
    with suppress(NotPlain):
        return _Includes(include_dirs, plain_includes, is_provided).follow(source, text, replaced)
    return _Includes(include_dirs, directives, is_provided).follow(source, text, replaced)


class _Includes:
    def __init__(
        self,
        folders: Sequence[Path],
        scan: Callable[[str], Iterable[Directive]],
        is_provided: IsProvided,
    ) -> None:
        self._folders, self._scan, self._is_provided = folders, scan, is_provided
        self._files: Snapshot = {}
        self._names: dict[Path, str] = {}
        self._pending: list[Path] = []
        self._definitions: dict[str, list[Directive]] = {}
        self._macro_uses: list[tuple[Directive, Path, str]] = []

    def follow(self, source: Path, text: str | None, replaced: Mapping[str, Path]) -> Sources:
        self._name(source)
        stand_ins = {name: f'#include "{self._name(path)}"\n' for name, path in replaced.items()}
        aliases: Snapshot = {}
        while self._pending:
            while self._pending:
                path = self._pending.pop(0)
                self._read(path, text if path is source else None)
            aliases = self._aliases()
        self._refuse_unknown_macros()
        return self._files | stand_ins | aliases, ()

    def _name(self, path: Path) -> str:
        if (real := path.resolve()) not in self._names:
            plain = re.sub(r"[^\w.-]", "_", path.name)
            taken = f"project/{plain}" in self._names.values()
            self._names[real] = f"project/{f'{len(self._names)}/' * taken}{plain}"
            self._pending.append(path)
        return self._names[real]

    def _read(self, path: Path, given: str | None) -> None:
        name, replacements = self._name(path), []
        text = add_file(self._files, name, path) if given is None else given
        for found in self._scan(text):
            if found.keyword == "define":
                self._definitions.setdefault(found.macro, []).append(found)
            elif found.keyword == "embed" or found.is_macro:
                line = text.count("\n", 0, found.start) + 1
                if found.keyword == "embed":
                    raise CompileError(
                        f"{name}:{line}: the cache cannot track #embed; use #include"
                    )
                self._macro_uses.append((found, path, f"{name}:{line}"))
            elif target := self._find(found, path):
                replacements.append((found, f'"{target}"'))
        self._files[name] = rewrite(text, replacements)

    def _find(self, found: Directive, including: Path) -> str | None:
        folders = [including.parent, *self._folders] if found.operand[0] == '"' else self._folders
        if found.keyword.endswith("_next"):
            homes = [n for n, folder in enumerate(self._folders) if folder in including.parents]
            folders = self._folders[homes[0] + 1 :] if homes else self._folders
        if os.path.isabs(found.spelling):
            folders = [including.parent]
        paths = (folder / found.spelling for folder in folders)
        path = next(filter(is_file, paths), None)
        return self._name(path) if path and not self._is_provided(found.spelling, path) else None

    def _aliases(self) -> Snapshot:
        """For each header that a macro may name, a file of that spelling which leads to it."""
        targets: dict[str, str | None] = {}
        for use, including, place in self._macro_uses:
            for value in self._definitions.get(use.operand, ()):
                target = self._find(value, including)
                if targets.setdefault(value.spelling, target) != target:
                    raise CompileError(f"{place}: {value.operand} is two files; write out its path")
        return {name: f'#include "{target}"\n' for name, target in targets.items() if target}

    def _refuse_unknown_macros(self) -> None:
        for use, _, place in self._macro_uses:
            values = self._definitions.get(use.operand)
            is_known = values and all(value.spelling for value in values)
            if use.keyword.startswith("include") and not is_known:
                raise CompileError(
                    f"{place}: the cache cannot track an #include of a macro, unless the project "
                    f'defines it as a plain name: #define {use.operand} "header.cuh"'
                )
