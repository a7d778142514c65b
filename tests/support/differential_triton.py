"""Changes one thing in a recorded Triton program, and compares a strict worker with stock Triton.

The worker must give stock's code or a `CacheMiss`. After a miss it is allowed to compile, and must
then give stock's code too. The settings are drawn from the installed Triton's own lists.
"""

import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from jitkern._compilers.toolchain import toolchain
from tests.support import stand_ins
from tests.support.processes import cli, python, start
from tests.support.project import write
from tests.support.tritons import SIGMOID, edit, install_triton

FILES = {
    "lib/__init__.py": "",
    "lib/values.py": """
import enum, typing
import triton.language as tl

OFFSET = tl.constexpr(3.0)

class Mode(enum.IntEnum):
    HALVE = 2

class Shape(typing.NamedTuple):
    side: int
""",
    "lib/kernels.py": """
import triton, triton.language as tl
from triton.language import maximum
from triton.language.extra import libdevice
from lib import values

SCALE = tl.constexpr(0.5)
MODE = tl.constexpr(values.Mode.HALVE)
SHAPE = tl.constexpr(values.Shape(64))
CONFIGS = [triton.Config({"SHIFT": shift}, num_warps=4) for shift in (1.0, 2.0)]

@triton.constexpr_function
def precision():
    import os
    return os.environ.get("APP_PRECISION")

@triton.jit
def helper(x, by=7.0):
    return maximum(tl.sigmoid(x) * by, values.OFFSET)

def make(bias):
    BIAS = tl.constexpr(bias)

    @triton.autotune(CONFIGS, [], do_bench=lambda *args, **named: [1.0] * 3)
    @triton.heuristics({"GAIN": lambda args: 9.0})
    @triton.jit
    def square(x, n, SHIFT: tl.constexpr, GAIN: tl.constexpr, POWER: tl.constexpr = 11.0):
        at = x + (tl.arange(0, SHAPE[0])[:, None] << 6 | tl.arange(0, SHAPE[0])[None, :])
        y = tl.dot(tl.load(at), tl.load(at + n), input_precision=precision())
        y = libdevice.erf(helper(y) * SCALE + BIAS) + tl.exp(y)
        tl.store(at, y * (GAIN if MODE == 2 else POWER) + (SHIFT + POWER))

    return square
""",
    "main.py": """
import functools, hashlib, json, os, struct, sys, types
from tests.support.stand_ins import Tensor, become_gpu_machine
become_gpu_machine()
import jitkern, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

if sys.argv[1] == "stock":  # with an empty cache, it need not hash itself
    triton.runtime.cache.triton_key = lambda: ""
else:
    jitkern.adopt_triton()
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
))

def wrap(owner, name, change):
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: change(original, *a, **k)))

options = {}
# before the library
from lib import kernels, values
# after the library

def outcome():
    kernel = kernels.make(5.0).run(Tensor(), 32, grid=(1,), warmup=True, **options)
    elf, code = kernel.kernel, hashlib.sha256()
    start, size, count, names = struct.unpack_from("<Q10x3H", elf, 40)
    sections = [struct.unpack_from("<I20xQQ", elf, start + i * size) for i in range(count)]
    for name, offset, length in sections:  # less the line information, which ours never have
        if elf.startswith((b".text", b".nv.constant"), sections[names][1] + name):
            code.update(elf[offset : offset + length])
    launch = "shared", "num_warps", "num_ctas", "launch_pdl", "launch_cooperative_grid"
    return [code.hexdigest(), *(getattr(kernel.metadata, name) for name in launch)]

def report(**facts):
    with open(sys.argv[1] + ".json", "w") as file:
        json.dump(facts, file)

try:
    report(outcome=outcome(), missed=False)
except jitkern.CacheMiss:
    jitkern.configure(strict=False)
    report(outcome=outcome(), missed=True)
""",
}

