from types import SimpleNamespace

import pytest
import torch

from jitkern import ops
from jitkern.ops._block_sparse.keys import pool_keys
from jitkern.ops._shared import plan
from jitkern.ops._shared.plan import planned
from tests.support.block_sparse import (
    assert_accurate,
    check,
    make,
    masked_attention,
    random_problems,
    real_rows,
)
from tests.support.devices import AS_OLDER_ARCHS, half

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu(fp8=True)) for name in ("best", "portable")]
every_kernel = pytest.mark.parametrize(
    "device", ["interpreter", "emulator", "mma_emulator", *ON_GPU, *AS_OLDER_ARCHS], indirect=True
)


def attend(*problem, **options):
    return ops.block_sparse_attn(*problem, precision="8bit", **options)


@every_kernel
@pytest.mark.parametrize(("block", "dim"), [(64, 128), (128, 64), (256, 128)])
def test_partial_and_empty_blocks_with_nan_in_their_padding(device, block, dim):
    sizes = [0, block, 1, block - 1, 40, block]
    *tensors, block_map, sizes = make(device, sizes, 3 if block == 64 else 1, dim=dim, block=block)
    block_map[..., 0, :] = True
    out, _ = check(*tensors, block_map, sizes, precision="8bit")
    assert not torch.equal(out, ops.block_sparse_attn(*tensors, block_map, sizes)[0])


@every_kernel
def test_a_count_for_each_row_and_rows_that_see_nothing(device):
    q, k, v, block_map, sizes = make(device, [0, 64, 64, 64, 9], rows=4)
    block_map[0, 0] = torch.tensor([[0] * 5, [1] * 5, [1, 0, 0, 0, 0], [0, 0, 1, 0, 1]])
    out, lse = check(q, k, v, block_map, sizes, precision="8bit")
    assert not out.unflatten(2, (4, 64))[:, :, ::2].any()
    assert lse.unflatten(2, (4, 64))[:, :, ::2].isneginf().all()
    lists = ops.map_to_index(block_map)
    from_lists, _ = ops.block_sparse_attn_from_indices(q, k, v, *lists, sizes, precision="8bit")
    assert torch.equal(from_lists, out)


@every_kernel
def test_batches_grouped_heads_and_bshd(device):
    *tensors, block_map, sizes = make(device, [64, 37], 1, 2, 4, 64, density=1, key_heads=2)
    for x in tensors[1:]:
        x += torch.randn_like(x[:, :, :1])  # so that each head has statistics of its own
    out, _ = check(*tensors, block_map, sizes, precision="8bit")
    bshd = [x.transpose(1, 2).contiguous() for x in tensors]
    transposed = ops.block_sparse_attn_bshd(*bshd, block_map, sizes, 2, precision="8bit")
    assert torch.equal(transposed.transpose(1, 2), out)


@every_kernel
def test_random_problems(device):
    for problem in random_problems(device, 1 if device == "cpu" else 100, batched=False):
        check(*problem, precision="8bit")


@every_kernel
def test_offsets_in_keys_and_values_and_outlier_channels_of_values_cost_nothing(device):
    q, k, v, block_map, sizes = make(device, [64, 64, 20], rows=1, density=1, dtype=torch.float16)
    k += 50 * torch.randn_like(k[:, :, :1])
    v[..., 3] *= 1000
    v[..., 4] += 50
    out, lse = attend(q, k, v, block_map, sizes)
    reference, reference_lse = masked_attention(q, k, v, block_map, sizes)
    assert_accurate(out[..., 5:], reference[..., 5:], "8bit")
    assert (out[..., 3] - reference[..., 3]).norm() < 0.06 * reference[..., 3].norm()
    assert (out[..., 4] - reference[..., 4]).abs().max() < 0.05
    torch.testing.assert_close(lse, reference_lse, atol=0.06, rtol=1e-4)


@every_kernel
@pytest.mark.parametrize(
    ("of_q", "of_k", "bound"), [(1, 20, 0.045), (1 / 20, 20, 0.055), (20, 1 / 20, 0.055)]
)
def test_large_channels_of_keys_and_queries_cost_little(device, of_q, of_k, bound):
    q, k, *rest = make(device, [64] * (6 if device == "cpu" else 64), rows=1, density=1)
    q[..., ::32] *= of_q
    k[..., ::32] *= of_k
    expected = masked_attention(q, k, *rest)[0]
    assert (attend(q, k, *rest)[0] - expected).norm() < bound * expected.norm()


@every_kernel
def test_a_huge_value_that_the_sample_misses_is_not_clipped(device):
    q, k, v, block_map, sizes = make(device, [64] * 6, rows=1, dim=64, density=1)
    v[..., range(64), range(64)] = 3000  # the sample has at most 43 of this block's rows
    check(q, k, v, block_map, sizes, precision="8bit")


@every_kernel
def test_one_great_weight_does_not_flush_a_long_row_to_zero(device):
    """Beside the first key's weight, each of the others is below the least that E4M3 holds."""
    blocks = 12 if device == "cpu" else 4000
    q, k, v, block_map, sizes = make(device, [64] * 2 * blocks, rows=1, dim=64, density=1)
    q[..., 0], k[..., 0], k[..., 0, 0] = 8, 0, 13
    q[..., 1:] *= 0.1
    # The blocks that are not chosen bring the values' mean to zero.
    v[..., :128, :], v[..., 128 : 64 * blocks, :], block_map[..., blocks:] = 0, 1, False
    v[..., 64 * blocks :, :] = -v[..., : 64 * blocks, :]
    out, _ = attend(q, k, v, block_map, sizes)
    assert_accurate(out, masked_attention(q, k, v, block_map, sizes)[0], "8bit")


