"""Says why a key missed the cache, and what to do about it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jitkern._base.errors import DamagedEntry
from jitkern._base.settings import NO_HOME, Settings
from jitkern._cache.nearest import Cached, differences, facts, index_of, is_for_the_same
from jitkern._cache.tiers import Tiers
from jitkern._compilers.toolchain import installed_version, toolchain
from jitkern._model.arch import OLDEST, arch_name
from jitkern._model.key import Key, artifact_digest, canonical_json
from jitkern._model.kinds import OBSOLETE, Facts
from jitkern._storage.store import local_stores

_UNTRUSTED = (
    "it runs on the host, and nothing here vouches for it. Run `jitkern warm` with the manifest "
    "that recorded it, or name that manifest in JITKERN_TRUST"
)

_MOST_SHOWN = 8


class Diagnosis(NamedTuple):
    reason: str
    nearest: Path | None = None
    differences: Sequence[str] = ()


def refusal(key: Key, settings: Settings) -> str:
    doing = key.kind.doing
    if places := " or ".join(map(str, local_stores(settings))):
        return f"{key} is not in the cache {places}, and strict mode forbids {doing} it."
    return f"strict mode forbids {doing} {key}, and there is no cache: {NO_HOME}."


def remedy(key: Key, settings: Settings, manifest: Path | None = None) -> str:
    # Even a strict miss is recorded, unless it takes a worker to make the entry.
    is_recorded = manifest or (settings.record and (key.kind.can_be_rebuilt or not settings.strict))
    run = f"run `{warm_command(key, settings, manifest)}`"
    if settings.cache_layers:
        run += " where that layer is built"
    if key.kind.to_record and not is_recorded:
        return f"{key.fill_in(key.kind.to_record)}, then {run}."
    return f"To build it ahead of time, {run}."


def warm_command(key: Key, settings: Settings, manifest: Path | None = None) -> str:
    words = ["jitkern", "warm", "--arch", arch_name(key.arch or OLDEST)]  # 0 is for every arch
    if "artifact" not in key.options:  # which is of no use without those of its other ops
        words += ["--op", key.op]
    if manifest or key.kind.to_record:
        words += ["--manifest", str(manifest or settings.record or "kernels.json")]
    elif key.module:
        words += ["--module", key.module]
    for store in local_stores(settings)[:1]:  # a layer, since a worker's own cache ends with it
        words += ["--cache-dir", str(store)]
    return shlex.join(words)


def diagnose(key: Key, settings: Settings, metadata: Mapping[str, Any] = {}) -> Diagnosis:
    """Why the look-up found nothing. `metadata` is as much of the entry's as is known."""
    kind, stores = key.kind, local_stores(settings)
    recipe, version = json.loads(canonical_json(key.recipe())), installed_version(key.compiler)
    compiler = toolchain(key.compiler) if kind.can_be_rebuilt else None
    wanted, paths = facts(recipe, version, metadata), list[Path]()
    with index_of(key.op, stores) as index:
        for store in stores:
            try:
                for path in store.versions(recipe):
                    index.add(store, path)
                    paths.append(path)
                entry = compiler and store.read(path := store.path(recipe, str(version)))
                if compiler and entry and (objection := compiler.objection(entry)):
                    return Diagnosis(objection, path, [objection])
            except (DamagedEntry, OSError) as error:
                return Diagnosis(f"Its entry in {store.directory} cannot be used: {error}.")
        nearest = index.nearest(wanted, kind.decisive)
    if artifact_digest(recipe) and not paths:
        return Diagnosis("It is not installed.")
    if nearest and version is None and nearest.facts["compiler"].startswith(f"{key.compiler} "):
        wanted["compiler"] = nearest.facts["compiler"]  # with no compiler, any version serves
    if kind.runs_on_host and nearest and is_for_the_same(wanted, nearest.facts):
        return Diagnosis(f"It is cached, but {_UNTRUSTED}.", nearest.path)
    found = _compared(key, wanted, nearest)
    if kind.runs_on_host and settings.remote and not Tiers(settings).trusted(key):
        return found._replace(
            reason=f"{found.reason} The shared tier may hold it, but {_UNTRUSTED}."
        )
    return found


def _compared(key: Key, wanted: Facts, nearest: Cached | None) -> Diagnosis:
    if nearest is None:
        return Diagnosis(f"No {key.kind.noun} for {key.op} is cached.")
    if OBSOLETE in nearest.facts:
        return Diagnosis(nearest.facts[OBSOLETE], nearest.path)
    if not (found := list(differences(key.kind, wanted, nearest.facts))):
        is_there = is_for_the_same(wanted, nearest.facts)
        reason = "Its entry has appeared since." if is_there else "Nothing like it is cached."
        return Diagnosis(reason, nearest.path)
    shown = found[:_MOST_SHOWN]
    if more := len(found) - len(shown):
        shown.append(f"and {more} more")
    return Diagnosis(f"The nearest entry differs in {'; '.join(shown)}.", nearest.path, found)
