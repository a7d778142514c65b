"""How many compilers this container can run at once."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# A compiler's process peaks near 250 MB on the built-in kernels; users' may need more.
JOB_BYTES = 1 << 30
MAX_JOBS = 1024


def default_jobs(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    cpus = [float(len(os.sched_getaffinity(0)))]
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _groups(cgroups, membership):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for quota in (_numbers(folder / "cpu.max"), version_1):
            if len(quota) == 2:
                cpus.append(quota[0] / quota[1])
        memory += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return max(1, min(math.ceil(min(cpus)), min(memory) // JOB_BYTES))


def _groups(cgroups: Path, membership: Path) -> Iterator[Path]:
    """This process's control groups and their ancestors, whose limits bind it too."""
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        for ancestor in (Path(group), *Path(group).parents):
            yield cgroups / controllers / ancestor.relative_to("/")


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The numbers in a file, without `max` and -1, which mean no limit."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]
