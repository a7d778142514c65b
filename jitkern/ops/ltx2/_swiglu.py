"""The decoder's gated MLP.

cuBLAS picks its order of summation by shape and layout, so only the very calls that eager makes are
exact for every input. Those run, with one kernel for the activation between them. The exception is
whole tiles of width 256 on Hopper: a single shape, on which one fused kernel can be checked.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkern._builtin.common import ceil_div
from jitkern._builtin.ltx2 import ACTIVATION_BLOCK, HOPPER_SWIGLU, SILU_MULTIPLY, SWIGLU_ROWS, WIDTH
from jitkern._cuda.devices import device_info
from jitkern.ops._shared.implementations import (
    Declined,
    explanation_for,
    first_applicable,
    note_choice,
    require,
    why_not_loaded,
    would_try_load,
)
from jitkern.ops._shared.tile_scheduler import work_counter
from jitkern.ops.ltx2 import _guards
from jitkern.ops.ltx2._guards import fusion, require_usable
from jitkern.ops.ltx2._self_check import Comparisons, Samples, require_exact

TILE = 16384  # tokens that eager code takes at a time, from every batch entry
WIDEST = 2048

_SAMPLE_TAIL = 77


class _Weights(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor


@fusion
def try_swiglu_tiled_exact(
    hidden_states: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """`down(silu(gate(x)) * up(x))`, 16,384 tokens at a time, or None to run eager.

    `hidden_states` is `[B, ..., C]` with C from 256 to 2048, and there are 4C hidden units.
    """
    x, weights = hidden_states, _Weights(gate_weight, up_weight, down_weight)
    require_usable(SILU_MULTIPLY, x, *weights)
    require(
        x.dim() >= 2 and WIDTH <= x.shape[-1] <= WIDEST,
        "hidden_states is not [B, ..., C] with C from 256 to 2048",
    )
    width = x.shape[-1]
    require(
        gate_weight.shape == up_weight.shape == (4 * width, width) == down_weight.shape[::-1],
        "the weights are not [4C, C], [4C, C] and [C, 4C]",
    )
    require_exact(x.device, _compare, False, 1, width, (False,) * 3)
    if x.numel() <= len(x) * TILE * width:
        note_choice("portable", {"hopper": "it takes only inputs of more than one tile"})
        return F.linear(_hidden(x, weights), weights.down)
    ranked = {"hopper": _hopper, "portable": _tiled}
    return first_applicable(ranked, x.reshape(len(x), -1, width), weights).view(x.shape)


def _hopper(x: Tensor, weights: _Weights) -> Tensor:
    require(x.shape[-1] == WIDTH, "it takes only a width of 256")
    is_dense = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, *weights))
    require(is_dense, "an input is not contiguous, or does not start on 16 bytes")
    variant, explanation = HOPPER_SWIGLU.variant(), explanation_for(x)
    if not (would_try_load(variant, explanation) if explanation else variant.try_load(x.device)):
        raise Declined(why_not_loaded(variant, _guards.nvidia_arch(x.device)))
    # A batch goes to `bmm` or `mm`, depending on whether the weight requires a gradient.
    trainable = tuple(weight.requires_grad for weight in weights)
    require_exact(x.device, _compare, True, len(x), WIDTH, trainable)
    return _tiled(x, weights, on_hopper=True)


def _hidden(x: Tensor, weights: _Weights) -> Tensor:
    gate, up = F.linear(x, weights.gate), F.linear(x, weights.up)
    count, variant = gate.numel(), SILU_MULTIPLY.variant()
    if explanation := explanation_for(x):
        explanation.kernels.append(variant)
    else:
        variant.launch(ceil_div(count, ACTIVATION_BLOCK), gate, up, count)
    return gate


def _launch_hopper(x: Tensor, weights: _Weights, out: Tensor) -> None:
    if explanation := explanation_for(x):
        explanation.kernels.append(HOPPER_SWIGLU.variant())
        return
    tiles_per_batch = x.shape[1] // SWIGLU_ROWS
    tiles = len(x) * tiles_per_batch
    HOPPER_SWIGLU.variant().launch(
        min(tiles, device_info(x.device).multiprocessors),
        *(t.view(1, 1, -1, *t.shape[-2:]) for t in (x, *weights)),
        *(out, out[0].numel(), tiles, tiles_per_batch, work_counter(x.device)),
    )


def _tiled(x: Tensor, weights: _Weights, on_hopper: bool = False) -> Tensor:
    batch, tokens, _ = x.shape
    out = x.new_empty(x.shape)
    done = tokens - tokens % TILE if on_hopper else 0
    if done:
        _launch_hopper(x[:, :done], weights, out)
    for start in range(done, tokens, TILE):
        tile, target = x[:, start : start + TILE], out[:, start : start + TILE]
        if batch == 1:
            torch.mm(_hidden(tile, weights)[0], weights.down.T, out=target[0])
        else:
            target.copy_(F.linear(_hidden(tile, weights), weights.down))
    return out


def _eager(x: Tensor, weights: _Weights) -> Tensor:
    gate, up, down = weights
    tiles = x.split(TILE, dim=1)
    return torch.cat(
        [F.linear(F.silu(F.linear(t, gate)) * F.linear(t, up), down) for t in tiles], 1
    )


def _expose_silu(x: Tensor, weights: _Weights) -> None:
    """Overwrite these so that the MLP gives the SiLU of every bf16 value.

    A row holds one sign and exponent, so that infinities and NaNs spoil no finite value.
    """
    for tensor in (x, *weights):
        tensor.zero_()
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=x.device).short()
    x[0, :512, :128] = bits.view(torch.bfloat16).view(512, 128)
    x[0, :512, 128] = weights.up[:128, 128] = 1
    weights.gate.diagonal()[:128] = weights.down.diagonal()[:128] = 1


def _compare(
    samples: Samples, on_hopper: bool, batch: int, width: int, trainable: tuple[bool, ...]
) -> Comparisons:
    name = f"the Hopper SwiGLU at batch size {batch}" if on_hopper else f"SwiGLU of width {width}"
    x = samples.activations(batch, TILE + _SAMPLE_TAIL, width)
    shapes = (4 * width, width), (4 * width, width), (width, 4 * width)
    weights = _Weights(*(samples.normal(*shape).div_(16) for shape in shapes))
    for weight, flag in zip(weights, trainable, strict=True):
        weight.requires_grad_(flag)
    yield name, _tiled(x, weights, on_hopper), _eager(x, weights)
    _expose_silu(x, weights)
    yield f"the SiLU in {name}", _tiled(x, weights, on_hopper), _eager(x, weights)
