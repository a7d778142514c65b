import pytest
import torch

from jitkern import ops
from tests.support.devices import half
from tests.support.gradients import check, gradients


def take(rows, indices):
    found = (indices >= 0) & (indices < len(rows))
    return rows[indices.long().where(found, 0)] * found[:, None, None]


@pytest.mark.parametrize("dim", [3, 16])
def test_pack_and_scatter_are_each_others_gradient(device, dim):
    padded = torch.randn(3, 2, 11, 2, dim, dtype=half(device), device=device)
    kept = torch.randperm(22, device=device)[:13]
    inverse, packed = ops.build_inv_indices(kept, 22), ops.fused_pack_qkv(*padded, kept)
    found = gradients(lambda *x: ops.fused_pack_qkv(*x, kept), padded, packed)
    for ours, rows in zip(found, packed, strict=True):
        assert torch.equal(ours, ops.fused_scatter_to_padded(rows, inverse, 2, 11))
    scatter = lambda x: ops.fused_scatter_to_padded(x, inverse, 2, 11)  # noqa: E731
    assert torch.equal(gradients(scatter, packed[1:2], [padded[0]])[0], packed[0])


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_repeated_indices_add_up_and_bad_ones_add_nothing(device, index):
    indices = torch.tensor([4, -1, 4, 0, 6, 4, -9, 2**31 - 1], dtype=index, device=device)
    qkv = torch.randn(3, 2, 3, 2, 8, device=device)
    check(
        lambda *x: ops.fused_pack_qkv(*x, indices),
        lambda *x: [take(one.flatten(0, 1), indices) for one in x],
        list(qkv),
    )
    check(
        lambda x: ops.fused_scatter_to_padded(x, indices, 4, 2),
        lambda x: take(x, indices).unflatten(0, (4, 2)),
        [qkv[0].flatten(0, 1)],
        [torch.ones((), device=device).expand(4, 2, 2, 8)],
    )


def test_nothing_kept(device):
    qkv, kept = torch.randn(3, 1, 4, 1, 8, device=device), torch.zeros(0, device=device).long()
    found = gradients(lambda *x: ops.fused_pack_qkv(*x, kept), qkv, list(qkv[:, 0, :0]))
    assert not torch.stack(found).any()
