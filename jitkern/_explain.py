"""Says why a key missed the cache, and what to do about it."""

import json
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jitkern import _settings
from jitkern._arch import arch_name
from jitkern._compilers import installed_version
from jitkern._dtypes import DTYPES
from jitkern._entry import Entry
from jitkern._errors import DamagedEntry
from jitkern._key import FORMAT, Key, canonical_json
from jitkern._origins import declared_in, is_built_in
from jitkern._settings import NO_HOME, log
from jitkern._store import Store, local_stores

_MOST_COMPARED = 2000
_MOST_SHOWN = 8
_SHORTHANDS = {"constants": "", "types": "", "options": "option "}


class Cached(NamedTuple):
    path: Path
    recipe: dict[str, Any]
    compiler_version: str


class Diagnosis(NamedTuple):
    reason: str
    nearest: Path | None = None
    differences: Sequence[str] = ()


def log_compile(key: Key, entry: Entry, seconds: float) -> None:
    if log.isEnabledFor(logging.INFO):  # comparing entries reads the cache
        did = "autotuned" if key.compiler == "autotune" else "compiled"
        how = f"{did} {key} with {entry.built_by} in {seconds:.2f} s"
        log.info("%s. %s %s", how, diagnose(key).reason, remedy(key))


def miss_message(key: Key) -> str:
    work = "autotuning" if key.compiler == "autotune" else "compiling"
    if not (stores := local_stores(_settings.current())):
        return f"strict mode forbids {work} {key}, and there is no cache: {NO_HOME}"
    places = " or ".join(str(store.directory) for store in stores)
    what = f"{key} is not in the cache {places}, and strict mode forbids {work} it."
    return f"{what} {diagnose(key).reason} {remedy(key)}"


def remedy(key: Key, manifest: Path | None = None) -> str:
    settings = _settings.current()
    if key.compiler == "autotune" and manifest is None:
        gpu = key.constants["gpu"]
        return f"Record this call on {gpu}, not in strict mode, then run `{fix(key)}`."
    if key.compiler == "triton_jit" and not (manifest or settings.record):
        return f"Record this call with JITKERN_RECORD=kernels.json, then run `{fix(key)}`."
    return f"To build it ahead of time, run `{fix(key, manifest)}`."


def fix(key: Key, manifest: Path | None = None) -> str:
    settings = _settings.current()
    words = ["jitkern", "warm", "--arch", arch_name(key.arch), "--op", key.op]
    if manifest or key.compiler in ("triton_jit", "autotune"):
        words += ["--manifest", str(manifest or settings.record or "kernels.json")]
    elif (module := declared_in.get(key.op)) and not is_built_in(module):
        words += ["--module", module]
    if settings.cache_dir:
        words += ["--cache-dir", str(settings.cache_dir)]
    return shlex.join(words)


def diagnose(key: Key, cached: Sequence[Cached] | None = None) -> Diagnosis:
    """`cached` saves reading the op's entries again for each of many keys."""
    recipe, version = json.loads(canonical_json(key.recipe())), installed_version(key.compiler)
    for store in local_stores(_settings.current()):
        try:
            for path in store.versions(recipe):
                store.read(path)
        except (DamagedEntry, OSError) as error:
            return Diagnosis(f"Its entry in {store.directory} cannot be used: {error}.")
    compared = [
        (list(_differences(recipe, version, other)), other)
        for other in (cached_entries(key) if cached is None else cached)
        if (other.recipe["compiler"] == "autotune") == (key.compiler == "autotune")
    ]
    if not compared:
        kind = "autotuning choice" if key.compiler == "autotune" else "entry"
        return Diagnosis(f"No {kind} for {key.op} is cached.")
    differences, nearest = min(compared, key=lambda pair: len(pair[0]))
    if not differences:
        return Diagnosis("Its entry has appeared since.", nearest.path)
    shown = differences[:_MOST_SHOWN]
    if more := len(differences) - len(shown):
        shown.append(f"and {more} more")
    return Diagnosis(f"The nearest entry differs in {'; '.join(shown)}.", nearest.path, differences)


def cached_entries(key: Key) -> list[Cached]:
    """The op's sound entries, or as many as are worth reading, with the key's arch first."""
    found: list[tuple[Store, Path]] = []
    for store in local_stores(_settings.current()):
        with suppress(OSError):
            paths = store.directory.glob(f"v{FORMAT}/sm_*/{key.op}/*/*.jkc")
            found += ((store, path) for path in sorted(paths))
    found.sort(key=lambda pair: pair[1].parents[2].name != arch_name(key.arch))
    cached = []
    for store, path in found[:_MOST_COMPARED]:
        with suppress(DamagedEntry, OSError):
            if entry := store.read(path):
                cached.append(Cached(path, entry.recipe, entry.compiler_version))
    return cached


def _differences(wanted: Mapping[str, Any], version: str | None, other: Cached) -> Iterator[str]:
    ours, theirs = _facts(wanted), _facts(other.recipe)
    if wanted["compiler"] == other.recipe["compiler"] and version is None:
        version = other.compiler_version
    ours["compiler"] = f"{wanted['compiler']} {version}"
    theirs["compiler"] = f"{other.recipe['compiler']} {other.compiler_version}"
    for name in {**ours, **theirs}:
        if (here := ours.get(name, "none")) != (there := theirs.get(name, "none")):
            yield f"{name} ({here:.200} wanted, {there:.200} cached)"
    our_files, their_files = dict(wanted["files"]), dict(other.recipe["files"])
    for name in {**our_files, **their_files}:
        if our_files.get(name) != their_files.get(name):
            both = name in our_files and name in their_files
            change = "edited" if both else "new" if name in our_files else "no longer used"
            yield f"source file {name.removeprefix('project/')} ({change})"


def _facts(recipe: Mapping[str, Any]) -> dict[str, str]:
    """The recipe by the names that people use, without what only follows from the rest."""
    facts = {name: recipe[name] for name in ("arch", "dtype", "tile", "entry")}
    for group, prefix in _SHORTHANDS.items():
        for name, value in recipe[group].items():
            if isinstance(value, dict):
                facts.update((variable, str(setting)) for variable, setting in value.items())
            elif (group, name) not in (("types", "T"), ("options", "triton")):
                facts[prefix + name] = str(value)
    for position, arg in enumerate(recipe["args"], 1):
        dtype = "T" if arg["dtype"] == recipe["types"].get("T") else arg["dtype"]
        text = f"{'*' * (arg['kind'] == 'pointer')}{dtype}"
        if arg["kind"] == "tensor_map":
            text = f"a tensor map of {dtype} {arg['box']} with swizzle {arg['swizzle']}"
        elif arg["multiple"] > _natural_multiple(arg):
            text += f":{arg['multiple']}"
        facts[f"argument {position}"] = f"{arg['name']}: {text}"
    return facts


def _natural_multiple(arg: Mapping[str, Any]) -> int:
    dtype = DTYPES.get(arg["dtype"])  # a later release may have written the entry
    return dtype.size if dtype and arg["kind"] == "pointer" else 1
