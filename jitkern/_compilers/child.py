"""The compiler's process: loads the compilers once, and runs each request in a fork of itself.

A kernel's source may set variables and knobs, and LLVM keeps options once it has read them. All of
that dies with the fork, so no binary depends on what was built before it.
"""

import gc
import importlib
import json
import os
import re
import select
import shutil
import signal
import struct
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol, cast

from jitkern._base.errors import CompileError
from jitkern._compilers.toolchain import Tools
from jitkern._model.arch import arch_name, arch_names
from jitkern._model.entry import Entry, Launch
from jitkern._model.key import Key
from jitkern._model.signature import Arg

_LOOK_SECONDS = 0.5
_PARAMETER = re.compile(r"\.param\s[^,]*?\.[bsuf](\d+)\s[^,\[]*(?:\[(\d+)\])?")


class Binary(NamedTuple):
    cubin: bytes
    ptx: str
    cuda_version: str
    launch: Launch
    metadata: dict[str, Any] = {}  # noqa: RUF012
    compiler_version: str | None = None  # if it is not the usual one

    def entry(self, key: Key, usual_version: str) -> Entry:
        built_by = self.compiler_version or usual_version, self.cuda_version
        return Entry(key.recipe(), *built_by, self.launch, self.cubin, self.metadata)


class Backend(Protocol):
    """A toolchain's. That of a kind needs only `build`."""

    SURE_ARCHS: tuple[int, ...]  # those that it takes in every supported version

    def prepare(self, tools: Tools, arch: int | None) -> None:
        """Do before the fork what every compile would repeat. It must start no thread."""

    def supported_archs(self) -> list[int]: ...

    def build(self, key: Key, tools: Tools) -> Binary: ...


def serve(parent: int) -> NoReturn:
    """For each newline on stdin, answer the file `request` and print the job's exit status.

    Any other byte, or the parent's death, ends the job in progress and then this process.
    """
    # Compilers and kernel files print; statuses get the pipe to themselves.
    statuses, folder = os.dup(1), Path.cwd()
    os.dup2(2, 1)
    sys.modules["torch"] = None  # type: ignore[assignment]  # slow, and never needed to compile
    try:
        while _readable(parent, 0) and os.read(0, 1) == b"\n":
            os.write(statuses, b"%d\n" % _run_job(folder, statuses, parent))
    except (ProcessLookupError, BrokenPipeError):
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    # The parent may have died, and then nobody else would clean up.
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _readable(parent: int, *descriptors: int) -> list[int]:
    """Wait for readable descriptors. Empty if the parent dies, which may not close stdin."""
    while os.getppid() == parent:
        if ready := select.select(descriptors, [], [], _LOOK_SECONDS)[0]:
            return ready
    return []


def _run_job(folder: Path, statuses: int, parent: int) -> int:
    request = json.loads((folder / "request").read_bytes())
    try:
        backend, builder = (cast(Backend, importlib.import_module(m)) for m in request["backends"])
        backend.prepare(request["tools"], Key(*request["key"]).arch if "key" in request else None)
    except Exception as error:
        reply = {"unimportable": f"{type(error).__name__}: {error}"}
        (folder / "reply").write_text(json.dumps(reply))
        return 0
    scratch, (ended, running) = tempfile.mkdtemp(dir=folder), os.pipe()
    gc.freeze()  # or the job's collector would touch, and so copy, every page
    if (job := os.fork()) == 0:
        try:
            gc.enable()
            os.close(statuses)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.chdir(scratch)
            os.environ["TMPDIR"] = tempfile.tempdir = scratch
            (folder / "reply").write_text(json.dumps(_answer(backend, builder, request, folder)))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(running)
    if not (finished := ended in _readable(parent, 0, ended)):
        os.kill(job, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
    os.close(ended)
    shutil.rmtree(scratch, ignore_errors=True)
    if not finished:
        raise ProcessLookupError
    return status


def _answer(
    backend: Backend, builder: Backend, request: dict[str, Any], folder: Path
) -> dict[str, Any]:
    try:
        if "key" not in request:
            return {"archs": backend.supported_archs()}
        key = Key(*request["key"])
        key = key._replace(args=tuple(Arg(*arg) for arg in key.args))
        (folder / "entry").write_bytes(_build(backend, builder, key, request["tools"]).encode())
        return {}
    except CompileError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}


def _build(backend: Backend, builder: Backend, key: Key, tools: Tools) -> Entry:
    if key.arch not in backend.SURE_ARCHS and key.arch not in (archs := backend.supported_archs()):
        raise CompileError(
            f"{key.kind.toolchain} {tools['version']} does not support {arch_name(key.arch)}, only "
            f"{arch_names(archs)}. Upgrade it, or choose one of those."
        )
    os.environ.update(key.options.get("environment", {}))
    binary = builder.build(key, tools)
    if key.args:  # an adopted kernel declares none, and its worker compares the sizes
        _check_parameters(key, binary)
    if "build" in tools:
        binary = binary._replace(metadata={**binary.metadata, "build": tools["build"]})
    return binary.entry(key, tools["version"])


def _check_parameters(key: Key, binary: Binary) -> None:
    declared = [struct.calcsize(f"={code}") for code in binary.launch.parameter_codes(key.args)]
    if (compiled := parameter_sizes(binary.ptx, binary.launch.symbol)) != declared:
        raise CompileError(
            f"the compiled kernel takes parameters of {compiled} bytes, "
            f"but the declared arguments make {declared}"
        )


def parameter_sizes(ptx: str, symbol: str) -> list[int]:
    """From a kernel's PTX, so that no layout is assumed."""
    match = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\(([^)]*)\)", ptx)
    if match is None:
        raise CompileError(f"{symbol} is not a kernel entry point")
    found = _PARAMETER.findall(match[1])
    return [(int(bits) + 7) // 8 * int(length or 1) for bits, length in found]
