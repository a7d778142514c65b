import math
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode

from jitkern import ops
from jitkern.ops._block_sparse.tiles import Layout
from jitkern.ops._routed import stages
from jitkern.ops._routed.attention import routed_video_attention
from jitkern.ops._routed.blocks import tile_order
from tests.support import attention as dense
from tests.support.block_sparse import assert_accurate
from tests.support.devices import every_kernel, fake
from tests.support.devices import hopper as on_hopper
from tests.support.routed import reference, smooth

both_precisions = pytest.mark.parametrize("precision", ["16bit", "8bit"])


def check(*problem, precision="16bit", **options):
    out, density = ops.routed_attention(
        *problem, **options, precision=precision, return_density=True
    )
    expected, expected_density = reference(*problem, **options)
    assert (out.dtype, out.is_contiguous()) == (problem[0].dtype, True)
    assert_accurate(out, expected, precision)
    torch.testing.assert_close(density, expected_density)
    return out, float(density)


@every_kernel
@both_precisions
def test_a_last_block_that_is_short_and_nothing_read_past_it(device, precision):
    q, k, v = smooth(device, 460)
    for x in (q, k, v):
        x[:, 410:] = torch.nan
    problem = q[:, :410], k[:, :410], v[:, :410]
    out, density = check(*problem, precision=precision)
    assert 0.3 < density < 0.7
    assert not torch.allclose(out.float(), reference(*problem, has_tail=False)[0], atol=0.1)


@on_hopper
@both_precisions
def test_random_problems(device, precision):
    rng, longest = random.Random(0), 500 if device == "cpu" else 6000
    for _ in range(2 if device == "cpu" else 40):
        tokens, key_heads = (
            rng.choice([1, 64, *rng.sample(range(2, longest), 5)]),
            rng.randint(1, 2),
        )
        sizes = key_heads * rng.randint(1, 2), rng.choice([64, 128]), rng.randint(1, 2), key_heads
        q, k, v = smooth(device, tokens, *sizes, rng.choice([torch.bfloat16, torch.float16]))
        q = q[:, : rng.choice([tokens, tokens, rng.randint(1, tokens)])]
        exact = [sorted(rng.choices(range(tokens + 1), k=2)) for _ in range(rng.randint(0, 1))]
        options = {
            "threshold": rng.choice([0, 0.8, 1.3, math.inf]),
            "scale": rng.choice([None, 0.05]),
        }
        check(q, k, v, exact=exact, **options, precision=precision)


@on_hopper
@both_precisions
def test_a_threshold_of_minus_infinity_is_dense_attention(device, precision):
    q, k, v = smooth(device, 330)
    q[:, :64] = 0  # whose scores have no spread
    out, density = check(q, k, v, threshold=-math.inf, precision=precision)
    expected = dense.reference(*(x.transpose(1, 2) for x in (q, k, v)))[0]
    assert_accurate(out, expected.transpose(1, 2), precision)
    assert density == 1


@on_hopper
@both_precisions
def test_an_offset_of_the_keys_changes_nothing(device, precision):
    q, k, v = smooth(device, 500)
    k, offset = (4 * k).round() / 4, 32 * torch.randn_like(k[:, :1]).sign()  # so the sum is exact
    _, density = check(q, k, v, precision=precision)
    out, moved = check(q, k + offset, v, precision=precision)
    assert moved == density
    assert_accurate(out, reference(q, k, v)[0], precision)


@on_hopper
@pytest.mark.parametrize(("of_q", "of_k"), [(1 / 20, 20), (20, 1 / 20), (20, 1)])
def test_large_channels_cost_8_bits_little(device, of_q, of_k):
    q, k, v = (x.transpose(1, 2) for x in dense.make(device, 128, 512, 128))
    q[..., ::32] *= of_q
    k[..., ::32] *= of_k
    out = ops.routed_attention(q, k, v, threshold=-math.inf, precision="8bit")
    expected = reference(q, k, v, threshold=-math.inf)[0]
    assert (out - expected).norm() < 0.045 * expected.norm()


@on_hopper
def test_exact_ranges_as_people_write_them(device):
    problem = smooth(device, 640)
    out, density = check(*problem, exact=[(0, 3), (575, 577), (300, 300)], threshold=math.inf)
    assert density == pytest.approx((100 - 7 * 7 + 19) / 100)
    again = ops.routed_attention(*problem, exact=(range(3), [575, 577]), threshold=1e300)
    assert torch.equal(again, out)


@on_hopper
@both_precisions
def test_a_few_heads_at_a_time_give_the_same_bits(device, monkeypatch, precision):
    problem = smooth(device, 200, heads=4, batch=2, key_heads=2)
    whole = ops.routed_attention(*problem, precision=precision, return_density=True)
    monkeypatch.setattr(stages, "MOST_PAIRS", 1)
    fresh = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in problem]  # for a new plan
    parts = ops.routed_attention(*fresh, precision=precision, return_density=True)
    assert all(map(torch.equal, parts, whole))


@on_hopper
@both_precisions
def test_a_video_goes_in_tile_order_with_its_other_tokens_exact(device, precision):
    layout = Layout((5, 8, 9), (4, 4, 4), before=(7, 3), after=(20,))
    order = tile_order(torch.arange(390, device=device), (10, *layout.grid, *layout.tile))
    places = torch.stack(torch.unravel_index(order[:64] - 10, layout.grid))
    assert order.sort()[0].tolist() == list(range(390)) and places.max() == 3
    problem = smooth(device, 390)
    out = routed_video_attention(*problem, layout, 1.0, precision)
    expected = ops.routed_attention(
        *(x[:, order] for x in problem), exact=[(360, 390)], precision=precision
    )
    assert torch.equal(out[:, order], expected)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_a_negative_scale_no_keys_and_torch_compile(device):
    q, k, v = smooth(device, 300)
    out, _ = check(q, k, v, scale=-0.1)
    assert not ops.routed_attention(q, k[:, :0], v[:, :0]).any()
    torch.compiler.reset()
    compiled = torch.compile(ops.routed_attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, k, v, scale=-0.1, exact=[(0, 0)], return_density=True)[0], out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": math.nan}, "not nan"),
        ({"exact": (0, 5)}, r"list of \(start, end\) ranges, but holds 0"),
        ({"exact": [(5, 2)]}, "the end of an exact range must be between 5"),
        ({"exact": [(0, 101)]}, "ends at 101, past the last of 100 tokens"),
        ({"exact": [(0, 1)] * 1025}, "at most 1024 ranges"),
        ({"precision": "fp8"}, '"16bit" or "8bit"'),
    ],
)
def test_bad_options(options, message):
    with FakeTensorMode(), pytest.raises(ValueError, match=message):
        ops.routed_attention(*[fake(1, 100, 2, 64)] * 3, **options)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_an_input_that_needs_a_gradient_is_an_error(device):
    q, k, v = smooth(device, 64)
    with pytest.raises(RuntimeError, match="routed_attention has no backward pass"):
        ops.routed_attention(q, k, v.requires_grad_())
