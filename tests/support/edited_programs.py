"""Programs for `torch.compile`, each with edits that change its result.

Most only multiply matrices, which on the CPU needs no C++ kernel and so compiles quickly.
"""

import textwrap

_START = """
import os, torch
A, B = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[0.0, 1.0], [2.0, 0.5]])
aten = torch.ops.aten
"""
_SWAP = "a @ b", "b @ a"
_PRODUCT = "result = torch.compile(lambda x, y: x @ y)(A, B).tolist()\n"
_GRADIENT = """
torch.compile(lambda x: torch.ops.app.f(x))(x := A.requires_grad_()).backward(torch.eye(2))
result = x.grad.tolist()
"""
_LIBRARY = """
library = torch.library.Library("app", "DEF")
library.define("f(Tensor a) -> Tensor")
"""
_CUSTOM_OP = """
@torch.library.custom_op("app::f", mutates_args=())
def f(a: torch.Tensor) -> torch.Tensor:
    return a @ B
f.register_fake(lambda a: a.new_empty(2, 2))
"""
_CALL = "result = torch.compile(lambda x: torch.ops.app.f(x) @ x)(A).tolist()\n"

# The program, and its edits by name. An edit that is a dict sets variables instead.
_PROGRAMS = {
    "function": ("result = torch.compile(lambda a, b: a @ b)(A, B).tolist()", {"body": _SWAP}),
    "custom op's backward": (
        _CUSTOM_OP
        + """
TIMES = 1
def backward(ctx, g):
    for _ in range(TIMES + int(os.environ.get("MORE", 0))):
        g = f(g)
    return g
f.register_autograd(backward)
"""
        + _GRADIENT,
        {"body": ("f(g)", "f(f(g))"), "global": ("= 1\n", "= 2\n"), "variable": {"MORE": 1}},
    ),
    "autograd kernel, as jitkern's ops have": (
        _CUSTOM_OP.replace("app::f", "app::g").replace("def f", "def g").replace("f.r", "g.r")
        + _LIBRARY.replace("DEF", "FRAGMENT")
        + """
class Function(torch.autograd.Function):
    forward = staticmethod(lambda ctx, a: g(a))
    backward = staticmethod(lambda ctx, grad: g(grad))
library.impl("f", Function.apply, "Autograd")
"""
        + _GRADIENT,
        {"backward": ("g(grad)", "g(g(grad))")},
    ),
    "custom op's signature": (
        """
@torch.library.custom_op("app::bump", mutates_args=())
def bump(x: torch.Tensor) -> None:
    x.add_(10)
bump.register_fake(lambda x: None)
def step(a, b):
    y = a @ b
    bump(y)
    return y
result = torch.compile(step)(A, B).tolist()
""",
        {"mutation": ("mutates_args=()", "mutates_args=['x']")},
    ),
    "opaque op": (
        _CUSTOM_OP + _CALL,
        {
            "body": ("a @ B", "B @ a"),
            "fake": (
                "a @ B\nf.register_fake(lambda a: a.new_empty(2, 2)",
                "(a @ B).T\nf.register_fake(lambda a: a.new_empty(2, 2).T",
            ),
        },
    ),
    "composite op": (
        _LIBRARY + 'library.impl("f", lambda a: a @ a, "CompositeImplicitAutograd")\n' + _CALL,
        {"body": ("a @ a", "a @ a.T")},
    ),
    "rule of an op, as triton_op has": (
        _CUSTOM_OP
        + """
from torch._subclasses.functional_tensor import FunctionalTensorMode
TABLE = {2: lambda a: a @ a}
@f.register_torch_dispatch(FunctionalTensorMode)
def rule(mode, op, types, args, kwargs):
    with mode:
        return TABLE[len(args[0])](*args)
"""
        + _CALL,
        {"table": ("a @ a", "a @ a.T")},
    ),
    "function that is allowed in the graph": (
        """
from torch.utils.checkpoint import checkpoint
@torch.compiler.allow_in_graph
def blend(a, b):
    return a @ b
layer = lambda x, y: checkpoint(lambda x, y: blend(x, y), x, y, use_reentrant=False)
result = torch.compile(layer, fullgraph=True)(A, B).tolist()
""",
        {"body": _SWAP},
    ),
    "subclass": (
        """
class Boxed(torch.Tensor):
    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        box.inner = inner
        return box
    def __tensor_flatten__(self):
        return ["inner"], None
    __tensor_unflatten__ = staticmethod(lambda inner, *rest: Boxed(inner["inner"]))
    __repr__ = lambda self: "Boxed"
    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is aten.mm.default:
            a, b = args[0].inner, args[1]
            return a @ b
        return Boxed(op(args[0].inner, *args[1:], **kwargs or {}))
result = torch.compile(lambda x, y: x @ y)(Boxed(A), B).tolist()
""",
        {"dispatch": _SWAP},
    ),
    "DTensor": (
        """
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
rank = int(os.environ.get("RANK", 0))
dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
mesh = init_device_mesh("cpu", (2,))
x = DTensor.from_local(A.view(1, 4), mesh, [Replicate()], run_check=False)
w = DTensor.from_local(B, mesh, [Shard(0)], run_check=False)
result = torch.compile(lambda x, w: x @ w)(x, w).to_local().tolist()
""",
        {"rank": {"RANK": 1}},
    ),
    "constant": (
        """
table = torch.compiler.assume_constant_result(lambda: B.repeat(1, 9))
result = torch.compile(lambda x: x @ table())(A).tolist()
""",
        {"value": ("B.repeat", "A.repeat")},
    ),
    "lowering": (
        _CUSTOM_OP
        + """
from torch._inductor.lowering import lowerings, register_lowering
STEPS = {"times": 1}
@register_lowering(torch.ops.app.f.default)
def lower(a):
    for _ in range(STEPS["times"]):
        a = lowerings[aten.mm.default](a, a)
    return a
"""
        + _CALL,
        {
            "body": ("return a\n", "return lowerings[aten.mm.default](a, a)\n"),
            "global": (": 1}", ": 2}"),
        },
    ),
    "pattern": (
        """
from torch._inductor.fx_passes import post_grad
from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern
@register_graph_pattern(CallFunction(aten.mm, Arg(), Arg()), pass_dict=post_grad.pass_patterns[1])
def rewrite(match, a, b):
    match.output_node().args = a, b
"""
        + _PRODUCT,
        {"body": ("= a, b", "= b, a")},
    ),
    "plain product": (
        _PRODUCT,
        {
            "decomposition": (
                "result =",
                "from torch._inductor.decomposition import select_decomp_table\n"
                "select_decomp_table()[aten.mm.default] = lambda a, b: b[None].bmm(a[None])[0]\n"
                "result =",
            ),
            "override": (
                "result =",
                "library = torch.library.Library('aten', 'IMPL')\n"
                "library.impl('mm', lambda a, b: b[None].bmm(a[None])[0], 'Functionalize')"
                "\nresult =",
            ),
        },
    ),
    "autocast": (
        'with torch.autocast("cpu", torch.bfloat16):\n'
        "    result = torch.compile(lambda x, y: x @ y)(A / 3, B).tolist()\n",
        {"dtype": ("bfloat16", "float16")},
    ),
    "arithmetic": (
        """
x = torch.full((64,), 1 + 2.0**-12)
many = torch.linspace(0, 1, 99_999) ** 3
run = torch.compile(lambda a, b, c, d: ((a * b - c).amax(), d.sum()))
result = [value.item() for value in run(x, x.clone(), x * x, many)]
""",
        {
            "flag": (
                "run =",
                "torch._inductor.config.cpp.enable_floating_point_contract_flag = 'fast'\nrun =",
            ),
            "vectors": {"ATEN_CPU_CAPABILITY": "default"},
        },
    ),
}

PROGRAMS = {name: _START + textwrap.dedent(text) for name, (text, _) in _PROGRAMS.items()}
EDITS = {
    f"{name}: {what}": (name, edit)
    for name, (_, edits) in _PROGRAMS.items()
    for what, edit in edits.items()
}
WITH_CPP = "arithmetic", "autocast"


def edited(label):
    """The edited program, and the variables to run it with."""
    name, edit = EDITS[label]
    if isinstance(edit, dict):
        return PROGRAMS[name], edit
    head, found, tail = PROGRAMS[name].rpartition(edit[0])
    assert found, label
    return head + edit[1] + tail, {}
