import random
from functools import partial

import pytest
import torch

import jitkern
from jitkern.ops import merge_attentions, na2d
from tests.support.devices import ON_GPU
from tests.support.neighborhood import BY_RANK, assert_accurate, inputs, random_axis, sample
from tests.support.processes import assert_clean_under_sanitizer, cli

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_cache")]


def check_samples(q, k, v, window, *options):
    attention = partial(BY_RANK[q.dim() - 3], q, k, v, window, *options, scale=1)
    assert_accurate(*sample(out := attention(), q, k, v, window, 1, *options))
    assert torch.equal(out, attention())


@pytest.mark.parametrize("device", ON_GPU, indirect=True)
@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((70001,), (70001, 1, 1, True)),
        ((65536,), (2048,)),
        ((256, 256), (80, 16)),
        ((255, 257), (7, 1, 3)),
        ((30, 48, 80), ((18, 24, 24),)),
        ((30, 48, 80), ((18, 24, 24), (16, 8, 8), 1, (True, False, False))),
    ],
)
def test_many_work_tiles_in_each_block(device, grid, options, dim):
    check_samples(*inputs(1, grid, 2, dim, torch.bfloat16, device), *options)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("device", ON_GPU, indirect=True)
@pytest.mark.gpu(gigabytes=79)
def test_tensors_past_two_to_the_31(device):
    tensors = inputs(1, (1030, 2050), 8, 128, torch.bfloat16, device)
    assert tensors[0].numel() > 2**31
    check_samples(*tensors, 3, 1, 2)
    check_samples(*tensors, (1, 3), 1, (1030, 1))  # lines too far apart for a tensor map
    out, lse = na2d(*tensors, 3, return_lse=True)
    merged, _ = merge_attentions([tensors[0], out], [torch.full_like(lse, -torch.inf), lse])
    assert torch.equal(merged, out)


def test_after_warming_no_call_compiles():
    ops = "neighborhood_attention_3d,merge_attentions"
    cli("warm", "--arch", "native", "--op", ops, "--dtype", "fp16")
    jitkern.configure(strict=True)
    rng = random.Random(0)
    for _ in range(100):
        rank, dim, scale = rng.randint(1, 3), rng.choice([32, 64, 128]), rng.choice([1, -1])
        grid, *options = zip(*(random_axis(rng, 20) for _ in range(rank)), strict=True)
        tensors = inputs(1, grid, 1, dim, torch.float16, "cuda")
        out, lse = BY_RANK[rank](*tensors, *options, scale, return_lse=True)
        assert torch.equal(merge_attentions([out, out], [lse, lse])[0], out)


def test_opcheck():
    q, k, v = inputs(1, (6, 7), 2, 32, torch.bfloat16, "cuda")
    options = [3, 2], [1, 2], [2, 1], [True, False], None
    lse = torch.randn(q.shape[:-1], device="cuda")
    for op, args in (
        (torch.ops.jitkern.neighborhood_attention, (q, k, v, *options, None, None, False)),
        (torch.ops.jitkern.neighborhood_attention, (q, k, v, *options, k[:, 1], v[:, 2], True)),
        (torch.ops.jitkern.merge_attentions, ([q, lse, k, -lse],)),
    ):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


UNDER_SANITIZER = """
import torch, jitkern
from jitkern.ops import merge_attentions, na1d, na2d, na3d
from tests.support.neighborhood import inputs

for portable in (False, True):
    jitkern.configure(portable=portable)
    for dim, op, grid, options in (
        (32, na1d, (1001,), (100, 3, 7, True)),
        (64, na2d, (41, 37), (5, 2, (4, 3), (False, True))),
        (128, na3d, (7, 11, 13), (3, 1, 2, False)),
    ):
        q = inputs(2, grid, 4, dim, torch.bfloat16, "cpu")[0]
        _, k, v = inputs(2, grid, 2, dim, torch.bfloat16, "cpu")
        more = [x.cuda() for x in inputs(2, (131,), 2, dim, torch.bfloat16, "cpu")[1:]]
        out, lse = op(q.cuda(), k.cuda(), v.cuda(), *options, None, *more, return_lse=True)
        merge_attentions([out] * 5, [lse] * 5)[0].cpu()
"""


def test_clean_under_compute_sanitizer():
    assert_clean_under_sanitizer(UNDER_SANITIZER)
