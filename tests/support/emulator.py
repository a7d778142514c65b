"""Runs a CUDA C++ kernel's own source on CPU tensors, with its inline PTX turned into C++ calls."""

import ctypes
import functools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from jitkern._model.dtypes import DTYPES
from jitkern._model.key import digest
from tests.support import interpreter
from tests.support.project import write

# What each instruction does, in terms of its statement's operands. The first match counts.
INSTRUCTIONS = {
    r"^$|fence|prefetch|setmaxnreg": "",
    r"%%laneid": "$0 = lane()",
    r"^mov\.b32 %0, 0": "$0 = 0",
    r"^bar\.sync": "meet(block->named[$0], $1)",
    r"bar\.red\.or": "$0 = any_among(block->named[$2], $3, $1)",
    r"red\.release.*add": "if (lane() == 0) *$0 += $1",
    r"ld\.acquire.*setp\.ne": "wait_until([&] { return *$0 == $1; })",
    r"elect\.sync.*selp": "$0 = lane() == 0",
    r"mbarrier\.init": "block->barriers[$0] = {$1, $1}",
    r"elect\.sync.*mbarrier\.arrive": "__syncwarp(); if (lane() == 0) arrive($0, $1)",
    r"mbarrier\.arrive\.expect_tx": "arrive($0, 1, $1)",
    r"cp\.async\.mbarrier\.arrive": "wait_for_chunks(); arrive($0)",
    r"mbarrier\.try_wait": "wait_barrier($0, $1)",
    r"cp\.async\.bulk\.tensor\.5d": "load_box($0, $1, $2, {$3, $4, $5, $6, $7})",
    r"cp\.async\.bulk\.shared": "load_bytes($0, $1, $2, $3)",
    r"cp\.async\.cg.*ignored": "load_chunk($0, $2 ? $1 : nullptr)",
    r"cp\.async\.cg": "load_chunk($0, $1)",
    r"cp\.async\.wait_all": "wait_for_chunks()",
    r"ld\.shared\.v4": "memcpy(&$0, shared_memory + $4, 16)",
    r"ld\.shared\.v2": "memcpy(&$0, shared_memory + $2, 8)",
    r"st\.shared\.b32": "memcpy(shared_memory + $0, &$1, 4)",
    r"st\.shared\.v4.*%1, %1, %1, %1": "memset(shared_memory + $0, $1, 16)",
    r"st\.shared\.v4": "memcpy(shared_memory + $0, &$1, 16)",
    r"ldmatrix.*x4\.trans": "load_transposed($4, {&$0, &$1, &$2, &$3})",
    r"ldmatrix.*x4": "load_matrices($4, {&$0, &$1, &$2, &$3})",
    r"stmatrix.*x4": "store_matrices($0, {$1, $2, $3, $4})",
    r"cvt\.rn\.bf16x2": "$0 = narrow($1, true) << 16 | narrow($2, true)",
    r"cvt\.rn\.relu\.f16x2": "$0 = narrow(relu($1), false) << 16 | narrow(relu($2), false)",
    r"cvt\.rn\.f16x2": "$0 = narrow($1, false) << 16 | narrow($2, false)",
    r"cvt\.rn\.satfinite\.e4m3x2": "$0 = to_e4m3({$1, $2, $3, $4})",
    r"cvt\.rna\.tf32": "$0 = __float_as_uint($1) + 0x1000",
    r"cvt\.f32\.f16": "$0 = widen($2, false), $1 = widen($2 >> 16, false)",
    r"max\.NaN": "$0 = $0 > $1 || $0 != $0 ? $0 : $1",
    r"ex2\.approx": "$0 = exp2f($0)",
    r"rcp\.approx\.ftz": "$0 = reciprocal($0)",
    r"mul\.rn\.bf16x2": "$0 = multiply_pairs($0, $1)",
    r"wgmma\.commit_group": "commit_products()",
    r"wgmma\.wait_group": "wait_for_products($0)",
}

# A fortified `_longjmp` refuses to change stacks.
CXX = "c++", "-std=c++20", "-w", "-O1", "-ftree-vectorize", "-fno-gnu-unique", "-fPIC"
CXX += ("-U_FORTIFY_SOURCE",)

