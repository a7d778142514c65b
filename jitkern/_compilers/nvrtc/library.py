"""NVRTC's C interface, bound with ctypes so that the library is the one that an entry names."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from jitkern._base.errors import CompileError


class Output(NamedTuple):
    cubin: bytes
    ptx: str
    symbols: list[str]
    log: str


class Library:
    def __init__(self, file: Path) -> None:
        # NVRTC opens this one by its bare name, and a wheel's folder is on no search path.
        for builtins in file.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(str(file))
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        self.version = major.value, minor.value

    def archs(self) -> list[int]:
        count = c_int()
        self._call("GetNumSupportedArchs", byref(count))
        self._call("GetSupportedArchs", archs := (c_int * count.value)())
        return list(archs)

    def compile(
        self, unit: str, headers: Mapping[str, str], functions: Sequence[str], flags: Sequence[str]
    ) -> Output:
        """Compile `unit`. An include finds `headers` by exact spelling, before any folder."""
        program = c_void_p()
        files = len(headers), _strings([*headers.values()]), _strings([*headers])
        self._call("CreateProgram", byref(program), unit.encode(), b"declaration", *files)
        try:
            for function in functions:
                self._call("AddNameExpression", program, function.encode())
            try:
                self._call("CompileProgram", program, len(flags), _strings(flags))
            except CompileError as error:
                raise CompileError(self._text(program, "ProgramLog").strip() or error) from None
            symbols = [self._symbol(program, function) for function in functions]
            ptx, log = (self._text(program, what) for what in ("PTX", "ProgramLog"))
            return Output(self._bytes(program, "CUBIN"), ptx, symbols, log)
        finally:
            self._call("DestroyProgram", byref(program))

    def _symbol(self, program: c_void_p, function: str) -> str:
        self._call("GetLoweredName", program, function.encode(), byref(symbol := c_char_p()))
        return (symbol.value or b"").decode()

    def _bytes(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        self._call(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def _text(self, program: c_void_p, what: str) -> str:
        return self._bytes(program, what).rstrip(b"\0").decode(errors="replace")

    def _call(self, function: str, *args: Any) -> None:
        if status := getattr(self._library, f"nvrtc{function}")(*args):
            raise CompileError(self._library.nvrtcGetErrorString(status).decode())


def _strings(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
