import pytest
import torch
from torch._subclasses import FakeTensorMode

import jitkern
from jitkern import Variant
from jitkern._builtin.block_sparse import HOPPER
from jitkern.ops import (
    block_sparse_attn,
    block_sparse_attn_bshd,
    block_sparse_attn_from_indices,
    map_to_index,
)
from tests.support.block_sparse import (
    assert_accurate,
    check,
    make,
    masked_attention,
    random_problems,
)
from tests.support.devices import every_kernel, fake
from tests.support.views import STRIDED

REAL_TRY_LOAD = Variant.try_load


@every_kernel
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("block", [64, 128, 256])
def test_against_an_explicit_mask(device, block, dim):
    sizes = [0, block, 1, block - 1, 40]
    check(*make(device, sizes, rows=3 if block == 64 else 1, heads=2, dim=dim, block=block))


@every_kernel
def test_batches_and_grouped_heads(device):
    check(*make(device, [64, 7], rows=1, batch=2, heads=4, key_heads=2, density=0.8))


@every_kernel
def test_every_block_size_from_one_to_full(device):
    for block in [64] if device == "cpu" else [64, 128, 256]:
        q, k, v, block_map, sizes = make(device, range(block + 1), block=block, density=0.1)
        block_map[:, :, 0] = True
        check(q, k, v, block_map, sizes)


@every_kernel
def test_each_row_chooses_a_different_number_and_some_see_nothing(device):
    q, k, v, block_map, sizes = make(device, [0, 64, 0, 64, 64, 9], rows=9)
    rows = [
        "000000",
        "111111",
        "010000",
        "000000",
        "101000",
        "000000",
        "010111",
        "010110",
        "000001",
    ]
    block_map[0, 0] = torch.tensor([[flag == "1" for flag in row] for row in rows])
    out, lse = check(q, k, v, block_map, sizes)
    blind = torch.tensor([0, 3, 4, 5], device=device)
    assert not out.unflatten(2, (9, 64))[:, :, blind].any()
    assert lse.unflatten(2, (9, 64))[:, :, blind].isneginf().all()


@every_kernel
def test_long_sparse_rows(device):
    """More than the 1,024 blocks that the Hopper planner holds at a time."""
    q, k, v, block_map, sizes = make(device, [64, 20, 64] * 370, dim=64, density=0.01)
    block_map[..., [1023, 1024, 1109]] = True
    check(q, k, v, block_map, sizes)


@every_kernel
def test_random_problems(device):
    for problem in random_problems(device, 3 if device == "cpu" else 120, batched=True):
        check(*problem)


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_logits(device, dtype):
    """Logits in the hundreds, which keep rising in some rows and are all low in others."""
    q, k, v, block_map, sizes = make(device, [64, 64, 64, 64, 64, 5], dtype=dtype, density=0.9)
    q *= 10
    q[..., 0] = q[..., 1].sign() * 100
    k[..., 0] = torch.linspace(20, 40, k.shape[2], device=device)
    check(q, k, v, block_map, sizes)


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_that_leap_late_in_a_row(device, dtype):
    """By more than fp16 holds, then by more than fp32 holds, and not in every row."""
    q, k, v, block_map, sizes = make(device, [64] * 10, dim=64, dtype=dtype, density=1)
    q[..., 0], k[..., 0] = 8 * (q[..., 1] > 1), 0
    k[..., [200, 300, 400, 600], 0] = torch.tensor([9, 30, 200, 201]).to(k)
    for last in (4, 6, 10):
        check(q, k, v, block_map & (torch.arange(10, device=device) < last), sizes)


@every_kernel
@pytest.mark.parametrize("scale", [3e4, 1e7, 1e9, 1e20])
def test_huge_logits(device, scale):
    """Whole numbers, whose products are exact. Many rows have several best keys."""
    q, k, v, block_map, sizes = make(device, [64, 64, 9, 64, 64, 64], density=0.9)
    q, k = q.round(), (k * 0.4).round()
    q[..., 0], k[..., 0] = q[..., 1].sign() * 20, 20
    check(q, k, v, block_map, sizes, scale=scale)


