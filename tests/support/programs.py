"""A program for each op, run on CPU tensors through the real launcher and the stand-in driver.

As a script, it is a worker that starts afresh for each line of JSON on stdin. No kernel runs, so
results mean nothing. Release 0.1.0 recorded `manifest_1_of_ops.json` from those that it had.
"""

import json
import sys
from functools import partial

import torch

import jitkern
from jitkern import ops
from jitkern._base import memo
from jitkern._cuda import device_cache as _device_cache
from jitkern._cuda import devices as _devices
from jitkern._cuda import driver as _driver
from jitkern._cuda import torch_state
from jitkern._declare import variant as _variant
from jitkern.ops import ltx2
from jitkern.ops.ltx2 import _guards, _qk_rope, _residual, _self_check, _swiglu
from tests.support.stand_ins import become_gpu_machine

GRID = (8, 16, 16)
SIZES = torch.tensor([64, 40], dtype=torch.int32)
MAP = torch.ones(1, 1, 2, 2, dtype=torch.bool)


def attention(make, dim):
    ops.attention(*make(3, 1, 1, 300, dim), return_lse=True)


def attention_in_8_bits(make, dim):
    ops.attention(*make(3, 1, 16, 4096, dim), torch.ones(4096, dtype=torch.bool), precision="8bit")


def neighborhood_attention_3d(make, dim):
    for size in (5, 7):
        ops.neighborhood_attention_3d(*make(3, 1, *GRID, 1, dim), (3, size, size))


def na1d(make, dim):
    ops.na1d(*make(3, 1, 300, 1, dim), 100, is_causal=True)


def na2d(make, dim):
    keys, values = make(2, 1, 5, 1, dim)
    ops.na2d(*make(3, 1, 20, 20, 1, dim), 4, 2, 2, False, None, keys, values, return_lse=True)


def na3d(make, dim, grid=GRID):
    ops.na3d(*make(3, 1, *grid, 9, dim), 6)


def na3d_on_an_awkward_grid(make, dim):
    na3d(make, dim, (9, 13, 13))


def merge_attentions(make, dim):
    ops.merge_attentions(make(2, 1, 3, 1, dim), torch.zeros(2, 1, 3, 1))


def fna3d(make, dim):
    ops.fna3d(*make(3, 1, 2048, 1, dim), shape=GRID, window=(3, 7, 7))


def block_sparse_attn(make, dim):
    ops.block_sparse_attn(*make(3, 1, 1, 128, dim), MAP, SIZES)


def block_sparse_attn_from_indices(make, dim):
    lists = torch.zeros(1, 1, 2, 1, dtype=torch.int32)
    ops.block_sparse_attn_from_indices(*make(3, 1, 1, 256, dim), lists, lists[..., 0], SIZES)


def block_sparse_attn_bshd(make, dim):
    ops.block_sparse_attn_bshd(*make(3, 1, 128, 1, dim), MAP, SIZES, 2)


def video_sparse_attn(make, dim):
    ops.video_sparse_attn(*make(3, 1, 1, 128, dim), SIZES, SIZES, 1)


def video_sparse_attn_3d(make, dim):
    ops.video_sparse_attn_3d(*make(3, 1, *GRID, 1, dim), sparsity=0.5)


def joint_video_sparse_attn(make, dim):
    ops.joint_video_sparse_attn(*make(3, 1, 70, 1, dim), grid=(2, 4, 8), after=[6], topk=1)


def routed_attention(make, dim):
    ops.routed_attention(*make(3, 1, 200, 1, dim))


def in_8_bits(make, dim):
    ops.video_sparse_attn_3d(*make(3, 1, *GRID, 1, dim), sparsity=0.5, precision="8bit")


def mean_pool_tiles(make, dim):
    ops.mean_pool_tiles(make(1, 128, 1, dim), SIZES, 64)


def map_to_index(make, dim):
    ops.map_to_index(MAP)


def fused_pack_qkv(make, dim):
    ops.fused_pack_qkv(*make(3, 1, 4, 1, dim), torch.arange(3))


def fused_scatter_to_padded(make, dim):
    ops.fused_scatter_to_padded(make(3, 1, dim), torch.arange(4), 1, 4)


def training(make, dim):
    with torch.enable_grad():
        qkv = make(3, 1, 128, 1, dim, requires_grad=True)
        packed = ops.fused_pack_qkv(*qkv, torch.arange(128))
        parts = [ops.na1d(*(x[None] for x in packed), n, return_lse=True) for n in (3, 100)]
        merged = ops.merge_attentions(*zip(*parts, strict=True))[0].transpose(1, 2)
        ops.video_sparse_attn(merged, merged, merged, SIZES, SIZES, 1).sum().backward()


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def try_qk_rms_norm_scale_rope_3d_exact(make, dim):
    tensors = *bf16(2, 1, 2, 2, 2, 1, 64), *bf16(2, 64)
    return ltx2.try_qk_rms_norm_scale_rope_3d_exact(*tensors, 1e-6, 1.0, (16, 24, 24), 1e4)


def try_residual_rms_norm_modulate_exact(make, dim):
    return ltx2.try_residual_rms_norm_modulate_exact(*bf16(3, 1, 2, 256), *bf16(3, 256), 1e-6)


def try_residual_add3_exact(make, dim):
    return ltx2.try_residual_add3_exact(*bf16(4, 8))


def try_swiglu_tiled_exact(make, dim):
    return ltx2.try_swiglu_tiled_exact(bf16(1, 600, 256), *bf16(2, 1024, 256), bf16(256, 1024))


def resolve_ltx2_vae_operators(make, dim):
    operators = ltx2.resolve_ltx2_vae_operators("cuda:0")
    return operators and operators.residual_add(*bf16(4, 8))


def resolved_fna(make, dim):
    """It calls the op only where the resolver offers it."""
    if (operators := ltx2.resolve_ltx2_vae_operators("cuda:0")) and operators.fna:
        operators.fna(*bf16(3, 1, 2048, 1, 64), shape=GRID, window=(3, 5, 5))


def declared(make, dim):
    from tests.kernels import family

    family.run(make(64))


def become_cuda():
    torch.set_num_threads(1)
    driver = become_gpu_machine(torch)
    torch.Tensor.is_cuda, torch.Tensor.get_device = True, lambda tensor: 0
    _devices.cuda_ordinal = _variant.cuda_ordinal = lambda device: 0
    _guards.nvidia_arch = lambda device: _driver.device_facts(0).arch
    _device_cache._tensors = lambda value: ()
    torch_state.is_capturing = lambda device: False
    _self_check.difference = lambda actual, expected: None
    _qk_rope.SAMPLE_SHAPE, _residual.SAMPLE_ROWS, _swiglu.TILE = (1, 2, 2, 3, 2, 64), 5, 512
    return driver


def run(driver, arch, calls, settings):
    memo.forget()
    driver["capability"], driver["launches"] = [arch, arch], 0
    jitkern.configure(**settings)
    declined = []
    try:
        with torch.no_grad():
            for name, dtype, dim in calls:
                make = partial(torch.zeros, dtype=getattr(torch, dtype))
                if globals()[name](make, dim) is None and name.startswith(("try_", "resolve_")):
                    declined.append(name)
    except jitkern.CacheMiss as miss:
        return {"miss": str(miss)}
    return {**jitkern.stats(), "launches": driver["launches"], "declined": declined}


if __name__ == "__main__":
    stand_in = become_cuda()
    for line in sys.stdin:
        print(json.dumps(run(stand_in, **json.loads(line))), flush=True)
