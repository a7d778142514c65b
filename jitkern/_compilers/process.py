"""Starts the compiler's child process, gives it requests, and ends it with all that it started.

Compilers run there because Triton is steered by process-wide settings that belong to the user's own
kernels, and because one that crashes must not take a worker with it. Requests and replies are files
in the child's folder, so that a frozen child can block no write.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self, cast

from jitkern._base.errors import CompileError
from jitkern._base.locking import importing
from jitkern._base.settings import current_settings
from jitkern._compilers.toolchain import TOOLCHAINS, missing_compiler, toolchain
from jitkern._model.entry import Entry, decode
from jitkern._model.key import Key
from jitkern._model.kinds import KINDS

# All else is withheld: TRITON_*, PTXAS_OPTIONS and their like would change a binary behind its key.
_INHERITED = (
    *("HOME", "LD_LIBRARY_PATH", "PATH"),
    *("PYTHONDONTWRITEBYTECODE", "PYTHONHOME", "PYTHONPYCACHEPREFIX"),
)
_FIXED = {
    "CUDA_VISIBLE_DEVICES": "",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
}
# The standard library, jitkern and Triton are found first, whatever a plug-in has put on sys.path.
_START = """
import gc, os, sys
gc.disable()  # imports make no garbage; each job turns it on again
parent, home, *others = sys.argv[1:]
standard = [p for p in sys.path if p == os.path.dirname(os.__file__) or p.endswith("lib-dynload")]
sys.path[:] = [*standard, home, *others]
import jitkern
sys.path[:] = [*standard, *others]
from jitkern._compilers.child import serve
serve(int(parent))
"""
_LOG_TAIL = 4000
_SHORT_VALUE = 8
_GRACE_SECONDS = 0.5


class CompilerProcess:
    """A compiler's process for one thread. It starts when needed, and again after a crash."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._busy = False
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def compile(self, key: Key) -> Entry:
        if toolchain(key.compiler) is None:
            raise missing_compiler(key)
        reply = self._ask(key.compiler, key=key)
        if "unimportable" in reply:
            raise missing_compiler(key, f"cannot be imported ({reply['unimportable']})")
        if "error" in reply:
            raise CompileError(f"cannot compile {key}: {_without_values(reply['error'], key)}")
        with open(self._folder / "entry", "rb") as file:
            return decode(file.read())

    def probe(self, compiler: str) -> list[int]:
        """The archs that an installed compiler takes. One that does not work is an error."""
        reply = self._ask(compiler)
        if "archs" not in reply:
            raise CompileError(reply.get("unimportable") or reply["error"].splitlines()[-1])
        return list(reply["archs"])

    def interrupt(self) -> None:
        """End the compile in progress, from any thread."""
        if child := self._child:
            # Asked first, since only the child can reap its job, and a container may have no init.
            with suppress(OSError, ValueError, subprocess.TimeoutExpired):
                cast(IO[bytes], child.stdin).write(b"!")
                child.wait(_GRACE_SECONDS)
            _kill(child)

    def _ask(self, compiler: str, **request: Any) -> dict[str, Any]:
        found = toolchain(compiler)
        assert found
        try:
            tools = found.tools()
        except OSError as error:
            return {"unimportable": str(error)}
        try:
            child = self._child or self._start()
            os.truncate(self._folder / "log", 0)
            (self._folder / "reply").unlink(missing_ok=True)
            request.update(backends=[found.backend, KINDS[compiler].backend], tools=tools)
            (self._folder / "request").write_text(json.dumps(request))
        except OSError as error:
            self._stop()
            return {"error": f"the compiler's process cannot start: {error}"}
        try:
            if (failure := self._run(child)) is None:
                return dict(json.loads((self._folder / "reply").read_text()))
        except BaseException:
            self._stop()  # or its answer would be taken for that of the next request
            raise
        output = ""
        with suppress(FileNotFoundError):  # an interrupted child takes its folder with it
            output = (self._folder / "log").read_text(errors="replace")[-_LOG_TAIL:]
        self._stop()
        return {"error": f"the compiler {failure}\n{output}".strip()}

    def _run(self, child: "subprocess.Popen[bytes]") -> str | None:
        """Have the request answered. Returns what went wrong, if it was not."""
        seconds = current_settings().compile_timeout
        requests, statuses = cast(IO[bytes], child.stdin), cast(IO[bytes], child.stdout)
        self._busy = True
        with suppress(BrokenPipeError):
            requests.write(b"\n")
        waiting = select.poll()
        waiting.register(statuses, select.POLLIN)
        if not waiting.poll(seconds * 1000):
            return f"did not finish in {seconds:g} s; JITKERN_COMPILE_TIMEOUT allows it longer"
        if not (line := statuses.readline()):
            _kill(child)
        self._busy = False
        status = int(line) if line else child.wait()
        if status == -signal.SIGKILL:
            return "was killed, most likely for lack of memory; give it more, or use fewer --jobs"
        if status < 0:
            return f"crashed: {signal.strsignal(-status)}"
        answered = not status and (self._folder / "reply").exists()
        return None if answered else f"exited with status {status}"

    def _start(self) -> "subprocess.Popen[bytes]":
        # Not a TemporaryDirectory: its finaliser would also run when a forked child exits.
        self._folder = folder = Path(tempfile.mkdtemp(prefix="jitkern-"))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        first = (
            path for found in map(toolchain, TOOLCHAINS) if found for path in found.import_path
        )
        import_path = [str(Path(__file__).parents[2]), *map(str, first), *sys.path]
        absolute = [os.path.abspath(path) for path in import_path]
        # A fork in another thread would inherit the pipe whose closing `Popen` waits for.
        with (folder / "log").open("ab") as log, importing:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, str(os.getpid()), *absolute],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env={**environment, **_FIXED, "TMPDIR": str(folder)},
                process_group=0,
            )
        return self._child

    def _stop(self) -> None:
        if child := self._child:
            with child:
                if self._busy:
                    self.interrupt()
                _kill(child)
            self._child = None
        self._cleanup.close()


def _without_values(message: str, key: Key) -> str:
    """With each variable's name in place of its value. A short one is told only by its quotes."""
    for name, value in key.options.get("environment", {}).items():
        message = message.replace(repr(value), f"${name}") if value else message
        message = message.replace(value, f"${name}") if len(value) >= _SHORT_VALUE else message
    return message


def _kill(child: "subprocess.Popen[bytes]") -> None:
    if child.returncode is None:  # afterwards its id may be another's
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