LISTS = """
import dataclasses, json, mmap, os, re, triton
from triton._C import libtriton
from triton.backends.nvidia.compiler import CUDAOptions

knobs = [
    [f"{title}.{name}", knob.key, type(knob).__name__, getattr(knob, "default", None)]
    for title, group in vars(triton.knobs).items() if isinstance(group, triton.knobs.base_knobs)
    for name, knob in group.knob_descriptors.items()
]
with open(triton.knobs.__file__) as file:  # some are read once, and are no descriptors
    names = set(re.findall(r'env_\\w+\\(\\s*"(\\w+)"', file.read()))
options = {field.name: field.default for field in dataclasses.fields(CUDAOptions)}
# The library names only the variables that are set, so set each word that lies near a known one.
with open(libtriton.__file__, "rb") as file:
    text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
at = text.find(b"TRITON_F32_DEFAULT")
words = re.findall(rb"[A-Z][A-Z0-9_]{6,}", text[max(at - 300_000, 0) : at + 300_000])
os.environ.update({word.decode(): "1" for word in words})
names |= set(libtriton.get_cache_invalidating_env_vars())
print(json.dumps([knobs, sorted(names), options]))
"""

# Where any word would only make Triton fail. All else gets a value by its type.
VALUES = {
    "TRITON_F32_DEFAULT": "ieee",
    "TRITON_OVERRIDE_ARCH": "sm80",
    "TRITON_INSTRUMENTATION_MODE": "consan",
    "USE_IR_LOC": "ttir",
    "TRITON_DISABLE_LINE_INFO": False,  # every other trial has it on
    **dict.fromkeys(("PTXAS_OPTIONS", "ptx_options"), "--opt-level=1"),
    "maxnreg": 64,
    "ptx_version": 83,
    "arch": "sm80",
    "min_shared_mem": 1 << 16,
    "default_dot_input_precision": "ieee",
    "instrumentation_mode": "consan",
}
_NAMES_A_SERVER = re.compile("HOST|PORT|URL|REMOTE|REDIS")

