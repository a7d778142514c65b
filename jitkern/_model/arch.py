"""GPU architectures, from every way people write them. An arch is an int: 90 for sm_90."""

import re
from collections.abc import Iterable


class Limits:  # not a NamedTuple, since making one would slow every worker's first hit
    """The defaults are the least, which an arch that is new to us is taken to have."""

    def __init__(
        self, family: str = "", kib: int = 99, has_async_mma: bool = False, columns: int = 512
    ) -> None:
        self.family, self.shared_bytes = family, kib << 10  # of one block
        self.has_async_mma = has_async_mma  # whether matmuls read shared memory while more loads
        self.tensor_columns = columns  # of tensor memory, where there is any


ARCHS = {
    35: Limits("kepler"),
    **dict.fromkeys((50, 52), Limits("maxwell")),
    **dict.fromkeys((60, 61), Limits("pascal")),
    70: Limits("volta"),
    75: Limits("turing"),
    80: Limits("ampere", 163),
    86: Limits("ampere"),
    87: Limits("", 163),  # which torch's "Ampere" leaves out
    89: Limits("ada"),
    90: Limits("hopper", 227, has_async_mma=True),
    **dict.fromkeys((100, 103), Limits("blackwell", 227, has_async_mma=True)),
    107: Limits(columns=576),
    **dict.fromkeys((120, 121), Limits("blackwell")),
}
OLDEST, OLDEST_WITH_FP8 = 80, 89
KNOWN = tuple(arch for arch, limits in ARCHS.items() if arch >= OLDEST and limits.family)

_SPELLING = r"(?:(?:sm|compute)[_-]?)?([1-9][0-9]?)\.?([0-9])[af]?(?:\+ptx|-real|-virtual)?"
_NAMES = {f"sm_{arch}": arch for arch in KNOWN}


def limits_of(arch: int) -> Limits:
    return ARCHS.get(arch, Limits())


def arch_name(arch: int) -> str:
    return f"sm_{arch}"


def arch_names(archs: Iterable[int]) -> str:
    return ", ".join(map(arch_name, archs))


def compile_target(arch: int) -> str:
    """The compiler's name for `arch`, with its arch-specific instructions (wgmma) allowed."""
    return arch_name(arch) + ("a" if arch >= 90 else "")


def parse_arch(spec: object) -> int:
    """Read `sm_90`, `sm_90a`, `sm90`, `90`, `9.0` or `90a-real`."""
    return _supported([_number(spec)])[0]


def parse_archs(specs: Iterable[object]) -> tuple[int, ...]:
    """The supported archs in lists as for `TORCH_CUDA_ARCH_LIST` or CMake. There must be one."""
    return _supported(listed_archs(specs))


def listed_archs(specs: Iterable[object]) -> list[int]:
    """Every arch in the lists, even those too old for us, which an image's list often has."""
    archs: list[int] = []
    for spec in specs:
        for word in re.findall(r"[^\s;,]+", str(spec)) or [""]:
            name = word.lower().removesuffix("+ptx") or None
            archs += [n for n, limits in ARCHS.items() if limits.family == name] or [_number(word)]
    return list(dict.fromkeys(archs))


def _number(spec: object) -> int:
    text = str(spec).strip().lower()
    if text in _NAMES:  # as every declaration has it, and sooner than a pattern is compiled
        return _NAMES[text]
    if match := re.fullmatch(_SPELLING, text):
        return int(match[1] + match[2])
    raise ValueError(f"unknown arch {spec!r:.80}; choose from {arch_names(KNOWN)} or native")


def _supported(archs: list[int]) -> tuple[int, ...]:
    if supported := tuple(arch for arch in archs if arch >= OLDEST):
        return supported
    raise ValueError(f"{arch_names(archs)} is too old; choose from {arch_names(KNOWN)} or native")
