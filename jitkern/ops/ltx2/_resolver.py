"""The production policy: which of the decoder's operators to use on a device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from jitkern._base.settings import log
from jitkern._builtin import ltx2, neighborhood
from jitkern._cuda.device_cache import device_cache
from jitkern._cuda.torch_state import is_traced
from jitkern._declare.variant import record_declared
from jitkern.ops._neighborhood.attention import fna3d
from jitkern.ops.ltx2 import _guards
from jitkern.ops.ltx2._qk_rope import try_qk_rms_norm_scale_rope_3d_exact
from jitkern.ops.ltx2._residual import try_residual_add3_exact, try_residual_rms_norm_modulate_exact
from jitkern.ops.ltx2._swiglu import try_swiglu_tiled_exact

FNA_ARCHS = (90,)

_FUSION_KERNELS = (ltx2.QK_NORM_ROPE, ltx2.RESIDUAL_NORM, ltx2.RESIDUAL_ADD3, ltx2.SILU_MULTIPLY)


@dataclass(frozen=True)
class LTX2VAEOperatorSet:
    """The four fusions, and `fna3d` where it is the choice for production."""

    qk_norm_rope: Callable[..., tuple[Tensor, Tensor] | None]
    residual_norm: Callable[..., Tensor | None]
    residual_add: Callable[..., Tensor | None]
    swiglu: Callable[..., Tensor | None]
    fna: Callable[..., Tensor] | None


def resolve_ltx2_vae_operators(device: torch.device | str | int) -> LTX2VAEOperatorSet | None:
    """The operators to use on `device`, or None for eager code. Nothing is compiled."""
    # A bare "cuda" can be canonicalised only where there is a current device.
    return _resolve(device) if torch.cuda.is_available() else None


def is_ltx2_fusion_eligible(tensor: Tensor) -> bool:
    """Whether the fusions are for this tensor's device, outside tracing and grad mode."""
    return _operators_for(tensor) is not None


def is_ltx2_fna_eligible(tensor: Tensor) -> bool:
    """Whether `fna3d` is for this tensor's device, outside tracing and grad mode."""
    operators = _operators_for(tensor)
    return operators is not None and operators.fna is not None


def _operators_for(tensor: Tensor) -> LTX2VAEOperatorSet | None:
    if is_traced() or torch.is_grad_enabled() or not tensor.is_cuda:
        return None
    return resolve_ltx2_vae_operators(tensor.device)


@device_cache(maxsize=1)
def _resolve(device: torch.device) -> LTX2VAEOperatorSet | None:
    arch = _guards.nvidia_arch(device)
    if arch is not None:
        for use in ltx2.RESOLVER_USES:
            record_declared(use, arch)
    if arch not in _guards.FUSION_ARCHS:
        return None
    if not all(kernel.variant().is_available(arch) for kernel in _FUSION_KERNELS):
        _warn_missing("the LTX-2 fusions", device)
        return None
    return LTX2VAEOperatorSet(
        qk_norm_rope=try_qk_rms_norm_scale_rope_3d_exact,
        residual_norm=try_residual_rms_norm_modulate_exact,
        residual_add=try_residual_add3_exact,
        swiglu=try_swiglu_tiled_exact,
        fna=fna3d if arch in FNA_ARCHS and _has_fna(device, arch) else None,
    )


def _has_fna(device: torch.device, arch: int) -> bool:
    """Whether any variant of `fna3d` is available. A cache may be warm for just one window."""
    for kernel in (neighborhood.HOPPER_TILED, neighborhood.PORTABLE_TILED):
        for variant in kernel.variants(arch):
            suits = variant.dtype == "bfloat16" and variant.constants["DIM"] == ltx2.HEAD_SIZE
            if suits and variant.is_available(arch):
                return True
    _warn_missing("fna3d", device)
    return False


def _warn_missing(what: str, device: torch.device) -> None:
    message = "not using %s on %s: the kernels are not cached and cannot be compiled"
    log.warning(message + "; run `jitkern warm`", what, device)
