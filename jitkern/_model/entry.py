"""A cache entry, and its bytes on disk. docs/cache.md gives the format."""

import hashlib
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitkern._base.errors import DamagedEntry
from jitkern._model.dtypes import DTYPES
from jitkern._model.key import FORMAT, Key, artifact_digest, canonical_json
from jitkern._model.signature import Arg

MAX_BYTES = 256 << 20

_MAGIC = b"JITKERN\0"
_PREFIX = struct.Struct("<8sII")
_CHECKSUM_BYTES = 32


class Launch(NamedTuple):
    """What the driver must be told about a binary, as read from the compiler's output."""

    symbol: str
    threads: list[int]
    shared_bytes: int
    cluster: list[int]
    blocks_per_program: int = 1  # Triton's num_ctas, which multiplies the grid
    tensor_maps: list[tuple[list[int], int]] = []  # noqa: RUF012 (box and swizzle of each)
    tensor_map_extents: bool = False  # whether shape and strides follow each map, as in Triton
    hidden_pointers: int = 0  # after the declared arguments; the first is scratch memory
    scratch_bytes: int = 0  # for each block

    def parameter_codes(self, args: Sequence[Arg]) -> list[str]:
        """The `struct` code of each parameter that these arguments become."""
        codes = []
        for arg in args:
            if arg.kind == "tensor_map":
                rank = len(arg.box) if self.tensor_map_extents else 0
                codes += ["128s", *"i" * rank, *"q" * rank]
            else:
                codes.append("Q" if arg.kind == "pointer" else str(DTYPES[arg.dtype].pack))
        return codes + ["Q"] * self.hidden_pointers


NO_LAUNCH = Launch("", [], 0, [])


class Entry(NamedTuple):
    recipe: dict[str, Any]
    compiler_version: str
    cuda_version: str
    launch: Launch
    cubin: bytes
    metadata: dict[str, Any] = {}  # noqa: RUF012 (what Triton's runtime needs of an adopted kernel)

    @property
    def built_by(self) -> str:
        return f"{self.recipe['compiler']} {self.compiler_version}"

    @property
    def sha256(self) -> str:
        """What a mark or a manifest names, to vouch for it."""
        return artifact_digest(self.recipe) or hashlib.sha256(self.encode()).hexdigest()

    def encode(self) -> bytes:
        fields = {**self._asdict(), "launch": self.launch._asdict()}
        del fields["cubin"]
        if not self.metadata:
            del fields["metadata"]
        header = canonical_json(fields).encode()
        body = _PREFIX.pack(_MAGIC, FORMAT, len(header)) + header + self.cubin
        return body + hashlib.sha256(body).digest()


def unlaunched(key: Key, version: str, metadata: dict[str, Any], content: bytes = b"") -> Entry:
    """An entry of a kind that a worker makes, such as an autotuning choice or an artifact."""
    return Entry(key.recipe(), version, "", NO_LAUNCH, content, metadata)


def _launch(fields: dict[str, Any]) -> Launch:
    """Its numbers go into a launcher's source, where text would be code that runs on the host."""
    launch = Launch(**fields)
    numbers = [*launch.threads, launch.shared_bytes, *launch.cluster, launch.blocks_per_program]
    numbers += launch.hidden_pointers, launch.scratch_bytes
    numbers += (n for box, swizzle in launch.tensor_maps for n in (*box, swizzle))
    if any(type(number) is not int for number in numbers):
        raise ValueError("its launch has a size that is not a whole number")
    return launch


def decode(data: bytes) -> Entry:
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if len(body) < _PREFIX.size:
        raise DamagedEntry("it is cut short" if data else "it is empty")
    magic, version, header_bytes = _PREFIX.unpack_from(body)
    if magic != _MAGIC or hashlib.sha256(body).digest() != checksum:
        raise DamagedEntry("its checksum does not match")
    if version != FORMAT:
        raise DamagedEntry(f"it has format {version}, in a folder of format {FORMAT}")
    cubin_start = _PREFIX.size + header_bytes
    try:
        fields = json.loads(body[_PREFIX.size : cubin_start])
        return Entry(**{**fields, "launch": _launch(fields["launch"])}, cubin=body[cubin_start:])
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedEntry(f"its header cannot be read: {error}") from None
