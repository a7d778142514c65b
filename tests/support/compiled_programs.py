"""Programs that compile. Each sets itself up, and returns its requests as functions."""

import os
from functools import partial


def _torch():
    import torch

    torch.manual_seed(0)
    return torch, "cuda" if torch.cuda.is_available() else "cpu"


def _product(rows, **options):
    """On the CPU it needs no C++ kernel, which takes long to build."""
    torch, device = _torch()
    compiled = torch.compile(lambda a, b: (a @ b if len(a) < 100 else a.mm(b)) @ b, **options)
    b = torch.randn(8, 8, device=device)
    return [partial(compiled, torch.randn(n, 8, device=device), b) for n in rows]


product = partial(_product, [4], dynamic=False)
product_of_another_size = partial(_product, [5], dynamic=False)
product_with_other_settings = partial(_product, [4], dynamic=False, options={"b2b_gemm_pass": True})
product_with_no_key = partial(_product, [4], options={"post_grad_custom_post_pass": lambda g: None})
products_of_any_size = partial(_product, [6, 7], dynamic=True)
products_past_a_guard = partial(_product, [200], dynamic=True)
products_of_new_sizes = partial(_product, [60, 11], dynamic=True)


def _training(backward):
    torch, device = _torch()
    compiled = torch.compile(lambda x, w: x @ w.T @ w)
    x, w = (torch.randn(3, 3, device=device, requires_grad=True) for _ in range(2))

    def step():
        y = compiled(x, w)
        return torch.autograd.grad(y, w, torch.ones_like(y))[0] if backward else y

    return [step]


training, forward_with_gradients = partial(_training, True), partial(_training, False)


def _blocks(lengths, regional=False, gradients=False, **options):
    torch, device = _torch()
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):  # an odd width makes Inductor benchmark whether to pad
            super().__init__()
            self.norm, self.up = nn.LayerNorm(2048), nn.Linear(2048, 4099)
            self.down = nn.Linear(4099, 2048)

        def forward(self, x):
            return x + self.down(self.up(self.norm(x)).softmax(-1))

    model = nn.Sequential(Block(), Block()).to(device, torch.bfloat16)
    for block in model if regional else ():
        block.compile(**options)
    run = model if regional else torch.compile(model, **options)
    inputs = [torch.randn(n, 2048, device=device, dtype=torch.bfloat16) for n in lengths]
    return [partial(run if gradients else torch.no_grad()(run), x) for x in inputs]


dynamic = partial(_blocks, [100, 300], dynamic=True)
dynamic_at_new_sizes = partial(_blocks, [77, 301], dynamic=True)
regional = partial(_blocks, [2048], regional=True, dynamic=False)
# With no backward pass, torch keeps only Inductor's graph, and repeats the steps that lead to it.
padded_with_gradients = partial(_blocks, [2048], gradients=True, dynamic=False)
cuda_graphs = partial(_blocks, [64] * 4, mode="reduce-overhead", dynamic=False)


def users_triton():
    from tests.kernels import in_graphs

    torch, device = _torch()
    return [
        partial(torch.compile(in_graphs.forward, fullgraph=True), torch.randn(5000, device=device))
    ]


def product_by_rank():
    """Dynamo takes such a result for a constant, and puts no guard on it."""
    torch, device = _torch()
    rank = torch.compiler.assume_constant_result(lambda: int(os.environ.get("RANK", 0)))
    x = torch.randn(4, 4, device=device)
    return [partial(torch.compile(lambda x: x[rank() :] @ x), x)]


def cpu_tensors():
    torch, device = _torch()
    compiled = torch.compile(lambda x, scale: x.exp() * (scale.sqrt() + 1).to(device))
    return [partial(compiled, torch.randn(9, 33, device=device), torch.rand(33))]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch, device = _torch()
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, **sizes)).bfloat16().eval()
    compiled, tokens = torch.compile(model), torch.randint(32000, (1, 256), device=device)
    return [torch.no_grad()(lambda: compiled(tokens, use_cache=False).logits)] * 2


def wan():
    from jitkern.integrations.diffusers import enable_sparse_attention
    from tests.support import models

    torch, device = _torch()
    model = models.wan(device, **models.WAN_1_3B | {"num_layers": 2})
    enable_sparse_attention(model, sparsity=0.8)
    inputs = models.wan_inputs(model, 1, (8, 32, 48))
    return [partial(models.denoise, torch.compile(model), inputs)] * 2


def flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch, device = _torch()
    like = {"device": device, "dtype": torch.bfloat16}
    q, k, v = torch.randn(3, 2, 8, 1024, 64, **like)
    weight = torch.randn(512, 512, **like) / 20
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 1024, 1024, device)

    @torch.compile(mode="max-autotune-no-cudagraphs")
    def forward(q, k, v):
        out = flex_attention(q, k, v, block_mask=mask).transpose(1, 2).flatten(2)
        return torch.nn.functional.rms_norm((out @ weight).relu(), [512])

    return [partial(forward, q, k, v)] * 2


def _images(sizes):
    import cupy
    import numpy

    gamma = cupy.ElementwiseKernel("T x, T power", "T y", "y = pow(x, power)", "gamma")
    energy = cupy.ReductionKernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0", "energy")
    source = "template <class T> __global__ void flip(T* x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= -1; }"  # noqa: E501
    module = cupy.RawModule(code=source, name_expressions=["flip<float>"])
    shift = cupy.RawKernel('extern "C" __global__ void shift(float* x) { x[0] += 1; }', "shift")

    def prepare(image):
        x = gamma(image.astype(cupy.float32) / 255, numpy.float32(2.2))
        x = cupy.ascontiguousarray((x - x.mean(axis=(0, 1))).transpose(2, 0, 1))
        x = cupy.clip(x / energy(x), -1, 1)
        module.get_function("flip<float>")((1,), (32,), (x, numpy.int32(7)))
        shift((1,), (1,), (x,))
        return x

    random = numpy.random.default_rng(0)
    images = [cupy.asarray(random.integers(0, 256, (*size, 3), numpy.uint8)) for size in sizes]
    return [partial(prepare, image) for image in images]


cupy_images = partial(_images, [(480, 640)] * 2)
cupy_images_of_new_sizes = partial(_images, [(333, 501), (1080, 1920)])


def generated_kernels():
    """Kernels as Inductor writes them, tuned and launched on the stand-in driver."""
    from tests.support.generated import launch_on_stand_in

    return [partial(launch_on_stand_in, kind) for kind in ("pointwise", "user_autotune")]
