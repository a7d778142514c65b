"""The calls that go to PyTorch, and the op under PyTorch's tracers and modes."""

import logging

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention as sdpa

from jitkern import ops
from jitkern.ops._attention import in_torch
from tests.support.attention import at_any_length, check, make, random_problems, reference
from tests.support.devices import fake
from tests.support.devices import hopper as our_kernels


def meta(*shape, dtype=torch.bfloat16):
    return fake(*shape, dtype=dtype, device="meta")


X = meta(2, 8, 4096, 64)


@pytest.mark.parametrize(
    ("args", "options", "reason"),
    [
        ([X.float()] * 3, {}, "bfloat16 or float16"),
        ([X] * 3, {"dropout_p": 0.1}, "no dropout"),
        ([X] * 3, {"scale": -1}, "positive scale"),
        ([X] * 3, {"attn_mask": meta(4096, 4096)}, "only a mask of keys"),
        ([meta(1, 1, 4096, 160)] * 3, {}, "up to 128"),
        ([meta(1, 1, 4096, 20)] * 3, {}, "multiples of 8"),
        ([X[0]] * 3, {}, "four axes"),
        ([X, X, X[..., :32]], {}, "of one shape"),
        ([X, X[:1], X[:1]], {}, "broadcast"),
        ([X, X[:, :1], X[:, :1]], {}, "broadcast"),
        ([X[:, :, :0], X, X], {}, "from 1 to"),
        ([X, X, X.clone().requires_grad_()], {}, "gradient"),
    ],
)
def test_explain_says_why_a_call_goes_to_torch(args, options, reason):
    found = ops.explain(ops.attention, *args, **options, arch=90)
    assert (found.implementation, found.kernels) == ("torch", [])
    assert reason in found.rejected["jitkern"]


def test_8_bits_are_taken_only_where_they_pay():
    def taken(*args, arch=90, **options):
        return ops.explain(ops.attention, *args, **options, precision="8bit", arch=arch)

    assert taken(X, X, X, meta(2, 1, 1, 4096)).implementation == "hopper_8bit"
    assert "16 bits are faster" in taken(X, X[:, :, :512], X[:, :, :512]).rejected["hopper_8bit"]
    grouped = taken(X, X[:, :2], X[:, :2], meta(8, 1, 4096), enable_gqa=True)
    assert (grouped.implementation, "one mask" in grouped.rejected["hopper_8bit"]) == (
        "hopper",
        True,
    )
    assert taken(X, X, X, arch=100).implementation == "torch"


def test_hopper_leaves_torch_the_short_calls_that_need_no_copy():
    def taken(q, k=None, **options):
        return ops.explain(
            ops.attention, q, *[q if k is None else k] * 2, **options, arch=90
        ).implementation

    short = meta(1, 2, 2048, 64)
    assert taken(short) == taken(meta(1, 2, 1, 128), meta(1, 2, 9000, 128)) == "torch"
    assert taken(meta(1, 2, 2049, 64)) == taken(meta(1, 2, 256, 128)) == "hopper"
    assert taken(meta(1, 2048, 2, 64).transpose(1, 2)) == taken(short, return_lse=True) == "hopper"


def test_the_log_says_why_once(caplog):
    with caplog.at_level(logging.DEBUG, "jitkern"):
        for _ in range(2):
            ops.attention(*make("cpu", 3, 3))
    assert caplog.messages == [
        "attention leaves the work to PyTorch: it takes tensors on one CUDA device"
    ]


def test_on_the_cpu_it_is_torchs_with_an_lse(monkeypatch):
    monkeypatch.setattr(in_torch, "_CHUNK_SCORES", 5000)
    for problem, options in random_problems("cpu", 20):
        out = check(*problem, **options)
        if "attn_mask" in options:
            options["attn_mask"] = torch.atleast_2d(options["attn_mask"])
        assert torch.equal(out, sdpa(*problem, **options))


@pytest.mark.parametrize(
    "wrong", [{"attn_mask": torch.ones(1, 7)}, {"key": torch.ones(1, 1, 4, 8)}, {"query": None}]
)
def test_a_bad_call_gets_torchs_own_error(wrong):
    args = dict(zip(("query", "key", "value"), make("cpu", 4, 4), strict=True))
    args |= {name: x if x is None else x.to(args["value"]) for name, x in wrong.items()}
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        sdpa(*args.values())
    with pytest.raises(theirs.type) as ours:
        ops.attention(**args)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("precision", ["16bit", "8bit"])
def test_gradients_of_the_output_and_the_lse(any_device, precision):
    problem = [x.requires_grad_() for x in make(any_device, 70, 90, heads=4, key_heads=2)]
    options = {"is_causal": True, "enable_gqa": True}
    ours = ops.attention(*problem, **options, precision=precision, return_lse=True)
    given = [torch.randn_like(x) for x in ours]
    found = torch.autograd.grad(ours, problem, given)
    expected = torch.autograd.grad(
        reference(*problem, **options), problem, [x.float() for x in given]
    )
    for x, y in zip(found, expected, strict=True):
        assert (x - y).float().norm() < 0.01 * y.float().norm()


@our_kernels
def test_it_may_take_the_place_of_torchs_function(device, monkeypatch):
    at_any_length(monkeypatch)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ops.attention)
    problem = make(device, 30, 40)
    for x in (problem, [x.float() for x in problem]):
        out = torch.nn.functional.scaled_dot_product_attention(*x)
        torch.testing.assert_close(out.float(), reference(*x)[0], atol=0.02, rtol=0)


@our_kernels
@pytest.mark.parametrize("precision", ["16bit", "8bit"])
def test_under_torch_compile_with_lengths_that_change(device, monkeypatch, precision):
    at_any_length(monkeypatch)
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for i, keys in enumerate((50, 70)):
        args = *make(device, 20 + i, keys), torch.rand(keys, device=device) < 0.8
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            found = compiled(*args, precision=precision, return_lse=True)
        expected = ops.attention(*args, precision=precision, return_lse=True)
        assert all(map(torch.equal, found, expected))


@our_kernels
def test_under_vmap_it_is_torchs(device):
    problem = [torch.stack([x, x.flip(2)]) for x in make(device, 30, 40, 128)]
    assert torch.equal(torch.vmap(ops.attention)(*problem), torch.vmap(sdpa)(*problem))


def test_fake_tensors():
    with FakeTensorMode():
        q = fake(2, 300, 4, 72).transpose(1, 2)
        out, lse = ops.attention(q, q, q, return_lse=True)
    assert (out.shape, out.is_contiguous(), lse.shape) == (q.shape, True, q.shape[:3])
    assert lse.dtype == torch.float32


@pytest.mark.parametrize("arch", [80, 87, 121])
def test_the_mma_kernels_take_the_calls_at_which_they_are_the_fastest(arch):
    def taken(tokens, mask=None, **options):
        x = meta(1, 16, tokens, 64)
        found = ops.explain(ops.attention, x, x, x, mask, **options, precision="8bit", arch=arch)
        return found.implementation

    assert [taken(n) for n in (2047, 2048, 4096)] == ["torch", "mma", "mma_8bit"]
    assert [taken(n, is_causal=True) for n in (8191, 8192)] == ["torch", "mma_8bit"]
    assert taken(9, meta(9)) == taken(9, return_lse=True) == "mma"
    far = meta(1, 1, 2, 2**31)[..., :64]
    found = ops.explain(ops.attention, far, far, far, return_lse=True, arch=arch)
    assert "4 GiB" in found.rejected["mma"]
