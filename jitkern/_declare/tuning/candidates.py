"""The candidates of a declared variant: the same kernel with some values or options changed."""

from collections.abc import Mapping
from typing import Any

from jitkern._base.memo import Memo
from jitkern._declare.variant import Variant
from jitkern._model.key import canonical_json, digest

_made: Memo[tuple[Variant, int], list[Variant]] = Memo()


def candidates_of(default: Variant, arch: int) -> list[Variant]:
    """`default`, and then each candidate that would give another binary for `arch`."""

    def make() -> list[Variant]:
        kernel, distinct = default.kernel, dict[str, Variant]()
        try:
            configs = kernel.candidates
            if callable(configs):
                configs = kernel.checked_configs(configs({**default.values(), "arch": arch}))
            others = [changed(default, config) for config in configs]
        except ValueError as error:
            raise ValueError(f"kernel {kernel.op}: {error}") from None
        for variant in [default, *filter(None, others)]:
            distinct.setdefault(recipe_digest(variant, arch), variant)
        return list(distinct.values())

    return _made.once((default, arch), make)


def recipe_digest(variant: Variant, arch: int) -> str:
    return digest(variant.key(arch, environment={}).recipe())


def with_config(default: Variant, arch: int, config: object) -> Variant | None:
    """The candidate that a stored configuration names, if there is one."""
    text = canonical_json(config)
    return next((c for c in candidates_of(default, arch) if canonical_json(c.config) == text), None)


def describe_config(config: Mapping[str, Any]) -> str:
    shown = (f"{name}={value}" for name, value in config.items() if value is not None)
    return " ".join(shown) or ("no " + ", ".join(config) if config else "default")


def changed(default: Variant, config: Mapping[str, Any]) -> Variant | None:
    """The candidate, unless the kernel's `where` leaves it out."""
    kernel = default.kernel
    constants = {name: config.get(name, value) for name, value in default.constants.items()}
    if kernel.where and not kernel.where(default.values() | constants):
        return None
    tile = "x".join(str(constants[name]) for name in kernel.tiles[default.tile]) or default.tile
    return Variant(kernel, default.dtype, tile, constants, default.types, default, dict(config))
