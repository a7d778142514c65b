"""CUDA C++, compiled by NVRTC with no driver. It can read the key's files and the toolkit's."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jitkern._base.errors import CompileError
from jitkern._compilers.child import Binary
from jitkern._compilers.nvrtc import standard_headers
from jitkern._compilers.nvrtc.library import Library, Output
from jitkern._compilers.nvrtc.register_budget import check_register_budget
from jitkern._compilers.toolchain import Tools
from jitkern._model.arch import OLDEST, compile_target
from jitkern._model.dtypes import DTYPES
from jitkern._model.entry import Launch
from jitkern._model.key import Constant, Key, Snapshot
from jitkern._model.signature import Arg
from jitkern._sources.cuda_directives import directives, rewrite

SURE_ARCHS = ()

_CHECKS_HEADER = "jitkern_declaration.cuh"
_TYPE_HEADERS = {"bfloat16": "cuda_bf16.h", "float16": "cuda_fp16.h", "float8": "cuda_fp8.h"}
# A fixed seed for internal names, and no cache in the user's home. NVRTC 12.8 has neither.
_NEWER_FLAGS = ("--frandom-seed=0", "--no-cache")
_ABSENT_HEADER = re.compile(r'cannot open source file "([^"]*)"')
_NEEDS_CRT = re.compile(r"""[<"](mma\.h|cuda_tile\.h|crt/)""")

_loaded: list[Library] = []


def prepare(tools: Tools, arch: int | None) -> None:
    if not _loaded:
        _loaded.append(Library(Path(tools["library"])))


def supported_archs() -> list[int]:
    return [arch for arch in _loaded[0].archs() if arch >= OLDEST]


def build(key: Key, tools: Tools) -> Binary:
    """Compile, and try again with the standard and `crt` headers if one of them is missing.

    Offered at once, they would turn `__has_include` true under keys that are already stored.
    """
    try:
        binary = _build(key, tools["include_dirs"])
    except CompileError as error:
        absent = _ABSENT_HEADER.search(str(error))
        if not absent or not (absent[1] in standard_headers.HEADERS or "crt/" in absent[1]):
            raise
    else:
        # CUDA 13's wheels share a folder, so the first try could read crt's headers too.
        shared = tools["crt"] and tools["crt"][0] in tools["include_dirs"]
        needs_crt = shared and any(map(_NEEDS_CRT.search, key.files.values()))
        return binary._replace(compiler_version=tools["crt"][1] if needs_crt else None)
    os.mkdir("standard")
    for name, text in standard_headers.HEADERS.items():
        Path("standard", name).write_text(text)
    crt, version = tools["crt"] or ("standard", None)
    try:
        binary = _build(key, [*tools["include_dirs"], crt, "standard"])
    except CompileError as error:
        if 'source file "crt/' not in str(error):
            raise
        wheel = "nvidia-cuda-nvcc-cu12" if _loaded[0].version[0] == 12 else "nvidia-cuda-crt"
        raise CompileError(f"{error}\nThat header is in {wheel}; install it.") from None
    return binary._replace(compiler_version=version)


def _build(key: Key, include_dirs: list[str]) -> Binary:
    main = next(iter(key.files))
    checks = {_CHECKS_HEADER: Path(__file__).with_name(_CHECKS_HEADER).read_text()}
    unit = "\n".join([*_prelude(key), f'#include "{main}"', *_signature_checks(key), ""])
    flags = [f"--gpu-architecture={compile_target(key.arch)}", "--std=c++20"]
    output = compile_unit(key, unit, checks, [key.function], flags, include_dirs)
    check_register_budget(output.cubin, output.ptx, output.symbols[0], key.options["threads"])
    launch = Launch(
        symbol=output.symbols[0],
        threads=key.options["threads"],
        shared_bytes=key.options["shared_bytes"],
        cluster=key.options["cluster"],
        tensor_maps=[(list(a.box), a.swizzle) for a in key.args if a.kind == "tensor_map"],
    )
    return Binary(output.cubin, output.ptx, cuda_version(), launch)


def compile_unit(
    key: Key,
    unit: str,
    headers: Snapshot,
    functions: Sequence[str],
    flags: Sequence[str],
    include_dirs: Sequence[str],
    overriding: Sequence[str] = (),
) -> Output:
    """Compile `unit`, which can include `headers` and the key's files.

    The key's flags follow `flags`, and `overriding` follows them.
    """
    files = {name: _confined(name, key) for name in key.files} | headers
    flags = [
        *flags,
        *(_NEWER_FLAGS if _loaded[0].version >= (12, 9) else ()),
        *(f"--include-path={folder}" for folder in include_dirs),
        *key.options["flags"],
        *overriding,
    ]
    return _loaded[0].compile(unit, files, functions, flags)


def cuda_version() -> str:
    return "{}.{}".format(*_loaded[0].version)


def _confined(name: str, key: Key) -> str:
    """A file's text, in which no include can lead out of the key's files and the toolkit's."""
    text, replacements = key.files[name], []
    for found in directives(text):
        if found.is_macro:
            if any(re.search(rf"(-D|\b){found.operand}=", flag) for flag in key.options["flags"]):
                raise CompileError(
                    f"the header {found.operand} must be named in a file, not a flag"
                )
        elif found.keyword != "define" and re.search(r"^/|\.\./", found.spelling):
            replacements.append((found, f'"absent: {found.spelling}"'))
    return rewrite(text, replacements)


def _prelude(key: Key) -> list[str]:
    """Declare the types and constants. As macros, T or N would break NVIDIA's headers."""
    dtypes = {*key.types.values(), *(arg.dtype for arg in key.args)}
    lines = [
        f"#include <{header}>"
        for prefix, header in _TYPE_HEADERS.items()
        if any(dtype.startswith(prefix) for dtype in dtypes)
    ]
    lines.append(f'#include "{_CHECKS_HEADER}"')
    lines += [f"using {name} = {DTYPES[dtype].cpp};" for name, dtype in sorted(key.types.items())]
    constants = {
        **key.constants,
        "JITKERN_THREADS": math.prod(key.options["threads"]),
        "JITKERN_SHARED_BYTES": key.options["shared_bytes"],
    }
    return lines + [_constant(name, value) for name, value in sorted(constants.items())]


def _constant(name: str, value: Constant) -> str:
    if isinstance(value, str):
        escaped = "".join(f"\\{byte:03o}" for byte in value.encode())
        return f'[[maybe_unused]] constexpr char {name}[] = "{escaped}";'
    return f"[[maybe_unused]] constexpr auto {name} = {repr(value).lower()};"


def _signature_checks(key: Key) -> list[str]:
    """Assert the declared types. Sizes alone would not tell a float from an int."""
    signature = f"jitkern::Signature<decltype({key.function})>"
    count = len(key.args)
    checks = {f"{signature}::count == {count}": f"{key.function} must take {count} arguments"}
    for i, arg in enumerate(key.args):
        checks[f"{signature}::accepts<{i}, {_cpp_type(arg)}>"] = (
            f"argument {arg.name} is declared as {_cpp_type(arg)}, "
            f"which {key.function} does not take there"
        )
    return [f'static_assert({check}, "{message}");' for check, message in checks.items()]


def _cpp_type(arg: Arg) -> str:
    if arg.kind == "tensor_map":
        return "jitkern::TensorMap"
    return DTYPES[arg.dtype].cpp + ("*" if arg.kind == "pointer" else "")
