"""`Kernel`: reads and checks a declaration, and gives its variants."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from jitkern._base.locking import importing
from jitkern._base.memo import Memo
from jitkern._base.origins import declaring_module
from jitkern._cuda.devices import arch_of, with_devices_read
from jitkern._declare import declaration
from jitkern._declare.declaration import MAX_VARIANTS, TOO_MANY, Config, Declaration
from jitkern._declare.languages import language_of, needs_clusters
from jitkern._declare.variant import Variant
from jitkern._model.arch import OLDEST, parse_archs
from jitkern._model.dtypes import parse_dtype
from jitkern._model.key import NO_DTYPE, NO_TILE, Constant, is_op_name
from jitkern._model.signature import Arg, TensorMap

Run = TypeVar("Run", bound=Callable[..., Any])

_MAX_BOX_SIDE = 256

declared: list["Kernel"] = []


class Kernel(Declaration):
    """Declares a kernel. Nothing is read, compiled or loaded until a variant is used.

    Args:
        op: The name shown in paths, listings and errors. Kernels may share one.
        source: A `.py` file (Triton or Gluon) or a `.cu` file (CUDA C++). A relative path starts
            at the folder of the file that declares the kernel.
        entry: The kernel function's name in that file; by default `op`.
        args: The run-time arguments in order, with types such as `"*T"`, `"*f32:16"`, `"i64"` or
            a `TensorMap`. `T` is the variant's dtype; `:16` promises a multiple of 16.
        dtypes: The dtypes that `T` may be.
        tiles: One mapping of named sizes per tile shape, such as `{"BLOCK": 1024}`.
        constants: Other compile-time values, each with the list of its choices.
        types: Further type names like `T`, each with the list of its choices.
        archs: The archs that it runs on: a list, or the oldest with a plus, as in `"sm_90+"`.
        options: Compiler and launch options, or a function from a variant's values to them.
        where: A function of a variant's values that is false for combinations to leave out.
        include_dirs: More folders to search for included or imported project files.
        candidates: What `autotune` may try in place of a variant: mappings of the tile sizes,
            constants and options to change, or a function from a variant's values to them.
    """

    def __init__(
        self,
        op: str,
        *,
        source: str | os.PathLike[str],
        args: Mapping[str, str | TensorMap],
        entry: str | None = None,
        dtypes: Sequence[object] = (),
        tiles: Sequence[Mapping[str, int]] = (),
        constants: Mapping[str, Sequence[Constant]] | None = None,
        types: Mapping[str, Sequence[object]] | None = None,
        archs: str | Sequence[object] = "sm_80+",
        options: Mapping[str, Any] | Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        where: Callable[[dict[str, Any]], bool] | None = None,
        include_dirs: Sequence[str | os.PathLike[str]] = (),
        candidates: Sequence[Config] | Callable[[dict[str, Any]], Iterable[Config]] = (),
    ) -> None:
        if not isinstance(op, str) or not is_op_name(op):
            raise ValueError(f"op name {op!r:.120} must be 1 to 100 letters, digits, _, . or -")
        caller = sys._getframe(1).f_globals.get("__file__")
        folder = Path(caller).parent if caller else Path()
        self.op = op
        self.source = _as_opened(folder / source)
        self._declaring_file = caller or ""
        self.function = entry or op
        self.options = options or {}
        self.where = where
        self.args = dict(args)
        self._snapshot = Memo()
        self._variants: dict[str, Variant] = {}
        self._by_spelling: dict[tuple[object, ...], Variant] = {}
        try:
            self.language = language = language_of(self.source)
            self._include_dirs = [(folder / d).absolute() for d in declaration.listed(include_dirs)]
            self.archs = _parse_range(archs)
            if not callable(self.options):
                self.options = language.options(self.options)
            self.dtypes = _dtype_choices(dtypes)
            self.tiles = _name_tiles(declaration.listed(tiles))
            self.constants = {
                k: declaration.constant_choices(k, v) for k, v in (constants or {}).items()
            }
            self.types = {k: _dtype_choices(v) for k, v in (types or {}).items()}
            self._axes = {
                "dtype": _by_repr(self.dtypes or [NO_DTYPE]),
                "tile": _by_repr(self.tiles),
                **{name: _by_repr(v) for name, v in (self.constants | self.types).items()},
            }
            self.candidates = (
                candidates if callable(candidates) else self.checked_configs(candidates)
            )
            self._check()
        except ValueError as error:
            raise ValueError(f"kernel {op}: {error}") from None
        self.module = declaring_module(sys._getframe(1))
        # 1, 1.0 and True are one key of a dict, and so are 0.0 and -0.0.
        self._has_equal_choices = any(len(set(v)) < len(v) for v in self.constants.values())
        declared.append(self)

    def __repr__(self) -> str:
        return f"<jitkern.Kernel {self.op} from {self.source.name}>"

    def variant(self, dtype: object = None, tile: object = None, **choices: object) -> Variant:
        """The variant for a dtype, a tile (`64` or `(64, 32)`), and constants and types by name.

        Whatever has only one declared choice may be left out.
        """
        spelling = (dtype, tile, *choices.items()) if choices else (dtype, tile)
        try:
            return self._by_spelling[spelling]
        except KeyError:
            pass
        except TypeError:  # a tile given as a list or a mapping
            return self.find(dtype, tile, choices)
        found = self.find(dtype, tile, choices)
        return found if self._has_equal_choices else self._by_spelling.setdefault(spelling, found)

    def variants(self, arch: object = None) -> list[Variant]:
        """Every declared variant, or those that run on `arch`."""
        number = None if arch is None else arch_of(arch)
        if number is not None and number not in self.archs:
            return []
        return list(map(self._variant, self._combinations()))

    def autotune(
        self,
        *,
        key: Callable[..., Hashable],
        example: Callable[[Variant, Any], Sequence[Any]] | None = None,
        typical: Iterable[Hashable] | Callable[[dict[str, Any]], Iterable[Hashable]] = (),
        tolerance: float | None = None,
    ) -> Callable[[Run], Run]:
        """Decorates `run(variant, *args)`, so that it gets the best candidate for its variant.

        That is the choice stored for this model of GPU, or else the variant itself. Nothing is
        benchmarked except by `jitkern tune`, or with the `tune` setting on.

        Args:
            key: Maps `*args` to numbers, strings or tuples of those. Each key has its own choice.
            example: Maps a variant and a key to `args`, on which `jitkern tune` can run.
            typical: The keys for `jitkern tune`, or a function from a variant's values to them.
            tolerance: How far a candidate's outputs may be from the variant's, as a share of
                their size. By default it suits their dtype.
        """
        with importing:
            from jitkern._declare.tuning.autotuner import Autotuner

        def decorate(run: Run) -> Run:
            return cast(Run, Autotuner(self, run, example, typical, tolerance).wrap(key))

        return decorate

    def _combinations(self) -> Iterator[tuple[Any, ...]]:
        return filter(self._wanted, itertools.product(*(v.values() for v in self._axes.values())))

    def _values(self, chosen: Sequence[Any]) -> dict[str, Any]:
        values = dict(zip(self._axes, chosen, strict=True))
        return {**self.tiles[values.pop("tile")], **values}

    def _wanted(self, chosen: Sequence[Any]) -> bool:
        return self.where is None or self.where(self._values(chosen))

    def find(self, dtype: object, tile: object, choices: Mapping[str, object]) -> Variant:
        axes = self._axes
        if unknown := sorted(choices.keys() - axes.keys()):
            known = ", ".join(list(axes)[2:]) or "none"
            raise ValueError(f"{self.op} has no constant {unknown[0]}; it declares {known}")
        given = {**choices, "dtype": dtype, "tile": self._tile_name(tile)}
        chosen = []
        for name, declared_choices in axes.items():
            value = given.get(name)
            if value is None and len(declared_choices) == 1:
                [value] = declared_choices.values()
            elif value not in (None, NO_DTYPE) and (name == "dtype" or name in self.types):
                value = parse_dtype(value)
            if (spelt := repr(value)) not in declared_choices:
                spelt = next((k for k, choice in declared_choices.items() if choice == value), "")
            if not spelt:
                known = ", ".join(map(str, declared_choices.values()))
                raise ValueError(f"{self.op} needs a {name} from {known:.2000}, not {value}")
            chosen.append(declared_choices[spelt])
        if not self._wanted(chosen):
            raise ValueError(f"{self.op} leaves out the variant {self._values(chosen)}")
        return self._variant(tuple(chosen))

    def _tile_name(self, tile: object) -> str | None:
        if isinstance(tile, Mapping):
            return next((name for name, sizes in self.tiles.items() if sizes == tile), str(tile))
        if isinstance(tile, tuple | list):
            return "x".join(map(str, tile))
        return None if tile is None else str(tile).lower()

    def _variant(self, chosen: tuple[Any, ...]) -> Variant:
        if (name := repr(chosen)) not in self._variants:
            values = self._values(chosen)
            types = {k: values[k] for k in self.types}
            constants = {k: v for k, v in values.items() if k != "dtype" and k not in types}
            if self.dtypes:
                types["T"] = values["dtype"]
            self._variants.setdefault(name, Variant(self, chosen[0], chosen[1], constants, types))
        return self._variants[name]

    def _check(self) -> None:
        tile_names = next(iter(self.tiles.values()))
        names = [*self.args, *tile_names, *self.constants, *self.types]
        for name in [*names, *self.function.split("::")]:
            if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
                raise ValueError(
                    f"{name!r:.80} cannot be the name of a function, argument or value"
                )
        values = names[len(self.args) :]
        for name in values:
            if names.count(name) > 1 or name in ("T", "dtype", "tile", "arch"):
                raise ValueError(f"the name {name} is reserved or is used twice")
        if not 0 < math.prod(map(len, self._axes.values())) <= MAX_VARIANTS:
            raise ValueError(TOO_MANY)
        first = next(self._combinations(), None)
        if first is None:
            raise ValueError("`where` leaves out every variant")
        args = self._variant(first).args
        kinds = {arg.kind for arg in args}
        if kinds <= {"scalar"}:
            raise ValueError("at least one argument must be an array, which gives the device")
        if "tensor_map" in kinds and min(self.archs) < 90:
            raise ValueError("tensor maps need archs='sm_90+' or newer")
        if not self.language.splits_boxes and self._largest_box_side() > _MAX_BOX_SIDE:
            for chosen in self._combinations():
                _check_boxes(self._variant(chosen).args)
        if not callable(self.options) and needs_clusters(self.options):
            self.archs = _with_clusters(self.archs)

    def _largest_box_side(self) -> int:
        """The largest side of a tensor map's box, found without making every variant (slow)."""
        sides = {side for a in self.args.values() if isinstance(a, TensorMap) for side in a.box}
        sizes: list[object] = [*sides]
        for name in (side for side in sides if isinstance(side, str)):
            sizes += self.constants.get(name) or [tile.get(name) for tile in self.tiles.values()]
        return max((size for size in sizes if isinstance(size, int)), default=0)


