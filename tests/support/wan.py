"""The ops of Wan's fusions against fp64, from which each may differ by one rounding."""

import torch
import torch.nn.functional as F

from jitkern.ops._wan.fusions import norm_rope, residual_norm


def assert_rounded_once(actual, exact):
    tolerance = 0.51 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=2e-5)


def check_residual_norm(device, dtype, width):
    x, branch = (torch.randn(2, 3, 2, width, device=device) + 3).to(dtype).unbind(2)
    gate, scale, shift = (torch.randn(*rows, width, device=device) for rows in ((2, 1), (2, 3), ()))
    exact = x.double() + branch.double() * gate
    total, normed = residual_norm(x, branch, gate, scale, shift, 1e-6)
    torch.testing.assert_close(total, exact.float())
    assert_rounded_once(normed, F.layer_norm(exact, [width], eps=1e-6) * scale + shift)
    nothing, normed = residual_norm(x, None, None, scale, shift, 0.5)
    assert_rounded_once(normed, F.layer_norm(x.double(), [width], eps=0.5) * scale + shift)
    neither, rounded = residual_norm(total, branch, None, None, None, 0.0)
    assert_rounded_once(rounded, exact + branch)
    assert nothing.numel() == neither.numel() == 0


def check_norm_rope(device, dtype, width, dim):
    x = torch.randn(2, 3, 3 * width, device=device).to(dtype).chunk(3, -1)[1]
    weight, angles = torch.randn(width).to(x), 9 * torch.randn(3, dim // 2, device=device)
    cos, sin = (table.repeat_interleave(2, -1) for table in (angles.cos(), angles.sin()))
    normed = F.rms_norm(x.double(), [width], weight.double(), 1e-6).view(2, 3, -1, dim // 2, 2)
    turned = torch.view_as_complex(normed) * torch.complex(angles.cos(), angles.sin())[:, None]
    assert_rounded_once(norm_rope(x, weight, cos, sin, 1e-6), torch.view_as_real(turned).flatten(2))
