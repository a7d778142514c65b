import math
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode

from jitkern.ops import na1d, na2d, na3d, neighborhood_attention_3d
from tests.support.devices import both_kernels, fake, half
from tests.support.neighborhood import (
    BY_RANK,
    assert_accurate,
    axis_mask,
    inputs,
    random_axis,
    reference,
)
from tests.support.views import STRIDED


def make(device, grid, heads=1, dim=64, batch=1, dtype=torch.bfloat16):
    return inputs(batch, grid, heads, dim, half(device, dtype), device)


def check(q, k, v, *args, **options):
    out, lse = BY_RANK[q.dim() - 3](q, k, v, *args, **options, return_lse=True)
    expected, expected_lse = reference(q, k, v, *args, **options)
    assert (out.dtype, out.is_contiguous(), lse.is_contiguous()) == (q.dtype, True, True)
    assert_accurate(out, expected)
    torch.testing.assert_close(lse, expected_lse, atol=1e-3, rtol=1e-5)
    return out


@pytest.mark.parametrize(
    ("axis", "windows"),
    [
        ((6, 4), "0123 0123 0123 1234 2345 2345"),
        ((7, 3, 3), "012 012 012 345 345 345 456"),
        ((7, 4, 2), "0123 0123 1234 1234 3456 3456 3456"),
        ((7, 3, 1, 2), "024 135 024 135 246 135 246"),
        ((5, 3, 1, 1, True), "0 01 012 123 234"),
        ((5, 3, 2, 1, True), "0 01 12 123 234"),
    ],
)
def test_the_reference_on_windows_worked_out_by_hand(axis, windows):
    rows = ("".join(str(int(key)) for key in row.nonzero()) for row in axis_mask(*axis))
    assert " ".join(rows) == windows


@both_kernels
@pytest.mark.parametrize("rank", BY_RANK)
def test_every_option_against_an_explicit_mask(device, rank):
    rng = random.Random(rank)
    cases, most_tokens = (8, 500) if device == "cpu" else (250, 5000)
    while cases:
        most = round(1.5 * most_tokens ** (1 / rank))
        grid, *options = zip(*(random_axis(rng, most) for _ in range(rank)), strict=True)
        batch, key_heads, group = (rng.choice([1, 1, 2, 3]) for _ in range(3))
        lines = math.prod(options[2])  # each of which has tiles of its own
        work = max(math.prod(grid), 30 * lines) * batch * key_heads * group
        if work > most_tokens * (2 if device == "cpu" else 4) or math.prod(grid) > most_tokens:
            continue
        dim, dtype = rng.choice([32, 64, 128]), rng.choice([torch.bfloat16, torch.float16])
        q = make(device, grid, key_heads * group, dim, batch, dtype)[0]
        _, k, v = make(device, grid, key_heads, dim, batch, dtype)
        more = [None, None]
        if rng.random() < 0.4:
            _, *more = make(device, [rng.choice([1, 7, 128, 150])], key_heads, dim, batch, dtype)
        check(q, k, v * 0.5, *options, 0.5, *more)
        cases -= 1


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (32, 32), (20, 136)])
def test_fp32_keeps_its_precision(device, dim, value_dim):
    q, k, v, *more = (
        torch.randn(1, *grid, 1, size, device=device)
        for grid, size in zip(
            [(5, 9)] * 3 + [(3,)] * 2, (dim, dim, value_dim, dim, value_dim), strict=True
        )
    )
    options = (3, 4), (1, 2), (1, 2), (True, False), None, *more
    found = na2d(q, k, v, *options, return_lse=True)
    torch.testing.assert_close(found, reference(q, k, v, *options), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dim", "value_dim"), [(16, 16), (96, 96), (64, 8), (32, 72), (128, 192)])
def test_any_head_size_and_values_with_their_own(device, dim, value_dim):
    q, k, _ = make(device, (5, 6), dim=dim)
    check(q * 8, k, make(device, (5, 6), dim=value_dim)[2] * 0.5, 3)


@both_kernels
def test_windows_that_need_no_mask_and_a_ring_that_wraps(device):
    check(*make(device, (32, 24), dim=128), (16, 24), (16, 8), scale=1)
    check(*make(device, (448,)), 336, 64, scale=1)  # in the shorter KV tiles


@both_kernels
@pytest.mark.parametrize("scale", [30, 3e4, 1e9, 1e20])
def test_rows_that_meet_their_keys_late_and_with_huge_logits(device, scale):
    """Whole numbers, whose products are exact. Many rows have several best keys."""
    q, k, v = make(device, (18, 17))
    q, k, v = (q * 8).round(), (k * 0.4).round(), v * 0.5
    q[..., 0], k[..., 0] = q[..., 1].sign() * 20, 20
    check(q, k, v, 5, scale=scale)


@both_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_that_rise_from_box_to_box(device, dtype):
    q, k, v = make(device, (600,), dim=32, dtype=dtype)
    q[..., 0], k[0, :, 0, 0] = 8, torch.arange(600) // 8
    check(q, k, v * 0.5, 500, scale=0.25)


@pytest.mark.parametrize("scale", [None, 0.0, -0.5])
def test_scales(device, scale):
    check(*make(device, (9, 10), dim=32), 4, scale=scale)


@both_kernels
def test_one_batch_or_line_never_spoils_another(device):
    q, k, v = make(device, (9, 11), heads=2, batch=2, dim=32)
    clean = na2d(q, k, v, 3, dilation=2)
    for x in (q, k, v):
        x[0], x[1, :, :, 0], x[1, 1::2], x[1, :, 1::2] = [torch.nan] * 4
    spoilt = na2d(q, k, v, 3, dilation=2)
    assert torch.equal(spoilt[1, ::2, ::2, 1], clean[1, ::2, ::2, 1])


@both_kernels
@pytest.mark.parametrize("view", STRIDED)
def test_strided_inputs_give_the_same_bits(device, view):
    tensors = *make(device, (7, 5), 2, batch=2), *make(device, (3,), 2, batch=2)[1:]
    views = [STRIDED[view](x) for x in tensors]
    copies = [x.clone(memory_format=torch.contiguous_format) for x in views]
    out, expected = (
        na2d(q, k, v, 3, dilation=(2, 1), additional_keys=more_k, additional_values=more_v)
        for q, k, v, more_k, more_v in (views, copies)
    )
    assert torch.equal(out, expected)


@pytest.mark.parametrize("grid", [(1, 1, 150), (1, 150, 1), (150, 1, 1), (12, 1, 13), (1, 12, 13)])
def test_axes_of_length_one_cost_nothing(device, grid):
    tensors, window = make(device, grid), [min(length, 5) for length in grid]
    squeezed = [x.squeeze((1, 2, 3)) for x in tensors]
    out = neighborhood_attention_3d(*tensors, window)
    assert torch.equal(out.squeeze((1, 2, 3)), check(*squeezed, 5))


@both_kernels
def test_even_windows_on_the_column_kernel(device):
    tensors = make(device, (8, 8, 12))
    assert_accurate(na3d(*tensors, (4, 4, 6)), reference(*tensors, (4, 4, 6))[0])


def test_options_as_people_write_them(device):
    q, k, v = make(device, (5, 6))
    expected = na2d(q, k, v, (3, 3), (1, 1), (1, 1), (False, False))
    tuning = {"backend": "hopper-fna", "q_tile_shape": (8, 8), "run_persistent_kernel": True}
    for out in (
        na2d(q, k, v, 3, None, None, None, **tuning),
        na2d(query=q, key=k, value=v, kernel_size=[3, 3], is_causal=0),
        na2d(q, k, v, torch.Size([3, 3]), stride=torch.tensor(1), dilation=torch.tensor([1, 1])),
        na2d(q, k, v, 3, additional_keys=k[:, 0, :0], additional_values=v[:, 0, :0]),
    ):
        assert torch.equal(out, expected)
    with pytest.raises(TypeError, match=r"na2d.* unexpected keyword argument 'causal'"):
        na2d(q, k, v, 3, causal=True)


def test_an_empty_batch(device):
    out, lse = na1d(*make(device, (5,), batch=0), 3, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 5, 1, 64), (0, 5, 1))