def _check_boxes(args: Sequence[Arg]) -> None:
    for arg in args:
        if max(arg.box, default=0) > _MAX_BOX_SIDE:
            raise ValueError(f"a side of {arg.name}'s box {arg.box} is over {_MAX_BOX_SIDE}")


def _with_clusters(archs: Sequence[int]) -> Sequence[int]:
    if isinstance(archs, range):
        return range(max(archs.start, 90), archs.stop)
    if newer := [arch for arch in archs if arch >= 90]:
        return newer
    raise ValueError("clusters need archs='sm_90+' or newer")


def _as_opened(path: Path) -> Path:
    """An absolute path with no `..`, to the file that the OS would open: `..` follows links."""
    plain, folder = Path(os.path.abspath(path)), path.parent
    if ".." in path.parts and os.path.realpath(folder) != os.path.realpath(plain.parent):
        return Path(os.path.realpath(folder), path.name)
    return plain


def _by_repr(choices: Iterable[Any]) -> dict[str, Any]:
    return {repr(choice): choice for choice in choices}


def _parse_range(archs: object) -> Sequence[int]:
    if isinstance(archs, str) and archs.strip().endswith("+"):
        return range(max(arch_of(archs.strip()[:-1]), OLDEST), 1000)
    return parse_archs(map(with_devices_read, declaration.listed(archs) or [""]))


def _dtype_choices(dtypes: object) -> list[str]:
    return list(dict.fromkeys(map(parse_dtype, declaration.listed(dtypes))))


def _name_tiles(tiles: Sequence[Any]) -> dict[str, dict[str, int]]:
    named = {}
    for tile in tiles:
        if not isinstance(tile, Mapping) or not tile or set(tile) != set(tiles[0]):
            raise ValueError("each tile must map the same names to sizes, as in {'BLOCK': 128}")
        if not all(type(size) is int and size > 0 for size in tile.values()):
            raise ValueError(f"the sizes of tile {tile} must be positive integers")
        sizes = {name: tile[name] for name in tiles[0]}
        name = "x".join(map(str, sizes.values()))
        if len(name) > 100:
            raise ValueError(f"the tile name {name:.100}... is longer than 100 characters")
        named[name] = sizes
    return named or {NO_TILE: {}}
