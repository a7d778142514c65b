"""Answers a call of ninja, nvcc or c++, in the caller's process or as the program of a stand-in."""

import os
import sys
from collections.abc import Sequence

from jitkern._adopt.native.commands import build_of
from jitkern._adopt.native.tools import OWN_NVCC, PROBES, Environment, Reply, locate, usual
from jitkern._base.errors import JitkernError
from jitkern._base.locking import importing

_NOT_FOUND = 127  # as from a shell


def answer(argv: Sequence[str], folder: str, environment: Environment) -> Reply | None:
    """What the tool would print, once its work is done. `None` if it must run itself."""
    tool, question = os.path.basename(argv[0]), " ".join(argv[1:])
    if question in PROBES.get(tool, ()):
        if locate(argv[0], environment, folder):
            return None
        with importing:
            from jitkern._adopt.native.answers import cached_answers
        said = cached_answers().get(tool, {}).get(question)
        return Reply(0, *said) if said else None
    if build := build_of(argv, folder, environment):
        with importing:
            from jitkern._adopt.native.artifacts import serve
        return serve(build)
    return None


def _stand_in(tool: str, *arguments: str) -> int:
    own = os.environ.get(OWN_NVCC) if tool == "nvcc" else None
    real = locate(own, os.environ) if own else usual(tool, os.environ)
    try:
        reply = answer([real or tool, *arguments], os.getcwd(), os.environ)
    except (JitkernError, ValueError) as error:
        reply = Reply(1, stderr=f"jitkern: {type(error).__name__}: {error}\n")
    if reply is None and real:
        os.execv(real, [real, *arguments])
    absent = f"{tool} is not installed. This is jitkern's stand-in, which serves cached builds.\n"
    status, stdout, stderr = reply or Reply(_NOT_FOUND, stderr=absent)
    sys.stdout.write(stdout)
    sys.stderr.write(stderr)
    return status


if __name__ == "__main__":
    sys.exit(_stand_in(*sys.argv[1:]))
