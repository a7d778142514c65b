"""What of an installation, and of its environment, goes into torch's keys.

Run as a program, it prints that for `warm --check`.
"""

import getpass
import json
import os
import platform
import re
from functools import cache
from importlib import import_module
from pathlib import Path

from jitkern._base.errors import JitkernError
from jitkern._compilers.toolchain import triton_release

OLDEST, NEWEST = (2, 11), (2, 16)
GENERATED_MODULES = "torch._inductor.runtime.compile_tasks."
# `$CXX`, which a worker with no compiler has no reason to set as the recording did.
UNKEYED_SETTING = "cpp.cxx"

_CONFIGS = "torch._inductor.config", "torch._functorch.config", "torch.compiler.config"
_READ_ELSEWHERE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


def check_torch_version(version: str) -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        known = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        raise JitkernError(
            f"jitkern adopts torch.compile in torch {known}, and cannot vouch for torch {version}. "
            "Upgrade jitkern, or adopt only the others, as with JITKERN_ADOPT=triton,cupy."
        )


def prepare_import() -> None:
    try:
        getpass.getuser()
    except (KeyError, OSError):  # before 2.13, Inductor cannot be imported by a user with no name
        os.environ["LOGNAME"] = f"uid_{os.getuid()}"


@cache
def versions() -> dict[str, str]:
    """`build` is the hash of torch's files that is in torch's own keys."""
    import torch
    from torch._inductor.codecache import torch_key

    return {
        "torch": str(torch.__version__),
        "triton": str(triton_release()),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "build": torch_key().hex()[:16],
    }


def triton_variables() -> dict[str, str]:
    """Those that Triton counts as changing a binary."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    return dict(get_cache_invalidating_env_vars())


@cache
def variables() -> dict[str, str]:
    """Those that torch's settings read, as this process was started with them.

    One that the program sets for itself is left out, since a check does not run the program.
    """
    texts = (Path(import_module(name).__file__ or "").read_text() for name in _CONFIGS)
    names = {name for text in texts for name in re.findall(r'"([A-Z][A-Z0-9_]+)"', text)}
    names |= {_READ_ELSEWHERE, *triton_variables()}
    given = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    pairs = (item.partition("=")[::2] for item in sorted(given))
    return {name: value for name, value in pairs if name in names - {"CXX"}}


def _settings() -> dict[str, str]:
    import torch

    inductor, autograd, compiler = map(import_module, _CONFIGS)
    found = inductor.save_config_portable(ignore_private_configs=False) | triton_variables()
    found |= autograd.get_config_copy() | {"cache_key_tag": compiler.cache_key_tag}
    found["fp32_precision"] = torch.backends.cuda.matmul.fp32_precision
    del found[UNKEYED_SETTING]
    return {name: re.sub(r" at 0x\w+", "", repr(value)) for name, value in found.items()}


if __name__ == "__main__":
    prepare_import()
    print(json.dumps({"versions": versions(), "variables": variables(), "settings": _settings()}))
