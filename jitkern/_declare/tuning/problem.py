"""One question for the autotuner, as the cache and a manifest know it."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jitkern._base.errors import DamagedEntry
from jitkern._base.locking import importing
from jitkern._base.memo import Memo
from jitkern._base.settings import Settings, current_settings
from jitkern._declare.tuning.candidates import candidates_of, recipe_digest, with_config
from jitkern._declare.variant import Variant
from jitkern._model.arch import arch_name
from jitkern._model.entry import Entry
from jitkern._model.key import CHOICE_TILE, Key, digest
from jitkern._storage.store import ROOT, local_stores

MAX_KEY_ITEMS = 256

_CHOICE_FILES = f"*-{CHOICE_TILE}-*/*.jkc"

_digests: Memo[tuple[Variant, int], str] = Memo()


class Problem:
    """Which candidate of `default` is fastest for `key`, on one model of GPU."""

    def __init__(self, default: Variant, key: object, gpu: str, arch: int) -> None:
        self.default, self.gpu, self.arch = default, gpu, arch
        self.key = _plain(default.kernel.op, key, iter(range(MAX_KEY_ITEMS)))

    def __str__(self) -> str:
        return f"{self.default.kernel.op} ({describe_variant(self.default)}) for {self.key_text}"

    @property
    def key_text(self) -> str:
        """The key for people to read: `window 7x7 rows 4096`."""
        items = self.key if isinstance(self.key, tuple) else [self.key]
        return " ".join("x".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in items)

    @property
    def candidates(self) -> list[Variant]:
        return candidates_of(self.default, self.arch)

    @property
    def candidates_digest(self) -> str:
        """Changes with any candidate's binary, since that may then be slower or wrong."""

        def compute() -> str:
            default, *others = (recipe_digest(one, self.arch) for one in self.candidates)
            return digest({"default": default, "others": sorted(others)})[:12]

        return _digests.once((self.default, self.arch), compute)

    @cached_property
    def entry_key(self) -> Key:
        variant, kind = describe_variant(self.default), self.default.kernel.language.choice_kind
        problem = {"gpu": self.gpu, "key": json.dumps(self.key), "variant": variant}
        options = {"candidates": self.candidates_digest}
        key = self.default.key(self.arch)._replace(args=(), types={}, tile=CHOICE_TILE)
        return key._replace(compiler=kind.name, constants=problem, options=options)

    def candidate(self, config: object) -> Variant | None:
        return with_config(self.default, self.arch, config)

    def winner(self, entry: Entry | None) -> Variant | None:
        return self.candidate(entry.metadata.get("config")) if entry else None

    def record(self, winner: Variant | None) -> None:
        """If this process records, add the key and its choice. No choice leaves an earlier one."""
        if (manifest := current_settings().record) is None:
            return
        with importing:
            from jitkern._manifest.recording import record, recorded_choice

        row = self.default.row(self.arch, manifest)
        record("declared", row)  # which a GPU with no choice runs
        row = row | {"gpu": self.gpu, "key": self.key}
        if winner:
            record("tuned", row | {"candidates": self.candidates_digest, "config": winner.config})
        elif (recorded_choice("tuned", row) or {}).get("candidates") != self.candidates_digest:
            record("tuned", row)


def describe_variant(variant: Variant) -> str:
    values = variant.values()
    return " ".join([values.pop("dtype"), *(f"{name}={value}" for name, value in values.items())])


def stored_problems(variants: Sequence[Variant], arch: int, settings: Settings) -> list[Problem]:
    """The problems of one kernel's variants that the cache or a layer may hold a choice for."""
    if not (variants and (kernel := variants[0].kernel).candidates):
        return []
    defaults = {describe_variant(variant): variant for variant in variants}
    problems = []
    for store in local_stores(settings):
        for path in (store.directory / ROOT / arch_name(arch) / kernel.op).glob(_CHOICE_FILES):
            with suppress(DamagedEntry, KeyError, OSError, TypeError, ValueError):
                facts = entry.recipe["constants"] if (entry := store.read(path)) else {}
                key = json.loads(facts["key"])
                problems.append(Problem(defaults[facts["variant"]], key, facts["gpu"], arch))
    return problems


def _plain(op: str, key: object, allowance: Iterator[int]) -> Any:
    """The key as it is stored, so that it is the same in every process."""
    if next(allowance, None) is None:
        raise ValueError(f"{op}: an autotuning key may have at most {MAX_KEY_ITEMS} items")
    if key is None or type(key) in (bool, int, str) or (type(key) is float and math.isfinite(key)):
        return key
    if isinstance(key, Sequence) and not isinstance(key, str | bytes):
        return tuple(_plain(op, item, allowance) for item in key)
    raise TypeError(
        f"{op}: an autotuning key is made of None, bools, ints, finite floats, strings and tuples, "
        f"not {key!r:.80}"
    )
