"""The key: everything that decides a binary, and so everything that the compiler is told."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jitkern._model.arch import arch_name
from jitkern._model.kinds import KINDS, Kind
from jitkern._model.signature import Arg

FORMAT = 1
NO_DTYPE = "any"
NO_TILE = "none"
CHOICE_TILE = "tuned"
ARTIFACT_FORMAT = "1"  # in place of a compiler's version

Constant = bool | int | float | str
Snapshot = dict[str, str]  # each source file's name and text; the kernel's own comes first


class Key(NamedTuple):
    op: str
    arch: int
    compiler: str  # the name of its kind
    function: str
    options: Mapping[str, Any]
    files: Snapshot
    constants: Mapping[str, Constant] = {}
    types: Mapping[str, str] = {}
    dtype: str = NO_DTYPE
    tile: str = NO_TILE
    args: tuple[Arg, ...] = ()
    # These shape no binary, and are not in the recipe.
    owner: str = ""  # where it is declared, for `prune`
    module: str | None = None  # for `warm --module`
    vouched: tuple[str, ...] = ()  # each `Entry.sha256` that a manifest vouches for, if host code

    @property
    def kind(self) -> Kind:
        return KINDS[self.compiler]

    def fill_in(self, template: str) -> str:
        return template.format_map({**self._asdict(), "arch": arch_name(self.arch)})

    def recipe(self) -> dict[str, Any]:
        """The key as an entry records it: plain JSON, with a hash in place of each file's text."""
        return {
            "format": FORMAT,
            "op": self.op,
            "dtype": self.dtype,
            "tile": self.tile,
            "arch": arch_name(self.arch),
            "compiler": self.compiler,
            "entry": self.function,
            "args": [arg._asdict() for arg in self.args],
            "constants": self.constants,
            "types": self.types,
            "options": self.options,
            "files": [[name, _sha256(text)] for name, text in self.files.items()],
        }

    def __str__(self) -> str:
        return self.fill_in(self.kind.label)


def is_op_name(name: str) -> bool:
    """Whether it is 1 to 100 letters, digits, `_`, `.` or `-`, and starts with no `.` or `-`."""
    plain = name[:1].replace("_", "a") + name[1:].translate(str.maketrans("_.-", "aaa"))
    return len(name) <= 100 and plain.isascii() and plain.isalnum()


def artifact_digest(recipe: Mapping[str, Any]) -> str | None:
    """The SHA-256 that an artifact's bytes must have. `None` for any other entry."""
    digest: str | None = recipe.get("options", {}).get("artifact")
    return digest


def id_of(recipe: Mapping[str, Any]) -> str:
    """What an entry is for. Artifacts with other bytes may share one, and trust is given by it."""
    return digest(recipe) if artifact_digest(recipe) is None else str(recipe["constants"]["id"])


def canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def digest(recipe: Mapping[str, Any]) -> str:
    return _sha256(canonical_json(recipe))[:32]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