@every_kernel
@pytest.mark.parametrize("scale", [0.0, -0.05, 1e20])
def test_scales(device, scale):
    """Each query has one best key by far, which no rounding changes."""
    q, k, v, block_map, sizes = make(device, [64, 64, 30], rows=1, dim=64, density=1)
    k *= 8 / k.norm(dim=-1, keepdim=True)
    q[0, 0] = k[0, 0, 80:144]
    out, _ = attend(q, k, v, block_map, sizes, scale=scale)
    assert_accurate(out, masked_attention(q, k, v, block_map, sizes, scale)[0], "8bit")


@every_kernel
@pytest.mark.parametrize("spoiled", range(3))
def test_nan_in_a_real_row_is_not_hidden(device, spoiled):
    problem = make(device, [64, 30], rows=1, dim=64, density=1)
    problem[spoiled][0, 0, 7, 5] = torch.nan
    assert attend(*problem)[0][0, 0, 7, 5].isnan()


@planned
def means(plan, k, v, sizes, precision):
    return pool_keys(plan, k, v, sizes, precision)[1:]


@pytest.mark.parametrize("device", ["interpreter", ON_GPU[0]], indirect=True)
@pytest.mark.parametrize("dim", [64, 128])
def test_both_precisions_pool_to_the_same_bits(device, dim):
    """Large terms that cancel would show any other order of summation."""
    _, k, v, _, sizes = make(device, [64, 50] * 4, dim=dim)
    for x in (k, v):
        x[..., 3::64, :], x[..., 41::64, :] = 2.0**15, -(2.0**15)
    for wide, narrow in zip(means(k, v, sizes, "16bit"), means(k, v, sizes, "8bit"), strict=True):
        assert torch.equal(wide, narrow)


@planned
def quantised_values(plan, v, sizes):
    keys = pool_keys(plan, v, v, sizes, "8bit")[0]
    return keys.v, keys.statistics


@pytest.mark.parametrize("device", ["interpreter", ON_GPU[0]], indirect=True)
def test_values_round_so_that_errors_cancel_and_an_outlier_spares_its_neighbours(device):
    _, _, v, _, sizes = make(device, [64] * 8, dim=64)
    v[..., 1, 0], v[..., 65, 0] = 1000, -1000
    narrow, statistics = quantised_values(v, sizes)
    *_, centre, scale, _ = statistics[0, 0]
    exact = (v[0, 0].float() - centre) / scale
    errors = narrow[0, 0].float().view(-1, 64, 16).mT.reshape(-1, 64) - exact
    nearest = exact.to(torch.float8_e4m3fn).float() - exact
    assert (
        errors.view(8, 64, 64).sum(1).abs().mean()
        < 0.8 * nearest.view(8, 64, 64).sum(1).abs().mean()
    )
    assert (errors.abs() <= 0.08 * exact.abs() + 2**-9).all()


@every_kernel
def test_video_sparse_attention_chooses_the_same_blocks(device):
    """Other blocks would give an error of the order of the result."""
    grid, tile = (5, 4, 7), (4, 4, 4)
    q, k, v, gate = torch.randn(4, 1, *grid, 1, 64, device=device).to(half(device))
    options = {"sparsity": 0.5, "gate": gate}
    out = ops.video_sparse_attn_3d(q, k, v, **options, precision="8bit")
    wide = ops.video_sparse_attn_3d(q, k, v, **options)
    assert_accurate(out, wide.float(), "8bit")
    assert not torch.equal(out, wide)

    metadata = ops.build_vsa_metadata(grid, tile, device)
    sizes = metadata["variable_block_sizes"]
    real = real_rows(sizes, 64)
    tiled = q.new_full((4, 1, 1, len(real), 64), torch.nan)
    tokens = torch.stack([q, k, v, gate, out]).view(5, -1, 64)[
        :, metadata["tile_partition_indices"]
    ]
    tiled[:, 0, 0, real] = tokens[:4]
    from_tiles = ops.video_sparse_attn(*tiled[:3], sizes, sizes, 2, 64, tiled[3], precision="8bit")
    assert torch.equal(from_tiles[0, 0, real], tokens[4])


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_the_name_as_people_type_it_and_under_torch_compile(device):
    problem = make(device, [20], rows=1, dim=64, density=1)
    out, _ = attend(*problem)
    torch.compiler.reset()
    compiled = torch.compile(ops.block_sparse_attn, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*problem, precision=" 8-Bit")[0], out)
    for name in ("fp8", 8, None):
        with pytest.raises(ValueError, match=f'must be "16bit" or "8bit", not {name!r}'):
            ops.block_sparse_attn(*problem, precision=name)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("arch", [86, 89])
def test_without_its_tuned_kernel_an_arch_takes_fp8_or_else_16_bits(device, monkeypatch, arch):
    monkeypatch.setattr(plan, "device_info", lambda _: SimpleNamespace(arch=arch))
    problem = make(device, [64], rows=1, dim=64, density=1)
    out, _ = check(*problem, precision="8bit")
    assert torch.equal(out, ops.block_sparse_attn(*problem)[0]) == (arch == 86)
