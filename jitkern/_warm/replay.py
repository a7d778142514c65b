"""Turns a manifest's rows of declared kernels back into the variants that a worker will ask for.

A row is taken at its word only on the arch, and for the revision of its op, that it was recorded
with. Elsewhere the op may choose other kernels, so all of its family that agree with the row are
wanted too.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jitkern._base.settings import forces_portable
from jitkern._declare.declaration import families
from jitkern._declare.kernel import Kernel
from jitkern._declare.loading import home_of
from jitkern._declare.registry import known_kernels, load
from jitkern._declare.variant import Variant
from jitkern._manifest.ecosystems import Row
from jitkern._manifest.findings import Gap, Note
from jitkern._manifest.format import Manifest
from jitkern._model.arch import arch_name, parse_arch
from jitkern._model.key import NO_DTYPE, canonical_json


class Asked(NamedTuple):
    """A variant that is wanted for an arch."""

    variant: Variant
    arch: int
    manifest: Path | None = None
    environment: Mapping[str, str] = {}  # the variables that its source read when it was recorded


def declared_variants(manifest: Manifest, arch: int) -> Iterator[Asked | Gap | Note]:
    """What the manifest's "declared" rows ask for."""
    replay = Replay(manifest, arch)
    for number, row in enumerate(manifest.rows["declared"], 1):
        try:
            variants = replay.variants(row)
        except ValueError as error:
            yield Gap(row["op"], f'{manifest.path}: "declared", row {number}: {error}')
            continue
        yield from (Asked(v, arch, manifest.path, row.get("environment", {})) for v in variants)
        if names := ", ".join(sorted(row.get("environment", {}).keys() - os.environ.keys())):
            what = f"{row['op']} was recorded with {names} set"
            yield Note(row["op"], f"{what}, and a worker that differs may miss")


