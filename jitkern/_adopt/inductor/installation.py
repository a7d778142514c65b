"""The installation that torch's artifacts are made for."""

import getpass
import os
import platform
import re
from functools import cache

from jitkern._base.errors import JitkernError
from jitkern._compilers.triton import triton_build, triton_release

OLDEST, NEWEST = (2, 11), (2, 16)
GENERATED_MODULES = "torch._inductor.runtime.compile_tasks."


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
        "triton_build": str(triton_build()),
    }
