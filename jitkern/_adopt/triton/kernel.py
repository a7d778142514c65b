"""A cache entry, in the shape in which Triton's runtime and its users expect a compiled kernel."""

from collections import namedtuple
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import AsmDict, CompiledKernel, make_backend
from triton.runtime.errors import OutOfResources

from jitkern._adopt.triton.keys import Specialization
from jitkern._adopt.triton.launch import Unsupported, for_triton, launch_flags, parameters
from jitkern._adopt.triton.loading import preloaded
from jitkern._base.errors import TooLarge
from jitkern._base.events import warn_once
from jitkern._cache.lookup import Make
from jitkern._cuda import driver
from jitkern._cuda.launcher import Launcher
from jitkern._model.arch import limits_of
from jitkern._model.entry import Entry
from jitkern._model.key import Key, digest

# Set while the autotuner tries candidates, which are not recorded, to what compiles them all.
benchmarking: ContextVar[Make | None] = ContextVar("benchmarking", default=None)


class CachedKernel(CompiledKernel):  # type: ignore[misc]
    module: Any = None
    function: Any = None
    _run: Any = None
    _module_pid = None  # tells Triton that the module is not its own to unload
    is_hit = True  # false if its caller waited for a compiler

    def __init__(self, source: Any, key: Key, entry: Entry, options: dict[str, Any]) -> None:
        self.src, self.hash, self.name = source, digest(entry.recipe), entry.launch.symbol
        libraries = list(map(list, options["extern_libs"]))
        fields = {**entry.metadata["triton"], "hash": self.hash, "extern_libs": libraries}
        if not triton.knobs.compilation.disable_line_info:  # only our compiler's process set it
            fields.pop("TRITON_DISABLE_LINE_INFO", None)
        fields["target"] = GPUTarget(**fields["target"])
        self.metadata: Any = namedtuple("KernelMetadata", sorted(fields))(**fields)
        self.packed_metadata = make_backend(fields["target"]).pack_metadata(self.metadata)
        self.kernel = entry.cubin
        self.asm = AsmDict(cubin=entry.cubin)
        self.metadata_group: dict[str, str] = {}
        self._label, self._entry = str(key), entry
        self.on_use: Callable[[], None] | None = None  # runs before each launch, while it is set

    def become(self, exact: "CachedKernel") -> None:
        """Load `exact`, and run it from now on. The old module stays, for captured graphs."""
        exact._init_handles()
        self.__dict__.update(vars(exact), _successor=exact)  # in one step, for other threads

    @property
    def run(self) -> Any:
        if on_use := self.on_use:
            on_use()
        if self._run is None:
            self._init_handles()
        return self._relay if self.on_use else self._run

    def _relay(self, x: int, y: int, z: int, stream: int, _: Any, __: Any, *rest: Any) -> None:
        """For a library that keeps `run`, while another binary may yet take this one's place."""
        if on_use := self.on_use:
            on_use()
        self._run(x, y, z, stream, self.function, self.packed_metadata, *rest)

    def _init_handles(self) -> None:
        if self.module is not None:
            return
        ordinal = triton.runtime.driver.active.get_current_device()
        if self.metadata.shared > (most := driver.device_facts(ordinal).max_shared_bytes):
            raise OutOfResources(self.metadata.shared, most, "shared memory")
        columns = getattr(self.metadata, "tmem_size", 0) or 0
        if columns > (most := limits_of(self.metadata.target.arch).tensor_columns):
            raise OutOfResources(columns, most, "tensor memory")
        try:
            self._load(ordinal)
        except TooLarge as refusal:
            raise OutOfResources(*refusal.excess) from None
        except Unsupported as cause:
            needs = "Triton's own launcher, which it builds with a C compiler and Python.h"
            warn_once((self.name, "launcher"), f"{self.name} {cause}, so it needs {needs}")
            super()._init_handles()

    def _load(self, ordinal: int) -> None:
        leaves, entry = parameters(self.src.signature, self.metadata, self._entry)
        if (loaded := preloaded.get((self._entry.cubin, ordinal))) is None:
            self._tell(triton.knobs.runtime.kernel_load_start_hook)
        args, flags = [arg for _, arg in leaves], launch_flags(self.metadata)
        launcher = Launcher(self._label, entry, args, ordinal, flags, loaded)
        asked = driver.FUNC_REGISTERS, driver.FUNC_LOCAL_BYTES, driver.FUNC_MAX_THREADS
        with driver.entered(driver.primary_context(ordinal)):
            self.n_regs, local_bytes, self.n_max_threads = (
                driver.query("cuFuncGetAttribute", number, launcher.function) for number in asked
            )
        self.n_spills = local_bytes // 4
        self._run = for_triton(len(self.src.signature), leaves, self.metadata, launcher)
        self.function, self.module = launcher.function.value, launcher.module.value
        if loaded is None:
            self._tell(triton.knobs.runtime.kernel_load_end_hook)

    def _tell(self, hook: Callable[..., None] | None) -> None:
        if hook is not None:
            hook(self.module, self.function, self.name, self.metadata_group, self.hash)


def with_our_launcher(compiled: Any) -> Any:
    """What Triton has compiled in this process, as a kernel that needs no C compiler to launch."""
    from jitkern._adopt.triton.backend import for_runtime

    name, target = compiled.metadata.name, compiled.metadata.target
    if target.backend != "cuda" or "ptx" not in compiled.asm:
        return compiled
    key = Key(name, target.arch, Specialization.name, name, {}, {})
    entry = for_runtime(compiled, key).entry(key, "")
    kernel = CachedKernel(compiled.src, key, entry, {"extern_libs": compiled.metadata.extern_libs})
    # torch's launcher finds the binary's file by these.
    kernel.hash, kernel.asm, kernel.metadata_group = (
        compiled.hash,
        compiled.asm,
        compiled.metadata_group,
    )
    kernel.is_hit = False
    return kernel