ASM = re.compile(r'\basm\b(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
OPERAND = re.compile(r'"[=+]?[a-z]"\s*(\(.*?\))\s*(?=,\s*"|:|$)', re.DOTALL)


def _product(ptx):
    columns, kind, rest = re.search(r"m64n(\d+)k\d+\.\w+\.(\w+)\S* \{.*?\}, (.*);", ptx).groups()
    a, b, add, *flags = re.findall(r"\{.*?\}|[%\d]+", rest)
    a = f"&{a[1:].split(',')[0]}, 0" if a.startswith("{") else f"nullptr, {a}"
    b_by_rows = flags[-1] if kind.endswith("16") else 0
    fields = f"{columns}, emulator::{kind.upper()}, {add}, {b_by_rows}, (float*)&%0, {a}, {b}"
    return f"self().products.push_back({{{fields}}})".replace("%", "$")


def _warp_product(ptx):
    a, b = re.search(r"row\.col\.\w+\.(\w+)\.(\w+)", ptx).groups()
    kinds, sums = f"emulator::{a.upper()}, emulator::{b.upper()}", "(unsigned*)&${}, " * 4
    operands = f"{{{sums.format(*range(4))}}}, {{$4, $5, $6, $7}}, {{$8, $9}}"
    return f"emulator::multiply_fragments<{kinds}>({operands})"


def _translate(statement):
    ptx = "".join(re.findall(r'"([^"]*)"', statement[1]))
    operands = OPERAND.findall(statement[2].strip())
    if "wgmma.mma_async" in ptx:
        code = _product(ptx)
    elif "mma.sync" in ptx:
        code = _warp_product(ptx)
    else:
        meanings = [code for pattern, code in INSTRUCTIONS.items() if re.search(pattern, ptx)]
        assert meanings, f"the emulator lacks {ptx}"
        code = meanings[0]
    code = re.sub(r"\b(?<!\.)(?=(?!if|mem|exp2f|__)[a-z_]\w*(\(|->))", "emulator::", code)
    code = re.sub(r"\$(\d+)", lambda number: operands[int(number[1])], code)
    return f"{{ {code}; }}"


@functools.cache
def _load(variant):
    """Built once for all of a run's workers, beside the cache that they share."""
    key = variant.key(90 if 90 in variant.kernel.archs else 80)
    library = Path(os.environ["JITKERN_CACHE_DIR"]).with_name(f"{digest(key.recipe())}.so")
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _build(key, library)
    return ctypes.CDLL(library)


def _precompiled_header(folder):
    """Parsing it would take half of each build."""
    header = folder / "emulator.h"
    with FileLock(header.with_suffix(".lock")):
        if not header.exists():
            source = Path(__file__).with_suffix(".h")
            subprocess.run([*CXX, "-x", "c++-header", source, "-o", f"{header}.gch"], check=True)
            shutil.copy(source, header)
    return header


def _build(key, library):
    constants = {
        **key.constants,
        "JITKERN_THREADS": key.options["threads"][0],
        "JITKERN_SHARED_BYTES": key.options["shared_bytes"],
    }
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), key.files)
        command = [*CXX, "-x", "c++"]
        main = Path(folder, next(iter(key.files)))
        source = subprocess.check_output([*command, "-E", "-P", "-I", folder, main], text=True)
        lines = [
            f'#include "{_precompiled_header(library.parent)}"',
            f"using T = {DTYPES[key.dtype].cpp};",
            *(f"constexpr auto {name} = {str(x).lower()};" for name, x in constants.items()),
            re.sub(
                r"extern __shared__.*? (\w+)\[\];",
                r"char* const \1 = shared_memory;",
                ASM.sub(_translate, source),
            ),
            'extern "C" bool run(int blocks, void** values) {',
            f"  return emulator::run({key.function}, blocks, JITKERN_THREADS, values); }}",
        ]
        command += ["-shared", "-"]
        subprocess.run([*command, "-o", library], input="\n".join(lines), text=True, check=True)


def _encode(arg, value):
    if arg.kind == "scalar":
        return struct.pack(DTYPES[arg.dtype].pack, value)
    if arg.kind == "pointer":
        return struct.pack("P", value.data_ptr())
    strides = [stride * value.element_size() for stride in value.stride()]
    axes = (*value.shape[::-1], *strides[::-1], *(getattr(value, "box", ()) or arg.box)[::-1])
    return struct.pack("P15q", value.data_ptr(), *axes)


def launch(variant, grid, *args):
    if variant.kernel.source.suffix == ".py":
        return interpreter.launch(variant, grid, *args)
    interpreter.check_arguments(variant.args, args)
    values = [
        ctypes.create_string_buffer(_encode(*pair)) for pair in zip(variant.args, args, strict=True)
    ]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    run = _load(variant).run
    run.restype = ctypes.c_bool
    assert run(grid, pointers), f"{variant} deadlocked"
