"""CuPy's kernels, compiled with its flags and headers but with no GPU and no CuPy running."""

import os
from pathlib import Path

from jitkern._adopt.cupy import keys  # noqa: F401 (messages need its kind)
from jitkern._compilers.child import Binary
from jitkern._compilers.nvrtc.backend import compile_unit, cuda_version
from jitkern._compilers.toolchain import Tools
from jitkern._model.arch import arch_name
from jitkern._model.entry import NO_LAUNCH
from jitkern._model.key import Key


def build(key: Key, tools: Tools) -> Binary:
    *cccl, runtime = tools["include_dirs"]
    folders = [*cccl, Path(cccl[0]).parents[2], runtime, *(tools["crt"] or ())[:1]]
    links = [f"headers{number}" for number in range(len(folders))]
    for folder, link in zip(folders, links, strict=True):
        os.symlink(folder, link)  # an `assert` puts its header's path into the binary
    unit = f'#include "{next(iter(key.files))}"\n'
    flags = [f"-arch={arch_name(key.arch)}", "--device-as-default-execution-space"]
    output = compile_unit(key, unit, {}, key.options["names"], (), links, overriding=flags)
    launch = NO_LAUNCH._replace(symbol=key.function)  # CuPy finds and launches its functions
    metadata = {"symbols": output.symbols} | ({"log": output.log} if output.log else {})
    return Binary(output.cubin, output.ptx, cuda_version(), launch, metadata)
