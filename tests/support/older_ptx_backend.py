"""For the compiler's process: Triton's back end, with the PTX assembled for `REAL_ARCH`."""

import os
import re
import subprocess
from pathlib import Path

from jitkern._compilers.triton import backend as triton_backend


def build(key, tools):
    binary, real = triton_backend.build(key, tools), int(os.environ["REAL_ARCH"])
    assert re.search(rf"^\.target sm_{key.arch}$", binary.ptx, re.MULTILINE)
    Path("k.ptx").write_text(binary.ptx)
    flags = [] if key.options.get("enable_fp_fusion", True) else ["--fmad=false"]
    ptxas = triton_backend.get_ptxas(real).path
    subprocess.run([ptxas, f"-arch=sm_{real}", *flags, "k.ptx", "-o", "k.cubin"], check=True)
    return binary._replace(cubin=Path("k.cubin").read_bytes())
