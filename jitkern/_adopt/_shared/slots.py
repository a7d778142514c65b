"""Artifacts: host code that a library makes in a worker, and that no build could make again.

An artifact's key has an `id`, which says what it is for, and the SHA-256 of its bytes. A worker
knows only the id, and learns each digest from whatever vouches for it. So it never even reads an
artifact that merely came in a bundle or a shared tier.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from jitkern._base.errors import DamagedEntry
from jitkern._base.events import missed_ops, recording_to
from jitkern._base.settings import Settings, current_settings
from jitkern._cache.lookup import Fits, Made, look_up, missed
from jitkern._cache.tiers import Tiers
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.recording import record
from jitkern._manifest.trust import folder_beside, vouched, voucher
from jitkern._model.entry import Entry, unlaunched
from jitkern._model.key import ARTIFACT_FORMAT, Key

# The least that a process waits for another's build, which may take an hour.
_BUILD_PATIENCE = 4 * 3600.0


class Slot:
    """The artifacts with one id. Only `get` takes a lock, since some ranks compile in step."""

    def __init__(self, key: Key, section: str, row: Row, metadata: Row) -> None:
        """`key` has an empty digest. `metadata` is what is known before the artifact is made."""
        self.key, self._section, self._row, self._metadata = key, section, row, metadata

    def _key_with(self, sha256: str) -> Key:
        return self.key._replace(options={**self.key.options, "artifact": sha256})

    def entries(self, fits: Fits = bool) -> Iterator[Entry]:
        settings = current_settings()
        if settings.record:  # so that recording again adds no second artifact for the same id
            beside = folder_beside(settings.record).directory
            settings = settings._replace(cache_layers=(*settings.cache_layers, beside))
        for sha256 in Tiers(settings).trusted(vouched(self.key, settings)):
            named = self._key_with(sha256)._replace(vouched=(sha256,))
            if entry := look_up(named, settings, insist=settings.strict, fits=fits):
                yield entry

    def content(self) -> bytes | None:
        """The first artifact's, which counts as used."""
        if entry := next(self.entries(), None):
            self.record(entry)
        return entry and entry.cubin

    def get(
        self, make: Callable[[], bytes], objection: Callable[[bytes], str] = lambda content: ""
    ) -> bytes:
        """An artifact to which there is no objection. If none is cached, one process makes it."""
        settings, objections = current_settings(), []

        def fits(entry: Entry) -> bool:
            objections.append(objection(entry.cubin))
            return not objections[-1]

        if not (entry := next(self.entries(fits), None)):
            made = self.missed(settings, why=min(objections, key=len, default=""))
            patient = settings._replace(lock_timeout=max(settings.lock_timeout, _BUILD_PATIENCE))
            with Tiers(patient).lock(self.key):
                if not (entry := next(self.entries(fits), None)):
                    start, content = time.perf_counter(), make()
                    made(start)
                    self.keep(content)
                    return content
        self.record(entry)
        return entry.cubin

    def missed(self, settings: Settings, metadata: Row | None = None, why: str = "") -> Made:
        return missed(vouched(self.key, settings), settings, metadata or self._metadata, why)

    def keep(self, content: bytes, metadata: Row | None = None, cuda_version: str = "") -> None:
        key = self._key_with(hashlib.sha256(content).hexdigest())
        entry = unlaunched(key, ARTIFACT_FORMAT, metadata or self._metadata, content)
        entry = entry._replace(cuda_version=cuda_version)
        Tiers(current_settings()).put(key, entry, vouch=True)
        missed_ops[key.op] = None
        self.record(entry)

    def row_of(self, entry: Entry) -> Row:
        return self._row | voucher(entry)

    def record(self, entry: Entry) -> None:
        """Copy an artifact beside the manifest and add its row, if this process records."""
        if (manifest := recording_to(self.key.op)) is None:
            return
        store = folder_beside(manifest)

        def copy() -> None:
            with suppress(DamagedEntry):
                if store.read(store.path(entry.recipe, ARTIFACT_FORMAT)):
                    return
            store.publish(entry)

        record(self._section, self.row_of(entry), also=copy)
