"""The ops of Wan's fusions and VAE against fp64, from which each may differ by one rounding."""

import torch
import torch.nn.functional as F

from jitkern.ops._wan.conv import conv
from jitkern.ops._wan.conv_input import Steps, conv_input
from jitkern.ops._wan.fusions import norm_rope, residual_norm

NO_MORE = None, None, None


def assert_rounded_once(actual, exact):
    tolerance = 0.51 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=2e-5)


def check_residual_norm(device, dtype, width):
    x, branch = (torch.randn(2, 3, 2, width, device=device) + 3).to(dtype).unbind(2)
    gate, scale, shift = (torch.randn(*rows, width, device=device) for rows in ((2, 1), (2, 3), ()))
    exact = x.double() + branch.double() * gate
    total, normed = residual_norm(x, branch, gate, scale, shift, 1e-6, *NO_MORE)
    torch.testing.assert_close(total, exact.float())
    assert_rounded_once(normed, F.layer_norm(exact, [width], eps=1e-6) * scale + shift)
    nothing, normed = residual_norm(x, None, None, scale, shift, 0.5, *NO_MORE)
    assert_rounded_once(normed, F.layer_norm(x.double(), [width], eps=0.5) * scale + shift)
    neither, rounded = residual_norm(total, branch, None, None, None, 0.0, *NO_MORE)
    assert_rounded_once(rounded, exact + branch)
    assert nothing.numel() == neither.numel() == 0
    more = torch.randn(2, 3, 3, width, device=device).to(dtype).unbind(2)
    normed = residual_norm(x, branch, gate, scale, shift, 1e-6, *more)[1]
    exact = F.layer_norm(exact + branch.double() * more[0], [width], eps=1e-6)
    assert_rounded_once(normed, exact * (scale + more[1]) + shift + more[2])


def check_norm_rope(device, dtype, width, dim):
    x = torch.randn(2, 3, 3 * width, device=device).to(dtype).chunk(3, -1)[1]
    weight, angles = torch.randn(width).to(x), 9 * torch.randn(3, dim // 2, device=device)
    cos, sin = (table.repeat_interleave(2, -1) for table in (angles.cos(), angles.sin()))
    normed = F.rms_norm(x.double(), [width], weight.double(), 1e-6).view(2, 3, -1, dim // 2, 2)
    turned = torch.view_as_complex(normed) * torch.complex(angles.cos(), angles.sin())[:, None]
    assert_rounded_once(norm_rope(x, weight, cos, sin, 1e-6), torch.view_as_real(turned).flatten(2))


def check_conv(device, dtype, shape, outputs, taps=(3, 3, 3), stride=(1, 1, 1), padding=1):
    """Small whole numbers, whose sums every dtype holds, so that any wrong term shows."""
    x = torch.randint(-1, 2, shape, device=device).to(dtype)
    weight = torch.randint(-1, 2, (outputs, shape[-1], *taps), device=device).to(dtype)
    exact = F.conv3d(x.movedim(-1, 1).float(), weight.float(), None, stride, (0, padding, padding))
    out = conv(x, weight.movedim(1, -1), stride, padding, True)
    assert out.is_contiguous() and torch.equal(out, exact.movedim(1, -1).to(dtype))


def check_conv_input(device, dtype, channels):
    def normal(*shape):
        return torch.randn(shape, device=device).to(dtype)

    x, residual = normal(2, 2, 1, 2, 3, channels)
    (bias, gamma), earlier = normal(2, channels), normal(2, 2, 2, 3, channels)
    exact = x.double() + bias + residual
    steps = Steps(x, bias, residual, True, gamma, has_silu=True, history=2, earlier=earlier)
    total, out, latest = conv_input(*steps)
    normed = F.silu(F.normalize(exact, dim=-1) * channels**0.5 * gamma)
    assert_rounded_once(total, exact)
    assert_rounded_once(out, torch.cat([earlier, normed], 1))
    assert torch.equal(latest, out[:, 1:])

    x, bias = normal(1, 1, 1, 2, 2 * channels), normal(2 * channels)
    out = conv_input(*Steps(x, bias, split=2, zoom=1, border=1, history=1))[1]
    frames = torch.cat((x.double() + bias).chunk(2, -1), 1)
    zoomed = frames.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert_rounded_once(out, F.pad(zoomed, (0, 0, 0, 1, 0, 1, 1, 0)))
