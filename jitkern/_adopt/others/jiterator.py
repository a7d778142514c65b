"""torch's jiterator calls NVRTC from C++. The only trace is a new file in its cache folder."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from jitkern._adopt._shared.patching import Patches, can_write, use_temporary_folder
from jitkern._adopt._shared.uncached import report

_VARIABLE = "PYTORCH_KERNEL_CACHE_PATH"
_LOOK_SECONDS = 0.5


def watch(patches: Patches, torch: Any) -> None:
    home = os.environ.get("XDG_CACHE_HOME") or f"{os.environ.get('HOME', '')}/.cache"
    if not can_write(default := Path(home, "torch/kernels")):
        use_temporary_folder(_VARIABLE, "torch_kernels")
    folder, stop = Path(os.environ.get(_VARIABLE) or default), threading.Event()
    patches.callback(stop.set)

    def start() -> None:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        arguments = folder, _files(folder), stop
        threading.Thread(target=_look, args=arguments, name="jitkern-watch", daemon=True).start()

    torch.cuda._lazy_call(start)  # a process that may still fork gets no thread


def _look(folder: Path, known: set[str], stop: threading.Event) -> None:
    while not stop.wait(_LOOK_SECONDS):
        for file in sorted(_files(folder) - known):
            known.add(file)
            kernel = file.partition("_arch")[0]
            report("torch's jiterator", kernel, f"Keep {_VARIABLE} from an earlier run")


def _files(folder: Path) -> set[str]:
    with suppress(OSError):
        return {name for name in os.listdir(folder) if "_tmp_" not in name}
    return set()
