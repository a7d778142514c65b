"""Compares an op's gradients with those of fp32 autograd on a plain reference."""

import torch

from jitkern import ops
from jitkern.ops._block_sparse import fastvideo  # noqa: F401 (it registers one of `every_op`)
from tests.support import block_sparse as blocks
from tests.support import neighborhood as windows
from tests.support.devices import half

BOUND, FP32_BOUND = 0.01, 1e-5  # on each gradient's relative L2 error


def leaves(tensors, dtype=None):
    return [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def gradients(function, tensors, d_results):
    tensors = leaves(tensors)
    return torch.autograd.grad(as_tuple(function(*tensors)), tensors, d_results)


def assert_near(found, expected, bound=BOUND):
    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == theirs.shape and ours.isfinite().all(), i
        # The second term is for gradients that cancel, as those of a row with one key do.
        error, least = (ours.float() - theirs).norm(), 1e-5 * theirs.numel() ** 0.5
        assert error <= bound * theirs.norm() + least, (i, error / theirs.norm())


def check(op, reference, tensors, d_results=None, clean=None, bound=BOUND):
    """With normal gradients of the results, by default. The reference may get `clean` tensors."""
    ours, wide = leaves(tensors), leaves(clean or tensors, torch.float32)
    results = as_tuple(op(*ours))
    d_results = d_results or [torch.randn_like(x) for x in results]
    found = torch.autograd.grad(results, ours, d_results)
    expected = as_tuple(reference(*wide))
    assert [x.dtype for x in found] == [x.dtype for x in tensors]
    d_wide = [x.float().nan_to_num() for x in d_results]
    assert_near(found, torch.autograd.grad(expected, wide, d_wide, materialize_grads=True), bound)
    return found


def check_huge_logits(op, reference, tensors):
    """For attention with scale 1. Channel 0 adds one number to all of a row's logits."""
    q, k, v = (x.clone() for x in tensors)
    q, d_results = q / 4, [torch.randn_like(q)]
    signs, k[..., 0] = q[..., 0].sign(), 128

    q[..., 0] = 0
    expected = gradients(reference, [x.float() for x in (q, k, v)], [d_results[0].float()])
    q[..., 0] = signs * 256
    found = gradients(op, (q, k, v), d_results)
    assert_near(*([x[..., 1:] for x in each] for each in (found, expected)))

    for size in (640, 2**15):
        q[..., 0] = signs * size
        assert all(x.isnan().any() for x in gradients(op, (q, k, v), d_results))


def check_blocks(q, k, v, block_map, sizes, scale=None, **options):
    return check(
        lambda *qkv: ops.block_sparse_attn(*qkv, block_map, sizes, scale=scale),
        lambda *qkv: blocks.masked_attention(*qkv, block_map, sizes, scale),
        (q, k, v),
        **options,
    )


def check_video(device, sizes, q_sizes, topk, block=64, has_gate=True, **options):
    """With NaN in all padding, the output's gradient included."""
    q, k, v, _, sizes = blocks.make(device, sizes, len(q_sizes), block=block, **options)
    q_sizes = torch.tensor(q_sizes, device=device)
    padding = ~blocks.real_rows(q_sizes, block)[:, None]
    q, d_out, gate = (torch.randn_like(q).masked_fill(padding, torch.nan) for _ in range(3))
    tensors = [q, k, v, gate][: 3 + has_gate]
    return check(
        lambda *x: ops.video_sparse_attn(*x[:3], sizes, q_sizes, topk, block, *x[3:]),
        lambda *x: blocks.video_attention(*x[:3], sizes, q_sizes, topk, *x[3:], dtype=q.dtype),
        tensors,
        [d_out],
        clean=[x.nan_to_num() for x in tensors],
    )


def check_windows(
    device,
    grid,
    kernel_size,
    batch=1,
    heads=(1, 1),
    dim=32,
    more=0,
    dtype=torch.bfloat16,
    value_dim=None,
    **options,
):
    dtype = dtype if dtype == torch.float32 else half(device, dtype)

    def draw(*shape):
        return torch.randn(batch, *shape, dtype=dtype, device=device)

    tensors = [draw(*grid, heads[0], dim)]
    for tokens in [grid, [more]][: 1 + bool(more)]:
        tensors += draw(*tokens, heads[1], dim), draw(*tokens, heads[1], value_dim or dim)

    def through(function, **extra):
        def call(q, k, v, keys=None, values=None):
            additional = {"additional_keys": keys, "additional_values": values}
            return function(q, k, v, kernel_size, **options, **additional, **extra)

        return call

    op = windows.BY_RANK[len(grid)]
    bound = FP32_BOUND if dtype == torch.float32 else BOUND
    return check(through(op, return_lse=True), through(windows.reference), tensors, bound=bound)


def every_op(device, dtype, dim=64):
    """Small arguments for each of `torch.ops.jitkern` that has gradients, which they need."""

    def draw(count, *shape, dtype=dtype):
        return leaves(torch.randn(count, *shape, dtype=dtype, device=device))

    sizes, rows = (torch.tensor(x, device=device) for x in ([64, 9], [3, 0, -1, 3]))
    block_map = torch.ones(1, 1, 2, 2, dtype=torch.bool, device=device)
    lists = torch.ones(1, 1, 2, 1, dtype=torch.int32, device=device)
    padded, bshd, raster = (1, 1, 128, dim), (1, 128, 1, dim), (1, 3, 3, 4, 1, dim)
    options = (2, 3, 2), (1, 2, 1), (1, 1, 2), (False, False, True), 0.2, *draw(2, 1, 5, 1, dim)
    *qkv, gate = draw(4, *padded)
    parts = zip(draw(2, 1, 3, 1, dim), draw(2, 1, 3, 1, dtype=torch.float32), strict=True)
    layout = (1, 3, 4), (4, 4, 4), [5], []
    return {
        "block_sparse_attn": (*qkv, block_map, sizes, None, "16bit"),
        "block_sparse_attn_from_indices": (*qkv, lists, lists[..., 0], sizes, 0.1, "16bit"),
        "block_sparse_attn_bshd": (*draw(3, *bshd), block_map, sizes, 1, "16bit"),
        "block_sparse_attn_as_fastvideo": (*draw(3, *bshd), block_map, None, sizes, True),
        "video_sparse_attn_as_fastvideo": (*draw(3, *bshd), sizes, sizes, 1, 64, None, True),
        "mean_pool_tiles": (*draw(1, *bshd), sizes, 64),
        "video_sparse_attn": (*qkv, sizes, sizes, 1, 64, gate, "16bit"),
        "video_sparse_attn_3d": (*draw(3, *raster), 0.5, (4, 4, 4), None, "16bit"),
        "joint_video_sparse_attn": (*draw(3, 1, 17, 1, dim), None, *layout, 0.0, 1, "16bit"),
        "neighborhood_attention": (*draw(3, *raster), *options, False),
        "neighborhood_attention_3d": (*draw(3, *raster), (3, 1, 3), None),
        "fna3d": (*draw(1, 1, 64, 1, dim), *draw(2, *bshd), (3, 3, 4), (3, 1, 3)),
        "merge_attentions": ([x for part in parts for x in part],),
        "fused_pack_qkv": (*draw(3, 2, 2, 1, dim), rows),
        "fused_scatter_to_padded": (*draw(1, 5, 1, dim), rows, 2, 2),
    }
