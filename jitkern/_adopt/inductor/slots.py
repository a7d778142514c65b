"""The id and the row of each thing that torch asks for."""

import re

from jitkern._adopt._shared import slots
from jitkern._adopt.inductor.installation import versions
from jitkern._adopt.inductor.keys import artifact_key
from jitkern._adopt.inductor.needs import OF_THE_MACHINE, Needs
from jitkern._adopt.inductor.settings import variables
from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import OLDEST, arch_name
from jitkern._model.entry import Entry
from jitkern._model.key import digest


class Slot(slots.Slot):
    """A graph, a kernel or a choice, for this installation and GPU. `identity` is JSON."""

    def __init__(self, op: str, *identity: object, needs: Needs | None = None) -> None:
        target = current_gpu() | versions()
        name = digest({"op": op, "identity": identity, "needs": needs or {}, **target})
        row = {"op": re.sub(r"\W", "_", op, flags=re.ASCII)[:100], "id": name, **target}
        key = artifact_key(row | {"sha256": ""})
        super().__init__(key, "inductor", row, {"needs": needs} if needs else {})

    def row_of(self, entry: Entry) -> Row:
        needs = sorted(entry.metadata.get("needs", {}).items())
        more = {
            "environment": variables(),
            "needs": {n: v for n, v in needs if n in OF_THE_MACHINE},
        }
        return super().row_of(entry) | {name: x for name, x in more.items() if x}


def current_gpu() -> Row:
    """The current device, as in torch's own keys."""
    import torch

    if not torch.cuda.is_available():
        return {}
    major, minor = torch.cuda.get_device_capability()
    arch = {"arch": arch_name(10 * major + minor)} if 10 * major >= OLDEST else {}
    return {"gpu": torch.cuda.get_device_name()} | arch
