import triton
import triton.language as tl

OFFSET = tl.constexpr(3.0)
LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def shift(x, by=OFFSET):
    return x + by


@triton.jit
def square(x):
    return x * x


@triton.constexpr_function
def halved(n):
    return n // 2
