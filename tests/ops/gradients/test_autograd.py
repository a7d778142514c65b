"""How the backward passes work with the rest of PyTorch."""

import pytest
import torch
from torch.utils import checkpoint

from jitkern import ops
from tests.support.devices import ON_GPU, half
from tests.support.gradients import as_tuple, every_op, gradients, leaves

pytestmark = pytest.mark.parametrize("device", ["interpreter", ON_GPU[0]], indirect=True)
NAMES = list(every_op("meta", torch.float16))


def block(q, k, v):
    """Every kind of backward pass in a row, on `[1, 24, 1, 64]`."""
    kept = torch.arange(23, -1, -1, device=q.device)
    packed = ops.fused_pack_qkv(q, k, v, kept)
    q, k, v = (ops.fused_scatter_to_padded(x, kept, 1, 24) for x in packed)
    parts = [ops.na1d(q, k, v, size, return_lse=True) for size in (3, 8)]
    merged = ops.merge_attentions(*zip(*parts, strict=True))[0]
    return ops.joint_video_sparse_attn(merged, k, v, grid=(1, 4, 5), after=4, sparsity=0.5, gate=q)


def operands(device):
    *qkv, d_out = torch.randn(4, 1, 24, 1, 64, dtype=half(device), device=device)
    return qkv, [d_out]


def assert_equal(found, expected):
    assert all(torch.equal(x, y) for x, y in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    """The interpreter is slow, so there it does not compare a traced graph's values."""
    tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
    tests += ["test_aot_dispatch_dynamic"] * (device != "cpu")
    op, arguments = getattr(torch.ops.jitkern, name), every_op(device, half(device))[name]
    assert set(torch.library.opcheck(op, arguments, test_utils=tests).values()) == {"SUCCESS"}


def test_one_graph_gives_the_eager_gradients(device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    problem = operands(device)
    torch.testing.assert_close(gradients(compiled, *problem), gradients(block, *problem))


@pytest.mark.parametrize("way", ["plain", "reentrant", "selective"])
def test_activation_checkpointing_changes_no_bit(device, way):
    saved = [torch.ops.jitkern.joint_video_sparse_attn_forward.default]
    options = {"use_reentrant": way == "reentrant"}
    if way == "selective":
        options["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(saved)
    qkv, d_out = operands(device)
    checkpoint.checkpoint(block, *(tensors := leaves(qkv)), **options).backward(d_out)
    assert_equal([x.grad for x in tensors], gradients(block, qkv, d_out))


def test_autocast_takes_mixed_dtypes_and_leaves_a_common_16_bit_one(device):
    (q, k, v), d_out = operands(device)
    mixed, other = leaves([q.float(), k.float(), v]), torch.float16
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        with torch.autocast("cuda", v.dtype):
            out = ops.na1d(*mixed, 5)
        with torch.autocast("cuda", torch.bfloat16):
            assert ops.na1d(*(x.to(other) for x in mixed), 5).dtype == other
    found = torch.autograd.grad(out, mixed, d_out)
    assert [x.dtype for x in found] == [torch.float32, torch.float32, v.dtype]
    assert_equal(found, gradients(lambda *x: ops.na1d(*x, 5), (q, k, v), d_out))


@pytest.mark.parametrize("name", ["block_sparse_attn", "fused_pack_qkv"])
def test_a_second_derivative_is_refused_once_it_is_asked_for(device, name):
    arguments = every_op(device, half(device))[name]
    out = as_tuple(getattr(torch.ops.jitkern, name)(*arguments))[0]
    [first] = torch.autograd.grad(out.square().sum(), arguments[0], create_graph=True)
    with pytest.raises(RuntimeError, match=f"{name} has no second derivative"):
        (first.sum() + arguments[0].sum()).backward()


def test_8_bits_are_refused_only_when_a_gradient_is_needed(device):
    for name, arguments in every_op(device, half(device)).items():
        if "16bit" in (words := [x if isinstance(x, str) else None for x in arguments]):
            arguments = list(arguments)
            arguments[words.index("16bit")] = "8bit"
            with pytest.raises(RuntimeError, match='no backward pass with precision="8bit"'):
                getattr(torch.ops.jitkern, name)(*arguments)
    with torch.no_grad():
        q = operands(device)[0][0].requires_grad_()
        out = ops.joint_video_sparse_attn(q, q, q, grid=(1, 4, 6), topk=1, precision="8bit")
    assert out.isfinite().all()


def test_a_saved_tensor_that_was_changed_is_refused(device):
    q, k, v = leaves(operands(device)[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ops.na1d(q, k, v, 3).mul_(2).sum().backward()
