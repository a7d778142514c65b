"""What the provided packages compute, where that differs from the ops that they call."""

import math
from importlib import import_module

import pytest
import torch
from torch._subclasses import FakeTensorMode

from jitkern.integrations._provided import fastvideo_kernel, natten, sageattention, vsa
from jitkern.ops import map_to_index
from tests.support import attention as dense
from tests.support import block_sparse as blocks
from tests.support import gradients
from tests.support import neighborhood as windows
from tests.support.devices import ON_GPU, every_kernel, fake, half

on_each = pytest.mark.parametrize("device", ["interpreter", *ON_GPU], indirect=True)
larger_blocks = import_module(f"{fastvideo_kernel.__name__}.block_sparse_attn_256")


def swapped(*tensors):
    return [x.transpose(1, 2).contiguous() for x in tensors]


def as_fastvideo(q, k, v, gate, sizes, q_sizes, topk, dtype):
    """Padding is in the blocks' sums, and the scores are ranked as `dtype` holds them."""
    block = k.shape[2] // len(sizes)
    means = [
        blocks.rounded(x.unflatten(2, (-1, block)).sum(3) / n[:, None], dtype)
        for x, n in ((q, q_sizes), (k, sizes), (v, sizes))
    ]
    dots, scale = means[0] @ means[1].mT, q.shape[-1] ** -0.5
    chosen = blocks.top_map((dots.to(dtype).float() * scale).to(dtype), topk)
    coarse = ((dots * scale).softmax(-1) @ means[2]).repeat_interleave(block, 2)
    return blocks.masked_attention(q, k, v, chosen, sizes)[0] + coarse * gate


@on_each
@pytest.mark.parametrize(("is_bshd", "tile"), [(False, 4), (True, (2, 8, 8))])
def test_video_sparse_attention_counts_its_padding(device, is_bshd, tile):
    block, dtype = 128 if is_bshd else 64, half(device)
    sizes, q_sizes = (torch.tensor(x, device=device) for x in ([block, 9, 40], [17, block]))
    tensors = [torch.randn(1, 2, n * block, 64, device=device).to(dtype) for n in (2, 3, 3, 2)]

    def ours(*tensors):
        if not is_bshd:
            return fastvideo_kernel.video_sparse_attn(
                *tensors[:3], sizes, q_sizes, 2, tile, tensors[3]
            )
        *qkv, gate = swapped(*tensors)
        out = fastvideo_kernel.video_sparse_attn_bshd(*qkv, sizes, q_sizes, 2, tile, gate)
        assert out.is_contiguous()
        return out.transpose(1, 2)

    def theirs(*tensors):
        return as_fastvideo(*tensors, sizes, q_sizes, 2, dtype)

    blocks.assert_accurate(ours(*tensors), theirs(*(x.float() for x in tensors)))
    _, dk, dv, _ = gradients.check(ours, theirs, tensors)
    assert dk[:, :, -1].any() and dv[:, :, -1].any()


@on_each
def test_scores_that_round_alike_go_to_the_first_block(device):
    q, k, v = torch.zeros(3, 1, 1, 128, 64, dtype=half(device), device=device)
    q[..., :2], k[..., 0], k[:, :, 64:, 1], v[:, :, 64:] = 1, 1, 2**-13, 1
    sizes = torch.full([2], 64, device=device)
    assert not vsa.video_sparse_attn(q, k, v, sizes, 1, (4, 4, 4), torch.zeros_like(q)).any()


@every_kernel
def test_block_sparse_attention_has_its_lse_in_base_2(device):
    *qkv, block_map, sizes = blocks.make(
        device, [128, 30], 1, heads=2, dim=64, block=128, density=1
    )

    def theirs(*qkv):
        out, lse = blocks.masked_attention(*qkv, block_map, sizes)
        return out, lse / math.log(2)

    def in_bshd(*qkv):
        out, lse = larger_blocks.block_sparse_attn_128_bshd(*swapped(*qkv), block_map[0], sizes)
        assert out.is_contiguous()
        return out.transpose(1, 2), lse

    expected, expected_lse = theirs(*qkv)
    listed = fastvideo_kernel.block_sparse_attn_from_indices(*qkv, *map_to_index(block_map), sizes)
    for out, lse in (in_bshd(*qkv), vsa.block_sparse_attn(*qkv, block_map.int(), sizes), listed):
        blocks.assert_accurate(out, expected)
        torch.testing.assert_close(lse, expected_lse, atol=1e-3, rtol=1e-4)
    gradients.check(in_bshd, theirs, qkv)


