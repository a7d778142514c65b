"""Turns `--arch`, `--op` and `--dtype` into the variants to build."""

import re
from collections.abc import Sequence
from contextlib import suppress

from jitkern._arch import KNOWN, arch_name, arch_names, parse_archs
from jitkern._compilers import COMPILERS, installed_version
from jitkern._compilers.process import CompilerProcess
from jitkern._dtypes import parse_dtype
from jitkern._kernel import NO_DTYPE, Kernel
from jitkern._store import Store
from jitkern._variant import Variant


def select_archs(specs: Sequence[str], store: Store) -> tuple[int, ...]:
    """Beyond the known archs, any that the cache already holds or an installed compiler takes."""
    archs = parse_archs(specs)
    if others := [a for a in archs if a not in KNOWN and not store.has_arch(arch_name(a))]:
        with CompilerProcess() as process:
            taken = {*KNOWN, *(a for name in COMPILERS for a in process.supported_archs(name))}
        if unknown := [arch for arch in others if arch not in taken]:
            versions = [f"{name} {installed_version(name) or '(absent)'}" for name in COMPILERS]
            raise ValueError(
                f"unknown arch {arch_names(unknown)}; choose from {arch_names(sorted(taken))} or "
                f"native. A newer GPU needs a newer compiler than {' or '.join(versions)}."
            )
    return archs


def select_variants(
    kernels: Sequence[Kernel], archs: Sequence[int], ops: Sequence[str], dtypes: Sequence[str]
) -> list[tuple[Variant, int]]:
    if ops:
        wanted = _choose("op", _words(ops), sorted({kernel.op for kernel in kernels}))
        kernels = [kernel for kernel in kernels if kernel.op in wanted]
    pairs = [(v, arch) for arch in archs for kernel in kernels for v in kernel.variants(arch)]
    if not pairs:
        declared = "; ".join(f"{kernel.op} needs {kernel._arch_text()}" for kernel in kernels)
        raise ValueError(f"no chosen kernel runs on {arch_names(archs)}: {declared}")
    if dtypes:
        words = [_dtype_name(word) for word in _words(dtypes)]
        wanted = _choose("dtype", words, sorted({variant.dtype for variant, _ in pairs}))
        pairs = [pair for pair in pairs if pair[0].dtype in {*wanted, NO_DTYPE}]
    return pairs


def _words(values: Sequence[str]) -> list[str]:
    return [word for value in values for word in re.findall(r"[^\s;,]+", value) or [""]]


def _dtype_name(word: str) -> str:
    with suppress(ValueError):
        return parse_dtype(word)
    return word


def _choose(what: str, words: Sequence[str], choices: Sequence[str]) -> set[str]:
    def plain(name: str) -> str:
        return name.lower().replace("-", "_")

    chosen = set()
    for word in words:
        matches = {choice for choice in choices if plain(choice) == plain(word)}
        if not matches:
            raise ValueError(f"unknown {what} {word!r:.120}; choose from {', '.join(choices)}")
        chosen |= matches
    return chosen
