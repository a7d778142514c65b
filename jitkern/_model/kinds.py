"""The table of the kinds of entry: how each is made, and what messages call it.

A kind's name is stored, as the `compiler` of a key, so it never changes. Each subclass of `Kind`
is a row. Those of an adopted ecosystem are in its own folder.
"""

from collections.abc import Mapping
from typing import Any

Facts = dict[str, str]  # by which a miss is compared with what is cached

OBSOLETE = "\0obsolete"  # the one fact of an entry that no longer serves, which says why

KINDS: dict[str, "Kind"] = {}


class Kind:
    name: str
    toolchain: str | None  # the compiler whose version names its entries, if any does
    backend: str | None  # the module that builds it in the child, or None if a worker makes it
    runs_on_host = True  # and so is found only if vouched for, unless a kind says otherwise
    needs_installed_compiler = False  # whether no other version's entry serves, if one is installed
    label = "{op} ({dtype}, tile {tile}, {arch})"
    listed: tuple[str, ...] = ("constants", "types")  # the fields that `explain` shows
    noun, doing, done = "entry", "compiling", "compiled"
    to_record = ""  # how to get it into a manifest, if `warm` can learn of it in no other way
    decisive: tuple[str, ...] = ()  # the facts that outweigh all others in the nearest entry
    install = "Triton"
    for_an_old_driver = (
        "a Triton whose ptxas is for CUDA {cuda}. That of Triton 3.6 is for CUDA 12, and the cu12 "
        "extra does not change it"
    )

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KINDS[cls.name] = cls()

    @property
    def can_be_rebuilt(self) -> bool:
        return self.backend is not None

    def facts(self, recipe: Mapping[str, Any], metadata: Mapping[str, Any]) -> Facts | None:
        """What tells its entries apart, if their recipes do not show it."""
        return None

    def contrast(self, value: str, other: str) -> str:
        """As much of a fact's value as a message shows."""
        return value

    def driver_advice(self, cuda: int) -> str:
        """What to do when its binaries are too new for a driver of this major version."""
        compiler = self.for_an_old_driver.format(cuda=cuda)
        return f"Upgrade the driver, or warm the cache with {compiler}."


class GpuCode(Kind):
    runs_on_host = False


class DeclaredTriton(GpuCode):
    name = toolchain = "triton"
    backend = "jitkern._compilers.triton.backend"


class DeclaredCuda(GpuCode):
    name = toolchain = "nvrtc"
    backend = "jitkern._compilers.nvrtc.backend"
    install = "jitkern's cu13 extra (cu12 with a CUDA 12 build of torch)"
    for_an_old_driver = "jitkern's cu{cuda} extra"


class Choice(Kind):
    """What autotuning chose for one key on one model of GPU. Its entry has no binary."""

    backend, runs_on_host = None, False
    label, listed = "{op} (key {constants[key]}, {constants[gpu]})", ()
    noun, doing, done = "autotuning choice", "autotuning", "autotuned"


class DeclaredChoice(Choice):
    label = "{op} ({constants[variant]}, key {constants[key]}, {constants[gpu]})"
    to_record = "Run `jitkern tune` on {constants[gpu]} with JITKERN_RECORD=kernels.json"


class TritonChoice(DeclaredChoice):
    name, toolchain = "triton_choice", "triton"


class CudaChoice(DeclaredChoice):
    name, toolchain, install = "nvrtc_choice", "nvrtc", DeclaredCuda.install
