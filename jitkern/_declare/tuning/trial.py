"""Runs candidates on copies of a call's arrays, to compare their outputs and to time them.

CuPy's arrays are handled through torch's views of their memory.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.dlpack import from_dlpack

from jitkern._base.errors import Untunable
from jitkern._cuda import torch_state
from jitkern._declare.tuning.agreement import agrees, sample, typical_size
from jitkern._declare.variant import Variant

_FLUSH_BYTES = 256 << 20  # more than any L2 cache, and long enough for the host to run ahead
_FILLER = 0.8125  # finite and small, since it is tried on inputs too
_PLAIN = (type(None), int, float, complex, str, bytes, Enum, type, range, slice, Variant)
_PLAIN_OF_LIBRARIES = (torch.dtype, torch.device, torch.Size, numpy.dtype, numpy.generic)


def is_capturing(ordinal: int) -> bool:
    cupy = sys.modules.get("cupy")
    if cupy and cupy.cuda.get_current_stream(ordinal).is_capturing():
        return True
    return torch.cuda.is_initialized() and torch_state.is_capturing(torch.device("cuda", ordinal))


@contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    cupy = sys.modules.get("cupy")
    with torch.cuda.device(ordinal), cupy.cuda.Device(ordinal) if cupy else nullcontext():
        yield


class _Memory:
    """One allocation of the caller's, and the copy on which candidates run."""

    def __init__(self, original: Tensor) -> None:
        self.original, self.copy = original, original.clone()
        self.expected = original  # its bytes after the default has run
        self.views: list[Tensor] = []


class Trial:
    """A call of `run`, for which the default's outputs are known. The caller's are only read."""

    def __init__(
        self,
        run: Callable[..., Any],
        default: Variant,
        args: Sequence[Any],
        named: dict[str, Any],
        tolerance: float | None,
        ordinal: int,
    ) -> None:
        self._run, self._tolerance, self._ordinal = run, tolerance, ordinal
        self._memories: dict[int, _Memory] = {}
        self._overwritten: list[Tensor] = []
        arrays = _arrays([list(args), named])
        self._cupy = sys.modules["cupy"] if arrays and not torch.is_tensor(arrays[0]) else None
        with self.on_stream():
            self._args, self._named = tree_map(self._copied, [list(args), named])
            self._find_overwritten(default)
            self._take_reference(default)
            if flaw := self.disagreement(default):
                raise Untunable(f"two runs of the default differ: {flaw}")

    def on_stream(self) -> AbstractContextManager[object]:
        """Make torch work on the stream that the launches use."""
        if self._cupy is None:
            return nullcontext()
        if address := self._cupy.cuda.get_current_stream().ptr:
            return torch.cuda.stream(torch.cuda.ExternalStream(address))
        return torch.cuda.stream(torch.cuda.default_stream())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._ordinal)

    def disagreement(self, variant: Variant) -> str | None:
        """How the variant's outputs differ from the default's, if they do."""
        for _ in range(2):  # the second run is given the memory that the first one spoilt
            self._reset(self._memories.values())
            returned = _arrays(self._call(variant))
            flaw = self._flaw(list(map(_as_tensor, returned)))
            _spoil(returned)
            if flaw:
                return flaw
        return None

    def microseconds(self, variants: Sequence[Variant]) -> list[float]:
        """The device time of one run of each, from the same inputs and a cold L2 cache."""
        flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self._ordinal)
        self._reset(self._memories.values())
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in variants]
        for variant, (start, end) in zip(variants, events, strict=True):
            self._reset(m for m in self._memories.values() if m.expected is not m.original)
            flush.zero_()
            start.record()
            self._call(variant)
            end.record()
        self.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in events]

    def _call(self, variant: Variant) -> Any:
        return self._run(variant, *self._args, **self._named)

    def _views(self) -> Iterator[tuple[_Memory, Tensor]]:
        return ((memory, view) for memory in self._memories.values() for view in memory.views)

    def _reset(self, memories: Any) -> None:
        for memory in memories:
            memory.copy.copy_(memory.original)
        for view in self._overwritten:
            view.fill_(_FILLER)

    def _find_overwritten(self, default: Variant) -> None:
        """Find the arrays that are only written, which may still hold an earlier call's results.

        Left so, they would hide a candidate that skips some elements. Integers are not tried,
        since they may be indices.
        """
        for _, view in self._views():
            if view.is_floating_point() and view.numel():
                self._reset(self._memories.values())
                self._call(default)
                usual = view.clone()
                self._reset(self._memories.values())
                view.fill_(_FILLER)
                self._call(default)
                if agrees(view, usual, typical_size(sample(usual)), self._tolerance):
                    self._overwritten.append(view)

    def _take_reference(self, default: Variant) -> None:
        self._reset(self._memories.values())
        before = [sample(view) for _, view in self._views()]
        returned = _arrays(self._call(default))
        self._returned = [_as_tensor(x).clone() for x in returned]
        _spoil(returned)
        self._sizes = [  # of what was written, since the rest may be anything
            typical_size((after := sample(view))[after != earlier])
            for (_, view), earlier in zip(self._views(), before, strict=True)
        ]
        for memory in self._memories.values():
            is_filled = any(view is one for view in memory.views for one in self._overwritten)
            if is_filled or not torch.equal(memory.copy, memory.original):
                memory.expected = memory.copy.clone()
        if not self._returned and all(m.expected is m.original for m in self._memories.values()):
            raise Untunable("it returns no array and changes none, so there is nothing to compare")

    def _flaw(self, returned: Sequence[Tensor]) -> str | None:
        if [(x.shape, x.dtype) for x in returned] != [(x.shape, x.dtype) for x in self._returned]:
            return "it returns other shapes or dtypes"
        for x, expected in zip(returned, self._returned, strict=True):
            if not agrees(x, expected, typical_size(sample(expected)), self._tolerance):
                return f"its result {_shown(x)} disagrees"
        written = []
        for (memory, view), size in zip(self._views(), self._sizes, strict=True):
            if memory.expected is not memory.original:
                expected = _view_of(memory.expected, view)
                if not agrees(view, expected, size, self._tolerance):
                    return f"its argument {_shown(view)} disagrees"
                written.append((view, expected))
        for view, expected in written:
            view.copy_(expected)
        if not all(torch.equal(m.copy, m.expected) for m in self._memories.values()):
            return "it writes where the default does not"
        return None

    def _copied(self, value: Any) -> Any:
        """An array's twin, with its strides, its offset, and the same arrays overlapping it."""
        if not _is_array(value):
            if isinstance(value, _PLAIN + _PLAIN_OF_LIBRARIES):
                return value
            raise Untunable(
                f"an argument is a {type(value).__name__}, which may hold arrays that cannot be "
                "copied; pass arrays and plain values, alone or in tuples, lists and dicts"
            )
        whole, like = _allocation(value)
        if (memory := self._memories.get(whole.data_ptr())) is None or not len(whole):
            memory = self._memories[whole.data_ptr()] = _Memory(whole)
        twin = _view_of(memory.copy, like)
        # An expanded axis is cut to one element, since torch refuses to write to it.
        memory.views.append(twin[tuple(slice(None if step else 1) for step in twin.stride())])
        return twin if isinstance(value, Tensor) else sys.modules["cupy"].from_dlpack(twin)


