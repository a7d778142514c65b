"""The probes by which hosts choose a back end. Our kernels pass for NATTEN's general one."""

from torch import Tensor

from jitkern.integrations._provided import refuse_attributes
from jitkern.ops._neighborhood.natten import check_tensors

HAS_LIBNATTEN = True  # which hosts read as "has fused kernels"

__getattr__ = refuse_attributes("natten.backends")


def can_run_cutlass_fna(
    query: Tensor, key: Tensor, value: Tensor, raise_error: bool = False
) -> bool:
    try:
        check_tensors(query, key, value)
    except ValueError as error:
        if raise_error:
            raise ValueError(f"jitkern's {error}") from None
        return False
    return True


def can_run_cutlass_hopper_fna(
    query: Tensor, key: Tensor, value: Tensor, raise_error: bool = False
) -> bool:
    if raise_error:
        raise ValueError("jitkern offers all of its kernels as the back end cutlass-fna")
    return False


can_run_cutlass_blackwell_fna = can_run_cutlass_hopper_fna


def choose_backend(query: Tensor, key: Tensor, value: Tensor, torch_compile: bool) -> str:
    can_run_cutlass_fna(query, key, value, raise_error=True)
    return "cutlass-fna"


def get_compatible_backends(
    query: Tensor, key: Tensor, value: Tensor, torch_compile: bool
) -> list[str]:
    return ["cutlass-fna"] if can_run_cutlass_fna(query, key, value) else []
