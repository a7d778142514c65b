"""`explain` says what a call would do, and does not do it."""

import textwrap
from functools import partial

import pytest
import torch

import jitkern
from jitkern import Variant, ops
from jitkern._builtin import FUNCTIONS
from jitkern.ops import ltx2
from jitkern.ops._shared.implementations import first_applicable, require
from tests.support import programs
from tests.support.processes import REPO, python
from tests.support.programs import MAP, SIZES


def meta(*shape, dtype=torch.bfloat16, **options):
    return torch.empty(shape, dtype=dtype, device="meta", **options)


def windows(kernel_size=5, grid=(8, 16, 16), arch=90, **options):
    return ops.explain(ops.na3d, *meta(3, 1, *grid, 9, 64), kernel_size, arch=arch, **options)


def test_it_prints_the_choice_and_the_reasons_and_builds_nothing(jitkern_cache, tmp_path):
    jitkern.configure(record=tmp_path / "kernels.json")
    assert str(windows(arch="sm_80")) == textwrap.dedent("""\
        na3d on sm_80 takes portable
          not hopper_column: it runs only on sm_90
          not hopper_general: it runs only on sm_90
          launches neighborhood_attention (neighborhood.py)""")
    assert (windows().implementation, windows().rejected) == ("hopper_column", {})
    assert jitkern_cache.compiles == 0 and not (tmp_path / "kernels.json").exists()


@pytest.mark.parametrize(
    ("options", "chosen", "reason"),
    [
        ({"kernel_size": 8}, "hopper_general", "some plain 3D windows"),
        ({"grid": (9, 13, 13)}, "hopper_general", "fills its tiles badly"),
        ({"return_lse": True}, "hopper_general", "no lse"),
        ({"scale": -1}, "portable", "positive scale"),
    ],
)
def test_the_arguments_give_reasons(options, chosen, reason):
    found = windows(**options)
    assert found.implementation == chosen
    assert found.rejected and all(reason in one for one in found.rejected.values())


def test_the_machine_gives_reasons(monkeypatch):
    jitkern.configure(portable=True)
    assert windows().rejected["hopper_general"] == "the portable setting is on"
    jitkern.configure(portable=False)
    monkeypatch.setattr(Variant, "is_available", lambda variant, arch: False)
    assert "sm90.cu is not cached, and its compiler is missing" in str(windows())
    jitkern.configure(strict=True)  # where the call would raise, and not fall back
    assert windows().implementation == "hopper_column"


def test_inputs_that_need_gradients_get_the_backward_pass_and_no_gradient():
    qkv = [torch.zeros(1, 8, 8, 8, 1, 64, dtype=torch.half, requires_grad=True) for _ in range(3)]
    found = ops.explain(ops.video_sparse_attn_3d, *qkv, sparsity=0.5, arch=90)
    assert (found.implementation, found.backward.implementation) == ("hopper", "hopper")
    assert {x.kernel.op for x in found.kernels} == {"block_sparse_attn"}
    assert "its backward pass on sm_90 takes hopper" in str(found)
    assert all(x.grad is None for x in qkv)
    with torch.no_grad():
        assert ops.explain(ops.video_sparse_attn_3d, *qkv, topk=1, arch=90).backward is None


@pytest.mark.parametrize("name", [n for n in ops.__all__ if "backward" in str(FUNCTIONS.get(n))])
def test_every_backward_pass_is_explained(monkeypatch, name):
    found, explained = [], partial(ops.explain, getattr(ops, name), arch=80)
    monkeypatch.setattr(ops, name, lambda *x, **named: found.append(explained(*x, **named)))
    getattr(programs, name)(partial(meta, requires_grad=True), 64)
    assert FUNCTIONS[name][-1] in {x.kernel.op for x in found[0].backward.kernels}


def test_a_views_alignment_counts():
    x, rows = torch.zeros(1 + 4 * 64), torch.arange(3)
    for view, is_wide in ((x[:-1], True), (x[1:], False)):
        found = ops.explain(ops.fused_pack_qkv, *[view.view(1, 4, 1, 64)] * 3, rows, arch=90)
        assert [variant.constants["WIDE"] for variant in found.kernels] == [is_wide]
        assert (found.implementation, found.rejected) == ("portable", {})


def test_what_is_left_to_torch_says_why():
    def swiglu(tokens, width=256, arch=90):
        weights = *meta(2, 4 * width, width), meta(width, 4 * width)
        return ops.explain(ltx2.try_swiglu_tiled_exact, meta(1, tokens, width), *weights, arch=arch)

    assert swiglu(9).rejected == {"portable": "grad mode is on"}
    with torch.no_grad():
        found = swiglu(9), swiglu(20_000), swiglu(20_000, 512), swiglu(9, arch=120)
    assert [one.implementation for one in found] == ["portable", "hopper", "portable", "torch"]
    assert "one tile" in str(found[0]) and "256" in str(found[2]) and "sm_103" in str(found[3])
    on_the_cpu = ops.explain(ops.mean_pool_tiles, torch.zeros(1, 128, 1, 64), SIZES, 64)
    assert str(on_the_cpu).startswith("mean_pool_tiles takes torch\n  not portable: it needs")


