"""Generates the function that stands in for an autotuned one, with that one's parameters.

Passing `*args` and `**named` on twice would cost over a microsecond a call. The generated source
holds no text of the user's but the names of those parameters.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from jitkern._base.generated import define

_TEMPLATE = """
def autotuned{signature}:
    jitkern_key = jitkern_key_of({others})
    try:
        {variant} = jitkern_chosen[{variant}, jitkern_key]
    except (KeyError, TypeError):
        pass
    else:
        return jitkern_run({variant}, {others})
    return jitkern_run(jitkern_choose({variant}, jitkern_key, {others}), {others})
"""
_PASSED: dict[object, str] = {
    Parameter.VAR_POSITIONAL: "*{0}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
    Parameter.VAR_KEYWORD: "**{0}",
}


def wrapper(
    run: Callable[..., Any],
    key_of: Callable[..., object],
    chosen: Mapping[Any, Any],
    choose: Callable[..., object],
) -> Callable[..., Any]:
    """`run`, with `chosen[variant, key]` or else `choose(variant, key, *args)` as its variant."""
    parameters = list(inspect.signature(run).parameters.values())
    if not parameters or parameters[0].kind in _PASSED:
        raise TypeError(f"{run!r:.200} must take a variant as its first parameter")
    bare = [Parameter(one.name, one.kind) for one in parameters]
    others = ", ".join(_PASSED.get(one.kind, "{0}").format(one.name) for one in bare[1:])
    source = _TEMPLATE.format(
        signature=inspect.Signature(bare), variant=bare[0].name, others=others
    )
    given = {"run": run, "key_of": key_of, "chosen": chosen, "choose": choose}
    function = define("autotuned", source, {f"jitkern_{name}": x for name, x in given.items()})
    optional = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in optional if p.kind != p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
    return functools.update_wrapper(function, run)
