import pytest
import torch

from tests.support import wan
from tests.support.devices import half


@pytest.mark.parametrize(("width", "dim"), [(192, 64), (1536, 128), (2048, 128), (5120, 128)])
def test_each_result_is_rounded_once(device, width, dim):
    with torch.no_grad():
        wan.check_residual_norm(device, half(device), width)
        wan.check_norm_rope(device, half(device), width, dim)
