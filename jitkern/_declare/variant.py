"""One variant of a kernel: the object that is compiled, loaded and launched."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any

from jitkern._base.errors import CacheMiss, OutOfDeviceMemory
from jitkern._base.events import count, warn_once
from jitkern._base.locking import importing
from jitkern._base.memo import Memo, on_forget
from jitkern._base.settings import current_settings, forces_portable, until_configured
from jitkern._cache.lookup import get, look_up
from jitkern._compilers.toolchain import installed_version
from jitkern._cuda.arguments import check_arguments, check_grid, in_order
from jitkern._cuda.devices import arch_of, cuda_ordinal
from jitkern._cuda.driver import device_facts, is_device_fault
from jitkern._cuda.launcher import Bound, Launcher
from jitkern._declare.declaration import Declaration, families
from jitkern._model.arch import OLDEST, arch_name
from jitkern._model.key import Constant, Key
from jitkern._model.signature import resolve_arg


def record_declared(what: "Variant | Mapping[str, Any]", arch: int) -> None:
    """If this process records, add a variant, or a use of a built-in op (see `Family`)."""
    if (manifest := current_settings().record) and arch >= OLDEST:
        with importing:
            from jitkern._manifest.recording import record

        row = what.default.row(arch, manifest) if isinstance(what, Variant) else what
        record("declared", {**row, "arch": arch_name(arch)})


class Variant:
    """A kernel with its dtype, tile and constants chosen. Get one from `Kernel.variant`."""

    def __init__(
        self,
        kernel: Declaration,
        dtype: str,
        tile: str,
        constants: dict[str, Constant],
        types: dict[str, str],
        default: "Variant | None" = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        self.kernel = kernel
        self.dtype = dtype
        self.tile = tile
        self.constants: Mapping[str, Constant] = MappingProxyType(constants)
        self.types = types
        self.args = tuple(resolve_arg(k, x, types, constants) for k, x in kernel.args.items())
        # A candidate for autotuning has the declared variant that it changes, and the changes.
        self.default, self.config = default or self, config or {}
        self._launchers: Memo[int, Launcher] = Memo()
        self._usable: Memo[int, bool] = Memo()
        self._unrolled: dict[int, Launcher] = {}  # those that a generated `launch` serves

    def __repr__(self) -> str:
        values = ", ".join(
            f"{name}={value}" for name, value in (self.values() | self.config).items()
        )
        return f"<jitkern.Variant {self.kernel.op}: {values}>"

    def launch(self, grid: int | Sequence[int], /, *args: Any, **named: Any) -> None:
        """Run on the arrays' device and its current stream, compiling and loading if need be.

        `grid` is one to three block counts; with a zero among them nothing runs. The kernel's
        arguments follow, by position or by their declared names.
        """
        if unrolled := vars(self).get("launch"):  # the caller has kept this method from earlier
            unrolled(grid, *args, **named)
        else:
            self._checked_launch(grid, in_order(self.kernel.op, self.args, args, named))

    def compile(self, arch: object) -> bytes:
        """The cubin for `arch`, from the cache or compiled into it. Needs no GPU."""
        return get(self._used(arch_of(arch))).cubin

    def load(self, device: object = "cuda") -> None:
        """Do now what the first launch on `device` would: look up or compile, then load."""
        self._launcher(cuda_ordinal(device))

    def try_load(self, device: object = "cuda") -> bool:
        """`load`, for a specialised variant: false means that the portable one should run.

        It is quietly false on an arch that the kernel was not declared for, and with the `portable`
        setting on. A failure to build or load is warned of once and remembered, unless it was for
        lack of GPU memory. `CacheMiss` and device faults are raised.
        """
        ordinal = cuda_ordinal(device)
        if forces_portable():
            # With another setting, as on another arch, the same program would load it.
            until_configured.once(self, lambda: record_declared(self, device_facts(ordinal).arch))
            return False
        return self.loads(ordinal)

    def loads(self, ordinal: int) -> bool:
        usable = self._usable.get(ordinal)
        return self._attempt(ordinal) if usable is None else usable

    def _attempt(self, ordinal: int) -> bool:
        if (arch := device_facts(ordinal).arch) not in self.kernel.archs:
            record_declared(self, arch)  # on another arch, the same program would load it
            return self._usable.setdefault(ordinal, False)
        try:
            self._launcher(ordinal)
        except (ImportError, RuntimeError) as error:
            if is_device_fault(error):
                raise
            with self._usable.lock():
                if ordinal not in self._usable:
                    count("fallbacks", self.kernel.op)
                if not isinstance(error, OutOfDeviceMemory):  # which may pass
                    self._usable[ordinal] = False
            message = f"{self.kernel.op} falls back to a slower kernel: {error}"
            warn_once((self.kernel, type(error)), message)
            return False
        self._usable[ordinal] = True
        return True

    def values(self) -> dict[str, Any]:
        named_types = {name: dtype for name, dtype in self.types.items() if name != "T"}
        return {"dtype": self.dtype, **self.constants, **named_types}

    def key(self, arch: int, environment: Mapping[str, str] = os.environ) -> Key:
        kernel = self.kernel
        if arch not in kernel.archs:
            raise ValueError(f"{kernel.op} runs on {kernel.arch_text()}, not on {arch_name(arch)}")
        options = kernel.options
        if callable(options) or self.config:
            given = options({**self.values(), "arch": arch}) if callable(options) else options
            changed = {k: v for k, v in self.config.items() if k not in self.constants}
            kept = {k: v for k, v in {**given, **changed}.items() if changed.get(k, ()) is not None}
            try:
                options = kernel.language.options(kept)
            except ValueError as error:
                raise ValueError(f"kernel {kernel.op}: {error}") from None
        (files, _), owner = kernel.snapshot()
        kernel.language.refuse_changes(files, kernel.function)
        if values := kernel.variables(environment):
            options = {**options, "environment": values}
        code = kernel.op, arch, kernel.compiler, kernel.function, options, files
        chosen = dict(self.constants), self.types, self.dtype, self.tile, self.args
        return Key(*code, *chosen, owner, None if kernel.is_built_in else kernel.module)

    def is_available(self, arch: int) -> bool:
        """Whether it runs on `arch`, and may be compiled or is cached. This compiles nothing."""
        if arch not in self.kernel.archs:
            return False
        may_compile = installed_version(self.kernel.compiler) and not current_settings().strict
        return bool(may_compile or look_up(self.key(arch)))

    def _used(self, arch: int) -> Key:
        """Record this variant and give its key. Recording first covers a miss or a fallback."""
        key = self.key(arch)
        record_declared(self, arch)
        return key

    def _launcher(self, ordinal: int) -> Launcher:
        if launcher := self._launchers.get(ordinal):
            return launcher
        key = self._used(device_facts(ordinal).arch)
        try:
            entry = get(key)  # under no lock of ours, since it bounds its own waits
        except CacheMiss:
            if self.kernel.is_built_in:
                # The op stops here, so the recording never learns of its other kernels.
                record_declared(self._use(), key.arch)
            raise
        return self._launchers.once(ordinal, lambda: Launcher(str(key), entry, self.args, ordinal))

    def row(self, arch: int, manifest: Path) -> dict[str, Any]:
        """Its row in a manifest's "declared" section."""
        with importing:
            from jitkern._declare.rows import variant_row

        return variant_row(self.kernel, self.tile, self.values(), arch, manifest)

    def _use(self) -> dict[str, Any]:
        """The use of a built-in op (see `Family`) that needs this variant, as a manifest row."""
        op = self.kernel.op
        if not self.kernel.dtypes:
            return {"op": op}
        values = {k: v for k, v in self.constants.items() if k in families[op].traits}
        return {"op": op, "dtype": self.dtype, **({"values": values} if values else {})}

    def bind(self, grid: object, args: Sequence[Any]) -> Bound:
        """Check a launch and load its kernel. The result launches it any number of times."""
        blocks = check_grid(self.kernel.op, grid)
        first, values = check_arguments(self.kernel.op, self.args, args)
        if 0 in blocks:
            return lambda bases: None
        return self._launcher(first.ordinal).bind(blocks, first, values)

    def _checked_launch(self, grid: object, args: Sequence[Any]) -> None:
        loaded = [one for i, one in self._launchers.copy().items() if i not in self._unrolled]
        self.bind(grid, args)([0])
        torch = sys.modules.get("torch")
        # Not at the first launch, which a worker's first result waits for.
        if loaded and torch and any(isinstance(x, torch.Tensor) for x in args):
            self._unroll(loaded, torch)

    def _unroll(self, launchers: Sequence[Launcher], torch: ModuleType) -> None:
        """Put a generated function in the place of `launch`, which saves a call's worth of time."""
        with importing:
            from jitkern._cuda.unrolled import for_torch, geometry

        with self._launchers.lock():
            model = next(iter(self._unrolled.values()), launchers[0])
            alike = (one for one in launchers if geometry(one) == geometry(model))
            self._unrolled.update((one.ordinal, one) for one in alike)
            if "launch" not in vars(self):
                op, slow = self.kernel.op, self._checked_launch
                vars(self)["launch"] = for_torch(op, self._unrolled, torch, slow)
                _with_unrolled_launch.append(self)


_with_unrolled_launch: list[Variant] = []


def _drop_unrolled_launches() -> None:
    while _with_unrolled_launch:
        variant = _with_unrolled_launch.pop()
        variant._unrolled.clear()
        del variant.launch


on_forget.append(_drop_unrolled_launches)
