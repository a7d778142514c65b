"""The problems that block_sparse.py times, and other libraries' ways to solve them."""

import math
import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import jitkern
from jitkern import ops

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import block_sparse as plain

DIM = 128
CUDNN, FASTVIDEO, FLEX = "cuDNN", "FastVideo", "FlexAttention"
KPAGE, SPLITS, FP8 = "cuDNN, KPage", "cuDNN, kv_splits", "cuDNN, FP8"

compiled_flex = torch.compile(flex_attention, dynamic=False)


@dataclass(frozen=True)
class Case:
    grid: tuple[int, int, int]
    tile: tuple[int, int, int]
    heads: int
    topk: int
    mask: str = "random"

    def __str__(self) -> str:
        return f"{self.grid}, blocks of {math.prod(self.tile)}, {self.mask}"


class Problem:
    """Normal data, and the top-k of normal scores, less the tiles' distance for a local mask."""

    def __init__(self, case: Case, whole_blocks: bool = False) -> None:
        torch.manual_seed(0)
        metadata = ops.build_vsa_metadata(case.grid, case.tile)
        sizes, self.block = metadata["variable_block_sizes"].int(), metadata["max_block_size"]
        self.sizes = torch.full_like(sizes, self.block) if whole_blocks else sizes
        self.real = plain.real_rows(self.sizes, self.block)
        qkv = torch.randn(
            3, 1, case.heads, len(self.real), DIM, dtype=torch.bfloat16, device="cuda"
        )
        # FastVideo's block means need the padding to be zero.
        self.qkv = tuple(qkv.mul_(self.real[:, None]))

        axes = (torch.arange(n, device="cuda") for n in metadata["num_tiles"])
        places = torch.cartesian_prod(*axes).float()
        scores = torch.randn(1, case.heads, len(places), len(places), device="cuda")
        if case.mask == "local":
            scores -= torch.cdist(places, places)
        self.lists = scores.topk(case.topk).indices.sort().values.int()
        self.counts = torch.full_like(self.lists[..., 0], case.topk)

    def useful_flops(self, lists=None) -> float:
        chosen = self.lists if lists is None else lists
        return 4 * self.block * DIM * self.sizes[chosen].sum().item()

    def error(self, out, sees_padding: bool = False) -> float:
        """The relative L2 error from fp32 attention, on the real rows of 32 query blocks."""
        q, k, v = self.qkv
        blocks, results, references = len(self.sizes), [], []
        for i in range(32):
            head, block = i * q.shape[1] // 32, i * (blocks - 1) // 31
            chosen = self.lists[0, head, block]
            sizes = self.sizes[chosen] + self.block * sees_padding
            rows = slice(block * self.block, block * self.block + self.sizes[block])
            keys, values = (
                x[0, head].view(blocks, -1)[chosen].view(-1, DIM).float() for x in (k, v)
            )
            scores = q[0, head, rows].float() @ keys.T / DIM**0.5
            scores.masked_fill_(~plain.real_rows(sizes, self.block), -torch.inf)
            references.append(scores.softmax(-1) @ values)
            results.append(out[0, head, rows])
        reference = torch.cat(references)
        return ((torch.cat(results) - reference).norm() / reference.norm()).item()

    def last_gradients(self, d_out):
        """Those of the last head's Q, K and V, by fp32 autograd on 32 query blocks at a time."""
        q, k, v = leaves = [x[0, -1].float().requires_grad_() for x in self.qkv]
        for rows in torch.arange(len(self.sizes), device="cuda").split(32):
            queries, d_rows = (x.unflatten(0, (-1, self.block))[rows] for x in (q, d_out[0, -1]))
            chosen = self.lists[0, -1, rows]
            keys, values, real = (
                x.unflatten(0, (-1, self.block))[chosen].flatten(1, 2) for x in (k, v, self.real)
            )
            scores = (queries @ keys.mT / DIM**0.5).masked_fill(~real[:, None], -torch.inf)
            (scores.softmax(-1) @ values).backward(d_rows.float())
        return [x.grad for x in leaves]


def installed() -> set[str]:
    found = {FLEX}
    if jitkern.device_info().arch == 90:
        if find_spec("fastvideo_kernel"):
            found.add(FASTVIDEO)
        if find_spec("cudnn") and find_spec("cudnn.block_sparse_attention"):
            found.add(CUDNN)
    return found


def cudnn(p: Problem):
    """KPage's layout is made beforehand. At block 128 it also skips the padding of the queries."""
    from cudnn.block_sparse_attention import BSA

    choices, block = (p.lists, p.lists.shape[-1], p.sizes), {"sparse_block_size": p.block}
    padding = {"q_block_sizes": p.sizes} if p.block == 128 else {}
    layout = BSA.kpage_prepare_layout(*choices, **block, **padding)

    def forward(**how):
        attend = BSA.block_sparse_attention_forward
        return lambda: attend(*p.qkv, *choices, **block, **how)["o_tensor"]

    return {CUDNN: forward(), KPAGE: forward(kpage=layout), SPLITS: forward(kv_splits="auto")}


def cudnn_backward(p: Problem, d_out):
    """Its lists are inverted in each call, as ours are. KPage's layout is made beforehand."""
    from cudnn.block_sparse_attention import BSA

    choices, block = (p.lists, p.lists.shape[-1], p.sizes), {"sparse_block_size": p.block}
    results = BSA.block_sparse_attention_forward(*p.qkv, *choices, **block)
    tensors = d_out, *p.qkv, results["o_tensor"], results["lse_tensor"]

    def backward(**how):
        found = BSA.block_sparse_attention_backward(*tensors, *choices, **block, **how)
        return [found[f"d{x}_tensor"] for x in "qkv"]

    if p.block == 64:  # for which KPage has no backward pass
        return {CUDNN: backward}
    layout = BSA.kpage_prepare_layout(*choices, **block, q_block_sizes=p.sizes, with_backward=True)
    return {CUDNN: backward, KPAGE: partial(backward, kpage=layout)}


def cudnn_fp8(p: Problem):
    from cudnn.block_sparse_attention import BSA

    attend, topk = BSA.block_sparse_attention_fp8_forward, p.lists.shape[-1]
    return lambda: attend(*p.qkv, p.lists, topk, sparse_block_size=p.block)["o_tensor"]


def cudnn_dense(p: Problem):
    def run():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*p.qkv)

    return run


def full_lists(p: Problem):
    """As long as the map is wide, which FastVideo and FlexAttention expect."""
    return torch.nn.functional.pad(p.lists, (0, len(p.sizes) - p.lists.shape[-1]))


def fastvideo(p: Problem):
    from fastvideo_kernel._C.fastvideo_kernel_ops import block_sparse_fwd

    lists = full_lists(p)
    return lambda: block_sparse_fwd(*p.qkv, lists, p.counts, p.sizes)[0]


def flex(p: Problem):
    """With no mask for the padding, which flatters it."""
    lists, none = full_lists(p), torch.zeros_like(p.counts)
    mask = BlockMask.from_kv_blocks(
        none, lists.clone(), p.counts, lists, BLOCK_SIZE=p.block, compute_q_blocks=False
    )
    options = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4} if p.block == 64 else None
    return lambda: compiled_flex(*p.qkv, block_mask=mask, kernel_options=options)
