"""The layers that hosts.py runs, each built and called as its host does, on one GPU."""

import gc
import hashlib
import math
import os
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from filelock import FileLock
from timing import device_ms
from torch import Tensor
from triton.runtime import Autotuner

from jitkern.ops._shared.plan import Plan
from tests.support import block_sparse, routed

DEVICE, DTYPE = "cuda", torch.bfloat16
GRID, HEADS, DIM = (21, 30, 52), 12, 128  # Wan 2.1 1.3B at 480p
IN_16_BITS, IN_8_BITS = 0.01, 0.05
ONE_RANK = SimpleNamespace(
    world_size=1,
    rank_in_group=0,
    ulysses_world_size=1,
    ring_world_size=1,
    all_to_all_4D=lambda x, *axes, **named: x,
)


class Case(NamedTuple):
    run: Callable[[], Tensor]
    reference: Callable[[], Tensor]  # of the first heads, or of all
    bound: float = IN_16_BITS
    has_ties: bool = False  # so that a few rows may choose other blocks, and the median row counts


Cases = dict[str, tuple[tuple[str, ...], Callable[[], Case]]]  # with the modes that each is for
PACKAGES, BACKENDS, BOTH = ("real", "provided"), ("backends",), ("real", "provided", "backends")


@cache
def inputs() -> list[Tensor]:
    """Q, K, V and a gate."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    shape = 4, 1, math.prod(GRID), HEADS, DIM
    return list(torch.randn(shape, generator=generator, dtype=DTYPE, device=DEVICE))


def tiles(tile: tuple[int, ...]) -> int:
    return math.prod(-(-n // side) for n, side in zip(GRID, tile, strict=True))


def sparse_case(run: Callable[[], Tensor], tile: tuple[int, ...]) -> Case:
    """No host has a reference of its own for this, nor for routed attention."""
    q, k, v, gate = (x[:, :, :1] for x in inputs())
    args = q, k, v, GRID, [], [], math.ceil((1 - 0.8) * tiles(tile)), tile, gate
    return Case(run, partial(block_sparse.joint_attention, *args), has_ties=True)


def routed_case(run: Callable[[], Tensor], threshold: float, bound: float = IN_16_BITS) -> Case:
    first = [x[:, :, :1] for x in inputs()[:3]]
    return Case(run, lambda: routed.reference(*first, threshold)[0], bound, has_ties=True)


def vllm_omni() -> Cases:
    from vllm_omni.diffusion.attention.backends import abstract, sdpa
    from vllm_omni.diffusion.attention.layer import Attention
    from vllm_omni.diffusion.config import set_current_diffusion_config
    from vllm_omni.diffusion.data import AttentionConfig
    from vllm_omni.diffusion.models.minimax_h3.attention.fastvideo_h3 import MiniMaxH3VSAImpl
    from vllm_omni.plugins import load_omni_general_plugins

    load_omni_general_plugins()
    shape = {"num_heads": HEADS, "head_size": DIM, "causal": False, "softmax_scale": DIM**-0.5}

    def layer(backend: str, metadata=None, overrides=None, **options):
        config = SimpleNamespace(
            diffusion_attention_config=AttentionConfig({"backend": backend, **options}),
            parallel_config=SimpleNamespace(ring_degree=1),
        )
        with set_current_diffusion_config(config):
            made = Attention(**shape, prefix="blocks.5.attn", impl_overrides=overrides)
        return partial(made, *inputs()[:3], metadata)

    def reference(metadata=None):
        return partial(sdpa.SDPAImpl(**shape).forward, *inputs()[:3], metadata)

    def masked() -> Case:
        tokens = torch.arange(math.prod(GRID), device=DEVICE)
        metadata = abstract.AttentionMetadata(attn_mask=tokens[None] < len(tokens) - 100)
        return Case(layer("TORCH_SDPA", metadata), reference(metadata))

    def sparse(share: float, **extra):
        metadata = abstract.AttentionMetadata(extra={"vsa_dit_seq_shape": GRID, **extra})
        topk = math.ceil(share * tiles((4, 8, 8)))
        return layer("FASTVIDEO_VSA", metadata, fastvideo_vsa_topk=topk)

    def h3() -> Case:
        prefix, grid = GRID[1] * GRID[2], (GRID[0] - 1, *GRID[1:])
        video = abstract.VideoTokenSpan(prefix, grid, "target")
        metadata = abstract.AttentionMetadata(
            extra={"vsa_h3_prefix_segments": [prefix]},
            video_layout=abstract.VideoTokenLayout(video_spans=(video,)),
        )
        overrides = {"FASTVIDEO_VSA": MiniMaxH3VSAImpl}
        run = layer("FASTVIDEO_VSA", metadata, overrides, fastvideo_vsa_topk=tiles((4, 4, 4)))
        return Case(run, reference())

    def routing(sparsity: float):
        return layer("RAINFUSION_ATTN", block_sparse={"sparsity": sparsity})

    return {
        "SAGE_ATTN": (PACKAGES, lambda: Case(layer("SAGE_ATTN"), reference(), IN_8_BITS)),
        "TORCH_SDPA": (("real", "backends"), lambda: Case(layer("TORCH_SDPA"), reference())),
        "TORCH_SDPA, masked": (("real", "backends"), masked),
        "FASTVIDEO_VSA, all kept": (
            BOTH,
            lambda: Case(sparse(1, preserve_vsa_all_blocks=True), reference()),
        ),
        "FASTVIDEO_VSA": (
            BOTH,
            lambda: sparse_case(sparse(1 - 0.8, gate_compress=inputs()[3]), (4, 8, 8)),
        ),
        "FASTVIDEO_VSA, MiniMax-H3, all kept": (BOTH, h3),
        "routed, all kept": (BACKENDS, lambda: Case(routing(1e-15), reference())),
        "routed": (BACKENDS, lambda: routed_case(routing(0.841345), 1.0)),
    }


def _in_context(set_context: Callable, metadata: object, layer: Callable, *args, **kwargs):
    def run() -> Tensor:
        with set_context(current_timestep=20, attn_metadata=metadata):
            out = layer(*args, **kwargs)
        return out[0] if isinstance(out, tuple) else out

    return run


def _vsa_metadata(builder: Callable, sparsity: float) -> object:
    return builder().build(20, GRID, (1, 1, 1), sparsity, torch.device(DEVICE))


def sglang() -> Cases:
    from sglang.multimodal_gen.runtime.distributed import parallel_state
    from sglang.multimodal_gen.runtime.layers.attention import layer as layers
    from sglang.multimodal_gen.runtime.layers.attention.backends import sdpa, video_sparse_attn
    from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
    from sglang.multimodal_gen.runtime.models.vaes.cosmos3_lidar import layers as lidar
    from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum, plugins
    from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args

    plugins.apply_plugin_hooks()
    parallel_state._SP = ONE_RANK
    server_args = object.__new__(ServerArgs)  # its defaults, with no model
    server_args.kv_gather_degree = 1
    set_global_server_args(server_args)
    in_context = partial(_in_context, set_forward_context)

    def build(kind: type, backend: str):
        with mock.patch.object(layers, "get_compute_dtype", lambda: DTYPE):
            return kind(HEADS, DIM, required_attention_backend=AttentionBackendEnum[backend])

    def layer(backend: str):
        return in_context(None, build(layers.LocalAttention, backend), *inputs()[:3])

    def reference():
        return partial(sdpa.SDPAImpl(HEADS, DIM, False, DIM**-0.5).forward, *inputs()[:3], None)

    def sparse(sparsity: float, gate: Tensor):
        metadata = _vsa_metadata(video_sparse_attn.VideoSparseAttentionMetadataBuilder, sparsity)
        made = build(layers.UlyssesAttention_VSA, "VIDEO_SPARSE_ATTN")
        return in_context(metadata, made, *inputs()[:3], gate_compress=gate)

    def routing(**config):
        def run(attend=layer("SOL_ATTN")) -> Tensor:  # noqa: B008
            server_args.attention_backend_config = config
            return attend()

        return run

    def neighborhood() -> Case:
        """In fp32, against its FlexAttention."""
        torch.manual_seed(0)
        with torch.device(DEVICE):
            made = lidar.LidarNeighborhoodAttention(256, 4, (5, 7), (1, 2), (4, 16))
            for weight in made.parameters():
                weight.normal_(std=0.1)
            x, coords = torch.randn(1, *GRID[1:], 256), torch.rand(1, 2, *GRID[1:])

        def run(uses_natten: str) -> Tensor:
            variables = {"SGLANG_DIFFUSION_COSMOS3_LIDAR_USE_NATTEN": uses_natten}
            with mock.patch.dict(os.environ, variables):
                return made(x, coords) - x

        eager = torch.compiler.set_stance("force_eager")
        return Case(partial(run, "1"), eager(partial(run, "0")), 1e-4)

    def with_no_gate() -> Case:
        return Case(sparse(0.0, torch.zeros_like(inputs()[3])), reference())

    return {
        "sage_attn": (PACKAGES, lambda: Case(layer("SAGE_ATTN"), reference(), IN_8_BITS)),
        "torch_sdpa": (("real", "backends"), lambda: Case(layer("TORCH_SDPA"), reference())),
        "video_sparse_attn, all kept": (BOTH, with_no_gate),
        "video_sparse_attn": (BOTH, lambda: sparse_case(sparse(0.8, inputs()[3]), (4, 4, 4))),
        "sol_attn, dense step": (BACKENDS, lambda: Case(routing(dense_steps=21), reference())),
        "sol_attn": (BACKENDS, lambda: routed_case(routing(tau=1.0), 1.0)),
        "NATTEN in the LiDAR encoder": (PACKAGES, neighborhood),
    }


def fastvideo() -> Cases:
    from fastvideo.attention import layer as layers
    from fastvideo.attention.backends import video_sparse_attn
    from fastvideo.distributed import parallel_state
    from fastvideo.forward_context import set_forward_context
    from fastvideo.platforms import AttentionBackendEnum

    parallel_state._SP = ONE_RANK
    in_context = partial(_in_context, set_forward_context)

    def build(kind: type, backend: str):
        with mock.patch.object(layers, "get_compute_dtype", lambda: DTYPE):
            os.environ["FASTVIDEO_ATTENTION_BACKEND"] = backend
            return kind(HEADS, DIM, supported_attention_backends=(AttentionBackendEnum[backend],))

    def layer(backend: str):
        return in_context(None, build(layers.LocalAttention, backend), *inputs()[:3])

    def sparse(sparsity: float, gate: Tensor, qkv=None):
        metadata = _vsa_metadata(video_sparse_attn.VideoSparseAttentionMetadataBuilder, sparsity)
        metadata.cache_tile_buf = qkv is None
        made = build(layers.DistributedAttention_VSA, "VIDEO_SPARSE_ATTN")
        return in_context(metadata, made, *qkv or inputs()[:3], math.prod(GRID), gate_compress=gate)

    def training() -> Case:
        """The gradients of Q, K and V."""

        def gradients(attend: Callable[[], Tensor], tensors: list[Tensor]) -> Tensor:
            with torch.enable_grad():
                out = attend()
                d_out = inputs()[2][:, :, : out.shape[2]].to(out.dtype)
                return torch.cat(torch.autograd.grad(out, tensors, d_out))

        ours = [x.clone().requires_grad_() for x in inputs()[:3]]
        wide = [x[:, :, :1].float().requires_grad_() for x in inputs()[:3]]
        case = sparse_case(sparse(0.8, inputs()[3], ours), (4, 4, 4))
        plain = partial(case.reference.func, *wide, *case.reference.args[3:], DTYPE)
        runs = partial(gradients, case.run, ours), partial(gradients, plain, wide)
        return Case(*runs, 0.1, has_ties=True)  # one tie reaches many keys' gradients

    def with_no_gate() -> Case:
        return Case(sparse(0.0, torch.zeros_like(inputs()[3])), layer("TORCH_SDPA"))

    return {
        "SAGE_ATTN": (PACKAGES, lambda: Case(layer("SAGE_ATTN"), layer("TORCH_SDPA"), IN_8_BITS)),
        "VIDEO_SPARSE_ATTN, all kept": (PACKAGES, with_no_gate),
        "VIDEO_SPARSE_ATTN": (PACKAGES, lambda: sparse_case(sparse(0.8, inputs()[3]), (4, 4, 4))),
        "VIDEO_SPARSE_ATTN, both passes": (PACKAGES, training),
    }


def comfy_kitchen() -> Cases:
    import comfy_kitchen

    def eager(function: Callable, *tensors: Tensor, **options) -> Tensor:
        with comfy_kitchen.use_backend("eager"):
            return function(*(x[..., :1, :].float() for x in tensors), **options)

    def case(function: Callable, tensors: list[Tensor], bound: float, **options) -> Case:
        call = function, *tensors
        return Case(partial(*call, **options), partial(eager, *call, **options), bound)

    def neighborhood(window: list[int]) -> Case:
        tensors = [x.view(1, *GRID, -1, 64) for x in inputs()[:3]]
        return case(comfy_kitchen.na3d, tensors, IN_16_BITS, kernel_size=window)

    def routing() -> Case:
        """On as many tokens as its reference can hold."""
        tensors = [x[:, :16384] for x in inputs()[:3]]
        return case(comfy_kitchen.sol_attn, tensors, IN_8_BITS, sink_blocks=[0, 2], sink_q=[0, 2])

    modes = "real", "backends"
    return {
        "na3d": (modes, partial(neighborhood, [11, 11, 11])),
        "na3d, a window too long": (modes, partial(neighborhood, [25, 3, 4])),
        "sol_attn": (modes, routing),
    }


_made: dict[str, tuple[Case, Tensor, bool]] = {}


def _watched(run: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Also whether a plan of ours ran to its end. vLLM-Omni hides a failure behind PyTorch."""
    finished, run_plan = [], Plan.run
    with mock.patch.object(Plan, "run", lambda *args: (run_plan(*args), finished.append(1))[0]):
        return run(), bool(finished)


