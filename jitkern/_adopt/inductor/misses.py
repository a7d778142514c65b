"""Says why no recorded graph serves, from the parts that torch hashed into its key."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from jitkern._adopt.inductor.keys import TOO_OLD, VERSIONS, is_too_old
from jitkern._adopt.inductor.needs import Needs
from jitkern._adopt.inductor.slots import Slot
from jitkern._base.errors import DamagedEntry
from jitkern._base.settings import current_settings
from jitkern._cache.nearest import MOST_READ
from jitkern._manifest.artifacts import UNTRUSTED
from jitkern._manifest.ecosystems import Row
from jitkern._model.entry import Entry
from jitkern._model.key import artifact_digest
from jitkern._storage.store import local_stores

Parts = dict[str, list[str]]  # the hash and the text of each, by its name

_LINE = re.compile(r"\[(\w+)\] ([^:]+): (.*)", re.DOTALL)
_CODE = "the graph's code"
_SAID_OTHERWISE = ("torch_version", "system_info")  # by the versions and the GPU's name
_LONGEST_TEXT, _MOST_SHOWN = 600, 6


def parts_of(lines: Sequence[str]) -> Parts:
    """From the lines that torch writes to explain a key."""
    found = (match.groups() for match in map(_LINE.match, lines) if match)
    return {
        _CODE if name == "gm" else name: [hashed[:12], "" if name == "gm" else text[:_LONGEST_TEXT]]
        for hashed, name, text in found
        if not name.startswith(_SAID_OTHERWISE)
    }


def why_missing(slot: Slot, lines: Sequence[str] = (), needs: Needs | None = None) -> str:
    """`needs` are this process's, for a graph that is cached with others."""
    everything = list(itertools.islice(_entries(slot.op), MOST_READ))
    cached = [entry for entry in everything if not is_too_old(entry.recipe["options"])]
    if everything and not cached:
        return f"What is cached was recorded {TOO_OLD}. Record again, into a new manifest."
    if same := [entry for entry in cached if entry.recipe["constants"]["id"] == slot.id]:
        if not (guards := [entry.metadata.get("guards") for entry in slot.entries()]):
            return f"It is cached, but {UNTRUSTED}."
        if needs is not None:
            other = min((_differences(_parts(needs), _parts(_needs(e))) for e in same), key=len)
            return f"It was recorded for kernels that differ in {'; '.join(other)}."
        if not all(guards):
            return "It is cached, but cannot be loaded; an earlier warning says why."
        return f"It was recorded for other sizes, where {' or '.join(map(str, guards)):.600}."
    wanted = parts_of(lines) | _target(slot.key().recipe()) | _parts(slot.needs)
    differences = [
        _differences(
            wanted,
            entry.metadata.get("parts", {})
            | _target(entry.recipe)
            | _parts(_needs(entry) if slot.needs else {}),
        )
        for entry in cached
    ]
    # The same code at other sizes says more than other code with the same inputs.
    nearest = min(differences, key=lambda found: (_CODE in found, len(found)), default=[])
    if not nearest:
        return "Nothing like it is cached."
    more = [f"and {len(nearest) - _MOST_SHOWN} more"] * (len(nearest) > _MOST_SHOWN)
    return f"The nearest one differs in {'; '.join(nearest[:_MOST_SHOWN] + more)}."


def _entries(op: str) -> Iterator[Entry]:
    """Trusted or not, since only their headers are looked at."""
    for store in local_stores(current_settings()):
        with suppress(OSError):
            for path in store.paths(op):
                with suppress(DamagedEntry):
                    if (entry := store.read(path)) and artifact_digest(entry.recipe):
                        yield entry


def _needs(entry: Entry) -> Needs:
    return dict(entry.metadata.get("needs", {}))


def _target(recipe: Row) -> Parts:
    facts = {name: recipe["options"][name] for name in VERSIONS}
    return _parts(facts | {"GPU": recipe["constants"]["gpu"]})


def _parts(facts: dict[str, str]) -> Parts:
    return {name: [value, value] for name, value in facts.items()}


def _differences(wanted: Parts, cached: Parts) -> list[str]:
    found = []
    for name in sorted(wanted | cached, key=lambda name: name.startswith("example_inputs")):
        (here, text), (there, cached_text) = (p.get(name, ("", "none")) for p in (wanted, cached))
        if here != there:
            values = _contrast(text, cached_text), _contrast(cached_text, text)
            found.append(
                f"{name} ({values[0]} wanted, {values[1]} cached)" if any(values) else name
            )
    return found


def _contrast(text: str, other: str) -> str:
    """Of a description such as a tensor's, only the fields that the other does not have."""
    fields, others = (
        re.split(r", (?=\w+=)", one.removeprefix("TensorMetadata(")) for one in (text, other)
    )
    return ", ".join(field for field in fields if field not in others)[:200]
