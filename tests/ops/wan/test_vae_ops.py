from collections import Counter

import pytest
import torch

from jitkern._builtin.wan_vae import HOPPER_CONV
from jitkern.ops._shared import tally
from jitkern.ops._wan.conv import conv
from jitkern.ops._wan.conv_input import Steps, conv_input
from tests.support import wan
from tests.support.devices import half, hopper


@pytest.mark.parametrize(("channels", "is_half"), [(96, True), (8, False), (1024, True)])
def test_a_convolutions_input_is_rounded_once(device, channels, is_half):
    wan.check_conv_input(device, half(device) if is_half else torch.float32, channels)


@hopper
@pytest.mark.parametrize(
    ("dtype", "shape", "outputs", "depth"),
    [
        (torch.bfloat16, (2, 3, 3, 5, 40), 96, 2),
        (torch.float16, (1, 1, 27, 19, 8), 8, 1),
        (torch.float32, (1, 1, 17, 3, 24), 256, 1),
    ],
)
def test_the_hopper_convolution_is_exact(device, dtype, shape, outputs, depth):
    with tally.counting(Counter()) as counts:
        wan.check_conv(device, dtype, shape, outputs, (depth, 3, 3))
    assert [choice.implementation for choice in counts] == ["hopper"]


@hopper
def test_tf32_rounds_both_operands_to_nearest(device):
    x, weight = (
        torch.randn(1, 1, 1, 16, 8, device=device),
        torch.zeros(128, 1, 3, 3, 8, device=device),
    )
    weight[:, 0, 1, 1, 0] = torch.randn(128)
    # fp16 has as many bits, but fewer exponents.
    rounded = [(64 * one).half().float() / 64 for one in (x[..., :1], weight[:, 0, 1, 1, 0])]
    assert torch.equal(conv(x, weight, (1, 1, 1), 1, True), rounded[0] * rounded[1])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = conv(x, weight, (1, 1, 1), 1, False)
    torch.testing.assert_close(exact, x[..., :1] * weight[:, 0, 1, 1, 0])


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize("device", ["best"], indirect=True)
@pytest.mark.parametrize("variant", HOPPER_CONV.variants(), ids=str)
def test_each_variant_on_more_work_tiles_than_multiprocessors(device, monkeypatch, variant):
    monkeypatch.setattr("jitkern.ops._wan.conv._fastest", lambda *_: variant)
    shape = 2, 5, 70 + variant.constants["CONSUMERS"], 100, 72  # which no other variant has planned
    wan.check_conv(device, getattr(torch, variant.dtype), shape, 2 * variant.constants["COLUMNS"])


@pytest.mark.parametrize(
    ("taps", "stride", "padding"),
    [((3, 3, 3), (1, 1, 1), 1), ((1, 3, 3), (1, 2, 2), 0), ((3, 1, 1), (2, 1, 1), 0)],
)
def test_pytorch_takes_the_other_convolutions(device, taps, stride, padding):
    wan.check_conv(device, torch.float32, (2, 5, 7, 9, 8), 40, taps, stride, padding)


def test_tensors_that_do_not_fit_are_refused(device):
    x = torch.zeros(1, 3, 4, 4, 8, device=device)
    with pytest.raises(ValueError, match=r"residual must be \[1, 3, 4, 4, 8\]"):
        conv_input(*Steps(x, residual=x[:, :1]))
    with pytest.raises(ValueError, match="multiples of 8"):
        conv_input(*Steps(x[..., :3]))
    with pytest.raises(ValueError, match="the weight must be float32"):
        conv(x, x.half(), (1, 1, 1), 1, True)
    with pytest.raises(ValueError, match="does not fit"):
        conv(x[:, :2], x, (1, 1, 1), 1, True)
