import pytest
import torch

from jitkern.ops._wan.fusions import norm_rope
from tests.support import wan
from tests.support.devices import half


@pytest.mark.parametrize(("width", "dim"), [(192, 64), (1536, 128), (2048, 128), (5120, 128)])
def test_each_result_is_rounded_once(device, width, dim):
    with torch.no_grad():
        wan.check_residual_norm(device, half(device), width)
        wan.check_norm_rope(device, half(device), width, dim)


def test_a_gradient_is_never_cut_in_silence(device):
    x = torch.ones(1, 2, 64, dtype=half(device), device=device, requires_grad=True)
    table = torch.ones(2, 64, device=device)
    with pytest.raises(RuntimeError, match="no backward pass"):
        norm_rope(x, x[0, 0], table, table, 1e-6)