class Replay:
    """A manifest's view of the declarations. Making one imports the modules that its rows name."""

    def __init__(self, manifest: Manifest, arch: int) -> None:
        self.arch, self._folder = arch, manifest.path.absolute().parent
        self._failures: dict[str, str] = {}
        self._expanded: dict[tuple[Kernel, str], bool] = {}
        rows = manifest.rows["declared"] + manifest.rows["tuned"]
        modules = dict.fromkeys(row["module"] for row in rows if "module" in row)
        for module in modules:
            try:
                load(module, self._folder)
            except ValueError as error:
                self._failures[module] = f"{error}; say where the kernel is declared with --module"
        self._homes = {module: home_of(module, self._folder) for module in modules}
        self._by_op: dict[str, list[Kernel]] = defaultdict(list)
        for kernel in known_kernels():
            self._by_op[kernel.op].append(kernel)

    def variants(self, row: Row) -> list[Variant]:
        """What the row needs. A family that an earlier row gave whole is not given again."""
        named = self._by_op.get(row["op"]) or self._by_op.get(row["op"].lower(), [])
        theirs = [kernel for kernel in named if not kernel.is_built_in]
        ours = [kernel for kernel in named if kernel.is_built_in]
        if ours and "module" not in row and not _matches(theirs, row)[0]:
            return self._of_built_in(ours, row)
        return self._of_users(theirs, row)

    def named(self, row: Row) -> list[Variant]:
        """The very variant that the row names, if it is still declared and runs on this arch."""
        kernels = self._by_op.get(row["op"], [])
        home = self._homes.get(row.get("module", ""))
        exact = _matches([k for k in kernels if k.module == home] or kernels, row)[0]
        return [variant for variant in exact if self.arch in variant.kernel.archs]

    def absence(self, row: Row) -> str:
        """Why `named` may have found nothing."""
        unknown = f"no such variant with candidates is declared for {arch_name(self.arch)}"
        return self._failures.get(row.get("module", ""), unknown)

    def _of_built_in(self, kernels: Sequence[Kernel], row: Row) -> list[Variant]:
        if not any(self.arch in kernel.archs for kernel in kernels):
            return []  # PyTorch does the op's work there
        family, (exact, cause) = families[kernels[0].op], _matches(kernels, row)
        trusted = "tile" in row and row.get("revision", 1) == family.revision
        if exact and trusted:
            others = [k for k in kernels if self._is_elsewhere(row) and k is not exact[0].kernel]
        else:
            others, exact = list(kernels), []
        wanted = [variant for variant in exact if self.arch in variant.kernel.archs]
        wanted, any_agree = self._agreeing(others, row, family.traits, wanted)
        if not exact and not any_agree:
            raise ValueError(cause or f"{row['op']} has no such kernel for {arch_name(self.arch)}")
        if "tile" in row and row.get("revision", 1) < family.revision:
            values = {k: v for k, v in row.get("values", {}).items() if k in family.traits}
            uses = ({"dtype": row["dtype"], "values": values, **x} for x in family.once_unrecorded)
            wanted += (variant for use in uses for variant in self.variants(use))
        return wanted

    def _of_users(self, kernels: Sequence[Kernel], row: Row) -> list[Variant]:
        home = self._homes.get(row.get("module", ""))
        # A declaration may have moved, but not into a module whose own rows name its kernels.
        free = [k for k in kernels if home is None or k.module not in self._homes.values()]
        exact, cause = _matches([k for k in kernels if home and k.module == home], row)
        if not exact and not cause:
            exact, cause = _matches(free, row)
        if not exact:
            source = f" from {row['source']}" if "source" in row else ""
            known = ", ".join(sorted(self._by_op))
            absent = f"no {row['op']}{source} is declared, only {known}; add --module"
            raise ValueError(cause or self._failures.get(row.get("module", "")) or absent)
        wanted = [variant for variant in exact if self.arch in variant.kernel.archs]
        recorded = exact[0].kernel
        if "arch" in row and parse_arch(row["arch"]) not in recorded.archs and not wanted:
            return []  # `try_load` was false there, and is here
        if wanted and not self._is_elsewhere(row):
            return wanted
        # Their constants may mean anything, so only the dtype narrows them.
        others = [k for k in kernels if k not in {variant.kernel for variant in exact}]
        for kernel in others:
            use = {"dtype": exact[0].dtype} if exact[0].dtype in kernel.dtypes else {}
            wanted = self._agreeing([kernel], use | {"of": row.get("environment")}, (), wanted)[0]
        if not wanted and not any(self.arch in kernel.archs for kernel in others):
            needs = recorded.arch_text()
            raise ValueError(f"{recorded.op} runs on {needs}, not on {arch_name(self.arch)}")
        return wanted

    def _is_elsewhere(self, row: Row) -> bool:
        """Whether the op may choose other kernels than when the row was recorded."""
        return forces_portable() or ("arch" in row and parse_arch(row["arch"]) != self.arch)

    def _agreeing(
        self, kernels: Sequence[Kernel], use: Row, traits: Sequence[str], wanted: list[Variant]
    ) -> tuple[list[Variant], bool]:
        """`wanted` and the variants that agree with a use, and whether any with its dtype does."""
        values = {name: value for name, value in use.get("values", {}).items() if name in traits}
        dtype, any_agree = use.get("dtype"), False
        for kernel in kernels:
            place = kernel, canonical_json([dtype, values, use.get("of")])
            if place not in self._expanded:
                found = [
                    variant
                    for variant in kernel.variants(self.arch)
                    if dtype is None or variant.dtype in (dtype, NO_DTYPE)
                    if all(variant.constants.get(name, v) == v for name, v in values.items())
                ]
                self._expanded[place] = any(dtype in (None, variant.dtype) for variant in found)
                wanted = [*wanted, *found]
            any_agree |= self._expanded[place]
        return wanted, any_agree


def _matches(kernels: Sequence[Kernel], row: Row) -> tuple[list[Variant], str]:
    """The variants that a row names, and why a kernel of its source has none."""
    variants, cause = [], ""
    for kernel in kernels:
        if row.get("source") in (None, kernel.source.name):
            try:
                values = row.get("values", {})
                variants.append(kernel.find(row.get("dtype"), row.get("tile"), values))
            except ValueError as error:
                cause = str(error)
    return variants, cause
