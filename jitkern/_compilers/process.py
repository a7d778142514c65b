"""Starts the compiler's child process and talks to it, one line of JSON each way."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self, cast

from jitkern._compilers import installed_distributions, installed_version, missing_compiler
from jitkern._entry import Entry, decode
from jitkern._errors import CompileError
from jitkern._key import Key

# All else is withheld: TRITON_*, PTXAS_OPTIONS and their like would change a binary behind its key.
_INHERITED = (
    "HOME",
    "LD_LIBRARY_PATH",
    "PATH",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHOME",
    "PYTHONPYCACHEPREFIX",
)
_FIXED = {
    "CUDA_VISIBLE_DEVICES": "",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
}
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from jitkern._compilers.child import serve; serve()"
)
_LOG_TAIL = 4000


class CompilerProcess:
    """Started at the first request, and again after a crash. For one thread at a time."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def compile(self, key: Key) -> Entry:
        version = installed_version(key.compiler)
        if version is None:
            raise missing_compiler(key)
        alone = "environment" in key.options  # LLVM keeps what it has read from a variable
        if alone:
            self._stop()
        reply = self._ask(key.compiler, key=key, version=version)
        if alone:
            self._stop()
        if "unimportable" in reply:
            raise missing_compiler(key, f"cannot be imported ({reply['unimportable']})")
        if "error" in reply:
            raise CompileError(f"cannot compile {key}: {reply['error']}")
        return decode(base64.b64decode(reply["entry"]))

    def supported_archs(self, compiler: str) -> list[int]:
        if installed_version(compiler) is None:
            return []
        return list(self._ask(compiler).get("archs", []))

    def probe(self, compiler: str) -> list[int]:
        """`supported_archs`, but an installed compiler that does not work is an error."""
        reply = self._ask(compiler)
        if "archs" not in reply:
            raise CompileError(reply.get("unimportable") or reply["error"].splitlines()[-1])
        return list(reply["archs"])

    def interrupt(self) -> None:
        """End the compile in progress, from any thread."""
        if child := self._child:
            child.kill()

    def _ask(self, compiler: str, **request: Any) -> dict[str, Any]:
        request.update(compiler=compiler, distributions=list(installed_distributions(compiler)))
        try:
            child = self._child or self._start()
        except OSError as error:
            self._stop()
            return {"error": f"the compiler's process cannot start: {error}"}
        requests, replies = cast(IO[bytes], child.stdin), cast(IO[bytes], child.stdout)
        with suppress(BrokenPipeError):
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
        if (line := replies.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        cause = _cause_of_death(child.wait())
        output = self._log.read_text(errors="replace")[-_LOG_TAIL:]
        self._stop()
        return {"error": f"the compiler {cause}\n{output}".strip()}

    def _start(self) -> "subprocess.Popen[bytes]":
        # Not a TemporaryDirectory: its finaliser would also run when a forked child exits.
        folder = tempfile.mkdtemp(prefix="jitkern-")
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        self._log = Path(folder, "log")
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        import_path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, *import_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env={**environment, **_FIXED, "TMPDIR": folder, "CUPY_CACHE_DIR": folder},
            )
        return self._child

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()
        self._cleanup.close()


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory; give it more, or use fewer --jobs"
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
