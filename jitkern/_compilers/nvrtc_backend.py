"""CUDA C++, compiled by NVRTC through CuPy's binding, with no driver and no system toolkit."""

import importlib.metadata
import math
import struct
from pathlib import Path

import cupy
from cupy.cuda import nvrtc

from jitkern._arch import OLDEST, compile_target
from jitkern._compilers.child import Binary
from jitkern._dtypes import DTYPES
from jitkern._entry import Launch
from jitkern._errors import CompileError
from jitkern._key import Constant, Key
from jitkern._signature import Arg

_CHECKS_HEADER = "jitkern_declaration.cuh"
_TYPE_HEADERS = {"bfloat16": "cuda_bf16.h", "float16": "cuda_fp16.h", "float8": "cuda_fp8.h"}


def supported_archs() -> list[int]:
    return [arch for arch in nvrtc.getSupportedArchs() if arch >= OLDEST]


def build(key: Key, distributions: list[str]) -> Binary:
    main = next(iter(key.files))
    headers = {**key.files, _CHECKS_HEADER: Path(__file__).with_name(_CHECKS_HEADER).read_text()}
    names, texts = [n.encode() for n in headers], [text.encode() for text in headers.values()]
    unit = "\n".join([*_prelude(key), f'#include "{main}"', *_signature_checks(key), ""])
    flags = [
        f"--gpu-architecture={compile_target(key.arch)}",
        "--std=c++20",
        "--frandom-seed=0",
        *(f"--include-path={folder}" for folder in _toolkit_headers(distributions[-1])),
        *key.options["flags"],
    ]
    program = nvrtc.createProgram(unit, "declaration", texts, names)
    try:
        nvrtc.addNameExpression(program, key.entry)
        try:
            nvrtc.compileProgram(program, flags)
        except nvrtc.NVRTCError as error:
            raise CompileError(nvrtc.getProgramLog(program).strip() or str(error)) from None
        launch = Launch(
            symbol=nvrtc.getLoweredName(program, key.entry),
            threads=key.options["threads"],
            shared_bytes=key.options["shared_bytes"],
            cluster=key.options["cluster"],
            tensor_maps=[(list(a.box), a.swizzle) for a in key.args if a.kind == "tensor_map"],
        )
        cubin, ptx = _whole(nvrtc.getCUBIN(program)), nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)
    return Binary(cubin, ptx, "{}.{}".format(*nvrtc.getVersion()), launch)


def _toolkit_headers(runtime: str) -> list[Path]:
    wheel = importlib.metadata.distribution(runtime)
    cuda = next(file for file in wheel.files or () if file.name == "cuda_bf16.h")
    cccl = Path(cupy.__file__).parent / "_core/include/cupy/_cccl"
    return [cccl / "libcudacxx", cccl / "cub", cccl / "thrust", Path(cuda.locate()).parent]


def _whole(cubin: bytes) -> bytes:
    """CuPy drops the last byte as if it ended a string. It is a zero in the last ELF header."""
    programs, sections = struct.unpack_from("<QQ", cubin, 0x20)
    program_size, program_count, section_size, section_count = struct.unpack_from(
        "<4H", cubin, 0x36
    )
    size = max(programs + program_size * program_count, sections + section_size * section_count)
    return cubin.ljust(size, b"\0")


def _prelude(key: Key) -> list[str]:
    """Declarations rather than macros: a macro named T or N would break NVIDIA's headers."""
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
    """A float passed for an int has the right size, so only the compiler can catch it."""
    signature = f"jitkern::Signature<decltype({key.entry})>"
    count = len(key.args)
    checks = {f"{signature}::count == {count}": f"{key.entry} must take {count} arguments"}
    for i, arg in enumerate(key.args):
        checks[f"{signature}::accepts<{i}, {_cpp_type(arg)}>"] = (
            f"argument {arg.name} is declared as {_cpp_type(arg)}, "
            f"which {key.entry} does not take there"
        )
    return [f'static_assert({check}, "{message}");' for check, message in checks.items()]


def _cpp_type(arg: Arg) -> str:
    if arg.kind == "tensor_map":
        return "jitkern::TensorMap"
    return DTYPES[arg.dtype].cpp + ("*" if arg.kind == "pointer" else "")
