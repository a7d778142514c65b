"""Shorter paths for a launch that Triton's runtime has made before.

Triton's own `run` takes the first call of each kind, and its tables go on saying which kernel and
which configuration serve it. Only the steps that lead to those tables are cut short, and only while
no hook is there to see them.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from jitkern._adopt._shared.patching import Patches
from jitkern._adopt.triton import tuning
from jitkern._adopt.triton.kernel import CachedKernel
from jitkern._adopt.triton.problem import Call
from jitkern._base.events import records_everything
from jitkern._base.generated import define, renamed

Run = Callable[..., Any]

_KNOWN_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
# Every global and attribute that those releases' two `run` methods name. A patched or forked
# runtime that does more has others.
_KNOWN_NAMES = frozenset(
    """JITFunction RuntimeError __name__ _bench _do_compile _pack_args active
    add_stages_inspection_hook all_kwargs append arg_names autotuning base_fn bench_time
    best_config cache cache_results callable check_disk_cache compilation compute_cache_key
    configs configs_timings debug device_caches dict driver dtype fn fpsan_homomorphic_casts
    function get get_current_device get_current_stream getattr hasattr instrumentation_mode
    isinstance items keys knobs launch_enter_hook launch_exit_hook launch_metadata len listener
    nargs object packed_metadata pre_hook pre_run_hooks print prune_configs result run runtime
    str tuple used_global_vals values zip""".split()  # noqa: SIM905
)

_FACTS = (
    "{a}.dtype if type({a}) is Tensor else None, {a}.data_ptr() % 16 if type({a}) is Tensor else "
    "(16 if {a} == 1 else {a} % 16 == 0) if type({a}) is int and -2**31 <= {a} < 2**31 else "
    "specialize({a}, False, True, True)"
)
_TEMPLATE = """
def launch(function, grid, /, {values}**options):
    call = kernel = None
    runtime, driver = knobs.runtime, drivers._active or drivers.active
    get_device = driver.get_current_device
    device = raw_device() if get_device is torch_device else get_device()
    kernels, keys, _, _, _ = function.device_caches[device]
    if not (
        runtime.debug
        or runtime.add_stages_inspection_hook
        or knobs.compilation.instrumentation_mode
    ):
        try:
            call = ({facts}function.debug)
            if options:
                call += tuple(options.items())
            kernel = kernels[keys[call]]
        except Exception:  # a new kind of call, or an error for Triton to word
            pass
    if function.used_global_vals and globals_changed(function):
        kernel = None
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    if (
        type(kernel) is not CachedKernel
        or function.pre_run_hooks
        or getattr(enter, "calls", enter)
        or getattr(leave, "calls", leave)
    ):
        result = tritons(function, {values}grid=grid, warmup=False, **options)
        if call and not kernel:
            remember_kernel(kernels, keys, call, result)
        return result
    if type(grid) is not tuple and callable(grid):
        grid = grid(dict(zip(function.arg_names, ({values}))))
    axes = len(grid)
    (kernel.run if kernel.on_use else kernel._run or kernel.run)(
        grid[0], grid[1] if axes > 1 else 1, grid[2] if axes > 2 else 1,
        driver.get_current_stream(device), kernel.function, kernel.packed_metadata,
        None, None, None, {values}
    )
    return kernel
