"""Run by each rank under torchrun: patched models with Ulysses, against the same on one rank."""

import logging
import math
import os
import sys

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from torch.distributed import _functional_collectives as collectives

from jitkern.integrations.diffusers import (
    enable_attention,
    enable_sparse_attention,
    enable_wan_fusions,
)
from tests.support import models, video_models
from tests.support.ltx2_fixtures import pass_for_an_h100

# diffusers calls this method, which only an import of transformers adds.
logging.Logger.warning_once = logging.Logger.debug
device = sys.argv[1]
if device == "cpu":
    torch.set_num_threads(1)
    pass_for_an_h100(pytest.MonkeyPatch())
    torch.accelerator.device_count = lambda: 1  # by which diffusers divides the rank
else:
    torch.cuda.init()  # or the mesh would give each rank a GPU of its own
    gather = collectives.all_gather_tensor  # which gloo has only for the host's tensors
    collectives.all_gather_tensor = lambda x, *args, **kwargs: gather(
        x.cpu(), *args, **kwargs
    ).cuda()
dist.init_process_group("gloo")  # NCCL refuses two ranks on one GPU
mesh = dist.init_device_mesh(device, (1, 2), mesh_dim_names=("ring", "ulysses"))

# gloo cannot gather uneven shares of the tokens, so only MiniMax-H3's heads may be uneven.
for name, is_uneven, patches_first in [("wan", False, True), ("minimax_h3", True, False)]:
    case = video_models.CASES[name](device)
    gates, stock = video_models.random_gates(case), case.run()
    if name == "wan":
        enable_wan_fusions(case.model)
    patch = enable_sparse_attention(case.model, topk=2, gates=gates, dense_layers=[1])
    alone, gradients = case.run(), case.gradients() if name == "wan" else None
    patch.set_schedule(threshold=math.inf)
    routed = case.run()
    patch.set_schedule(topk=2, dense_layers=[1])
    if not patches_first:
        patch.remove()
    case.model.enable_parallelism(
        config=ContextParallelConfig(ulysses_degree=2, ulysses_anything=is_uneven, mesh=mesh)
    )
    if not patches_first:
        patch = enable_sparse_attention(case.model, topk=2, gates=gates, dense_layers=[1])
    error = models.relative_error(case.run(), alone)
    assert error < models.LAYER_TOLERANCE, (name, error)
    if gradients is not None:
        dist.all_reduce(summed := case.gradients().float().cpu())
        assert models.relative_error(summed, gradients.cpu()) < models.WAN_TOLERANCE
    patch.set_schedule(threshold=math.inf)
    assert models.relative_error(case.run(), routed) < models.LAYER_TOLERANCE, name
    patch.remove()
    assert (
        models.relative_error(case.run(), stock)
        < models.WAN_TOLERANCE
        < models.relative_error(alone, stock)
    )
    print(f"{name} agrees on rank {dist.get_rank()}", flush=True)

for split, shape in [({"ulysses_degree": 2}, (1, 2)), ({"ring_degree": 2}, (2, 1))]:
    case = video_models.wan(device)
    stock, mesh = (
        case.run(),
        dist.init_device_mesh(device, shape, mesh_dim_names=("ring", "ulysses")),
    )
    enable_attention(case.model)
    case.model.enable_parallelism(config=ContextParallelConfig(**split, mesh=mesh))
    assert models.relative_error(case.run(), stock) < models.WAN_TOLERANCE, split
dist.destroy_process_group()
# gloo's threads live on, and abort the process if they free a tensor while Python shuts down.
os._exit(0)
