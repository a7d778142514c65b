"""A user's project in a temporary folder, whose kernel counts its compiles and can be held up."""

import runpy
from pathlib import Path

from tests.support.processes import start_python, wait_until

# Its top level runs inside the real compiler's process, once for each compile.
SOURCE = """
import contextlib, os, time
import triton
import triton.language as tl

with open({log!r}, "a") as log:
    print(os.getpid(), file=log)
with contextlib.suppress(FileNotFoundError):
    while open({gate!r}).read() in ("", str(os.getpid())):
        time.sleep(0.01)

@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)
"""

DECLARATION = """
import jitkern

FILL = jitkern.Kernel(
    "fill",
    source="fill.py",
    args={"out": "*T"},
    dtypes=["float32", "bfloat16"],
    tiles=[{"BLOCK": 32}, {"BLOCK": 64}],
)
"""

WORKER = """
import hashlib
from declared import FILL
def fetch(tile=32):
    return hashlib.sha256(FILL.variant("float32", tile).compile("sm_90")).hexdigest()
"""


class Project:
    def __init__(self, folder: Path):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.module = folder / "declared.py"
        self._log, self._gate = folder / "compiles.log", folder / "gate"
        self._log.touch()
        self.module.write_text(DECLARATION)
        (folder / "fill.py").write_text(SOURCE.format(log=str(self._log), gate=str(self._gate)))

    def variant(self, tile=32):
        return runpy.run_path(str(self.module))["FILL"].variant("float32", tile)

    def compilers(self):
        """The process id of each compile so far."""
        return [int(line) for line in self._log.read_text().split()]

    def start_worker(self, code="print(fetch())", before="", **env):
        return start_python(f"{before}\n{WORKER}\n{code}", cwd=self.folder, **env)

    def hold(self, begin):
        """Call `begin`, and keep the compile that it starts, and no other, from finishing."""
        self._gate.touch()
        seen = len(self.compilers())
        started = begin()
        wait_until(lambda: len(self.compilers()) > seen)
        self._gate.write_text(str(self.compilers()[seen]))
        return started

    def release(self):
        self._gate.unlink(missing_ok=True)


def entries(cache):
    return sorted(Path(cache).rglob("*.jkc"))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
