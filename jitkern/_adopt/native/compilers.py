"""Which compilers a build runs, what tells each from another, and which folders are their own."""

import os
import re
import sysconfig
from collections.abc import Iterator

from jitkern._adopt.native.commands import HOST_FLAGS
from jitkern._adopt.native.recipe import HEADER_VARIABLES, Recipe, short_hash
from jitkern._adopt.native.tools import Environment, ask, locate, usual

HOST = "nvcc's host compiler"

_SEARCHED = re.compile(r'^ (/.+)$|"(?:-I|-L|-isystem" ")([^"]+)"', re.MULTILINE)


def compilers_of(recipe: Recipe) -> dict[str, str | None]:
    """Each one's file by its name, or `None` if it is not installed."""
    environment, found = recipe.build.environment, {}
    for step, command in zip(recipe.steps, recipe.commands, strict=True):
        if command[0] != "python":
            found[command[0]] = locate(step.program, environment, recipe.build.folder)
        if step.is_nvcc:
            given = [word.value for word in step.words if word.flag in HOST_FLAGS]
            host = given[-1] if given else environment.get("NVCC_CCBIN") or "gcc"
            host += "/gcc" * os.path.isdir(host)
            found[HOST] = locate(host, environment, recipe.build.folder)
    return found


def version_of(compiler: str, environment: Environment) -> str:
    """What it says, less the name that it was called by. A script also counts by its text."""
    said = ask(compiler, "--version", environment).stdout
    release = re.search(r"release \d.*", said)  # nvcc's first line has no number
    version = release[0] if release else said.partition("\n")[0].partition(" ")[2]
    with open(compiler, "rb") as file:
        script = file.read(2) == b"#!" and f" through script {short_hash(file.read())[:12]}"
    return version + (script or "")


def built_in_folders(compilers: dict[str, str], environment: Environment) -> list[str]:
    """Where the compilers look with no flag, and Python's headers."""
    plain = {name: value for name, value in environment.items() if name not in HEADER_VARIABLES}

    nvcc = usual("nvcc", environment)  # C++ may include the toolkit's headers too

    def searched() -> Iterator[str]:
        for name, compiler in (({"nvcc": nvcc} if nvcc else {}) | compilers).items():
            if "ld" in name.split("-"):  # which would write a.out
                continue
            question = "--dryrun -E -x cu" if name == "nvcc" else "-v -E -x c++"
            said = ask(compiler, f"{question} {os.devnull}", plain).stderr
            yield from map("".join, _SEARCHED.findall(said))

    folders = {*searched(), sysconfig.get_path("include")}
    return sorted({os.path.realpath(folder) for folder in folders if os.path.isdir(folder)})
