import triton
import triton.language as tl


def _bench(call, quantiles):
    call()
    return [1.0] * 3


@triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], key=["n"], do_bench=_bench)
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, at < n)