def _each(cases: Cases, mode: str) -> Iterator[tuple[str, Case, Tensor, bool]]:
    """The cases that run, their outputs, and whether each launched our kernels."""
    torch.set_grad_enabled(False)
    for name, (modes, make) in cases.items():
        if mode in modes and name not in _made:
            try:
                _made[name] = (case := make()), *_watched(case.run)
            except Exception:
                if mode != "real":  # where a package may be missing
                    raise
                print(f"no real {name}: {traceback.format_exc(0)}")
        if name in _made:
            yield name, *_made[name]


def _error(out: Tensor, expected: Tensor, by_median: bool = False) -> float:
    out = out if out.shape == expected.shape else out[..., : expected.shape[-2], :]
    errors, sizes = ((x.float()).norm(dim=-1) for x in (out.float() - expected, expected))
    return round(float((errors / sizes).median() if by_median else errors.norm() / sizes.norm()), 7)


def _digest(x: Tensor) -> str:
    return hashlib.sha1(x.contiguous().view(torch.uint8).cpu().numpy()).hexdigest()


def check(cases: Cases, mode: str, path: str) -> dict:
    results = {}
    for name, case, out, launched in _each(cases, mode):
        with FileLock(Path(path).with_name("lock")):  # a reference may take 20 GB
            error = _error(out, case.reference(), case.has_ties)
            torch.cuda.empty_cache()
        results[name] = {"error": error, "bound": case.bound}
        if mode == "real":
            torch.save(out[..., :2, :].clone(), f"{path}-{name}")
        else:
            results[name] |= {"launched": launched, "digest": _digest(out)}
    return results


def digest(cases: Cases, mode: str, _: None) -> dict:
    return {name: _digest(out) for name, _, out, _ in _each(cases, mode)}


def measure(cases: Cases, mode: str, path: str) -> dict:
    results = {}
    for tuner in filter(lambda x: type(x) is Autotuner, gc.get_objects()):
        tuner.cache.clear()  # a real package chose while other workers had the GPU too
    for name, (case, out, _) in _made.items():
        results[name] = {"ms": round(device_ms({name: case.run}, 1, 7)[name], 3)}
        if mode != "real" and Path(real := f"{path}-{name}").exists():
            results[name]["error from the real one"] = _error(out, torch.load(real))
    return results
