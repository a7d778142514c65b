import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from jitkern.ops import build_inv_indices, fused_pack_qkv, fused_scatter_to_padded
from tests.support.processes import python

BITS = {torch.bfloat16: torch.int16, torch.float16: torch.int16, torch.float32: torch.int32}


def noise(shape, dtype, device):
    """Random bits, so that NaN payloads and negative zeros must survive too."""
    limits = torch.iinfo(BITS[dtype])
    return torch.randint(limits.min, limits.max, shape, dtype=BITS[dtype], device=device).view(
        dtype
    )


def bits(x):
    return x.view(BITS[x.dtype])


LAYOUTS = {
    "dense": lambda new, b, s, h, d: new((b, s, h, d)),
    "permuted": lambda new, b, s, h, d: new((b, h, s, d)).transpose(1, 2),
    "fused": lambda new, b, s, h, d: new((b, s, 3, h, d))[:, :, 1],
    "misaligned": lambda new, b, s, h, d: new((b, s, h, d + 8))[..., 1 : d + 1],
    "gapped": lambda new, b, s, h, d: new((b, s, h, 2 * d))[..., ::2],
    "broadcast": lambda new, b, s, h, d: new((1, s, 1, d)).expand(b, s, h, d),
}


def check_round_trip(q, k, v, indices):
    batch, seqlen = q.shape[:2]
    inverse = build_inv_indices(indices, batch * seqlen).to(indices.dtype)
    for source, packed in zip((q, k, v), fused_pack_qkv(q, k, v, indices), strict=True):
        assert packed.is_contiguous()
        assert torch.equal(bits(packed), bits(source).flatten(0, 1)[indices.long()])
    padded = fused_scatter_to_padded(packed, inverse, batch, seqlen)
    kept = (inverse >= 0).view(batch, seqlen, 1, 1)
    assert padded.is_contiguous()
    assert torch.equal(bits(padded), bits(v) * kept)


def test_pack_and_scatter_copy_bits_for_any_shape_and_layout(device):
    @given(
        shape=st.tuples(
            st.integers(1, 3),
            st.sampled_from([1, 15, 16, 17]),
            st.integers(1, 3),
            st.sampled_from([1, 3, 8, 20, 64]),
        ),
        layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
        dtype=st.sampled_from(list(BITS)),
        index=st.sampled_from([torch.int32, torch.int64]),
        share=st.sampled_from([0.7, 1, 0]),
    )
    def check(shape, layouts, dtype, index, share):
        torch.manual_seed(sum(shape))
        q, k, v = (LAYOUTS[name](lambda s: noise(s, dtype, device), *shape) for name in layouts)
        rows = shape[0] * shape[1]
        check_round_trip(q, k, v, torch.randperm(rows)[: round(share * rows)].to(device, index))

    check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_longer_than_a_block_in_every_layout(device, layout):
    x = LAYOUTS[layout](lambda shape: noise(shape, torch.bfloat16, device), 2, 3, 40, 128)
    check_round_trip(x, x, x, torch.arange(6, device=device)[::2])
    inverse = torch.tensor([2, -1, 0, 1], device=device)
    padded = fused_scatter_to_padded(x[1], inverse, 1, 4)
    assert torch.equal(bits(padded)[0], bits(x)[1, inverse] * (inverse >= 0).view(4, 1, 1))


def test_indices_out_of_range_give_zeros(device):
    x = torch.ones(2, 3, 1, 8, device=device)
    wild = torch.tensor([5, 6, -1, 2**32 + 1, -(2**40), 0], device=device)
    expected = [1, 0, 0, 0, 0, 1]
    assert fused_pack_qkv(x, x, x, wild)[1][:, 0, 0].tolist() == expected
    assert (
        fused_scatter_to_padded(x.flatten(0, 1), wild, 2, 3)[..., 0].flatten().tolist() == expected
    )


@pytest.mark.parametrize("shape", [(0, 4, 2, 8), (2, 0, 2, 8), (2, 4, 0, 8), (2, 4, 2, 0)])
def test_empty_tensors(device, shape):
    x = torch.ones(shape, device=device)
    check_round_trip(x, x, x, torch.arange(shape[0] * shape[1], device=device))


