"""The compiler's process: answers requests until its parent closes the pipe."""

import base64
import ctypes
import importlib.metadata
import json
import os
import struct
import sys
import traceback
from functools import cache
from typing import Any, NamedTuple, Protocol, cast

from jitkern._arch import KNOWN, arch_name, arch_names
from jitkern._compilers.ptx import parameter_sizes
from jitkern._entry import Entry, Launch
from jitkern._errors import CompileError
from jitkern._key import Key
from jitkern._parameters import parameter_codes
from jitkern._signature import Arg


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    cuda_version: str
    launch: Launch
    metadata: dict[str, Any] = {}  # noqa: RUF012


class Backend(Protocol):
    """`distributions` names the installed packages that make up the compiler."""

    def supported_archs(self) -> list[int]: ...

    def build(self, key: Key, distributions: list[str]) -> Binary: ...


def serve() -> None:
    # Compilers and kernel files print; replies get the pipe to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.modules["torch"] = None  # type: ignore[assignment]  # slow, and never needed to compile
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line))), file=replies, flush=True)


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        backend = _backend(request["compiler"], request["distributions"][0])
    except Exception as error:
        return {"unimportable": f"{type(error).__name__}: {error}"}
    try:
        if "key" not in request:
            return {"archs": backend.supported_archs()}
        key = Key(*request["key"])
        key = key._replace(args=tuple(Arg(*arg) for arg in key.args))
        entry = _build(backend, key, request["version"], request["distributions"])
        return {"entry": base64.b64encode(entry.encode()).decode()}
    except CompileError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}


@cache
def _backend(compiler: str, distribution: str) -> Backend:
    if compiler == "nvrtc":
        # CuPy's own search may find another NVRTC than the one that the entry will name, or none.
        for file in importlib.metadata.files(distribution) or ():
            if file.name.startswith(("libnvrtc.so", "libnvrtc-builtins.so")):
                ctypes.CDLL(str(file.locate()))
    return cast(Backend, importlib.import_module(f"jitkern._compilers.{compiler}_backend"))


def _build(backend: Backend, key: Key, version: str, distributions: list[str]) -> Entry:
    # Asking costs Triton two subprocesses, and every supported Triton takes the known archs.
    assumed = key.compiler != "nvrtc" and key.arch in KNOWN
    if not assumed and key.arch not in (archs := backend.supported_archs()):
        raise CompileError(
            f"{key.compiler} {version} does not support {arch_name(key.arch)}, only "
            f"{arch_names(archs)}. Upgrade {distributions[0]}, or choose one of those."
        )
    binary = backend.build(key, distributions)
    if key.compiler != "triton_jit":  # nothing is declared; the worker compares the sizes
        _check_parameters(key, binary)
    return Entry(
        key.recipe(), version, binary.cuda_version, binary.launch, binary.cubin, binary.metadata
    )


def _check_parameters(key: Key, binary: Binary) -> None:
    declared = [struct.calcsize(f"={code}") for code in parameter_codes(key.args, binary.launch)]
    if (compiled := parameter_sizes(binary.ptx, binary.launch.symbol)) != declared:
        raise CompileError(
            f"the compiled kernel takes parameters of {compiled} bytes, "
            f"but the declared arguments make {declared}"
        )