BEFORE, AFTER = "# before the library", "# after the library"
EDITS = {
    "nothing": ("main.py", AFTER, ""),
    "a comment": ("lib/kernels.py", "SCALE = ", "# a comment\nSCALE = "),
    "the kernel": ("lib/kernels.py", "+ tl.exp(y)", "- tl.exp(y)"),
    "a helper": ("lib/kernels.py", "* by", "/ by"),
    "a helper's default": ("lib/kernels.py", "by=7.0", "by=8.0"),
    "a helper's decorator": ("lib/kernels.py", "jit\ndef helper", "jit(noinline=True)\ndef helper"),
    "the kernel's default": ("lib/kernels.py", "= 11.0", "= 12.0"),
    "the kernel's decorator": (
        "lib/kernels.py",
        "jit\n    def",
        "jit(do_not_specialize=['x'])\n    def",
    ),
    "an annotation": ("lib/kernels.py", "square(x, n,", "square(x, n: tl.int64,"),
    "a global": ("lib/kernels.py", "(0.5)", "(0.25)"),
    "another module's global": ("lib/values.py", "(3.0)", "(4.0)"),
    "an enum": ("lib/values.py", "HALVE = 2", "HALVE = 3"),
    "a named tuple": ("lib/kernels.py", "Shape(64)", "Shape(32)"),
    "an import": ("lib/kernels.py", "import maximum", "import minimum as maximum"),
    "a constexpr function": ("lib/kernels.py", '"APP_PRECISION"', '"APP_PRECISION", "ieee"'),
    "a configuration": ("lib/kernels.py", "(1.0, 2.0)", "(3.0, 2.0)"),
    "a configuration's option": ("lib/kernels.py", "num_warps=4", "num_warps=8"),
    "a heuristic": ("lib/kernels.py", "args: 9.0", "args: 10.0"),
    "a closure": ("main.py", "make(5.0)", "make(6.0)"),
    "an integer": ("main.py", "Tensor(), 32", "Tensor(), 1"),
    "a dtype": ("main.py", "Tensor(), 32", "Tensor(dtype='float16'), 32"),
    "a global, by the host": ("main.py", AFTER, "values.OFFSET = tl.constexpr(4.0)"),
    "a helper, by the host": (
        "main.py",
        AFTER,
        "kernels.helper._unsafe_update_src(kernels.helper.src.replace('*', '-'))",
    ),
    "a variable of the program's": ("main.py", AFTER, "os.environ['APP_PRECISION'] = 'ieee'"),
}
PATCHES = {
    "tl.dot": "wrap(tl, 'dot', lambda f, *a, **k: f(*a, **k | {'input_precision': 'ieee'}))",
    "a name that is imported": "wrap(tl, 'maximum', lambda f, *a, **k: tl.minimum(*a, **k))",
    "a function, for another of Triton's": "tl.exp = tl.exp2",
    "what tl.sigmoid calls": "tl.math.exp = tl.math.exp2",
    "the text of tl.sigmoid": "tl.sigmoid._unsafe_update_src(tl.sigmoid.src.replace('-x', 'x'))",
    "an operator": "wrap(tl.tensor, '__mul__', lambda f, *a, **k: tl.tensor.__add__(*a, **k))",
    "the semantics": "from triton.language.semantic import TritonSemantic as S; S.mul = S.add",
    "a stage": "from triton.backends.nvidia.compiler import CUDABackend as B\n"
    "wrap(B, 'make_cubin', lambda f, b, ptx, *a: f(b, ptx.replace('max.f32', 'min.f32'), *a))",
    "an option's default": "from triton.backends.nvidia.compiler import CUDAOptions as O\n"
    "f = O.__init__; f.__defaults__ = tuple('ieee' if x == 'tf32' else x for x in f.__defaults__)",
    "triton.compile": "wrap(triton.compiler, 'compile', lambda f, src, target, options:"
    " f(src, target, options | {'default_dot_input_precision': 'ieee'}))",
    "a function that is not used": "wrap(tl, 'cumsum', lambda f, *a, **k: 1 / 0)",
}


class Change(NamedTuple):
    edit: tuple[str, str, str] = EDITS["nothing"]
    variables: dict = {}  # noqa: RUF012
    installed: Callable[[Path], None] | None = None  # edits a second installation of Triton


def trials(folder: Path) -> dict[str, Callable[[], str]]:
    """Record and warm in `folder`. Each trial gives "same", "miss" or "invalid", or fails."""
    runtime = next(d for d in distributions() if d.name.startswith("nvidia-cuda-runtime"))
    header = next(file for file in runtime.files if file.name == "cuda.h").locate()
    source = Path(stand_ins.__file__).with_name("driver.c")
    write(folder, FILES)
    flags = "-shared", "-fPIC", "-I", header.parent, "-o", folder / "libcuda.so.1"
    subprocess.run(["cc", source, *flags], check=True)
    manifest = folder / "kernels.json"
    recorded = _run("worker", folder, folder, {"JITKERN_RECORD": manifest, "JITKERN_STRICT": 0})
    assert not isinstance(recorded, str), recorded
    warm = ["warm", "--arch", 90, "--manifest", manifest, "--cache-dir", folder / "warmed"]
    cli(*warm, JITKERN_EXACT=1)
    return {name: partial(_trial, folder, name, change) for name, change in _changes(folder)}


