import itertools
import random

import pytest
import torch

from jitkern import ops
from tests.support import neighborhood as windows
from tests.support.devices import half
from tests.support.gradients import check, check_huge_logits, check_windows

OPTIONS = ("kernel_size", "stride", "dilation", "is_causal")


def test_random_problems(device):
    rng, is_small = random.Random(1), device == "cpu"
    for case in range(9 if is_small else 90):
        rank = case % 3 + 1
        most = ((150, 12, 5) if is_small else (900, 40, 13))[rank - 1]
        grid, *options = zip(*(windows.random_axis(rng, most) for _ in range(rank)), strict=True)
        key_heads = 1 if is_small else rng.randint(1, 2)
        check_windows(
            device,
            grid,
            batch=1 if is_small else rng.randint(1, 2),
            heads=(key_heads * (1 if is_small else rng.randint(1, 3)), key_heads),
            dim=32 if is_small else rng.choice([32, 64, 128]),
            more=rng.choice([0, 0, 1, 70]),
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            **dict(zip(OPTIONS, options, strict=True)),
        )


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_each_keys_queries_are_those_that_see_it(device):
    """The kernel's own rule, for every window and stride on short lines."""
    import triton
    import triton.language as tl

    from jitkern._builtin.neighborhood_backward import PORTABLE
    from jitkern._compilers.modules import imported

    with imported(PORTABLE.variants()[0].key(90).files) as module:
        globals().update(tl=tl, met=module.met)

        @triton.jit
        def probe(out, length, window, stride, causal):
            keys = tl.arange(0, 16)
            first, end = met(keys, length, window, stride, causal, True)  # noqa: F821
            tl.store(out + 2 * keys, first)
            tl.store(out + 2 * keys + 1, end)

        for stride, window, length in itertools.combinations_with_replacement(
            (1, 2, 3, 4, 7, 11), 3
        ):
            for causal in (0, 1):
                probe[(1,)](
                    found := torch.empty(16, 2, dtype=torch.int32), length, window, stride, causal
                )
                queries = torch.arange(length)[:, None]
                mask = (found[:length, 0] <= queries) & (queries < found[:length, 1])
                assert torch.equal(mask, windows.axis_mask(length, window, stride, 1, causal))


def test_grouped_heads_and_more_additional_keys_than_queries(device):
    check_windows(device, (3, 4), 3, batch=2, heads=(4, 2), more=70, scale=-0.3)


def test_large_logits(device):
    check_windows(device, (9, 10), 7, dim=64, scale=1.0)


def test_huge_logits_give_the_right_gradients_or_nan(device):
    check_huge_logits(
        lambda *x: ops.na1d(*x, 9, scale=1),
        lambda *x: windows.reference(*x, 9, scale=1)[0],
        torch.randn(3, 1, 40, 1, 32, dtype=half(device), device=device),
    )


def test_no_additional_keys_get_empty_gradients(device):
    q, k, v = windows.inputs(1, (9,), 1, 32, half(device), device)
    check(
        lambda *x: ops.na1d(*x[:3], 3, additional_keys=x[3], additional_values=x[4]),
        lambda *x: windows.reference(*x[:3], 3)[0],
        (q, k, v, k[:, :0], v[:, :0]),
    )


def test_neighborhood_attention_3d_in_a_fused_projection(device):
    qkv = torch.randn(1, 3, 5, 6, 3, 2, 64, dtype=half(device), device=device)
    check(
        lambda x: ops.neighborhood_attention_3d(*x.unbind(4), (3, 3, 5)),
        lambda x: windows.masked_attention(*x.unbind(4), (3, 3, 5), None),
        [qkv],
    )


def test_fna3d_gives_its_padding_zeros(device):
    grid, window = (3, 5, 9), (3, 3, 5)
    tensors = windows.inputs(1, grid, 1, 64, half(device), device)

    def reference(*tiled):
        tiles = windows.QUERY_TILE, windows.KEY_TILE, windows.KEY_TILE
        qkv = (windows.from_tiles(x, grid, tile) for x, tile in zip(tiled, tiles, strict=True))
        return windows.to_tiles(windows.masked_attention(*qkv, window, 1), tiles[0])

    op = lambda *x: ops.fna3d(*x, shape=grid, window=window)  # noqa: E731
    check(op, reference, tiled := windows.tile_inputs(*tensors))
    windows.assert_accurate(op(*(x.requires_grad_() for x in tiled)), reference(*tiled))


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 72), (torch.float32, 8)])
def test_merge_attentions(device, dtype, dim):
    """Five parts. One has no keys and holds NaN, and in one row none has any."""
    outputs = torch.randn(5, 2, 19, 3, dim, dtype=dtype, device=device)
    lse = 3 * torch.randn(5, 2, 19, 3, device=device)
    clean, lse[2], lse[:, 1, 4] = outputs.clone(), -torch.inf, -torch.inf
    outputs[2] = torch.nan

    def reference(outputs, lse):
        lse = lse.masked_fill(lse.isinf(), -torch.inf)
        return (
            outputs * lse.softmax(0).nan_to_num()[..., None].where(lse.isfinite()[..., None], 0)
        ).sum(0), lse.logsumexp(0)

    op = lambda outputs, lse: ops.merge_attentions(list(outputs), list(lse))  # noqa: E731
    check(op, reference, (outputs, lse), clean=(clean, lse))


@pytest.mark.parametrize("size", [1e6, -1e30])
def test_merge_attentions_with_huge_logits(device, size):
    outputs, lse = (torch.randn(3, 1, 9, 2, *dim, device=device) for dim in ([8], []))
    check(
        lambda outputs, lse: ops.merge_attentions(list(outputs), list(lse))[0],
        lambda outputs, lse: (outputs * lse.softmax(0)[..., None]).sum(0),
        (outputs, lse + size),
    )


def test_merged_parts_train_as_attention_over_all_their_keys(device):
    q, k, v, keys, values = torch.randn(5, 1, 20, 2, 32, dtype=half(device), device=device)

    def op(q, k, v, keys, values):
        parts = (
            ops.na1d(q, k, v, 5, return_lse=True),
            ops.na1d(q, keys, values, 20, return_lse=True),
        )
        return ops.merge_attentions(*zip(*parts, strict=True))

    def reference(q, k, v, keys, values):
        return windows.reference(q, k, v, 5, additional_keys=keys, additional_values=values)

    check(op, reference, (q, k, v, keys, values))


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"), [(torch.float32, 64, 64), (torch.bfloat16, 24, 136)]
)
def test_fp32_and_heads_of_any_size(device, dtype, dim, value_dim):
    options = {"heads": (2, 1), "more": 3, "dim": dim, "value_dim": value_dim, "dtype": dtype}
    check_windows(device, (5, 9), (3, 4), stride=(1, 2), **options)
