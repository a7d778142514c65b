"""What a kernel's declaration holds, apart from its variants and its tuning, which lie above."""

from __future__ import annotations  # evaluating them would slow every worker's first hit

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jitkern._base.memo import Memo
from jitkern._declare.languages import Cuda, Triton
from jitkern._model.arch import arch_name, arch_names
from jitkern._model.key import Constant
from jitkern._model.signature import TensorMap
from jitkern._sources.files import Sources

BUILT_IN = "jitkern._builtin"
MAX_VARIANTS = 10_000
MAX_CANDIDATES = 1000
TOO_MANY = f"a kernel has 1 to {MAX_VARIANTS} variants; pass sizes at run time"

_MOST_LISTED = 10 * MAX_VARIANTS  # choices may repeat

Config = Mapping[str, Any]


class Family:
    """The kernels of a built-in op, of which a call picks some by the arch and its inputs.

    A *use* of the op is a dtype and a value for each trait. It outlives tiles, files and helpers,
    so it is all that replay trusts of a row from another arch or an older revision. A helper is a
    kernel with no dtype, and belongs to every use.
    """

    def __init__(
        self,
        traits: Sequence[str] = (),
        revision: int = 1,
        once_unrecorded: Sequence[Mapping[str, Any]] = (),
        is_backward: bool = False,
    ) -> None:
        self.traits = traits  # the constants that the caller's inputs decide
        self.revision = revision  # raise it when a call may need a variant that it did not before
        self.once_unrecorded = once_unrecorded  # uses that older revisions left out of manifests
        self.is_backward = is_backward  # whether only gradients need it


families: dict[str, Family] = {}


class Declaration:
    """`Kernel` reads and checks these. Only `op` and `source` are for users."""

    op: str
    source: Path
    function: str
    language: Triton | Cuda
    args: dict[str, str | TensorMap]
    archs: Sequence[int]
    dtypes: list[str]
    tiles: dict[str, dict[str, int]]  # by their names
    constants: dict[str, list[Constant]]
    types: dict[str, list[str]]
    options: Config | Callable[[dict[str, Any]], Config]
    where: Callable[[dict[str, Any]], bool] | None
    candidates: Sequence[Config] | Callable[[dict[str, Any]], Iterable[Config]]
    module: str | None  # the one whose import declares it
    _include_dirs: list[Path]
    _declaring_file: str
    _snapshot: Memo[None, tuple[Sources, str]]

    @property
    def is_built_in(self) -> bool:
        return (self.module or "").startswith(BUILT_IN)

    @property
    def compiler(self) -> str:
        return self.language.kind.name

    def arch_text(self) -> str:
        if isinstance(self.archs, range):
            return f"{arch_name(self.archs.start)}+"
        return arch_names(self.archs)

    def snapshot(self) -> tuple[Sources, str]:
        """The sources, and a name that tells this declaration from another project's."""
        return self._snapshot.once(None, self._read)

    def _read(self) -> tuple[Sources, str]:
        places = f"{os.path.realpath(self.source)}\0{os.path.realpath(self._declaring_file)}"
        owner = hashlib.sha256(os.fsencode(places)).hexdigest()[:16]
        return self.language.snapshot(self.source, self._include_dirs, self.function), owner

    def variables(self, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
        """The environment variables that the source reads, and that are set."""
        (_, names), _ = self.snapshot()
        return {name: environment[name] for name in names if name in environment}

    def checked_configs(self, candidates: object) -> list[dict[str, Any]]:
        """The configurations as plain dicts. A `ValueError` names the first mistake."""
        if len(configs := listed(candidates)) > MAX_CANDIDATES:
            raise ValueError(f"a variant may have at most {MAX_CANDIDATES} candidates")
        sizes = next(iter(self.tiles.values()))
        known = [*sizes, *self.constants, *self.language.option_names]
        for config in configs:
            if not isinstance(config, Mapping):
                wanted = "a mapping, as {'BLOCK': 64} is"
                raise ValueError(f"a candidate is {wanted}, not {config!r:.80}")
            for name, value in config.items():
                if name not in known:
                    choices = f"choose from {', '.join(known)}"
                    raise ValueError(f"a candidate cannot change {name!r:.80}; {choices}")
                if name in sizes and not (type(value) is int and value > 0):
                    raise ValueError(
                        f"a candidate's {name} must be a positive integer: {value!r:.80}"
                    )
                if name in self.constants:
                    constant_choices(name, [value])
        return [dict(config) for config in configs]


def listed(value: Any) -> list[Any]:
    """`value` as a list. A lone value counts as a list of one."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [value]
    if len(values := list(itertools.islice(value, _MOST_LISTED + 1))) > _MOST_LISTED:
        raise ValueError(TOO_MANY)
    return values


def constant_choices(name: str, choices: object) -> list[Constant]:
    values = listed(choices)
    for value in values:
        whole = type(value) is int and -(2**63) < value < 2**63
        finite = type(value) is float and math.isfinite(value)
        if not (whole or finite or type(value) in (bool, str)):
            raise ValueError(f"{name} must be a bool, string or finite number, not {value!r:.80}")
    return list({repr(value): value for value in values}.values())
