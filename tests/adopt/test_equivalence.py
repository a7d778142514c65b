"""A substitute runs only where it computes what the exact binary would."""

import json

from tests.support.adoption import Workers
from tests.support.processes import python
from tests.support.project import write

KERNEL = """
@triton.jit
def k{number}(out, half, n):
    i = tl.arange(0, 8)
    {body}
"""
HELPER = """
import triton, triton.language as tl

@triton.jit
def halve(x):
    return x // 2
"""
# For each body: whether a general form may run it at n = 1, and with n widened to 64 bits.
BODIES = {
    "tl.store(out + i * n, 0.0, i < n)": (True, True),
    "for j in range(tl.cdiv(n, 8)): tl.store(out + j, 0.0)": (True, True),
    "m = n - 2; tl.store(out + m // 2, 0.0)": (True, True),  # an assignment ends the constant
    "tl.store(out + (n - 2) // 2, 0.0)": (False, True),
    "tl.store(out + (n - 2) % 3, 0.0)": (False, True),
    "tl.store(out + halve(n - 2), 0.0)": (False, True),
    "tl.store(out, n / 3)": (False, True),
    "tl.store(out + (n and 4), 0.0)": (False, True),
    "tl.store(out, tl.load(half).to(tl.int8) * n)": (False, False),
    "tl.store(out + i * n * 1103515245, 0.0)": (True, False),
    "tl.store(out + (i * n >> 3), 0.0)": (True, False),
    "tl.store(out + i, (i * n).to(tl.float32))": (True, False),
    "tl.store(out + i, tl.rand(n, i))": (True, False),
}


def test_the_rules_for_a_one_and_for_a_wider_integer(tmp_path):
    kernels = (KERNEL.format(number=n, body=body) for n, body in enumerate(BODIES))
    write(tmp_path, {"bodies.py": HELPER + "".join(kernels)})
    code = f"""
    import bodies, json
    from triton.compiler import ASTSource
    from jitkern._adopt.triton.equivalence import difference

    def verdicts(kernel):
        kinds = dict(out="*fp32", half="*fp16")
        one = ASTSource(kernel, kinds | dict(n="constexpr"), dict(n=1))
        narrow = ASTSource(kernel, kinds | dict(n="i32"))
        return not difference(one, ["n"], []), not difference(narrow, [], ["n"])

    print(json.dumps([verdicts(getattr(bodies, f"k{{n}}")) for n in range({len(BODIES)})]))
    """
    found = map(tuple, json.loads(python(code, cwd=tmp_path).stdout))
    assert dict(zip(BODIES, found, strict=True)) == BODIES


def test_a_worker_quotes_the_expression_and_serves_a_tuple_with_any_letters(gpu_machine, tmp_path):
    body = "tl.store(out + (n - 2) // 2 + half.höhe, 0.0)"
    write(tmp_path, {"bodies.py": HELPER + KERNEL.format(number=0, body=body)})
    call = """
    import bodies, collections
    Box = collections.namedtuple("Box", "höhe tiefe")
    driver.expect("Q")
    call = lambda n, side=32: bodies.k0[(1,)](Tensor(), Box(side, side), n)
    """
    workers = Workers(gpu_machine | {"PYTHONPATH": tmp_path}, tmp_path)
    workers.record(call + "call(32)")
    workers.warm()
    served = """call(33, 7)
    with pytest.raises(jitkern.CacheMiss, match=r"another value of `.n - 2. // 2`, for n"):
        call(1)
    assert driver["launches"] == 1
    """
    workers.serve(call + served)
