"""The candidates of a declared variant: the same kernel with some values or options changed."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitkern._base.memo import Memo
from jitkern._declare.kernel import Kernel, constant_choices
from jitkern._declare.variant import Variant
from jitkern._model.key import canonical_json, digest

MAX_CANDIDATES = 1000

_made: Memo[tuple[Variant, int], list[Variant]] = Memo()


def checked_configs(kernel: Kernel, configs: Sequence[Any]) -> list[dict[str, Any]]:
    """The configurations as plain dicts. A `ValueError` names the first mistake."""
    if len(configs) > MAX_CANDIDATES:
        raise ValueError(f"a variant may have at most {MAX_CANDIDATES} candidates")
    sizes = next(iter(kernel._tiles.values()))
    known = [*sizes, *kernel._constants, *kernel._language.option_names]
    for config in configs:
        if not isinstance(config, Mapping):
            raise ValueError(f"a candidate is a mapping, as {{'BLOCK': 64}} is, not {config!r:.80}")
        for name, value in config.items():
            if name not in known:
                choices = ", ".join(known)
                raise ValueError(f"a candidate cannot change {name!r:.80}; choose from {choices}")
            if name in sizes and not (type(value) is int and value > 0):
                raise ValueError(f"a candidate's {name} must be a positive integer: {value!r:.80}")
            if name in kernel._constants:
                constant_choices(name, [value])
    return [dict(config) for config in configs]


def candidates_of(default: Variant, arch: int) -> list[Variant]:
    """`default`, and then each candidate that would give another binary for `arch`."""

    def make() -> list[Variant]:
        kernel, distinct = default.kernel, dict[str, Variant]()
        try:
            configs = kernel._candidates
            if callable(configs):
                configs = kernel._configs(configs({**default._values(), "arch": arch}))
            others = [changed(default, config) for config in configs]
        except ValueError as error:
            raise ValueError(f"kernel {kernel.op}: {error}") from None
        for variant in [default, *filter(None, others)]:
            distinct.setdefault(recipe_digest(variant, arch), variant)
        return list(distinct.values())

    return _made.once((default, arch), make)


def recipe_digest(variant: Variant, arch: int) -> str:
    return digest(variant.kernel._key(variant, arch, environment={}).recipe())


def with_config(default: Variant, arch: int, config: object) -> Variant | None:
    """The candidate that a stored configuration names, if there is one."""
    text = canonical_json(config)
    return next(
        (c for c in candidates_of(default, arch) if canonical_json(c._config) == text), None
    )


def describe_config(config: Mapping[str, Any]) -> str:
    shown = (f"{name}={value}" for name, value in config.items() if value is not None)
    return " ".join(shown) or ("no " + ", ".join(config) if config else "default")


def changed(default: Variant, config: dict[str, Any]) -> Variant | None:
    """The candidate, unless the kernel's `where` leaves it out."""
    kernel = default.kernel
    constants = {name: config.get(name, value) for name, value in default.constants.items()}
    if kernel._where and not kernel._where(default._values() | constants):
        return None
    tile = "x".join(str(constants[name]) for name in kernel._tiles[default.tile]) or default.tile
    return Variant(kernel, default.dtype, tile, constants, default._types, default, config)
