import math

import pytest
import torch
import torch.nn.functional as F

from jitkern import ops
from tests.support import block_sparse as blocks
from tests.support.block_sparse import make, real_rows
from tests.support.devices import both_kernels, half
from tests.support.gradients import check, check_blocks, check_huge_logits, check_video, gradients


@both_kernels
def test_random_problems(device):
    for problem in blocks.random_problems(device, 3 if device == "cpu" else 30, device != "cpu"):
        check_blocks(*problem)


@both_kernels
@pytest.mark.parametrize("dim", [64, 128])
def test_padding_and_keys_that_nobody_sees_get_zeros(device, dim):
    """Block 2 is empty and block 4 never chosen. Row 1 chooses nothing, and row 2 no real key."""
    q, k, v, block_map, sizes = make(device, [64, 9, 0, 41, 64], rows=5, dim=dim, density=1)
    block_map[..., 4], block_map[:, :, 1:3], block_map[:, :, 2, 2] = False, False, True
    dq, dk, dv = check_blocks(q, k, v, block_map, sizes)
    unseen = ~real_rows(sizes * block_map[0, 0, 0], 64)
    assert not (dq[:, :, 64:192].any() or dk[:, :, unseen].any() or dv[:, :, unseen].any())


@both_kernels
@pytest.mark.parametrize("block", [64, 128])
def test_queries_after_a_blocks_last_gradient_may_hold_nan(device, block):
    """Heads differ in where that is, and one row counts only through its lse."""
    q, k, v, block_map, sizes = make(
        device, [block, 23], 3, heads=2, dim=64, block=block, density=1
    )
    ends = torch.tensor([[block, 0, 21], [7, block - 15, 32]], device=device)
    real = torch.stack([real_rows(head, block) for head in ends])[None]
    d_out, d_lse = torch.randn_like(q) * real[..., None], torch.randn(real.shape, device=device)
    d_out[0, 1, 6], d_lse = 0, d_lse * real
    padded = q.masked_fill(~real[..., None], torch.nan)
    dq, _, _ = check_blocks(
        padded, k, v, block_map, sizes, d_results=[d_out, d_lse], clean=[q, k, v]
    )
    assert not dq[~real].any() and dq[0, 1, 6].any()


@both_kernels
def test_grouped_heads_with_one_map_and_lists_in_any_order(device):
    q, k, v, _, sizes = make(device, [64, 30, 64], batch=2, heads=4, key_heads=2, dim=64, rows=1)
    lists = torch.tensor([[[[2, 0, 7]]]], device=device)
    block_map = torch.tensor([[True, False, True]], device=device)
    check(
        lambda *x: ops.block_sparse_attn_from_indices(*x, lists, lists[..., 0], sizes),
        lambda *x: blocks.masked_attention(*x, block_map, sizes),
        (q, k, v),
    )


@both_kernels
@pytest.mark.parametrize("scale", [0.7, -0.1, 0.0])
def test_scales(device, scale):
    check_blocks(*make(device, [64, 50], rows=1, dim=64, density=1), scale=scale)


@both_kernels
def test_large_logits(device):
    """They spread over 8 nats around hundreds, of either sign, where a scaled K would be noise."""
    q, k, v, block_map, sizes = make(device, [64, 40, 64], rows=2, density=1)
    q, k = 3 * q, 3 * k
    q[..., 0], k[..., 0] = 1500 * q[..., 0].sign(), 1 + k[..., 0] / 100
    check_blocks(q, k, v, block_map, sizes)


@both_kernels
def test_huge_logits_give_the_right_gradients_or_nan(device):
    q, k, v, block_map, sizes = make(device, [64, 40], rows=1, dim=64, density=1)
    check_huge_logits(
        lambda *x: ops.block_sparse_attn(*x, block_map, sizes, scale=1)[0],
        lambda *x: blocks.masked_attention(*x, block_map, sizes, 1)[0],
        (q, k, v),
    )


def test_huge_logits_between_the_means_give_nan(device):
    """With a top-k of 0, there are no others."""
    q, k, v, _, sizes = make(device, [64, 64], dim=64)
    q[..., 0], k[..., 0] = 4e3, 4e3
    op = lambda *x: ops.video_sparse_attn(*x, sizes, sizes, 0)  # noqa: E731
    assert all(x.isnan().all() for x in gradients(op, (q, k, v), [torch.randn_like(q)]))


