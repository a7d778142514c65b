"""Says why a key missed the cache, and what to do about it."""

import json
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jitkern._base.errors import DamagedEntry
from jitkern._base.settings import NO_HOME, Settings, log
from jitkern._cache.nearest import differences, facts, index_of
from jitkern._compilers.toolchain import installed_version, toolchain
from jitkern._model.arch import arch_name
from jitkern._model.entry import Entry
from jitkern._model.key import Key, canonical_json
from jitkern._storage.store import local_stores

_MOST_SHOWN = 8


class Diagnosis(NamedTuple):
    reason: str
    nearest: Path | None = None
    differences: Sequence[str] = ()


def log_making(key: Key, entry: Entry, seconds: float, settings: Settings) -> None:
    if log.isEnabledFor(logging.INFO):  # comparing entries reads the cache
        how = f"{key.kind.done} {key} with {entry.built_by} in {seconds:.2f} s"
        log.info("%s. %s %s", how, diagnose(key, settings).reason, remedy(key, settings))


def miss_message(key: Key, settings: Settings) -> str:
    if not (places := " or ".join(map(str, local_stores(settings)))):
        return f"strict mode forbids {key.kind.doing} {key}, and there is no cache: {NO_HOME}"
    what = f"{key} is not in the cache {places}, and strict mode forbids {key.kind.doing} it."
    return f"{what} {diagnose(key, settings).reason} {remedy(key, settings)}"


def remedy(key: Key, settings: Settings, manifest: Path | None = None) -> str:
    # Even a strict miss is recorded, unless it takes a worker to make the entry.
    is_recorded = manifest or (settings.record and key.kind.backend)
    if key.kind.to_record and not is_recorded:
        return f"{key.fill_in(key.kind.to_record)}, then run `{warm_command(key, settings)}`."
    return f"To build it ahead of time, run `{warm_command(key, settings, manifest)}`."


def warm_command(key: Key, settings: Settings, manifest: Path | None = None) -> str:
    words = ["jitkern", "warm", "--arch", arch_name(key.arch), "--op", key.op]
    if manifest or key.kind.to_record:
        words += ["--manifest", str(manifest or settings.record or "kernels.json")]
    elif key.module:
        words += ["--module", key.module]
    if settings.cache_dir:
        words += ["--cache-dir", str(settings.cache_dir)]
    return shlex.join(words)


def _other_build(key: Key, entry: Entry | None) -> str | None:
    compiler = toolchain(key.compiler) if key.kind.backend else None
    return compiler.objection(entry) if compiler and entry else None


def diagnose(key: Key, settings: Settings) -> Diagnosis:
    stores = local_stores(settings)
    recipe, version = json.loads(canonical_json(key.recipe())), installed_version(key.compiler)
    wanted = facts(recipe, version)
    with index_of(key.op, stores) as index:
        for store in stores:
            try:
                for path in store.versions(recipe):
                    index.add(store, path)
                if version and (
                    other := _other_build(key, store.read(store.path(recipe, version)))
                ):
                    return Diagnosis(other, store.path(recipe, version), [other])
            except (DamagedEntry, OSError) as error:
                return Diagnosis(f"Its entry in {store.directory} cannot be used: {error}.")
        nearest = index.nearest(wanted, is_binary=bool(key.kind.backend))
    if nearest is None:
        return Diagnosis(f"No {key.kind.noun} for {key.op} is cached.")
    if version is None and nearest.facts["compiler"].startswith(f"{key.compiler} "):
        wanted["compiler"] = nearest.facts["compiler"]  # with no compiler, any version serves
    if not (found := list(differences(wanted, nearest.facts))):
        return Diagnosis("Its entry has appeared since.", nearest.path)
    shown = found[:_MOST_SHOWN]
    if more := len(found) - len(shown):
        shown.append(f"and {more} more")
    return Diagnosis(f"The nearest entry differs in {'; '.join(shown)}.", nearest.path, found)