def _changes(folder: Path) -> Iterator[tuple[str, Change]]:
    knobs, variables, options = json.loads(python(LISTS).stdout)
    values = VALUES | _tools(folder)
    for name, variable, kind, default in knobs:
        value = values.setdefault(variable, _another(bool(default) if "bool" in kind else default))
        if not _NAMES_A_SERVER.search(variable):
            setting = f"triton.knobs.propagate_env = False; triton.knobs.{name} = {value!r}"
            yield f"knob {name}", Change(("main.py", AFTER, setting))
    for variable in variables:
        if not _NAMES_A_SERVER.search(variable):
            value = values.get(variable, True)
            text = str(int(value)) if isinstance(value, bool) else value
            yield f"variable {variable}", Change(variables={variable: text})
    for name, default in options.items():
        value = values.get(name, _another(default))
        if name in ("num_warps", "num_ctas", "num_stages"):  # the autotuner gives these
            given = "lib/kernels.py", "num_warps=4", f"**{{'num_warps': 4, {name!r}: {value}}}"
        else:
            given = "main.py", AFTER, f"options[{name!r}] = {value!r}"
        yield f"option {name}", Change(given)
    yield from ((f"edit of {name}", Change(one)) for name, one in EDITS.items())
    yield from ((f"patch of {n}", Change(("main.py", BEFORE, text))) for n, text in PATCHES.items())
    yield "Triton at another path", Change(installed=lambda package: None)
    yield "Triton with a hot fix", Change(installed=lambda package: edit(package, *SIGMOID))
    yield "Triton of another build", Change(installed=lambda p: edit(p, *SIGMOID, rebuilt=True))


def _another(default: object) -> object:
    if isinstance(default, bool):
        return not default
    if isinstance(default, list):
        return tuple(default[1:])
    return default * 2 if isinstance(default, int) else "other"


def _tools(folder: Path) -> dict[str, object]:
    """A ptxas and a libdevice that give other code than Triton's own."""
    nvidia, tools = toolchain("triton").home / "triton/backends/nvidia", {}
    for program in (nvidia / "bin").glob("ptxas*"):
        (folder / program.name).write_text(f'#!/bin/sh\nexec {program} --opt-level=1 "$@"\n')
        (folder / program.name).chmod(0o755)
        tools[f"TRITON_{program.name.upper().replace('-', '_')}_PATH"] = str(folder / program.name)
    (library := folder / "libdevice.ll").write_text(
        'target triple = "nvptx64-nvidia-cuda"\ndefine float @__nv_erff(float %x) { ret float %x }'
    )
    return tools | {
        "TRITON_LIBDEVICE_PATH": str(library),
        "extern_libs": {"libdevice": str(library)},
    }


def _trial(folder: Path, name: str, change: Change) -> str:
    (file, old, new), variables = change.edit, change.variables
    assert old in FILES[file], name
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        place = write(Path(scratch), FILES | {file: FILES[file].replace(old, new)})
        if change.installed:
            change.installed(install_triton(place / "site"))
        stock = _run("stock", folder, place, variables)
        if isinstance(stock, str):
            return "invalid"
        shutil.rmtree(place / ".triton", ignore_errors=True)
        worker = _run("worker", folder, place, variables)
    assert not isinstance(worker, str), (
        f"{name}: stock Triton runs, and the worker fails:\n{worker}"
    )
    when = "compiled" if worker["missed"] else "served"
    assert worker["outcome"] == stock["outcome"], f"{name}: other code than stock's was {when}"
    return "miss" if worker["missed"] else "same"


def _run(role: str, folder: Path, place: Path, variables: dict) -> dict | str:
    """What the program in `place` reports, or its error."""
    usual = {
        "HOME": place,
        "TRITON_HOME": None,
        "TRITON_CACHE_DIR": None,
        "JITKERN_ADOPT": None,
        "LD_LIBRARY_PATH": folder,
        "PYTHONPATH": place / "site",
        "TRITON_DISABLE_LINE_INFO": 1,
        "JITKERN_CACHE_DIR": place / "cache",
        "JITKERN_CACHE_LAYERS": folder / "warmed",
        "JITKERN_STRICT": 1,
        "JITKERN_EXACT": 1,  # a substitute is other code by design
    }
    process = start("main.py", role, cwd=place, **usual | variables)
    log = process.communicate(timeout=600)[1]
    if process.returncode:
        return log[-3000:]
    return json.loads((place / f"{role}.json").read_text())