@both_kernels
def test_a_nan_in_a_real_row_reaches_the_gradients(device):
    """A loss scaler relies on that."""
    q, k, v, block_map, sizes = make(device, [64], rows=1, dim=64, density=1)
    d_out = torch.zeros_like(q)
    d_out[0, 0, 63, 5] = torch.nan
    op = lambda *x: ops.block_sparse_attn(*x, block_map, sizes)[0]  # noqa: E731
    assert all(x.isnan().any() for x in gradients(op, (q, k, v), [d_out]))


@both_kernels
@pytest.mark.parametrize("logical", [0, 2, 3])
def test_bshd_in_a_fused_projection(device, logical):
    sizes = torch.tensor([64, 17, 64], device=device)
    block_map = torch.rand(2, 2, 3, 3, device=device) < 0.8
    qkv = torch.randn(2, 192, 3, 2, 64, dtype=half(device), device=device)

    def reference(qkv):
        seen = F.pad(block_map[..., :logical, :logical], (0, 3 - logical) * 2)
        return blocks.masked_attention(*qkv.permute(2, 0, 3, 1, 4), seen, sizes)[0].transpose(1, 2)

    check(
        lambda x: ops.block_sparse_attn_bshd(*x.unbind(2), block_map, sizes, logical),
        reference,
        [qkv],
    )


@both_kernels
def test_an_expanded_gradient_and_expanded_keys(device):
    q, k, v, block_map, sizes = make(device, [64, 33], heads=2, key_heads=1, dim=64, density=1)

    def through(attend):
        return lambda q, *x: attend(q, *(y.expand(-1, 2, -1, -1) for y in x), block_map, sizes)[0]

    for d_out in (torch.ones_like(q[0, 0, 0, 0]), torch.randn_like(q[0, 0, 0])):
        functions = map(through, (ops.block_sparse_attn, blocks.masked_attention))
        check(*functions, (q, k, v), [d_out.expand(q.shape)])


def test_no_queries_give_the_keys_zeros(device):
    q, k, v, block_map, sizes = make(device, [64], rows=0)
    assert not any(x.any() for x in check_blocks(q, k, v, block_map, sizes))


@both_kernels
@pytest.mark.parametrize(
    ("block", "topk", "has_gate", "key_heads"),
    [(64, 2, True, 1), (128, 1, False, 2), (64, 0, True, 2)],
)
def test_video(device, block, topk, has_gate, key_heads):
    """With a top-k of 0, all of the gradient comes through the means."""
    sizes, q_sizes = [block, 3, 0, block - 20], [block, 0, 5]
    options = {"heads": 2, "key_heads": key_heads, "dim": 64 if device == "cpu" else 128}
    dq, *_ = check_video(device, sizes, q_sizes, topk, block, has_gate, **options)
    assert not dq[:, :, block + block + 5 :].any()


def test_means_past_one_slice(device):
    check_video(device, [2] * 66, [3] * 65, 0, dim=64)


@both_kernels
@pytest.mark.parametrize(
    ("before", "after", "has_gate", "tile"),
    [((), (), True, (2, 8, 8)), ((9,), (70, 0), True, (4, 4, 4)), ((), (5,), False, (4, 4, 4))],
)
def test_tokens_in_plain_order(device, before, after, has_gate, tile):
    grid = (3, 5, 6)
    tokens = sum(before) + math.prod(grid) + sum(after)
    tensors = [
        torch.randn(1, tokens, heads, 64, dtype=half(device), device=device)
        for heads in (2, 1, 1, 2)[: 3 + has_gate]
    ]

    def op(q, k, v, gate=None):
        if before or after:
            places = {"grid": grid, "before": before, "after": after}
            return ops.joint_video_sparse_attn(q, k, v, gate=gate, topk=1, **places)
        q, k, v, gate = (x.unflatten(1, grid) for x in (q, k, v, gate))
        return ops.video_sparse_attn_3d(q, k, v, gate=gate, topk=1, tile_size=tile).flatten(1, 3)

    def reference(*x):
        return blocks.joint_attention(
            *x[:3], grid, before, after, 1, tile, *x[3:], dtype=half(device)
        )

    check(op, reference, tensors)
    assert torch.equal(op(*tensors), op(*(x.clone().requires_grad_() for x in tensors)))


def test_mean_pool_tiles(device):
    _, k, _, _, sizes = make(device, [64, 0, 7])
    check(
        lambda x: ops.mean_pool_tiles(x.transpose(1, 2), sizes, 64),
        lambda x: blocks.block_means(x, sizes),
        [k],
    )
