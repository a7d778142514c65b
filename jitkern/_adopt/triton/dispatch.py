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
from typing import Any, cast

import triton
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from jitkern._adopt.triton import tuning
from jitkern._adopt.triton.kernel import CachedKernel
from jitkern._adopt.triton.problem import Call
from jitkern._base.settings import current_settings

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
    "({a}.dtype, {a}.data_ptr() % 16) if type({a}) is Tensor else "
    "(16 if {a} == 1 else {a} % 16 == 0) if type({a}) is int and -2**31 <= {a} < 2**31 else "
    "specialize({a}, False, True, True)"
)
_TEMPLATE = """
def launch(function, grid, /, {0}**options):
    try:
        call = ({1}function.debug)
        if options:
            call += tuple(options.items())
    except Exception:  # Triton words the error
        call = None
    return dispatch(function, grid, call, ({0}), options)
"""
_DTYPE, _NONE = repeat("dtype"), repeat(None)


def install() -> Callable[[], None]:
    """Replace each `run` that is known to do nothing else. Returns the way to undo that."""
    originals = JITFunction.run, Autotuner.run
    if _is_known(JITFunction.run):
        JITFunction.run, JITFunction.__getitem__ = _for_functions(JITFunction.run)
    if _is_known(Autotuner.run) and not knobs.runtime.interpret:
        Autotuner.run = _tuner_run(Autotuner.run)

    def undo() -> None:
        JITFunction.run, Autotuner.run = originals
        if "__getitem__" in vars(JITFunction):
            del JITFunction.__getitem__

    return undo


def _is_known(run: Run) -> bool:
    names = getattr(getattr(run, "__code__", None), "co_names", [""])
    return triton.__version__.startswith(_KNOWN_RELEASES) and _KNOWN_NAMES.issuperset(names)


def _for_functions(tritons: Run) -> tuple[Run, Run]:
    """Replacements for `JITFunction.run` and `JITFunction.__getitem__`."""
    drivers = triton.runtime.driver

    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launch = self.__dict__.get("_jitkern_launch") or _generate(self, dispatch)
        if warmup or self.pre_run_hooks or not launch:
            return tritons(self, *args, grid=grid, warmup=warmup, **kwargs)
        return launch(self, grid, *args, **kwargs)

    def with_grid(self: Any, grid: Any) -> Run:
        launch = (own := self.__dict__).get("_jitkern_launch")
        if launch and type(self).run is run and "run" not in own and not self.pre_run_hooks:
            return partial(launch, self, grid)
        return partial(self.run, grid=grid, warmup=False)

    def dispatch(function: Any, grid: Any, call: Any, values: Any, options: Any) -> Any:
        runtime, driver = knobs.runtime, drivers.active
        device = driver.get_current_device()
        kernels, keys, _, _, _ = function.device_caches[device]
        try:
            kernel = kernels[keys[call]]
        except (KeyError, TypeError):
            kernel = None
        for (name, _), (value, scope) in function.used_global_vals.items():
            if scope.get(name, scope) != value:
                kernel = None
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        is_unusual = (
            runtime.debug
            or runtime.add_stages_inspection_hook
            or knobs.compilation.instrumentation_mode
        )
        if (
            kernel is None
            or is_unusual
            or function.pre_run_hooks
            or getattr(enter, "calls", enter)
            or getattr(leave, "calls", leave)
        ):
            result = tritons(function, *values, grid=grid, warmup=False, **options)
            if call and not (kernel or is_unusual) and isinstance(result, CachedKernel):
                _remember(keys, call, [key for key, one in kernels.copy().items() if one is result])
            return result
        if callable(grid):
            grid = grid(dict(zip(function.arg_names, values, strict=True)))
        x, y, z = grid[0], grid[1] if len(grid) > 1 else 1, grid[2] if len(grid) > 2 else 1
        stream, packed = driver.get_current_stream(device), kernel.packed_metadata
        kernel.run(x, y, z, stream, kernel.function, packed, None, None, None, *values)
        return kernel

    return run, with_grid


def _generate(function: Any, dispatch: Run) -> Run | None:
    """Give a kernel a function with its own parameters, which sorts a call and passes it on.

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
    scope: dict[str, Any] = {
        "Tensor": getattr(sys.modules.get("torch"), "Tensor", None),
        "specialize": partial(native_specialize_impl, BaseBackend),
        "dispatch": dispatch,
    }
    pieces = ("".join(f"{piece}, " for piece in some) for some in (names, facts))
    exec(compile(_TEMPLATE.format(*pieces), "<jitkern launch>", "exec"), scope)
    launch = scope["launch"]
    # With the kernel's names on its parameters, Python itself matches keywords to them.
    renamed = ("<function>", "<grid>", *function.arg_names, "<options>", "<call>")
    launch.__code__ = launch.__code__.replace(co_varnames=renamed)
    launch.__defaults__ = tuple(one.default for one in parameters if one.default is not one.empty)
    launch.__qualname__, function._jitkern_launch = function.__name__, launch
    return cast(Run, launch)


def _remember(keys: dict[Any, Any], call: tuple[Any, ...], found: list[Any]) -> None:
    try:
        keys.update((call, key) for key in found)
    except TypeError:  # an option that has no hash
        return


def _tuner_run(tritons: Run) -> Run:
    """A replacement for `Autotuner.run`."""

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) == 1:
            config = self.configs[0]
        else:
            values = *args, *kwargs.values()
            try:
                key_values, keys = self._jitkern_calls[len(args), *kwargs]
                call = key_values(values), *map(getattr, values, _DTYPE, _NONE)
                config = self.cache[keys[call]]
            except (AttributeError, KeyError, TypeError):
                config = None
            if config is None:
                return first_run(self, args, kwargs)
        if config.pre_hook:
            return tritons(self, *args, **kwargs)
        self.best_config = config
        return self.fn.run(*args, **kwargs, **config.all_kwargs())

    def first_run(tuner: Any, args: Any, kwargs: Any) -> Any:
        names, values = [*tuner.arg_names[: len(args)], *kwargs], (*args, *kwargs.values())
        places = [names.index(n) for n in tuner.keys if n in names and n in tuner.arg_names]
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
        if not (prunes and current_settings().record):
            calls = vars(tuner).setdefault("_jitkern_calls", {})
            new: Any = itemgetter(*places) if places else len, {}
            key_values, keys = calls.setdefault((len(args), *kwargs), new)
            _remember(keys, (key_values(values), *map(getattr, values, _DTYPE, _NONE)), [key])
        return result

    return run
