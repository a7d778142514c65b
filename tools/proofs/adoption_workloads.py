"""The workloads of adoption.py. None of them knows of jitkern."""

import sys
from itertools import accumulate

import torch
import triton
import triton.language as tl
from kernel_files import Library

HEADS, KV_HEADS, DIM = 8, 2, 128


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def unwritten(like):
    return torch.full_like(like, torch.nan)


def integers(values, dtype=torch.int32):
    return torch.as_tensor(values).to(device="cuda", dtype=dtype)


def lengths(batch, longest):
    return [longest, *torch.randint(1, longest + 1, (batch - 1,)).tolist()]


def offsets(counts, dtype=torch.int32):
    return integers([0, *accumulate(counts)], dtype)


def use_only(package, *modules):
    """Take these modules of `package` from their own files, and stub the rest."""
    real = {f"{package}.{module}" for module in modules}
    Library(package).install(real.__contains__, torch.cuda.get_device_capability())


# A workload of one size returns a function that computes its outputs, and one call to time.


def example():
    @triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], key=["n"])
    @triton.jit
    def shift_and_scale(x, out, n, shift, factor, negate, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = (tl.load(x + offsets, mask=offsets < n) + shift) * factor
        tl.store(out + offsets, tl.where(negate, -values, values), mask=offsets < n)

    x = random(5001, dtype=torch.float32)

    def call(source=x):
        out = torch.empty_like(x)
        shift_and_scale[lambda meta: (triton.cdiv(5001, meta["BLOCK"]),)](
            source, out, 5001, 3, 0.5, True
        )
        return out

    def outputs():
        results = [call()]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results.append(call())
        graph.replay()
        pinned = x.cpu().pin_memory()
        results.append(call(pinned))
        torch.cuda.synchronize()
        for result in results:
            torch.testing.assert_close(result, (x + 3) * -0.5, rtol=0, atol=0)
        return results

    return outputs, call


def liger():
    # liger-kernel imports these if it finds them, which takes longer than all the rest.
    sys.modules.update(peft=None, transformers=None)
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    x, weight, gate, up = random(2, 96, 4096), random(4096), random(96, 1408), random(96, 1408)
    q, k = random(2, 8, 96, 128), random(2, 2, 96, 128)
    cos, sin = random(1, 96, 128), random(1, 96, 128)

    def both_ways(function, inputs, *rest):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        results = function.apply(*(leaf * 1 for leaf in leaves), *rest)
        results = results if isinstance(results, tuple) else (results,)
        kept = [result.detach().clone() for result in results]
        return [*kept, *torch.autograd.grad(results, leaves, [r.clone() for r in kept])]

    def outputs():
        return [
            *both_ways(LigerRMSNormFunction, (x, weight), 1e-6),
            *both_ways(LigerSiLUMulFunction, (gate, up)),
            *both_ways(LigerRopeFunction, (q, k), cos, sin),
        ]

    return outputs, lambda: LigerRMSNormFunction.apply(x, weight, 1e-6)


def fastvideo():
    from fastvideo_kernel.triton_kernels import block_sparse_attn_triton as attention

    heads, blocks, kept = 4, 16, 6
    q, k, v = (random(1, heads, 64 * blocks, 64) for _ in range(3))
    integers = {"device": "cuda", "dtype": torch.int32}
    chosen = torch.rand(1, heads, blocks, blocks).argsort()[..., :kept].contiguous().to(**integers)
    counts = torch.full((1, heads, blocks), kept, **integers)
    sizes = torch.full((blocks,), 64, **integers)

    def call():
        return attention.triton_block_sparse_attn_forward(q, k, v, chosen, counts, sizes)

    return call, call


# A workload of any size returns a function of a batch size, a query length and a context length.
# That makes the inputs, and returns a call that computes the outputs.


def vllm_attention():
    use_only(
        "vllm",
        "envs",
        "triton_utils",
        "v1.kv_cache_interface",
        "v1.attention.ops.triton_attention_helpers",
        "v1.attention.ops.triton_unified_attention",
    )
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    def request(batch, length, context):
        queries = lengths(batch, length)
        keys = [new + old - 1 for new, old in zip(queries, lengths(batch, context), strict=True)]
        pages = batch * triton.cdiv(max(keys), 16)
        q = random(sum(queries), HEADS, DIM)
        k, v = (random(pages, 16, KV_HEADS, DIM) for _ in range(2))
        out = unwritten(q)
        arguments = {
            "cu_seqlens_q": offsets(queries),
            "max_seqlen_q": length,
            "seqused_k": integers(keys),
            "max_seqlen_k": max(keys),
            "softmax_scale": DIM**-0.5,
            "causal": True,
            "window_size": (-1, -1),
            "block_table": integers(torch.randperm(pages).view(batch, -1)),
            "softcap": 0,
            **dict.fromkeys(["q_descale", "k_descale", "v_descale"]),
        }

        def call():
            unified_attention(q, k, v, out, **arguments)
            return [out]

        return call

    return request


def vllm_pdl():
    """Attention over residuals, whose tile and warps depend on the number of tokens."""
    use_only("vllm", "envs", "triton_utils", "models.kimi_k3.nvidia.ops.attn_res")
    from vllm.models.kimi_k3.nvidia.ops.attn_res import attn_res

    def request(batch, length, context):
        width, depth = 1024, 3
        prefix, blocks = random(batch * length, width), random(batch * length, depth, width)
        weights = random(width), random(width) * width**-0.5, random(width)
        return lambda: [attn_res(prefix, None, blocks, *weights, depth, -1, 1e-6, 1e-6)]

    return request


def sglang_decode():
    use_only("sglang", "kernels.ops.attention.decode_attention", "kernels.ops.attention.score_mod")
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    def request(batch, length, context):
        keys, most = lengths(batch, context), 8
        q = random(batch, HEADS, DIM)
        k, v = (random(sum(keys), KV_HEADS, DIM) for _ in range(2))
        out = unwritten(q)
        slots = offsets(keys), integers(torch.randperm(sum(keys)), torch.int64)
        partial = [random(batch, HEADS, most, *rest, dtype=torch.float32) for rest in ([DIM], [])]
        splits = integers([min(most, triton.cdiv(count, 64)) for count in keys])

        def call():
            decode_attention_fwd(q, k, v, out, *slots, *partial, splits, most, DIM**-0.5, 1.0, 1.0)
            return [out]

        return call

    return request


def fla_batched(packed=False):
    """The chunked gated delta rule. One of its kernels takes the batch size as a constant."""
    # fla imports these if it finds them, and with them transformers.
    sys.modules.update({"fla.layers": None, "fla.models": None})
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def request(batch, length, context):
        counts = lengths(batch, length)
        shape = (1, sum(counts), HEADS) if packed else (batch, length, HEADS)
        # Wider heads leave far more configurations to autotune.
        q, k, v = (torch.nn.functional.normalize(random(*shape, 64), dim=-1) for _ in range(3))
        gate, beta = -random(*shape, dtype=torch.float32).sigmoid() / 8, random(*shape).sigmoid()
        starts = offsets(counts, torch.int64) if packed else None
        return lambda: chunk_gated_delta_rule(
            q, k, v, g=gate, beta=beta, output_final_state=True, cu_seqlens=starts
        )

    return request


def fla_packed():
    """The same with the sequences end to end, as serving engines call it."""
    return fla_batched(packed=True)


def sage():
    from sageattention import sageattn

    def request(batch, length, context):
        q = random(batch, HEADS, length, DIM)
        k, v = (random(batch, KV_HEADS, context, DIM) for _ in range(2))
        return lambda: [sageattn(q, k, v)]

    return request
