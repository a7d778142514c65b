"""Says where every thread and stream stands once a test has hung. Until then it does nothing.

A test's own processes load this file too, so it imports nothing but the standard library.
"""

import ctypes
import faulthandler
import gc
import os
import struct
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

SECONDS = 240  # well before `processes.finish` gives a process up

_STATES = {0: "idle", 600: "BUSY"}
_EVENT_WITHOUT_TIMING = 2


@contextmanager
def watched(file, streams, seconds=SECONDS):
    """With `streams`, the processes that are started inside report theirs too."""
    from unittest import mock

    with ExitStack() as stack:
        faulthandler.dump_traceback_later(seconds, file=file)  # which needs no GIL
        stack.callback(faulthandler.cancel_dump_traceback_later)
        if streams:
            stack.callback(report_streams_later(seconds, file).cancel)
            paths = os.path.join(os.path.dirname(__file__), "watched"), os.getenv("PYTHONPATH")
            path = os.pathsep.join(filter(None, paths))
            stack.enter_context(
                mock.patch.dict(os.environ, PYTHONPATH=path, HANG_SECONDS=str(seconds))
            )
        yield


def report_streams_later(seconds, file):
    timer = threading.Timer(seconds, report_streams, [file])
    timer.daemon = True
    timer.start()
    return timer


def report_streams(file):
    """Each line starts before its question, since a blocking copy holds up the driver too."""
    from jitkern._cuda import driver

    streams = _known_streams()
    for (ordinal, stream), kernels in sorted(streams.items()):
        print(f"cuda:{ordinal}, stream {stream:#x}: ", end="", file=file, flush=True)
        with driver.entered(driver.primary_context(ordinal)):
            status = driver.library().cuStreamQuery(ctypes.c_void_p(stream))
        last = f", after launches of {'; '.join(sorted(kernels))}" * bool(kernels)
        print(_STATES.get(status, f"CUDA error {status}") + last, file=file, flush=True)
    for ordinal in sorted({ordinal for ordinal, _ in streams}):
        print(f"cuda:{ordinal}, all streams and green contexts: ", end="", file=file, flush=True)
        status = _state_of_device(driver, ordinal)
        print(_STATES.get(status, f"CUDA error {status}"), file=file, flush=True)


def _state_of_device(driver, ordinal):
    """A green context's default stream has no handle, but such an event waits for it too."""
    context, event = driver.primary_context(ordinal), ctypes.c_void_p()
    if not hasattr(library := driver.library(), "cuCtxRecordEvent"):  # new in CUDA 12.5
        return "no such call"
    with driver.entered(context):
        library.cuEventCreate(ctypes.byref(event), _EVENT_WITHOUT_TIMING)
        status = library.cuCtxRecordEvent(ctypes.c_void_p(context), event)
        time.sleep(0.1)
        return status or library.cuEventQuery(event)


def _known_streams():
    """The streams that Python holds or that we launched on, and the kernels that last went there.

    The driver cannot list streams, and a hook on each launch would change the timing of a race.
    """
    from jitkern._cuda.launcher import Launcher

    streams, objects = defaultdict(set), gc.get_objects()
    # Each thread keeps its last launch of each kernel in a frame, which points at its attributes.
    launchers = {
        ctypes.addressof(x._attributes): x
        for x in objects
        if type(x) is Launcher and hasattr(x, "thread")
    }
    for frame in objects:
        if type(frame) is tuple and len(frame) > 1 and type(frame[1]) is memoryview:
            stream, attributes = struct.unpack_from("=32xQQ", bytes(frame[1][:48]).ljust(48))
            if launcher := launchers.get(attributes):
                streams[launcher.ordinal, stream].add(launcher._label)
    cuda = sys.modules.get("torch.cuda")
    if cuda and cuda.is_initialized():
        held = [x for x in objects if issubclass(type(x), cuda.Stream)]
        for stream in (cuda.default_stream(), *held):
            streams.setdefault((stream.device_index, stream.cuda_stream), set())
    return streams
