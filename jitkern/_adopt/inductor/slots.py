"""Finds, keeps and records the artifacts for one thing that torch asks for."""

import hashlib
import re
from collections.abc import Iterator

from jitkern._adopt.inductor.installation import versions
from jitkern._adopt.inductor.keys import artifact_key
from jitkern._adopt.inductor.needs import OF_THE_MACHINE, Needs
from jitkern._adopt.inductor.settings import variables
from jitkern._base.errors import CacheMiss
from jitkern._base.events import count
from jitkern._base.settings import current_settings
from jitkern._cache.tiers import Tiers
from jitkern._manifest import artifacts
from jitkern._manifest.ecosystems import Row
from jitkern._model.arch import OLDEST, arch_name
from jitkern._model.entry import Entry, unlaunched
from jitkern._model.key import ARTIFACT_FORMAT, Key, digest
from jitkern._storage.store import local_stores


class Slot:
    """A graph, a kernel or a choice, for this installation and GPU. `identity` is JSON."""

    def __init__(self, op: str, *identity: object, needs: Needs | None = None) -> None:
        self.needs = needs or {}
        self.op = re.sub(r"\W", "_", op, flags=re.ASCII)[:100]
        target = _gpu() | versions()
        self.id = digest({"op": op, "identity": identity, "needs": self.needs, **target})
        self.row = {"op": self.op, "id": self.id, **target}

    def key(self, sha256: str = "") -> Key:
        return artifact_key(self.row | {"sha256": sha256})

    def entries(self) -> Iterator[Entry]:
        return artifacts.find(self.id, self.key)

    def content(self) -> bytes | None:
        """The first trusted artifact, which counts as used."""
        if entry := next(self.entries(), None):
            self.record(entry)
        return entry and entry.cubin

    def keep(self, content: bytes, metadata: Row | None = None, cuda_version: str = "") -> None:
        key = self.key(hashlib.sha256(content).hexdigest())
        metadata = ({"needs": self.needs} if self.needs else {}) | (metadata or {})
        entry = unlaunched(key, ARTIFACT_FORMAT, metadata, content)
        entry = entry._replace(cuda_version=cuda_version)
        Tiers(current_settings()).put(key, entry, trusted=True)
        self.record(entry)

    def record(self, entry: Entry) -> None:
        if current_settings().record:
            row = self.row | {"sha256": entry.recipe["options"]["artifact"]}
            row |= {"environment": variables()} if variables() else {}
            machine = {
                n: v for n, v in entry.metadata.get("needs", {}).items() if n in OF_THE_MACHINE
            }
            row |= {"needs": dict(sorted(machine.items()))} if machine else {}
            artifacts.record_artifact("inductor", row, entry)

    def count(self, event: str, seconds: float = 0.0) -> None:
        count(event, self.key(), seconds)

    def miss(self, reason: str) -> CacheMiss:
        places = " or ".join(map(str, local_stores(current_settings())))
        return CacheMiss(
            f"{self.key()} of torch.compile is not in the cache {places}, and strict mode forbids "
            f"compiling it. {reason} {self.key().kind.to_record}, then run `jitkern warm`."
        )


def _gpu() -> Row:
    """The current device, as in torch's own keys."""
    import torch

    if not torch.cuda.is_available():
        return {}
    major, minor = torch.cuda.get_device_capability()
    arch = {"arch": arch_name(10 * major + minor)} if 10 * major >= OLDEST else {}
    return {"gpu": torch.cuda.get_device_name()} | arch
