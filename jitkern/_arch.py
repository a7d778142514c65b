"""GPU architectures, from every way people write them. An arch is an int: 90 for sm_90."""

import re
from collections.abc import Iterable

OLDEST = 80
KNOWN = (80, 86, 89, 90, 100, 103, 120, 121)

_FAMILIES = {"ampere": (80, 86), "ada": (89,), "hopper": (90,), "blackwell": (100, 103, 120, 121)}
_SPELLING = re.compile(r"(?:(?:sm|compute)[_-]?)?([1-9][0-9]?)\.?([0-9])[af]?(?:\+ptx)?")


def arch_name(arch: int) -> str:
    return f"sm_{arch}"


def arch_names(archs: Iterable[int]) -> str:
    return ", ".join(map(arch_name, archs))


def compile_target(arch: int) -> str:
    """The compiler's name for `arch`, with its arch-specific instructions (wgmma) allowed."""
    return arch_name(arch) + ("a" if arch >= 90 else "")


def parse_arch(spec: object) -> int:
    """Read `sm_90`, `sm_90a`, `sm90`, `90`, `9.0`, `9.0a`, `native` or a CUDA device."""
    text = str(spec).strip().lower()
    if text == "native" or text.startswith("cuda"):
        from jitkern._devices import device_info

        arch = device_info("cuda" if text == "native" else text).arch
    elif match := _SPELLING.fullmatch(text):
        arch = int(match[1] + match[2])
    else:
        arch = 0
    if arch < OLDEST:
        found = f"{arch_name(arch)} is too old" if arch else f"unknown arch {spec!r:.80}"
        raise ValueError(f"{found}; choose from {arch_names(KNOWN)} or native")
    return arch


def parse_archs(specs: Iterable[object]) -> tuple[int, ...]:
    """Read archs, each of which may be a list as in `TORCH_CUDA_ARCH_LIST`."""
    archs: list[int] = []
    for spec in specs:
        for word in re.findall(r"[^\s;,]+", str(spec)) or [""]:
            archs += _FAMILIES.get(word.lower()) or [parse_arch(word)]
    return tuple(dict.fromkeys(archs))
