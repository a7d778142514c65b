import pytest
import torch

from jitkern import ops
from tests.support.processes import python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]


@pytest.mark.xdist_group("large")
def test_offsets_past_two_to_the_31():
    x = torch.randn(3, 2**18, 24, 128, dtype=torch.bfloat16, device="cuda")
    assert x.numel() > 2**31
    indices = torch.arange(3 * 2**18 - 1, 0, -1, device="cuda")
    packed = ops.fused_pack_qkv(x, x, x, indices)[2]
    assert torch.equal(packed[:9], x[-1, -9:].flip(0))
    padded = ops.fused_scatter_to_padded(
        packed, ops.build_inv_indices(indices, 3 * 2**18), 3, 2**18
    )
    x[0, 0] = 0
    assert torch.equal(padded, x)


def test_opcheck():
    x = torch.randn(2, 3, 5, 8, device="cuda").transpose(1, 2)
    indices = torch.tensor([7, 0, 3], device="cuda")
    pack = torch.library.opcheck(torch.ops.jitkern.fused_pack_qkv, (x, x, x, indices))
    scatter_args = (x[0], ops.build_inv_indices(indices, 10), 2, 5)
    scatter = torch.library.opcheck(torch.ops.jitkern.fused_scatter_to_padded, scatter_args)
    assert {*pack.values(), *scatter.values()} == {"SUCCESS"}


def test_nothing_waits_for_the_device():
    x = torch.randn(2, 30, 2, 8, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        metadata = ops.build_vsa_metadata((3, 4, 5))
        ops.get_non_pad_index(metadata["variable_block_sizes"], 64)
        order = metadata["tile_partition_indices"]
        packed = ops.fused_pack_qkv(x, x, x, order)[0]
        out = ops.fused_scatter_to_padded(packed, ops.build_inv_indices(order, 60), 2, 30)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, x)


def test_under_inductor(tmp_path):
    code = """
        import torch
        from tests.ops.varlen.test_varlen import round_trip
        x, indices = torch.randn(2, 3, 9, 8).cuda().transpose(1, 2), torch.arange(11).cuda()
        compiled = torch.compile(round_trip, fullgraph=True)
        print(torch.equal(compiled(x, indices), round_trip(x, indices)))
    """
    assert python(code, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout == "True\n"
