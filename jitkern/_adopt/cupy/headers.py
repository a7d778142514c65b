"""Which headers CuPy's `-I` flags lead to, where those are not the ones that our compiler has."""

import filecmp
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from jitkern._compilers.builds import build_of
from jitkern._compilers.nvrtc import Nvrtc
from jitkern._compilers.toolchain import package_of
from jitkern._model.key import Snapshot
from jitkern._sources.cuda import snapshot_cuda
from jitkern._sources.cuda_directives import PLAIN_INCLUDE


def snapshot(source: Path, text: str, folders: Sequence[Path]) -> Snapshot:
    """The source, and each header that is not the compiler's own, whoever includes it."""
    others = [folder for folder in folders if not _is_standard(folder, folders[-1])]
    if not others:
        return snapshot_cuda(source, (), "", text)[0]
    standard = [folder for folder in folders if folder not in others]
    if folders[-1] in others and (nvrtc := Nvrtc.installed()):
        standard += _runtime_headers(nvrtc)

    def is_provided(spelling: str, path: Path) -> bool:
        own = _first(standard, spelling)
        return own is not None and (own == path or filecmp.cmp(own, path, shallow=False))

    replaced = {}
    if _names(others) & _names(standard):
        reached = _includes(source, text, folders)
        replaced = {s: p for s, p in reached if _first(standard, s) and not is_provided(s, p)}
    return snapshot_cuda(source, folders, "", text, is_provided, replaced)[0]


@cache
def edits() -> str | None:
    """A digest of CuPy's own headers, if they are not those of its wheel."""
    build = build_of(_package(), (".cuh", ".h"), _NOT_ITS_OWN)
    return build.digest if build.is_edited else None


# CCCL's 2,000 files would take a tenth of a first request to look at.
_NOT_ITS_OWN = "_core/include/cupy/_cccl/", "_core/include/cupy/_cuda/"


@cache
def _package() -> Path:
    return package_of("cupy") or Path(os.devnull)


def _is_standard(folder: Path, last: Path) -> bool:
    """Whether the compiler's version stands for it. CuPy names the runtime's headers last."""
    if _package() in folder.parents:
        return True
    return nvrtc.holds_runtime(folder) if (nvrtc := Nvrtc.installed()) else folder == last


@cache
def _runtime_headers(nvrtc: Nvrtc) -> list[Path]:
    return list(filter(None, (nvrtc.include_dirs()[-1], nvrtc.crt_include_dir())))


def _names(folders: Sequence[Path]) -> set[str]:
    return {name for folder in folders if folder.is_dir() for name in os.listdir(folder)}


def _first(folders: Sequence[Path], spelling: str) -> Path | None:
    return next((f / spelling for f in folders if os.path.isfile(f / spelling)), None)


def _includes(file: Path, text: str, folders: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Each header that a file may reach, as it is spelt and as NVRTC would find it."""
    seen: set[Path] = set()
    pending = [(file, tuple(PLAIN_INCLUDE.findall(text)))]
    for including, operands in pending:
        for operand in operands:
            beside = [including.parent] * (operand[0] == '"')
            if path := _first([*beside, *folders], operand[1:-1]):
                yield operand[1:-1], path
                if (real := path.resolve()) not in seen:
                    seen.add(real)
                    pending.append((path, _operands(real, real.stat().st_mtime_ns)))


@cache
def _operands(path: Path, modified: int) -> tuple[str, ...]:
    return tuple(PLAIN_INCLUDE.findall(path.read_text(errors="replace")))