@every_kernel
def test_logits_below_the_range_do_not_pass_for_a_row_with_no_keys(device):
    q, k, v, block_map, sizes = make(device, [64, 9], rows=2, dim=64, density=1)
    q[..., 0], k[..., 0], block_map[0, 0, 1] = -1e4, 1e4, False
    out, lse = block_sparse_attn(q, k, v, block_map, sizes, 1e30)
    assert out[:, :, :64].isnan().all() and lse[:, :, :64].isnan().all()
    assert not out[:, :, 64:].any() and lse[:, :, 64:].isneginf().all()


@every_kernel
@pytest.mark.parametrize("scale", [0.2, 0.0, -0.2, 1e-35])
def test_scales(device, scale):
    check(*make(device, [64, 30], rows=1, density=1), scale=scale)


@every_kernel
def test_index_lists_in_any_order_with_repeats_and_entries_out_of_range(device):
    q, k, v, block_map, sizes = make(device, [64, 3, 64, 50], rows=3)
    lists = [[3, 0, 3, 2], [-7, 2, 4, 2**31 - 1], [1, 0, 2, 3]]
    idx = torch.tensor([[lists]], dtype=torch.int32, device=device)
    num = torch.tensor([[[3, 99, -1]]], dtype=torch.int32, device=device)
    block_map[0, 0] = torch.tensor([[1, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]])
    reference, reference_lse = masked_attention(q, k, v, block_map, sizes)
    for dtype in (torch.int32, torch.int64):
        out, lse = block_sparse_attn_from_indices(q, k, v, idx.to(dtype), num.to(dtype), sizes)
        assert_accurate(out, reference)
        torch.testing.assert_close(lse, reference_lse, atol=1e-3, rtol=1e-4)
    assert not block_sparse_attn_from_indices(q, k, v, idx[..., :0], num, sizes)[0].any()


@every_kernel
def test_sizes_of_any_integer_type_and_out_of_range(device):
    q, k, v, block_map, sizes = make(device, [64, 0, 9], rows=1, density=1)
    out, _ = block_sparse_attn(q, k, v, block_map, sizes)
    wild = torch.tensor([2**32, -(2**32) + 5, 9], device=device)
    gapped = sizes.int().repeat_interleave(2)[::2]
    for others in (sizes.to(torch.uint8), wild, gapped):
        assert torch.equal(block_sparse_attn(q, k, v, block_map, others)[0], out)


@every_kernel
def test_maps_broadcast(device):
    q, k, v, block_map, sizes = make(device, [64, 9], rows=1, batch=2, heads=2)
    block_map[:, :, 0] = torch.tensor([[[1, 0], [0, 1]], [[1, 1], [0, 0]]])
    for shared in (
        block_map[0, 0],
        block_map[0],
        block_map[:, :1],
        block_map[1:].expand(2, -1, 1, 2),
    ):
        out, _ = check(q, k, v, shared, sizes)
    assert torch.equal(
        block_sparse_attn_from_indices(q, k, v, *map_to_index(shared), sizes)[0], out
    )


@every_kernel
@pytest.mark.parametrize("view", STRIDED)
def test_strided_inputs_give_the_same_bits_and_are_left_alone(device, view):
    *tensors, block_map, sizes = make(device, [33], rows=1, batch=2, heads=2, dim=64, density=1)
    views = [STRIDED[view](x.nan_to_num().transpose(1, 2)).transpose(1, 2) for x in tensors]
    copies = [x.clone(memory_format=torch.contiguous_format) for x in views]
    out, _ = block_sparse_attn(*views, block_map, sizes)
    assert out.is_contiguous()
    assert torch.equal(out, block_sparse_attn(*copies, block_map, sizes)[0])
    assert all(map(torch.equal, views, copies))


