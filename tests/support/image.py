"""Runs a Dockerfile's steps with no Docker: each stage is a directory, and `USER` a real uid.

pip is the one stand-in, since tests have no network. Requirements are copied from this environment,
without torch or any compiler, and installing an extra lends the stage all of this environment.
"""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

_UNUSED = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib", "*.opt-?.pyc")


def _install(source, target):
    """Readable by all, as pip or a base image leaves it, whatever this checkout's umask was."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=_UNUSED, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)
    for path in [target, *target.rglob("*")]:
        path.chmod(0o755)


def _install_package(name, packages):
    package = distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        _install(Path(package.locate_file(top)), packages / top)
    for needed in map(Requirement, package.requires or ()):
        if needed.name != "rich" and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            _install_package(needed.name, packages)


def python_for_anyone(folder):
    """This Python, or a copy in `folder` if it lies in a home that no other user may enter."""
    python = Path(sys.executable).resolve()
    if all(parent.stat().st_mode & stat.S_IXOTH for parent in python.parents):
        return python
    library = Path(sysconfig.get_path("stdlib"))
    for source in [library, *library.parent.glob("*.so.*")]:
        _install(source, folder / library.parent.name / source.name)
    _install(python, folder / "bin/python")
    return folder / "bin/python"


class Stage:
    def __init__(self, root, python, parent):
        self.root, self.python = root, python
        self.workdir = parent.workdir if parent else "/"
        self.variables = dict(parent.variables) if parent else {}
        self.has_compilers, self.user, self.command = (
            bool(parent and parent.has_compilers),
            {},
            None,
        )
        shutil.copytree(parent.root, root) if parent else root.mkdir()

    def path(self, name):
        return self.root / os.path.join(self.workdir, name).lstrip("/")

    def inside(self, word):
        return re.sub("^/", f"{self.root}/", word)

    def run(self, words, driver_folder=None):
        python = [self.python, "-S"]
        programs = {"python": python, "jitkern": [*python, "-P", "-m", "jitkern"]}
        packages = [self.path("/packages"), *[sysconfig.get_path("purelib")] * self.has_compilers]
        libraries = [self.python.parents[1] / "lib", *filter(None, [driver_folder])]
        variables = {
            "HOME": self.root,  # as Docker sets it for a uid with no passwd entry
            "PATH": self.path("/bin"),
            "PYTHONPATH": os.pathsep.join(map(str, packages)),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            **self.variables,
        }
        return subprocess.run(
            [part for word in words for part in programs.get(word, [self.inside(word)])],
            cwd=self.path("."),
            env=variables,
            capture_output=True,
            text=True,
            timeout=300,
            umask=0o022,
            **self.user,
        )

    def pip(self, words):
        """Only jitkern's own folder may name it: the image has no git, and no index has it."""
        [requirement] = [word for word in words if "jitkern" in word]
        folder, _, extra = requirement.partition("[")
        project = tomllib.loads((self.path(folder) / "pyproject.toml").read_text())["project"]
        if extra:
            self.has_compilers = bool(project["optional-dependencies"][extra.rstrip("]")])
            return
        assert "jitkern" not in self.path(words[-1]).read_text()
        packages = self.path("/packages")
        _install(self.path(folder) / "jitkern", packages / "jitkern")
        _install(self.path(folder) / "kernels_src", packages / "jitkern/kernels_src")
        for name in ("filelock", "platformdirs", "typer"):
            _install_package(name, packages)

    def become(self, uid, gid):
        """Only root can change uid. For anyone else, the permissions alone make it read-only."""
        if os.getuid() == 0:
            self.user = {"user": int(uid), "group": int(gid), "extra_groups": []}
        for path in [self.root, *self.root.rglob("*")]:
            path.chmod(path.stat().st_mode & ~0o222)


def build(dockerfile, context, folder):
    """The stages by name. `folder` must be one that other users can enter."""
    stages, python = {}, python_for_anyone(folder / "python")
    for line in dockerfile.splitlines():
        match shlex.split(line, comments=True):
            case ["FROM", parent, "AS", name]:
                stage = stages[name] = Stage(folder / name, python, stages.get(parent))
            case ["WORKDIR", directory]:
                stage.workdir = directory
                stage.path(".").mkdir(parents=True)
            case ["COPY", source, target] if (context / source).is_file():
                _install(context / source, stage.path(target) / source)
            case ["COPY", source, target]:
                _install(context / source, stage.path(target))
            case ["COPY", origin, source, target]:  # keeps the modes that the other stage gave
                shutil.copytree(stages[origin.split("=")[1]].path(source), stage.path(target))
            case ["ENV", *pairs]:
                for name, value in (pair.split("=") for pair in pairs):
                    stage.variables[name] = stage.inside(value)
            case ["USER", ids]:
                stage.become(*ids.split(":"))
            case ["RUN", "pip", "install", *words]:
                stage.pip(words)
            case ["RUN", *words]:
                result = stage.run(words)
                assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
            case ["CMD", *_]:
                stage.command = json.loads(line.removeprefix("CMD"))
            case words:
                assert not words, f"this step is not understood: {line}"
    return stages
