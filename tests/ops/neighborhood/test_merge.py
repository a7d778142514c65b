import pytest
import torch
from torch._subclasses import FakeTensorMode

from jitkern.ops import merge_attentions, na2d
from tests.support.devices import fake, half
from tests.support.neighborhood import assert_accurate, inputs, reference, softmax_attention


def parts(device, count, dim=24, dtype=torch.float32):
    """Attention over `count` parts of the keys, and over all of them."""
    q, k, v = torch.randn(3, 2, 45, 3, dim, device=device)
    pieces = zip(k.tensor_split(count, 1), v.tensor_split(count, 1), strict=True)
    outputs, lse_tensors = zip(*(softmax_attention(q, *x, 1) for x in pieces), strict=True)
    return [x.to(dtype) for x in outputs], list(lse_tensors), softmax_attention(q, k, v, 1)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 9])
def test_parts_join_to_attention_over_all_keys(device, count):
    outputs, lse_tensors, expected = parts(device, count)
    assert not outputs[0].is_contiguous()
    torch.testing.assert_close(merge_attentions(outputs, lse_tensors), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_sum_is_rounded_once(device, dtype):
    outputs, lse_tensors, _ = parts(device, 9, 64, half(device, dtype))
    wide, _ = merge_attentions([x.float() for x in outputs], lse_tensors)
    out, _ = merge_attentions(outputs, lse_tensors)
    assert (out != wide.to(outputs[0].dtype)).float().mean() < 0.001


def test_a_part_with_no_keys_adds_nothing_whatever_it_holds(device):
    outputs, lse_tensors, expected = parts(device, 2)
    nothing, never = outputs[0] * torch.nan, torch.full_like(lse_tensors[0], -torch.inf)
    merged = merge_attentions([*[nothing] * 4, *outputs], [*[never] * 4, *lse_tensors])
    torch.testing.assert_close(merged, expected)
    out, lse = merge_attentions([nothing] * 2, [never] * 2)
    assert not out.any() and torch.equal(lse, never)


def test_huge_logits_of_either_sign(device):
    outputs, lse_tensors, _ = parts(device, 2)
    for best, other in ((1e37, -1e37), (-1e36, -1e37)):
        huge = [torch.full_like(lse_tensors[0], x) for x in (other, best)]
        torch.testing.assert_close(merge_attentions(outputs, huge), (outputs[1], huge[1]))


def test_a_grid_joins_as_additional_keys_do(device):
    q, k, v = inputs(1, (5, 6), 2, 32, half(device), device)
    near, near_lse = na2d(q, k, v, 3, scale=1, return_lse=True)
    far, far_lse = softmax_attention(q.flatten(1, 2), k[:, 0], v[:, 0], 1)
    far, far_lse = far.to(q.dtype).reshape(q.shape), far_lse.reshape(near_lse.shape)
    out, lse = merge_attentions([near, far], [near_lse, far_lse], torch_compile=False)
    expected, expected_lse = reference(q, k, v, 3, 1, 1, False, 1, k[:, 0], v[:, 0])
    assert_accurate(out, expected)
    torch.testing.assert_close(lse, expected_lse)


def test_torch_compile(device):
    outputs, lse_tensors, expected = parts(device, 3)
    torch.compiler.reset()
    compiled = torch.compile(merge_attentions, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(outputs, lse_tensors), expected)


def test_bad_inputs_say_what_is_accepted():
    with FakeTensorMode():
        out, lse = fake(2, 5, 3, 64), fake(2, 5, 3, dtype=torch.float32)
        for outputs, lse_tensors, message in (
            ([out], [lse], "two or more"),
            ([out, out], [lse], "not 2 and 1"),
            ([out, out.half()], [lse, lse], "one shape and dtype"),
            ([out, out], [lse, lse.half()], "must be float32"),
            ([out, out], [lse, lse.mT], r"must be \[2, 5, 3\], not \[2, 3, 5\]"),
            ([fake(2, 5, 3, 12)] * 2, [lse, lse], "multiple of 8, not 12"),
            ([lse] * 2, [lse] * 2, r"\[batch, tokens, heads, dim\]"),
        ):
            with pytest.raises(ValueError, match=message):
                merge_attentions(outputs, lse_tensors)
