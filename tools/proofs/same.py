"""Tries every change of the differential tests, of which the suite runs a sample. It needs no GPU.

Each trial records a small program, changes one setting, variable or piece of its Python, and
compares a strict worker with the library alone on an empty cache. It must give the same, or miss.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from jitkern._compilers.toolchain import toolchain
from tests.support import differential_cupy, differential_inductor, differential_triton, native


def stand_in_driver(folder: Path) -> dict[str, Path]:
    source = Path(differential_cupy.__file__).with_name("driver.c")
    headers = toolchain("nvrtc").include_dirs()[-1]
    command = "cc", "-shared", "-fPIC", "-I", headers, source, "-o", folder / "libcuda.so.1"
    subprocess.run(command, check=True)
    return {"LD_LIBRARY_PATH": folder, "TRITON_LIBCUDA_PATH": folder}


def trials_of(library: str, folder: Path, stack: ExitStack) -> dict:
    if library == "triton":
        return differential_triton.trials(folder)
    if library in ("ninja", "nvcc"):
        return native.trials(folder, library)
    if library == "cupy":
        return differential_cupy.trials(stack.enter_context(differential_cupy.Workers(folder)))
    workers = differential_inductor.Workers(folder, **stand_in_driver(folder))
    return differential_inductor.trials(stack.enter_context(workers))


def prove(library: str, only: str) -> bool:
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name, trial in trials_of(library, Path(folder), stack).items():
            if only in name:
                try:
                    outcome, detail = trial(), ""
                except AssertionError as error:
                    outcome, detail = "WRONG", f": {error!s:.3000}"
                counts[outcome] += 1
                print(f"{outcome:8}{library}: {name}{detail}", flush=True)
    print(f"{library}: {', '.join(f'{n} {outcome}' for outcome, n in counts.most_common())}")
    return not counts["WRONG"]


if __name__ == "__main__":
    libraries = ["triton", "inductor", "cupy", "ninja", "nvcc"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", nargs="+", choices=libraries, default=libraries)
    parser.add_argument("--only", default="", help="Only the changes whose names hold this text.")
    options = parser.parse_args()
    results = [prove(library, options.only) for library in options.library]
    sys.exit(not all(results))