def test_torch_compile(device):
    def both(q, k, v):
        more = {"additional_keys": k[:, 1], "additional_values": v[:, 2], "backend": None}
        out, lse = na2d(q, k, v, (2, q.shape[2]), 2, is_causal=(True, False), return_lse=True)
        return out, lse, na2d(q, k, v, 2, dilation=2, **more), na2d(q, k, v[..., :24], 2)

    torch.compiler.reset()
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    for grid in ((4, 5), (6, 4), (5, 7)):
        tensors = make(device, grid)
        assert all(map(torch.equal, compiled(*tensors), both(*tensors)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 0}, "kernel_size must be between 1 and"),
        ({"kernel_size": 3.0}, "kernel_size must be an integer"),
        ({"kernel_size": (3, 3, 3)}, "kernel_size must be one value or 2"),
        ({"kernel_size": (3, 13)}, "axis W, .* at most the length, 12, not 13 x 1"),
        ({"dilation": 4}, "axis H, .* at most the length, 9, not 3 x 4"),
        ({"dilation": -1}, "dilation must be between 1 and"),
        ({"stride": (1, 4)}, "axis W, stride must be 1 to kernel_size, 3, not 4"),
        ({"is_causal": "no"}, "True or False"),
        ({"scale": math.inf}, "scale must lie within"),
        ({"query": (2, 108, 4, 64)}, r"\[batch, H, W, heads, dim\]"),
        ({"query": (2, 9, 12, 3, 64)}, "2 heads must divide query's 3"),
        ({"query": (2, 9, 11, 4, 64)}, "only in its heads"),
        ({"query": (2, 9, 12, 4, 96)}, "only in its heads"),
        ({"query": (2, 9, 12, 4, 136)}, "1 to 128 for query, .* not 136 and 64"),
        ({"value": (2, 9, 12, 2, 0)}, "at least 1 for value, not 64 and 0"),
        ({"query": (2, 9, 12, 2**24, 64)}, "at most 2147483647 queries"),
        ({"value": (2, 9, 12, 1, 32)}, "only in its head size"),
        (
            {"additional_keys": (2, 5, 2, 64), "additional_values": (2, 5, 2, 32)},
            "value's head size, 64, not 32",
        ),
        ({"additional_keys": (2, 5, 2, 64)}, "both additional_keys and additional_values"),
        (
            dict.fromkeys(("additional_keys", "additional_values"), (2, 5, 4, 64)),
            r"\[2, 5, 2, 64\]",
        ),
    ],
)
def test_settings_outside_the_limits_give_the_limit(options, message):
    shapes = {"query": (2, 9, 12, 4, 64), "key": (2, 9, 12, 2, 64), "value": (2, 9, 12, 2, 64)}
    given = {**shapes, "kernel_size": 3, **options}
    with FakeTensorMode(), pytest.raises(ValueError, match=message):
        na2d(**{k: fake(*x) if k in shapes or "additional" in k else x for k, x in given.items()})
