"""Spares a starting server Python's full collections, which take a tenth of its imports' time."""

import gc

from jitkern._adopt._shared.patching import Patches

_DEFERRED = 500  # middle collections before a full one. Importing vLLM makes about 140.


def defer_full_collections(patches: Patches) -> None:
    """Until the first, which the engines make themselves before they measure free memory."""
    young, middle, full = gc.get_threshold()

    def resume() -> None:
        if watch in gc.callbacks:
            gc.callbacks.remove(watch)
            if gc.get_threshold()[2] == _DEFERRED:  # or the engine has set its own
                gc.set_threshold(*gc.get_threshold()[:2], full)

    def watch(phase: str, about: dict[str, int]) -> None:
        if about["generation"] == 2:
            resume()

    gc.set_threshold(young, middle, _DEFERRED)
    gc.callbacks.append(watch)
    patches.callback(resume)