@pytest.mark.parametrize("device", ["emulator", ON_GPU[0]], indirect=True)
def test_sageattention_in_both_layouts(device, monkeypatch):
    dense.at_any_length(monkeypatch)
    qkv = dense.make(device, 70, 70, heads=2, key_heads=1)
    expected, expected_lse = dense.reference(*qkv, is_causal=True, scale=0.1)
    out, lse = sageattention.sageattn(*swapped(*qkv), "NHD", True, 0.1, True, smooth_k=False)
    assert out.is_contiguous()
    blocks.assert_accurate(out.transpose(1, 2), expected, "8bit")
    torch.testing.assert_close(lse, expected_lse, atol=blocks.BOUNDS["8bit"].lse, rtol=0)
    in_bhsd = sageattention.sageattn_qk_int8_pv_fp8_cuda(*qkv, is_causal=True, sm_scale=0.1)
    assert torch.equal(in_bhsd, out.transpose(1, 2))


def test_the_forms_of_sageattention_with_16_bit_values(any_device):
    q, k, v = dense.make(any_device, 9, 12)
    mask = torch.rand(9, 12, device=any_device) < 0.8
    out = sageattention.sageattn_qk_int8_pv_fp16_triton(q, k, v, attn_mask=mask)
    blocks.assert_accurate(out, dense.reference(q, k, v, mask)[0])
    ends = [torch.tensor(x, device=any_device) for x in ([0, 4, 4, 9], [0, 5, 6, 12])]
    out = sageattention.sageattn_varlen(*(x[0] for x in swapped(q, k, v)), *ends, 5, 6)
    mask[:], mask[:4, :5], mask[4:, 6:] = False, True, True
    blocks.assert_accurate(out.transpose(0, 1)[None], dense.reference(q, k, v, mask)[0])
    with pytest.raises(ValueError, match="not 'BHSD'"):
        sageattention.sageattn(q, k, v, "BHSD")


@on_each
def test_a_natten_layer_stays_in_fp32_under_autocast(device):
    layer = natten.NeighborhoodAttention2D(48, 2, (3, 2), dilation=(1, 2)).to(device)
    assert list(layer.state_dict()) == ["qkv.weight", "qkv.bias", "proj.weight", "proj.bias"]
    x = torch.randn(1, 4, 5, 48, device=device)
    q, k, v = (part.unflatten(-1, (2, 24)) for part in layer.qkv(x).chunk(3, -1))
    expected = windows.reference(q, k, v, (3, 2), dilation=(1, 2))[0]
    torch.testing.assert_close(layer(x), layer.proj(expected.flatten(-2)))
    with torch.autocast("cuda", enabled=device == "cuda"):
        out = natten.na2d(q, k, v, (3, 2), 1, (1, 2), scale=0, backend="cutlass-fna")
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("device", ["interpreter", ON_GPU[0]], indirect=True)
def test_each_package_compiles_into_one_graph(device):
    def calls(q, k, v, block_map, sizes):
        bshd = swapped(q, k, v)
        return (
            natten.na1d(*bshd, 3),
            sageattention.sageattn(*bshd, tensor_layout="NHD"),
            vsa.video_sparse_attn(q, k, v, sizes, 1, (4, 4, 4)),
            vsa.block_sparse_attn(q, k, v, block_map, sizes)[1],
        )

    torch.compiler.reset()
    problem = blocks.make(device, [64], 1, dim=64, density=1)
    compiled = torch.compile(calls, backend="eager", fullgraph=True)
    assert all(map(torch.equal, compiled(*problem), calls(*problem)))


def test_nattens_dense_attention(any_device):
    qkv = dense.make(any_device, 9, 12, heads=2, key_heads=1)
    out, lse = natten.attention(*swapped(*qkv), return_lse=True)
    expected, expected_lse = swapped(*dense.reference(*qkv))
    blocks.assert_accurate(out, expected)
    torch.testing.assert_close(lse, expected_lse, atol=1e-3, rtol=0)
    with pytest.raises(NotImplementedError, match="variable lengths is not implemented by jitkern"):
        natten.attention(*qkv, seqlens_Q=lse, seqlens_KV=lse)


def test_nattens_probes_and_errors_tell_what_we_take():
    with FakeTensorMode():
        q, wide = (fake(1, 8, 8, 2, dim, dtype=torch.float32) for dim in (40, 136))
        assert natten.backends.choose_backend(q, q, wide, torch_compile=False) == "cutlass-fna"
        assert natten.na2d(q, q, wide, 3).shape == wide.shape
        assert not natten.backends.can_run_cutlass_fna(wide, wide, q)
        with pytest.raises(ValueError, match=r"1 to 128 for query.*in jitkern"):
            natten.na2d(wide, wide, q, 3)