@every_kernel
@pytest.mark.parametrize("logical", [0, 3, 4])
def test_bshd_and_its_transport_padding(device, logical):
    *tensors, block_map, sizes = make(device, [64, 10, 64, 64], rows=4, heads=2)
    bshd = [x.transpose(1, 2).contiguous() for x in tensors]
    for x in bshd:
        x[:, 64 * logical :] = torch.nan
    out = block_sparse_attn_bshd(*bshd, block_map, sizes, logical)
    assert (out.shape, out.is_contiguous()) == (bshd[0].shape, True)
    block_map[..., logical:] = block_map[..., logical:, :] = False
    assert_accurate(out.transpose(1, 2), masked_attention(*tensors, block_map, sizes)[0])


@pytest.mark.parametrize("key_blocks", [0, 1, 33, 300])
def test_map_to_index(device, key_blocks):
    block_map = (torch.rand(2, key_blocks, 3, 1, device=device) < 0.5).permute(0, 3, 2, 1)
    block_map[0, 0, 0], block_map[0, 0, 1] = True, False
    idx, num = map_to_index(block_map)
    assert (idx.dtype, num.dtype, idx.shape) == (torch.int32, torch.int32, block_map.shape)
    assert torch.equal(num, block_map.sum(-1).int())
    for row, entries in zip(block_map.flatten(0, 2), idx.flatten(0, 2), strict=True):
        chosen = row.nonzero().flatten().tolist()
        assert entries.tolist() == chosen + [-1] * (key_blocks - len(chosen))


@pytest.mark.parametrize("empty", [{"batch": 0}, {"rows": 0}])
def test_nothing_to_do(device, empty):
    q, *rest = make(device, [64], **empty)
    out, lse = block_sparse_attn(q, *rest)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])


def test_torch_compile_sees_the_real_strides(device):
    def run(qkv, block_map, sizes):
        bshd = qkv.unbind(2)
        bhsd = [x.transpose(1, 2) for x in bshd]
        results = (
            *block_sparse_attn(*bhsd, block_map, sizes),
            *block_sparse_attn_from_indices(*bhsd, *map_to_index(block_map), sizes, 0.1),
            block_sparse_attn_bshd(*bshd, block_map, sizes, sizes.shape[0] - 1),
        )
        return [(x.view(-1), x.stride()) for x in results]

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for blocks in (2, 3):
        *tensors, block_map, sizes = make(device, [64] * blocks, blocks, heads=2, density=0.3)
        problem = torch.stack(tensors).permute(1, 3, 0, 2, 4).contiguous(), block_map, sizes
        for (got, strides), (wanted, real) in zip(compiled(*problem), run(*problem), strict=True):
            assert torch.equal(got, wanted)
            assert strides == real


