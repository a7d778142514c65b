import triton
import triton.language as tl


@triton.jit
def triple(x, out, n, BLOCK: tl.constexpr, FLAW: tl.constexpr):
    tl.static_assert(FLAW != "broken")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    results = tl.where((FLAW == "wrong") & (at == 77), 3.1, 3.0) * values
    end = n - 1 if FLAW == "short" else n + 1 if FLAW == "long" else n
    tl.store(out + at, results, at < end)
    if FLAW == "scribbling":
        tl.store(x + at, values + 1, at == 5)