"""
_DTYPE, _NONE = repeat("dtype"), repeat(None)


def install(patches: Patches) -> None:
    """Replace each `run` that is known to do nothing else."""
    for kind, replacements in (JITFunction, _for_functions), (Autotuner, _for_tuners):
        if _is_known(kind.run) and not (kind is Autotuner and knobs.runtime.interpret):
            for name, function in zip(("run", "__getitem__"), replacements(kind.run), strict=True):
                patches.set(kind, name, function)


def _is_known(run: Run) -> bool:
    names = getattr(getattr(run, "__code__", None), "co_names", [""])
    return triton.__version__.startswith(_KNOWN_RELEASES) and _KNOWN_NAMES.issuperset(names)


def _for_functions(tritons: Run) -> tuple[Run, Run]:
    """Replacements for `JITFunction.run` and `JITFunction.__getitem__`."""

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launch = self.__dict__.get("_jitkern_launch") or _generate(self, tritons)
        if warmup or self.pre_run_hooks or not launch:
            return tritons(self, *args, grid=grid, warmup=warmup, **kwargs)
        return launch(self, grid, *args, **kwargs)

    def with_grid(self: Any, grid: Any) -> Run:
        launch = (own := self.__dict__).get("_jitkern_launch")
        if launch and type(self).run is run and "run" not in own and not self.pre_run_hooks:
            return partial(launch, self, grid)
        return partial(self.run, grid=grid, warmup=False)

    return run, with_grid


def _generate(function: Any, tritons: Run) -> Run | None:
    """Give a kernel a function with its own parameters, which sorts a call and launches it.

    Calls that sort alike have one specialisation. Tensors and 32-bit integers are told apart here,
    and everything else by Triton.
    """
    parameters = function.signature.parameters.values()
    if any(one.kind is not one.POSITIONAL_OR_KEYWORD for one in parameters):
        return None
    names = [f"a{index}" for index in range(len(parameters))]
    facts = (
        name if parameter.is_constexpr else _FACTS.format(a=name)
        for name, parameter in zip(names, function.params, strict=True)
    )
    torch = sys.modules.get("torch")
    scope: dict[str, Any] = {
        "Tensor": torch and torch.Tensor,
        # torch's function, unless it is patched, only wraps the raw one.
        "torch_device": torch
        and torch.cuda.current_device.__module__ == "torch.cuda"
        and torch.cuda.current_device,
        "raw_device": torch and getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
        "specialize": partial(native_specialize_impl, BaseBackend),
        "CachedKernel": CachedKernel,
        "knobs": knobs,
        "drivers": triton.runtime.driver,
        "tritons": tritons,
        "globals_changed": _globals_changed,
        "remember_kernel": _remember_kernel,
    }
    values, sorting = ("".join(f"{piece}, " for piece in some) for some in (names, facts))
    launch = define("launch", _TEMPLATE.format(values=values, facts=sorting), scope)
    launch.__defaults__ = tuple(one.default for one in parameters if one.default is not one.empty)
    function._jitkern_launch = renamed(launch, function.__name__, 2, function.arg_names)
    return launch


def _globals_changed(function: Any) -> bool:
    for (name, _), (value, scope) in function.used_global_vals.items():
        if scope.get(name, scope) != value:
            return True
    return False


def _remember_kernel(kernels: Any, keys: Any, call: tuple[Any, ...], kernel: Any) -> None:
    if isinstance(kernel, CachedKernel):
        _remember(keys, call, [key for key, one in kernels.copy().items() if one is kernel])


def _remember(keys: dict[Any, Any], call: tuple[Any, ...], found: list[Any]) -> None:
    try:
        keys.update((call, key) for key in found)
    except TypeError:  # an option that has no hash
        return


def _for_tuners(tritons: Run) -> tuple[Run, Run]:
    """Replacements for `Autotuner.run` and `Autotuner.__getitem__`."""

    def known_config(tuner: Any, args: Any, kwargs: Any) -> Any:
        if len(tuner.configs) == 1:
            return tuner.configs[0]
        values = (*args, *kwargs.values()) if kwargs else args
        try:
            key_values, keys = tuner._jitkern_calls[len(args), *kwargs]
            return tuner.cache[keys[key_values(values), *map(getattr, values, _DTYPE, _NONE)]]
        except (AttributeError, KeyError, TypeError):
            return None

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (config := known_config(self, args, kwargs)) is None:
            return first_run(self, args, kwargs)
        if config.pre_hook:
            return tritons(self, *args, **kwargs)
        self.best_config = config
        return self.fn.run(*args, **kwargs, **_all_kwargs(self, config))

    def with_grid(self: Any, grid: Any) -> Run:
        if type(self).run is run and "run" not in self.__dict__:
            return partial(launch, self, grid)
        return partial(self.run, grid=grid, warmup=False)

    def launch(tuner: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = known_config(tuner, args, kwargs)
        if config is None or config.pre_hook or type(tuner.fn) is not JITFunction:
            return run(tuner, *args, grid=grid, warmup=False, **kwargs)
        tuner.best_config = config
        return tuner.fn[grid](*args, **kwargs, **_all_kwargs(tuner, config))

    def first_run(tuner: Any, args: Any, kwargs: Any) -> Any:
        names, values = [*tuner.arg_names[: len(args)], *kwargs], (*args, *kwargs.values())
        places = _key_places(tuner, names)
        dtypes = [
            str(value.dtype)
            for name, value in zip(names, values, strict=False)
            if name in tuner.arg_names and hasattr(value, "dtype")
        ]
        key = (*(values[place] for place in places), *dtypes)  # as Triton makes it
        prunes = tuner.early_config_prune or tuner.perf_model
        if prunes:
            tuning.before_pruned_call(tuner, key, Call(args, kwargs))
        result = tritons(tuner, *args, **kwargs)
        # A recording has to see how each call is pruned.
        if not (prunes and records_everything()):
            given = {name: x for name, x in kwargs.items() if name not in ("grid", "warmup")}
            for named in (kwargs, given):  # as `run` gets them, and as `launch` does
                _remember_key(tuner, args, named, key)
        return result

    return run, with_grid


def _key_places(tuner: Any, names: list[str]) -> list[int]:
    return [names.index(name) for name in tuner.keys if name in names and name in tuner.arg_names]


def _remember_key(tuner: Any, args: Any, kwargs: Any, key: tuple[Any, ...]) -> None:
    places = _key_places(tuner, [*tuner.arg_names[: len(args)], *kwargs])
    calls, values = vars(tuner).setdefault("_jitkern_calls", {}), (*args, *kwargs.values())
    new: Any = itemgetter(*places) if places else len, {}
    key_values, keys = calls.setdefault((len(args), *kwargs), new)
    _remember(keys, (key_values(values), *map(getattr, values, _DTYPE, _NONE)), [key])


def _all_kwargs(tuner: Any, config: Any) -> dict[str, Any]:
    """`config.all_kwargs()`, worked out again only if the configuration has been edited."""
    try:
        fields, merged = tuner._jitkern_kwargs[id(config)]
    except (AttributeError, KeyError):
        fields = None
    if fields != config.__dict__:
        fields, merged = {**vars(config), "kwargs": dict(config.kwargs)}, config.all_kwargs()
        vars(tuner).setdefault("_jitkern_kwargs", {})[id(config)] = fields, merged
    return merged  # type: ignore[no-any-return]
