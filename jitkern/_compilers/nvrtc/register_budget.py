"""Refuses a kernel whose `setmaxnreg` instructions do not fit the registers that it starts with.

A block's warps share the registers of its launch, and `setmaxnreg.inc` waits until others have
given up enough. The source assumes a count that the compiler chooses, and too few hang the GPU.
"""

import math
import operator
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jitkern._base.errors import CompileError

_REGISTER_COUNT, _USES_SETMAXNREG = 0x2F, 0x54  # EIATTR_REGCOUNT and EIATTR_REG_RECONFIG
_SIZED = 4  # the format of an attribute whose value follows it

_STATEMENT = re.compile(r"((?:[\s{}]|[\w$]+:(?!:))*)(?:@(!?)(\S+)\s+)?(\S*)\s*(.*)", re.DOTALL)
_INTEGER_INSTRUCTION = re.compile(r"([a-z.]+?)(?:\.[su]\d\d)?\.(?:pred|([bsu])(16|32|64))")
_DECIMAL = re.compile(r"0|-?[1-9]\d*")
_OPERATIONS: dict[str, Callable[..., int | None]] = {
    **dict.fromkeys(("mov", "cvt"), operator.pos),
    **{name: getattr(operator, name) for name in ("add", "sub", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "mul.lo": operator.mul,
    "shl": lambda a, b: a << min(b % 2**32, 64),
    "shr": lambda a, b: a >> b % 2**32,
    **{f"setp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: a // b if a >= 0 < b else None,
    "shfl.sync.idx": lambda value, lane, *_: None if lane else value,
    "selp": lambda a, b, chosen: a if chosen & 1 else b,
}

Known = dict[str, int]  # the values of registers


class _Instruction(NamedTuple):
    labels: list[str]
    is_negated: bool
    guard: str | None
    name: str
    operands: list[str]


def check_register_budget(cubin: bytes, ptx: str, symbol: str, threads: Sequence[int]) -> None:
    if "setmaxnreg" not in ptx or not (start := _starting_registers(cubin, symbol)):
        return
    code, warps = _instructions(ptx, symbol), range(math.ceil(math.prod(threads) / 32))
    # All warps of a warpgroup must run the same `setmaxnreg`.
    reached = [_counts(code, threads, 32 * warp) for warp in warps[::4]]
    for counts in reached:
        if counts and "inc" not in counts.values() and max(counts) > start:
            raise CompileError(
                f"setmaxnreg.dec asks for {max(counts)} registers, but the kernel starts with "
                f"only {start} a thread"
            )
    # Where the branches leave roles open, assume the best: only one warpgroup takes the most.
    wanted = [min(counts, default=start) for counts in reached]
    most, _, group = max((max(reached[i], default=start), n, i) for i, n in enumerate(wanted))
    wanted[group] = most
    if sum(wanted[warp // 4] for warp in warps) > start * len(warps):
        raise CompileError(
            f"setmaxnreg would hang the GPU: the warpgroups ask for {wanted} registers a "
            f"thread, but were compiled to start with {start} each. Ask for fewer, or raise that "
            "count with __launch_bounds__(JITKERN_THREADS, 1)."
        )


def _starting_registers(cubin: bytes, symbol: str) -> int | None:
    """As allocated, in eights. None if ptxas dropped `setmaxnreg`, as it does with no limit set."""
    table, count, names = struct.unpack_from("<Q12xHH", cubin, 40)
    headers = [struct.unpack_from("<I20xQQ4xI", cubin, table + 64 * i) for i in range(count)]
    sections = {}
    for name, at, size, info in headers:
        first = headers[names][1] + name
        sections[cubin[first : cubin.index(0, first)].decode()] = cubin[at : at + size], info
    if _USES_SETMAXNREG not in dict(_attributes(sections[f".nv.info.{symbol}"][0])):
        return None
    registers: dict[int, int] = dict(
        struct.unpack("<II", value)
        for attribute, value in _attributes(sections[".nv.info"][0])
        if attribute == _REGISTER_COUNT
    )
    function = sections[f".text.{symbol}"][1] & 0xFFFFFF  # its place among the symbols
    return registers[function] + -registers[function] % 8


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    while section:
        form, attribute, size = struct.unpack_from("<BBH", section)
        end = 4 + size * (form == _SIZED)
        yield attribute, section[4:end]
        section = section[end:]


def _instructions(ptx: str, symbol: str) -> list[_Instruction]:
    ptx = re.sub(r"//.*|(?s:/\*.*?\*/)|\.loc\s.*", "", ptx)
    body = re.split(rf"\.entry\s+{re.escape(symbol)}\s*\([^{{]*", ptx)[1]
    code = []
    for statement in re.split(r"\.(?:entry|func)\s", body)[0].split(";"):
        parts = _STATEMENT.match(statement)
        assert parts
        labels = re.findall(r"[\w$]+", parts[1])
        operands = [x.strip() for x in re.findall(r"\s*[{(][^})]*|[^,]+", parts[5])] or [""]
        code.append(_Instruction(labels, bool(parts[2]), parts[3], parts[4], operands))
    return code


def _counts(code: list[_Instruction], threads: Sequence[int], thread: int) -> dict[int, str]:
    """Each count that a warp may ask for, with `inc` or `dec`, by constant propagation.

    `thread` is its first lane. A branch that does not follow from its index may go either way.
    """
    known: Known = {}
    for i, (axis, size) in enumerate(zip("xyz", threads, strict=True)):
        known |= {f"%tid.{axis}": thread // math.prod(threads[:i]) % size, f"%ntid.{axis}": size}
    labels = [(label, place) for place, one in enumerate(code) for label in one.labels]
    counts, pending = {}, [(0, known)]
    at_label: dict[int, Known] = {}
    while pending:
        first, known = pending.pop()
        for place, one in enumerate(code[first:], first):
            if one.labels:
                known = dict(known.items() & at_label.get(place, known).items())
                if known == at_label.get(place):
                    break
                at_label[place] = known.copy()
            guard = known.get(one.guard) if one.guard else 1
            if guard is not None and guard & 1 == one.is_negated:
                continue
            name, *modifiers = one.name.split(".")
            if name == "setmaxnreg":
                counts[int(one.operands[0], 0)] = modifiers[0]
                known = {}  # following values through a role's loops would take seconds
            elif name == "brx":
                pending += ((target, known) for _, target in labels)
            elif name == "bra":  # inline PTX repeats its labels, each in a scope of its own
                targets = (target for label, target in labels if label == one.operands[0])
                pending.append((min(targets, key=lambda i: abs(i - place)), known.copy()))
            elif known:
                _update(known, one, is_sure=guard is not None)
            if guard is not None and name in ("bra", "brx", "ret", "exit", "trap"):
                break
    return counts


def _update(known: Known, one: _Instruction, is_sure: bool) -> None:
    result = _result(one, known) if is_sure else None
    written = [] if one.operands[0].startswith("[") else re.findall(r"%\w+", one.operands[0])
    for register in written:
        known.pop(register, None)
    if written and result is not None and not one.operands[0].startswith("{"):
        known[written[0]] = result


def _result(one: _Instruction, known: Known) -> int | None:
    typed = _INTEGER_INSTRUCTION.fullmatch(one.name)
    if not typed or not all(x in known or _DECIMAL.fullmatch(x) for x in one.operands[1:]):
        return None
    size = 2 ** int(typed[3] or 1)
    bias = size // 2 * (typed[2] == "s")
    values = [((known[x] if x in known else int(x)) + bias) % size - bias for x in one.operands[1:]]
    return _OPERATIONS[typed[1]](*values) if typed[1] in _OPERATIONS else None
