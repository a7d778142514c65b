"""The back end `jitkern` in comfy-kitchen's registry. A call that it declines goes to the next."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from comfy_kitchen.constraints import (
    FunctionConstraints,
    ParamConstraint,
    ValidationResult,
    na3d_common_call_rule,
    sol_attn_common_call_rule,
)
from comfy_kitchen.registry import registry
from torch import Tensor

from jitkern import ops
from jitkern._base.environment import BACKEND_NAMES, BACKENDS, chosen
from jitkern._builtin.common import DIMS
from jitkern._builtin.neighborhood import HEAD_SIZES
from jitkern._builtin.routed import BLOCK
from jitkern._model.arch import OLDEST
from jitkern.ops._shared.checks import HALF_DTYPES

# The options of `sol_attn` that routed attention lacks, with the values that turn them off.
_UNUSED = {"topk_ratio": 0, "tail": True, "token_aug": 0, "q_offset": 0}
_ABSENT = "key_bias", "block_len", "coarse_gate", "key_order_from"


def register() -> None:
    offers = {
        "neighborhood": ("na3d", na3d_common_call_rule, _taken_by(_refuse_na3d)),
        "routed": ("sol_attn", sol_attn_common_call_rule, _taken_by(_refuse_sol_attn)),
    }
    capabilities = {
        function: FunctionConstraints(
            params={"q": ParamConstraint(dtypes=frozenset(HALF_DTYPES))},
            default_devices=frozenset({"cuda"}),
            min_compute_capability=divmod(OLDEST, 10),
            call_rules=tuple(rules),
        )
        for name, (function, *rules) in offers.items()
        if name in chosen(BACKENDS, BACKEND_NAMES)
    }
    if capabilities:
        registry.register("jitkern", sys.modules[__name__], capabilities)
        registry.set_priority(["jitkern", *registry.selection_state()[0]])


def _taken_by(refuse: Callable[[Mapping[str, Any]], str]) -> Callable[[Mapping[str, Any]], Any]:
    accepted = ValidationResult.ok()
    return lambda call: ValidationResult.fail("q", why) if (why := refuse(call)) else accepted


def _refuse_na3d(call: Mapping[str, Any]) -> str:
    q = call["q"]
    return "" if q.ndim == 6 and q.shape[5] in HEAD_SIZES and q.numel() else "is not for jitkern"


def _refuse_sol_attn(call: Mapping[str, Any]) -> str:
    q = call["q"]
    if q.ndim != 4 or q.shape[3] not in DIMS or q.shape != call["k"].shape:
        return "needs heads of 64 or 128, and as many keys as queries"
    for name, off in _UNUSED.items():
        if call.get(name, off) != off:
            return f"comes with {name}"
    for name in _ABSENT:
        if call.get(name) is not None:
            return f"comes with {name}"
    return "" if call.get("sink_blocks") == call.get("sink_q") else "needs sink_q = sink_blocks"


def na3d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: Sequence[int],
    is_causal: Sequence[bool] | None = None,
    scale: float | None = None,
) -> Any:
    """A window that is longer than its axis covers the axis."""
    window = tuple(map(min, kernel_size, q.shape[1:4]))
    return ops.na3d(q, k, v, window, 1, 1, is_causal, scale)


def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: float = 1.0,
    scale: float | None = None,
    sink_blocks: Sequence[int] | None = None,
    **turned_off: object,
) -> Any:
    """In 8 bits, as comfy-kitchen's own kernel is."""
    (first, end), tokens = sink_blocks or (0, 0), q.shape[1]
    start, end = first * BLOCK, min(end * BLOCK, tokens)
    exact = [(start, end)] if start < end else ()
    return ops.routed_attention(q, k, v, threshold=tau, exact=exact, scale=scale, precision="8bit")
