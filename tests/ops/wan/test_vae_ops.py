import pytest
import torch

from jitkern.ops._wan.conv import conv
from jitkern.ops._wan.conv_input import Steps, conv_input
from tests.support import wan
from tests.support.devices import half, hopper


@pytest.mark.parametrize(("channels", "is_half"), [(96, True), (8, False), (1024, True)])
def test_a_convolutions_input_is_rounded_once(device, channels, is_half):
    wan.check_conv_input(device, half(device) if is_half else torch.float32, channels)


@hopper
@pytest.mark.parametrize(
    ("shape", "outputs", "depth"),
    [((2, 4, 3, 5, 40), 96, 3), ((1, 1, 27, 19, 8), 8, 1), ((1, 2, 17, 3, 32), 256, 1)],
)
def test_the_hopper_convolution_is_exact(device, shape, outputs, depth):
    wan.check_conv(device, torch.bfloat16, shape, outputs, (depth, 3, 3))


@pytest.mark.parametrize(
    ("taps", "stride", "padding"),
    [((3, 3, 3), (1, 1, 1), 1), ((1, 3, 3), (1, 2, 2), 0), ((3, 1, 1), (2, 1, 1), 0)],
)
def test_pytorch_takes_the_other_convolutions(device, taps, stride, padding):
    wan.check_conv(device, torch.float32, (2, 5, 7, 9, 8), 16, taps, stride, padding)


def test_tensors_that_do_not_fit_are_refused(device):
    x = torch.zeros(1, 3, 4, 4, 8, device=device)
    with pytest.raises(ValueError, match=r"residual must be \[1, 3, 4, 4, 8\]"):
        conv_input(*Steps(x, residual=x[:, :1]))
    with pytest.raises(ValueError, match="multiples of 8"):
        conv_input(*Steps(x[..., :3]))
    with pytest.raises(ValueError, match="the weight must be float32"):
        conv(x, x.half(), (1, 1, 1), 1)
    with pytest.raises(ValueError, match="does not fit"):
        conv(x[:, :2], x, (1, 1, 1), 1)
