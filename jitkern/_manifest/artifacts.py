"""Artifacts: entries that hold host code, and so load only if their owner has vouched for them.

An artifact's key has an `id`, which says what it is for, and the SHA-256 of its bytes. A worker
knows only the id. It learns the digest from a manifest that it trusts, or from a mark that it or
`warm` left in a cache. So it never even reads one that merely came in a bundle or a shared tier.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from jitkern._base.errors import DamagedEntry, JitkernError
from jitkern._base.events import warn_once
from jitkern._base.memo import Memo
from jitkern._base.settings import Settings, current_settings
from jitkern._cache.lookup import look_up
from jitkern._cache.tiers import Tiers
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.format import Manifest, read_manifest, read_or_start
from jitkern._manifest.recording import record
from jitkern._model.entry import Entry
from jitkern._model.key import ARTIFACT_FORMAT, Key
from jitkern._storage.store import Store, cache_store, local_stores

UNTRUSTED = (
    "it runs on the host, and nothing here vouches for it. Run `jitkern warm` with the manifest "
    "that recorded it, or name that manifest in JITKERN_TRUST"
)

_vouched: Memo[Path, dict[str, list[str]]] = Memo()  # a manifest's digests, by id


def folder_beside(manifest: Path) -> Store:
    """Where a recording keeps its artifacts, which no build could make again."""
    return Store(manifest.with_suffix(".artifacts"))


def find(name: str, key_with: Callable[[str], Key]) -> Iterator[Entry]:
    """The trusted artifacts with this id. `key_with` gives the key for a digest."""
    settings = current_settings()
    if settings.record:  # so that recording again adds no second artifact for the same id
        beside = folder_beside(settings.record).directory
        settings = settings._replace(cache_layers=(*settings.cache_layers, beside))
    for key in map(key_with, _digests(name, settings)):
        if entry := look_up(key, settings, insist=settings.strict):
            yield entry


def is_trusted(key: Key, settings: Settings) -> bool:
    return key.options["artifact"] in _digests(str(key.constants["id"]), settings)


def _digests(name: str, settings: Settings) -> list[str]:
    """Manifests' first, and always in one order, so that a fleet runs the same code."""
    readers: dict[Path, Callable[[Path], Manifest]] = dict.fromkeys(settings.trust, read_manifest)
    readers |= {settings.record: read_or_start} if settings.record else {}
    found = [d for path, read in readers.items() for d in _in_manifest(path, read).get(name, ())]
    ranks = _marks(name, settings)
    return list(dict.fromkeys(found + sorted(ranks, key=lambda sha256: -ranks[sha256])))


def _marks(name: str, settings: Settings) -> dict[str, int]:
    ranks: dict[str, int] = {}
    for store in local_stores(settings):
        with suppress(OSError):  # the look-up warns of a cache that cannot be read
            for sha256, rank in store.trusted(name).items():
                ranks[sha256] = max(rank, ranks.get(sha256, 0))
    return ranks


def prefer(keys: Iterable[Key], settings: Settings) -> None:
    """Have workers take these before any other artifact with the same id."""
    wanted = defaultdict(set)
    for key in keys:
        wanted[str(key.constants["id"])].add(key.options["artifact"])
    for name, digests in wanted.items():
        ranks = _marks(name, settings)
        top = max((ranks[other] for other in ranks.keys() - digests), default=-1)
        for sha256 in digests & ranks.keys():
            if ranks[sha256] <= top:
                cache_store(settings).trust(name, sha256, top + 1)


def _in_manifest(path: Path, read: Callable[[Path], Manifest]) -> dict[str, list[str]]:
    def digests() -> dict[str, list[str]]:
        found = defaultdict(list)
        try:
            rows = [row for rows in read(path).rows.values() for row in rows if "sha256" in row]
        except ValueError as error:
            warn_once((path, "trust"), f"{error}; it vouches for no artifact")
            return {}
        for row in sorted(rows, key=lambda row: row["sha256"]):
            found[row["id"]].append(row["sha256"])
        return found

    return _vouched.once(path, digests)


def record_artifact(section: str, row: Row, entry: Entry) -> None:
    """Copy an artifact beside the manifest and add its row, if this process records."""
    if (manifest := current_settings().record) is None:
        return
    store = folder_beside(manifest)

    def copy() -> None:
        with suppress(DamagedEntry):
            if store.read(store.path(entry.recipe, ARTIFACT_FORMAT)):
                return
        store.publish(entry)

    record(section, row, also=copy)


def install(tiers: Tiers, key: Key, manifest: Path) -> bool:
    """Put a manifest's artifact in the cache as trusted. False if its bytes came from a tier."""
    store, cause = folder_beside(manifest), "it is not there"
    try:
        beside = store.read(store.path(key.recipe(), ARTIFACT_FORMAT))
    except (DamagedEntry, OSError) as error:
        beside, cause = None, str(error)
    if not (found := (beside, "") if beside else tiers.find(key)):
        advice = "Keep that folder beside the manifest, or record again."
        raise JitkernError(f"cannot install {key} from {store}: {cause}. {advice}")
    tiers.put(key, found[0], trusted=True)
    return beside is not None
