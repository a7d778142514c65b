"""Whether Inductor pads a matmul. It benchmarks that before it looks for the graph in a cache."""

import json

from jitkern._adopt._shared.patching import Original
from jitkern._adopt.inductor.keys import PADDING
from jitkern._adopt.inductor.slots import Slot
from jitkern._base.settings import current_settings


def _recall(original: Original, problem: str) -> bool | None:
    slot = Slot(PADDING, problem)
    if content := slot.content():
        return bool(json.loads(content))
    if current_settings().strict:
        return False  # the graph is new, and its own miss says more
    if (pads := original(problem)) is not None:
        slot.keep(json.dumps(pads).encode())
    return None if pads is None else bool(pads)


def _note(original: Original, problem: str, pads: bool) -> None:
    Slot(PADDING, problem).keep(json.dumps(pads).encode())
    original(problem, pads)


WRAPPED: dict[str, Original] = {
    "torch._inductor.fx_passes.pad_mm:get_cached_should_pad": _recall,
    "torch._inductor.fx_passes.pad_mm:set_cached_should_pad": _note,
}
