"""Vouches for a manifest's host code in the cache, so that workers need not name the manifest."""

from collections import defaultdict
from collections.abc import Iterable

from jitkern._base.errors import DamagedEntry, JitkernError
from jitkern._cache.tiers import Tiers
from jitkern._manifest.findings import Wanted
from jitkern._manifest.trust import folder_beside
from jitkern._model.key import ARTIFACT_FORMAT, id_of
from jitkern._storage.store import cache_store


def install(tiers: Tiers, wanted: Wanted) -> str | None:
    """Store and mark the recorded bytes. Returns their count, or `None` if they must be built."""
    assert wanted.manifest and wanted.sha256
    key, store, cause = wanted.key, folder_beside(wanted.manifest), "it is not there"
    try:
        beside = store.read(store.path(key.recipe(), ARTIFACT_FORMAT))
    except (DamagedEntry, OSError) as error:
        beside, cause = None, str(error)
    if beside and beside.sha256 == wanted.sha256:
        tiers.put(key, beside, vouch=True)
        return "compiled"
    if found := tiers.find(key._replace(vouched=(wanted.sha256,))):
        tiers.put(key, found[0], vouch=True)
        return "cached"
    if key.kind.can_be_rebuilt:
        return None
    advice = "Keep that folder beside the manifest, or record again."
    raise JitkernError(f"cannot install {key} from {store}: {cause}. {advice}")


def prefer(tiers: Tiers, wanted: Iterable[Wanted]) -> None:
    """Have workers take these before any other entry with the same id."""
    by_id = defaultdict(set)
    for one in wanted:
        if one.sha256:
            by_id[id_of(one.key.recipe())].add(one.sha256)
    for name, digests in by_id.items():
        ranks = tiers.marks(name)
        top = max((ranks[other] for other in ranks.keys() - digests), default=-1)
        for sha256 in digests & ranks.keys():
            if ranks[sha256] <= top:
                cache_store(tiers.settings).trust(name, sha256, top + 1)
