"""Tells a JIT's call of ninja or nvcc from any other, and turns it into a list of commands."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from jitkern._adopt.native.ninja_file import edges_of
from jitkern._adopt.native.tools import is_tvms_export
from jitkern._sources.cuda_directives import first_kernel

FOLDER_FLAGS = "-I", "-isystem", "-iquote", "-idirafter", "--include-path", "--system-include"
LIBRARY_FLAGS = "-L", "--library-path"
HOST_FLAGS = "-ccbin", "--compiler-bindir"
SOURCE_ENDINGS = ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh"
DEVICE_ONLY = {"-cubin", "--cubin", "-ptx", "--ptx"}
LAUNCHERS = "ccache", "sccache"

_OUTPUT_FLAGS = "-o", "--output-file"
_DEPFILE_FLAGS = "-MF", "--dependency-output"
_WITH_A_PATH = *FOLDER_FLAGS, *LIBRARY_FLAGS, *HOST_FLAGS, *_OUTPUT_FLAGS, *_DEPFILE_FLAGS
_JOINED = re.compile(rf"({'|'.join(_WITH_A_PATH)})=(.+)|(-I|-L|-isystem|-iquote|-MF)(.+)")
_REPORTING = re.compile(r"-MM?D|-MP|--generate(-nonsystem)?-dependencies-with-compile")
_LOADABLE = {*DEVICE_ONLY, "-fatbin", "--fatbin", "-shared", "--shared"}
_NINJA_OPTION = re.compile(r"-v|--verbose|-([Cfjkl])(.*)")
_COMPILER = re.compile(r"(.*-)?(nvcc|cc|gcc|clang|c\+\+|g\+\+|clang\+\+|ld)(-[\d.]+)?")
# These write other files, read files that no compiler reports, or ask this machine's GPU.
_UNTRACKED = re.compile(
    r"--?(keep|save-temps|dryrun|time$|MM?$|E$|gsplit-dwarf|coverage|fprofile|fplugin|fmodules"
    r"|include-pch|(gpu-)?arch(itecture)?[= ]native)"
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\[^$`]|[^"\\$`])*\"""")
_SHELL_SYNTAX = re.compile(r"[$`;&|<>()*?\n]|(^|\s)[~#]")


class Uncacheable(Exception):
    """A JIT's build that the cache cannot keep. The message says why."""


class Word(NamedTuple):
    """A word of a command. If it gives a flag its path, `value` is that part of it."""

    text: str
    flag: str
    value: str

    def holding(self, value: str) -> str:
        return self.text.removesuffix(self.value) + value

    @property
    def is_output(self) -> bool:
        return self.flag in _OUTPUT_FLAGS


class Step(NamedTuple):
    """A command, without the flags by which it would report its headers."""

    launcher: list[str]
    program: str
    words: list[Word]
    inputs: list[str]  # absolute, as are the next two
    output: str
    depfile: str | None

    @property
    def is_nvcc(self) -> bool:
        return os.path.basename(self.program) == "nvcc"

    @property
    def sources(self) -> list[str]:
        return [path for path in self.inputs if path.endswith(SOURCE_ENDINGS)]


class Build(NamedTuple):
    op: str
    folder: str
    environment: Mapping[str, str]
    commands: list[tuple[Sequence[str] | None, list[str], str]]  # words, inputs and output
    jobs: int | None = None
    through_ninja: bool = False

    def path(self, given: str) -> str:
        """Absolute. A `..` stays, since it may follow a link."""
        return str(Path(self.folder, given))

    def steps(self) -> list[Step]:
        """Each after those that it needs. Raises `Uncacheable`."""
        return [_step(self, *command) for command in self.commands]


def build_of(argv: Sequence[str], folder: str, environment: Mapping[str, str]) -> Build | None:
    """What a call builds, if that is one file which a process can load."""
    reader = {"ninja": _of_ninja, "nvcc": _of_nvcc}.get(os.path.basename(argv[0]), _of_tvm)
    try:
        return reader(argv, folder, environment)
    except (OSError, ValueError):  # the tool itself will say what is wrong
        return None


def plain_words(command: str) -> list[str] | None:
    """A shell command's words, unless the shell would do more than split it."""
    try:
        return None if _SHELL_SYNTAX.search(_QUOTED.sub("q", command)) else shlex.split(command)
    except ValueError:
        return None


