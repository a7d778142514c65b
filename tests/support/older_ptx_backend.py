"""For the compiler's process: the back ends, with the PTX assembled for `REAL_ARCH`."""

import os
import re
import subprocess
from pathlib import Path


def build(key, tools):
    real = int(os.environ["REAL_ARCH"])
    binary = {"triton": _by_triton, "nvrtc": _by_nvrtc}[key.compiler](key, tools, real)
    assert re.search(rf"^\.target sm_{key.arch}$", binary.ptx, re.MULTILINE)
    return binary


def _by_nvrtc(key, tools, real):
    from jitkern._compilers.nvrtc import backend

    flags = [*key.options["flags"], f"--ptxas-options=-arch=sm_{real}"]
    return backend.build(key._replace(options={**key.options, "flags": flags}), tools)


def _by_triton(key, tools, real):
    from jitkern._compilers.triton import backend

    binary = backend.build(key, tools)
    Path("k.ptx").write_text(binary.ptx)
    flags = [] if key.options.get("enable_fp_fusion", True) else ["--fmad=false"]
    ptxas = backend.get_ptxas(real).path
    subprocess.run([ptxas, f"-arch=sm_{real}", *flags, "k.ptx", "-o", "k.cubin"], check=True)
    return binary._replace(cubin=Path("k.cubin").read_bytes())
