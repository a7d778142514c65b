import pytest
import torch

from jitkern import ops
from tests.support.attention import at_any_length, check, make, random_problems, reference
from tests.support.block_sparse import assert_accurate
from tests.support.devices import AS_OLDER_ARCHS, HOPPER

our_kernels = pytest.mark.parametrize(
    "device", [*HOPPER, "mma_emulator", *AS_OLDER_ARCHS], indirect=True
)
both_precisions = pytest.mark.parametrize("precision", ["16bit", "8bit"])


@pytest.fixture(autouse=True)
def _any_length(monkeypatch):
    at_any_length(monkeypatch)


@our_kernels
@both_precisions
@pytest.mark.parametrize("dim", [64, 128])
def test_lengths_that_fill_no_tile(device, precision, dim):
    problem = make(device, 200, 650, dim)
    out = check(*problem, precision=precision)
    assert torch.equal(out, ops.attention(*problem, precision=precision))
    assert torch.equal(out, ops.attention(*problem)) == (precision == "16bit")


@our_kernels
@both_precisions
@pytest.mark.parametrize(("queries", "keys"), [(420, 420), (300, 70), (70, 300)])
def test_causal_attention_counts_from_the_first_key(device, precision, queries, keys):
    check(*make(device, queries, keys, 40), is_causal=True, precision=precision)


@our_kernels
@both_precisions
def test_random_shapes_strides_and_masks(device, precision):
    """Over a few rows, the error of 8 bits is too much a matter of chance to be bounded."""
    least_rows = 1 if precision == "16bit" else 200
    for problem, options in random_problems(device, 3 if device == "cpu" else 150, least_rows):
        check(*problem, **options, precision=precision)


@our_kernels
@both_precisions
@pytest.mark.parametrize("dim", [64, 128])
def test_what_masked_tokens_hold_changes_no_bit(device, precision, dim):
    q, k, v = make(device, 400, 400, dim)
    kept = torch.arange(400, device=device) < 150
    kept[390:] = True
    out = check(q, k, v, kept, precision=precision)
    for filling in (torch.nan, 6e4):
        padded_q, *padded = (x.where(kept[:, None], filling) for x in (q, k, v))
        assert torch.equal(ops.attention(q, *padded, kept, precision=precision), out)
        # A warp's rows raise their row max together, so a neighbour can move the rounding.
        apart = ops.attention(padded_q, *padded, kept, precision=precision)[..., :128, :]
        assert torch.equal(apart, out[..., :128, :])


@our_kernels
@both_precisions
def test_a_sample_with_no_key_gives_zeros(device, precision):
    kept = torch.ones(3, 1, 1, 140, dtype=torch.bool, device=device)
    kept[1] = False
    q, k, v = make(device, 20, 140, batch=3)
    out = check(q, k, v, kept, precision=precision)
    assert not out[1].any()
    least = torch.zeros(kept.shape, device=device).where(kept, torch.finfo(torch.float32).min)
    assert torch.equal(ops.attention(q, k, v, least, precision=precision), out)


@our_kernels
@both_precisions
def test_a_bias_of_minus_ten_thousand_is_a_mask(device, precision):
    q, k, v = make(device, 64, 300)
    bias = torch.zeros(300, dtype=q.dtype, device=device)
    bias[:140], k[..., :140, :], v[..., :140, :] = -1e4, 50 * k[..., :140, :], 6e4
    check(q, k, v, bias, precision=precision)


@our_kernels
@pytest.mark.parametrize("rise", [5, 30, 300])
def test_scores_that_rise_from_tile_to_tile(device, rise):
    q, k, v = make(device, 64, 640)
    q[..., 0], k[..., 0] = 8, rise * (torch.arange(640, device=device) // 128)
    check(q, k, v)


@our_kernels
@both_precisions
@pytest.mark.parametrize("scale", [30.0, 1e20])
def test_huge_logits(device, precision, scale):
    """Each query has one best key by far, which no rounding changes."""
    q, k, v = make(device, 64, 400)
    k *= 8 / k.norm(dim=-1, keepdim=True)
    q[0, 0] = k[0, 0, 230:294]
    out = ops.attention(q, k, v, scale=scale, precision=precision)
    assert_accurate(out, reference(q, k, v, scale=scale)[0], precision)


@our_kernels
@both_precisions
@pytest.mark.parametrize("spoiled", range(3))
def test_nan_in_a_real_row_is_not_hidden(device, precision, spoiled):
    problem = make(device, 140, 300)
    problem[spoiled][0, 0, 135, 5] = torch.nan
    assert ops.attention(*problem, precision=precision)[0, 0, 135, 5].isnan()


@our_kernels
@pytest.mark.parametrize(("of_q", "of_k"), [(1, 20), (1 / 20, 20), (20, 1 / 20), (20, 1)])
def test_large_channels_cost_8_bits_little(device, of_q, of_k):
    q, k, v = make(device, 64, 512 if device == "cpu" else 4096, 128)
    q[..., ::32] *= of_q
    k[..., ::32] *= of_k
    expected = reference(q, k, v)[0]
    assert (ops.attention(q, k, v, precision="8bit") - expected).norm() < 0.045 * expected.norm()


@our_kernels
@both_precisions
def test_biases_that_fall_past_the_range_of_fp32_and_come_back(device, precision):
    runs = torch.tensor([-torch.inf, 0, -80, -160, -240, -320, 1, -30], device=device)
    check(*make(device, 64, 512), runs.repeat_interleave(64), precision=precision)