def test_a_bad_call_raises_as_it_would_and_later_calls_are_unaffected():
    qkv = meta(3, 1, 1, 128, 64)
    with pytest.raises(ValueError, match="precision must be"):
        ops.explain(ops.block_sparse_attn, *qkv, MAP, SIZES, precision="4bit", arch=86)
    assert ops.explain(ops.block_sparse_attn, *qkv, MAP, SIZES, arch=86).kernels
    with pytest.raises(ValueError, match="one CUDA device, not on meta"):
        ops.block_sparse_attn(*qkv, MAP.to("meta"), SIZES.to("meta"))
    for other in (lambda x: x, torch.relu, ops.build_inv_indices, "na3d"):
        with pytest.raises(TypeError, match="takes a GPU op"):
            ops.explain(other, qkv, arch=90)
    with pytest.raises(TypeError, match="plain, dense tensors"):
        ops.explain(ops.map_to_index, MAP.to_sparse(), arch=90)


def test_if_every_implementation_declines_the_error_has_each_reason():
    with pytest.raises(ValueError, match=r"\(fast: too odd; slow: too odd\)"):
        first_applicable({"fast": require, "slow": require}, False, "too odd")


def test_every_program_launches_the_kernels_that_were_foretold(gpu_machine, shared_cache):
    """On the stand-in driver, by its device and by the arch's name. Then kernels fail."""
    code = """
        import functools, torch
        from jitkern import Variant, ops
        from jitkern._base import memo
        from jitkern._builtin import FUNCTIONS
        from tests.support import programs

        driver, launched, said = programs.become_cuda(), [], set()
        Variant.bind = lambda variant, *_: lambda bases: launched.append(variant)
        Variant._launcher = lambda variant, ordinal: None
        programs._self_check._is_exact = lambda *_: True

        def checked(function, *args, **named):
            launched.clear()
            here, there = (ops.explain(function, *args, **named, arch=x) for x in (None, arch))
            assert launched == [] and str(here) == str(there), (here, there)
            function(*args, **named)
            assert launched == here.kernels == there.kernels, here
            said.add(here.implementation)

        homes = {n: x for x in (ops, ops.ltx2) for n in x.__all__ if n in FUNCTIONS}
        del homes["resolve_ltx2_vae_operators"]
        for name, home in homes.items():
            setattr(home, name, functools.partial(checked, getattr(home, name)))
        torch.set_grad_enabled(False)
        for arch in (80, 90, 100):
            memo.forget()
            driver["capability"] = [arch, arch]
            for name in homes:
                getattr(programs, name)(functools.partial(torch.zeros, dtype=torch.half), 64)
        print(*sorted(said))

        def fail(variant, ordinal):
            raise RuntimeError("no such luck")

        memo.forget()
        driver["capability"], Variant._launcher = [90, 90], fail
        print(ops.explain(ops.na1d.args[0], *torch.zeros(3, 1, 9, 1, 64).half(), 3))
        memo.forget()
        Variant._launcher, programs._self_check._is_exact = lambda *_: None, lambda *_: False
        print(ops.explain(ops.ltx2.try_residual_add3_exact.args[0], *programs.bf16(4, 8)))
    """
    lines = python(code, cwd=REPO, **gpu_machine).stdout.splitlines()
    assert lines[0] == "hopper hopper_column hopper_general mma portable torch"
    assert lines[1] == "na1d on sm_90 takes portable" and "failed to build or load" in lines[3]
    assert lines[5].endswith("takes torch") and "its self-check failed" in lines[6]


@pytest.mark.gpu
def test_on_a_gpu_it_takes_no_memory_and_foretells_the_launches(shared_cache, monkeypatch):
    qkv = torch.randn(3, 1, 8, 16, 16, 2, 64, dtype=torch.half, device="cuda", requires_grad=True)
    bound, bind, before = [], Variant.bind, torch.cuda.memory_allocated()
    monkeypatch.setattr(Variant, "bind", lambda v, *args: bound.append(v) or bind(v, *args))
    torch.cuda.reset_peak_memory_stats()
    found = ops.explain(ops.video_sparse_attn_3d, *qkv, sparsity=0.5)
    assert bound == [] and torch.cuda.max_memory_allocated() == before
    ops.video_sparse_attn_3d(*qkv, sparsity=0.5).sum().backward()
    assert bound == found.kernels + found.backward.kernels
