"""A bounded per-device cache for tensors that derive from shapes, such as index tables."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from jitkern._base.memo import Memo
from jitkern._cuda import torch_state
from jitkern._cuda.devices import canonicalize_device

R = TypeVar("R")

_clock = itertools.count()
# A graph replays with raw addresses and does not say when it is gone, so these are never freed.
_captured: dict[int, torch.Tensor] = {}


def device_cache(maxsize: int = 64) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Cache `function(device, *args)`, keeping the `maxsize` latest used results on each device.

    The function gets a canonical device and hashable arguments, and may return tensors, alone or
    in tuples, lists and dicts. A tensor that a CUDA graph or another stream uses outlives its
    eviction. Results made while capturing or tracing are not kept, and one that was changed in
    place is made again.
    """
    if type(maxsize) is not int or maxsize < 1:
        raise ValueError(f"write @device_cache() or give a positive maxsize, not {maxsize!r}")

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        tables: Memo[torch.device, dict[Hashable, _Kept]] = Memo()

        @functools.wraps(function)
        def cached(device: torch.device | str | int, *args: Hashable) -> R:
            device = canonicalize_device(device)
            if torch_state.is_traced():
                return function(device, *args)
            table = tables.once(device, dict)
            kept = table.get(args)
            if kept is None or not kept.is_intact():
                if torch_state.is_capturing(device):  # it is filled only when the graph runs
                    return function(device, *args)
                # Inference tensors could not be used later by a caller that records gradients.
                make = torch.inference_mode(False)(functools.partial(function, device, *args))
                result = torch_state.outside_graph_pools(device, make)
                if any(type(tensor) is not torch.Tensor for tensor in _tensors(result)):
                    return result
                kept = _Kept(result, device)
                with tables.lock():
                    table[args] = kept
                    if len(table) > maxsize:
                        del table[min(table, key=lambda key: table[key].last_use)]
            value: R = kept.use()
            return value

        return cached

    return decorate


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


class _Kept:
    def __init__(self, value: Any, device: torch.device) -> None:
        self.last_use = next(_clock)
        self._value = value
        self._device = device
        self._tensors = list(_tensors(value))
        self._versions = [tensor._version for tensor in self._tensors]
        self._on_gpu = [tensor for tensor in self._tensors if tensor.is_cuda]
        if self._on_gpu:
            stream = torch.cuda.current_stream(device)
            self._ready = stream.record_event()
            self._streams = {stream.cuda_stream}

    def is_intact(self) -> bool:
        return [tensor._version for tensor in self._tensors] == self._versions

    def use(self) -> Any:
        self.last_use = next(_clock)
        if not self._on_gpu:
            return self._value
        if torch_state.is_capturing(self._device):
            _captured.update((id(tensor), tensor) for tensor in self._on_gpu)
        elif torch._C._cuda_getCurrentRawStream(self._device.index) not in self._streams:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._ready)
            for tensor in self._on_gpu:
                tensor.record_stream(stream)
            self._streams.add(stream.cuda_stream)
        return self._value