def _of_ninja(argv: Sequence[str], folder: str, environment: Mapping[str, str]) -> Build | None:
    options, rest = {"C": ".", "f": "build.ninja", "j": "0"}, iter(argv[1:])
    for word in rest:
        if not (option := _NINJA_OPTION.fullmatch(word)):
            return None
        if option[1]:
            options[option[1]] = option[2] or next(rest, "")
    place = Path(folder, options["C"])
    edges = edges_of((place / options["f"]).read_text())
    if not edges or not edges[-1].output.endswith(".so"):
        return None
    op = re.sub(r"\W", "_", Path(edges[-1].output).stem, flags=re.ASCII)[:100]
    commands = [(plain_words(edge.command), edge.inputs, edge.output) for edge in edges]
    return Build(op, str(place), environment, [*commands], int(options["j"]) or None, True)


def _of_nvcc(argv: Sequence[str], folder: str, environment: Mapping[str, str]) -> Build | None:
    if _LOADABLE.isdisjoint(argv) or "-c" in argv:
        return None
    words = list(_words(argv[1:]))
    [output] = (word.value for word in words if word.is_output)
    [source] = (word.text for word in words if not word.flag and word.text.endswith(".cu"))
    if os.path.exists(target := Path(folder, output)) and not target.is_file():
        return None
    op = first_kernel(Path(folder, source).read_text(errors="replace")) or "nvcc_kernel"
    return Build(op, folder, environment, [(argv, [source], output)])


def _of_tvm(argv: Sequence[str], folder: str, environment: Mapping[str, str]) -> Build | None:
    """With a command for each source, since a compiler reports the headers of only one."""
    if not is_tvms_export(argv):
        return None
    at = argv.index("-o")
    output, rest = argv[at + 1], [*argv[:at], *argv[at + 2 :]]
    objects = {
        word: f"{output}.{n}.o" for n, word in enumerate(rest) if word.endswith(SOURCE_ENDINGS)
    }
    flags = [word for word in rest if word not in objects]
    commands = [([*flags, "-c", one, "-o", made], [one], made) for one, made in objects.items()]
    link = [*(objects.get(word, word) for word in rest), "-o", output], [*objects.values()], output
    return Build("tvm_launcher", folder, environment, [*commands, link])


def _words(texts: Sequence[str]) -> Iterator[Word]:
    for previous, text in pairwise(["", *texts]):
        if previous in _WITH_A_PATH:
            yield Word(text, previous, text)
        elif joined := _JOINED.fullmatch(text):
            yield Word(text, *filter(None, joined.groups()))
        else:
            yield Word(text, "", text)


def _step(build: Build, argv: Sequence[str] | None, inputs: list[str], output: str) -> Step:
    if not argv:
        raise Uncacheable(f"the command for {os.path.basename(output)} needs a shell")
    launcher = [word for word in argv[:-1][:1] if os.path.basename(word) in LAUNCHERS]
    program, *texts = argv[len(launcher) :]
    embeds = texts[:2] == ["-m", "tvm_ffi.utils.embed_cubin"]
    if not (embeds or _COMPILER.fullmatch(os.path.basename(program))):
        raise Uncacheable(f"it runs {os.path.basename(program)}, which is no compiler")
    pairs = map(" ".join, pairwise(texts))
    if untracked := next(filter(_UNTRACKED.match, [*texts, *pairs]), None):
        raise Uncacheable(f"it is built with {untracked}")
    words = list(_words(texts))
    depfile = next((build.path(word.value) for word in words if word.flag in _DEPFILE_FLAGS), None)
    words = [
        word
        for word in words
        if not ({word.text, word.flag} & {*_DEPFILE_FLAGS} or _REPORTING.fullmatch(word.text))
    ]
    step = Step(launcher, program, words, [*map(build.path, inputs)], build.path(output), depfile)
    named = [build.path(word.value) for word in words if not word.flag or word.is_output]
    compiled = [path for path in named if path.endswith(SOURCE_ENDINGS) and os.path.isfile(path)]
    if step.output not in named or len(compiled) > 1 or not {*compiled} <= {*step.inputs}:
        raise Uncacheable(f"the command for {os.path.basename(output)} does not name its files")
    return step
