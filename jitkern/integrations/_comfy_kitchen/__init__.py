"""comfy-kitchen loads no plug-ins, so `JITKERN_BACKENDS` has `jitkern.pth` wait for its import."""

from importlib import import_module

from jitkern._adopt._shared.startup import after_import


def watch() -> None:
    after_import("comfy_kitchen", lambda _: import_module(f"{__name__}.backend").register())