def test_build_inv_indices(any_device):
    inverse = build_inv_indices(torch.tensor([3, 0, 9, -2, 4], device=any_device), 5)
    assert (inverse.tolist(), inverse.dtype) == ([1, -1, -1, 0, 4], torch.int32)
    assert build_inv_indices(torch.empty(0, dtype=torch.int32, device=any_device), 2).tolist() == [
        -1,
        -1,
    ]
    with pytest.raises(ValueError, match="total_rows"):
        build_inv_indices(inverse, -1)
    with pytest.raises(ValueError, match="int32 or int64"):
        build_inv_indices(inverse.bool(), 5)


def test_bad_inputs_say_what_is_accepted():
    with FakeTensorMode():
        x, ids = (
            torch.empty(2, 4, 2, 8, device="cuda"),
            torch.empty(3, dtype=torch.long, device="cuda"),
        )
        packed = torch.empty(3, 2, 8, device="cuda")
        for args, message in [
            ((x, x, torch.empty(x.shape), ids), "one CUDA device"),
            ((x, x, x, torch.empty(3, dtype=torch.long)), "one CUDA device"),
            ((x.double(), x, x, ids), "bfloat16 or float16 or float32"),
            ((x, x.half(), x, ids), "one shape and dtype"),
            ((x, x, x.new_empty(2, 4, 1, 8), ids), "one shape and dtype"),
            ((packed, x, x, ids), r"\[batch, tokens, heads, dim\]"),
            ((x, x, x, ids.float()), "int32 or int64"),
            ((*[x.new_empty(2**16, 2**15, 1, 1)] * 3, ids), "at most 2147483647 rows"),
        ]:
            with pytest.raises(ValueError, match=message):
                fused_pack_qkv(*args)
        with pytest.raises(ValueError, match="= 8 entries, not 3"):
            fused_scatter_to_padded(packed, ids, 2, 4)


def test_a_real_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match="CUDA device, not on cpu"):
        fused_scatter_to_padded(torch.ones(1, 1, 8), torch.zeros(1, dtype=torch.int32), 1, 1)


def test_a_gradient_is_never_cut_in_silence(device):
    x = torch.ones(1, 2, 1, 8, device=device, requires_grad=True)
    indices = torch.tensor([1], device=device)
    assert fused_pack_qkv(x.detach(), x, x.detach(), indices)[1].requires_grad
    with torch.no_grad():
        assert fused_pack_qkv(x, x, x, indices)[0].sum() == 8


def round_trip(x, indices):
    batch, seqlen = x.shape[:2]
    q, _, v = fused_pack_qkv(x, x, x, indices)
    return fused_scatter_to_padded(q + v, build_inv_indices(indices, batch * seqlen), batch, seqlen)


def test_fake_tensors_need_no_compiler_or_driver(jitkern_cache):
    with FakeTensorMode():
        x = torch.empty_strided((2, 5, 3, 8), (120, 8, 40, 1), dtype=torch.bfloat16, device="cuda")
        indices = torch.empty(7, dtype=torch.long, device="cuda")
        packed = fused_pack_qkv(x, x, x, indices)[0]
        out = fused_scatter_to_padded(packed, indices.new_empty(10), 2, 5)
    assert (packed.shape, packed.stride()) == ((7, 3, 8), (24, 8, 1))
    assert (out.shape, out.dtype, out.device, out.is_contiguous()) == (
        x.shape,
        x.dtype,
        x.device,
        True,
    )
    assert list(jitkern_cache.path.iterdir()) == []


def test_torch_compile_keeps_one_graph_for_every_size(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(round_trip, backend=backend, fullgraph=True, dynamic=True)
    for seqlen in (5, 9):
        x, indices = (
            torch.randn(2, seqlen, 3, 8, device=device),
            torch.arange(seqlen + 1, device=device),
        )
        assert torch.equal(compiled(x, indices), round_trip(x, indices))
    [code] = graphs
    assert "jitkern.fused_pack_qkv" in code
    assert "jitkern.fused_scatter_to_padded" in code


def test_importing_the_ops_starts_neither_cuda_nor_a_compiler():
    code = """
        import sys, torch
        before = set(sys.modules)
        import jitkern.ops
        slow = {"triton", "cupy", "torch._dynamo", "filelock"}
        print(slow & (set(sys.modules) - before), torch.cuda.is_initialized())
    """
    assert python(code).stdout == "set() False\n"