def _is_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return isinstance(value, Tensor) or (cupy is not None and isinstance(value, cupy.ndarray))


def _arrays(value: Any) -> list[Any]:
    return list(filter(_is_array, tree_leaves(value)))


def _as_tensor(array: Any) -> Tensor:
    return array.detach() if isinstance(array, Tensor) else from_dlpack(array)


def _allocation(array: Any) -> tuple[Tensor, Tensor]:
    """The bytes that `array` is a view of, and a tensor with its dtype, strides and offset."""
    if isinstance(array, Tensor):
        return array.new_empty(0, dtype=torch.uint8).set_(array.untyped_storage()), array
    cupy, memory = sys.modules["cupy"], array.data.mem
    if any(stride < 0 for stride in array.strides):
        raise Untunable("an array has a negative stride")
    whole = from_dlpack(cupy.ndarray(memory.size, "u1", cupy.cuda.MemoryPointer(memory, 0)))
    x, offset = _as_tensor(array), (array.data.ptr - memory.ptr) // array.itemsize
    return whole, _view_of(whole, x, offset)


def _view_of(memory: Tensor, like: Tensor, offset: int | None = None) -> Tensor:
    start = int(like.storage_offset()) if offset is None else offset
    empty = memory.new_empty(0, dtype=like.dtype)
    return empty.set_(memory.untyped_storage(), start, like.shape, like.stride())


def _spoil(returned: list[Any]) -> None:
    """Free results, and fill the memory that the allocator is likeliest to hand out next.

    Otherwise a candidate that skips some elements could find the right values already there.
    """
    makers = []
    for x in returned:
        if isinstance(x, Tensor):
            size, device = x.untyped_storage().nbytes(), x.device
            makers.append(partial(torch.full, [size], 255, dtype=torch.uint8, device=device))
        else:
            makers.append(partial(sys.modules["cupy"].full, x.data.mem.size, 255, "u1"))
    x = None
    returned.clear()
    [make() for make in makers]


def _shown(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