def test_fake_tensors_need_no_compiler_or_driver(jitkern_cache):
    with FakeTensorMode():
        x, sizes = fake(1, 128, 2, 64).transpose(1, 2), fake(2, dtype=torch.int32)
        out, lse = block_sparse_attn(x, x, x, fake(1, 2, 2, 2, dtype=torch.bool), sizes)
        assert (out.shape, out.is_contiguous(), lse.shape) == (x.shape, True, (1, 2, 128))
        toy = torch.empty(1, 8, 2, 4)
        block_map, sizes = torch.empty(1, 2, 2, 2, dtype=torch.bool), torch.empty(2).int()
        assert block_sparse_attn_bshd(toy, toy, toy, block_map, sizes, 1).shape == toy.shape
    assert list(jitkern_cache.path.iterdir()) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": lambda: fake(1, 4, 128, 64, device="cpu")}, "one CUDA device"),
        ({"q": lambda: fake(1, 4, 128, 64, dtype=torch.float32)}, "bfloat16 or float16"),
        ({"q": lambda: fake(1, 4, 128, 64, dtype=torch.float16)}, "agree in dtype"),
        ({"q": lambda: fake(1, 4, 128, 32)}, "64 or 128"),
        ({"q": lambda: fake(4, 128, 64)}, r"\[batch, heads, tokens, dim\]"),
        ({"q": lambda: fake(1, 3, 128, 64)}, "3 heads must be a multiple of k's 2"),
        ({"q": lambda: fake(1, 4, 100, 64)}, "not whole blocks of 64"),
        ({"q": lambda: fake(1, 4, 2**30, 64)}, "at most"),
        ({"v": lambda: fake(1, 2, 128, 64)}, "one shape and dtype"),
        ({"variable_block_sizes": lambda: fake(3)}, "must be int32 or"),
        ({"variable_block_sizes": lambda: fake(6, dtype=torch.int32)}, "64, 128 or 256"),
        ({"block_map": lambda: fake(1, 4, 2, 3)}, "must be bool"),
        ({"block_map": lambda: fake(1, 2, 2, 3, dtype=torch.bool)}, r"\[1, 4, 2, 3\]"),
        ({"scale": lambda: float("inf")}, "scale"),
    ],
)
def test_bad_inputs_say_what_is_accepted(changes, message):
    with FakeTensorMode():
        arguments = {
            "q": fake(1, 4, 128, 64),
            **dict.fromkeys("kv", fake(1, 2, 192, 64)),
            "block_map": fake(1, 4, 2, 3, dtype=torch.bool),
            "variable_block_sizes": fake(3, dtype=torch.int32),
        }
        block_sparse_attn(**arguments)
        with pytest.raises(ValueError, match=message):
            block_sparse_attn(**arguments | {name: new() for name, new in changes.items()})


def test_bad_lists_padding_and_gradients(device):
    q, k, v, block_map, sizes = make(device, [64, 64])
    idx, num = map_to_index(block_map)
    with pytest.raises(ValueError, match=r"q2k_num must be \[1, 1, 2\]"):
        block_sparse_attn_from_indices(q, k, v, idx, num[..., :1], sizes)
    with pytest.raises(ValueError, match="logical_blocks must be between 0 and 2"):
        block_sparse_attn_bshd(*(x.transpose(1, 2) for x in (q, k, v)), block_map, sizes, 3)
    with pytest.raises(RuntimeError, match="no backward pass"):
        block_sparse_attn(q, k.clone().requires_grad_(), v, block_map, sizes, precision="8bit")


@pytest.fixture
def failing_hopper(device, monkeypatch):
    """Makes loading the tuned kernel raise `error`. Returns the kernels launched from then on."""

    def fail_with(error):
        launched, launch, load = [], Variant.launch, Variant._launcher

        def launcher(variant, ordinal):
            if variant.kernel is HOPPER:
                raise error
            return load(variant, ordinal)

        monkeypatch.setattr(Variant, "try_load", REAL_TRY_LOAD)
        monkeypatch.setattr(Variant, "_launcher", launcher)
        monkeypatch.setattr(
            Variant, "launch", lambda v, *args: (launched.append(v.kernel), launch(v, *args))
        )
        monkeypatch.setattr(jitkern._declare.variant, "cuda_ordinal", lambda device: 0)
        monkeypatch.setattr(
            jitkern._declare.variant, "device_facts", lambda _: type("", (), {"arch": 90})
        )
        return launched

    return fail_with


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("error", [ImportError, RuntimeError])
def test_a_tuned_kernel_that_fails_warns_once_and_the_portable_one_runs(
    device, failing_hopper, jitkern_cache, caplog, error
):
    launched = failing_hopper(error("no such luck"))
    for _ in range(2):
        check(*make(device, [64, 9]))
    [warning] = caplog.messages
    assert "no such luck" in warning
    assert jitkern_cache.fallbacks == 1
    assert HOPPER not in launched


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_a_device_fault_reaches_the_caller_and_nothing_is_launched(device, failing_hopper, caplog):
    launched = failing_hopper(fault := torch.AcceleratorError("an illegal memory access"))
    with pytest.raises(torch.AcceleratorError) as caught:
        block_sparse_attn(*make(device, [64, 9]))
    assert caught.value is fault
    assert (launched, caplog.messages) == ([], [])
