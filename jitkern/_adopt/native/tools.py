"""The real ninja, nvcc and c++, and what a worker that lacks them needs to seem to have them.

Libraries choose kernels and flags by which tools exist, and by what those say of themselves. So the
cache keeps their answers, and a worker gets a stand-in for each one that was there and is not here.
"""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

STAND_INS = os.path.join(os.path.dirname(__file__), "stand_ins")
PYTHON, OWN_NVCC = "_JITKERN_PYTHON", "_JITKERN_NVCC"  # for the stand-ins
PROBES = {
    "ninja": ("--version",),
    "nvcc": ("--version", "-V"),
    "c++": ("--version", "-v", "-dumpfullversion -dumpversion", "-dumpversion", "-dumpmachine"),
}
ON_PATH = "on PATH"  # among a tool's answers, if it was. nvcc may be only in CUDA_HOME.

Environment = Mapping[str, str]


class Reply(NamedTuple):
    status: int
    stdout: str = ""
    stderr: str = ""


class OwnProcess(subprocess.Popen[str]):
    """One that the adoption leaves alone."""


def stand_in(tool: str) -> str:
    """Each has a folder of its own, which a library may take for the toolkit's."""
    return f"{STAND_INS}/{tool}/bin/{tool}"


def is_tvms_export(argv: Sequence[object]) -> bool:
    """Whether a C++ compiler is to build TVM's host code, as at TileLang's first launch.

    No other direct call of one is a build of ours: Triton and Inductor have their own adoptions.
    """
    return "-shared" in argv and any(str(word).endswith("/devc.c") for word in argv)


def locate(program: str, environment: Environment, folder: str = ".") -> str | None:
    """The file that a command would run, unless that is absent or a stand-in."""
    search = [path for path in os.get_exec_path(environment) if not _is_stand_in(path)]
    named = os.path.join(folder, program) if "/" in program else program
    found = shutil.which(named, path=os.pathsep.join(search))
    return None if found is None or _is_stand_in(found) else found


def usual(tool: str, environment: Environment) -> str | None:
    """The real tool, where the libraries look for it."""
    home = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc", tool] if home else [tool, "/usr/local/cuda/bin/nvcc"]
    found = (locate(place, environment) for place in (places if tool == "nvcc" else [tool]))
    return next(filter(None, found), None)


def run(argv: Sequence[str], environment: Environment, folder: str | None = None) -> Reply:
    pipe = subprocess.PIPE
    with OwnProcess(
        argv,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        errors="replace",
    ) as process:
        stdout, stderr = process.communicate()
    return Reply(process.returncode, stdout, stderr)


def ask(program: str, question: str, environment: Environment) -> Reply:
    try:
        return run([program, *question.split()], {**environment, "LC_ALL": "C"})
    except OSError as error:
        return Reply(1, stderr=str(error))


def _is_stand_in(path: str) -> bool:
    return "/_adopt/native/stand_ins/" in path  # of any installation
