"""Unusual values, arguments and tuning: each program does with jitkern what it does without."""

import json

import pytest
import triton

from tests.support.adoption import Workers
from tests.support.processes import REPO, cli, python
from tests.support.project import write

START = """
import numpy as np
from tests.kernels.library import unusual
driver.expect("Q")
if True:"""
END = "\nprint(json.dumps(seen, default=repr))"


@pytest.fixture
def workers(gpu_machine, tmp_path):
    return Workers(gpu_machine, tmp_path)


def assert_served_as_triton_runs(workers, code):
    alone = json.loads(workers.run(START + code + END, adopt="").stdout)
    assert json.loads(workers.record(START + code + END).stdout) == alone != {}
    workers.warm(JITKERN_EXACT=1)
    assert json.loads(workers.serve(START + code + END, JITKERN_EXACT=1).stdout) == alone
    return alone


def test_defaults_enums_numpy_numbers_and_aliases_give_tritons_binaries(workers):
    code = """
    Size = type("Size", (tuple,), {"__module__": "torch"})
    dtype = type("dtype", (), {"__module__": "torch"})
    dtype.__repr__ = lambda self: "torch.float16"
    note("defaults", unusual.defaults[(1,)](Tensor()))
    note("aliased", unusual.aliased[(1,)](Tensor()))
    note("numpy", unusual.scaled[(1,)](Tensor(), unusual.SCALE, Size((2, 3))))
    for a, b in (
        (unusual.Mode.TWO, 2),
        (unusual.Side.LEFT, "left"),
        (unusual.Word.YES, "yes"),
        (unusual.Flag.A | unusual.Flag.B, 3),
        (half := dtype(), half),
    ):
        note(repr(a), unusual.compared[(1,)](Tensor(), a, b))
    tuner = triton.autotune(unusual.tuner().configs[:2], ["B"], do_bench=kernels.fake_timing)
    tuner = tuner(triton.heuristics({"A": lambda args: 0})(unusual.compared))
    tuner.configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    note("key", tuner[(1,)](Tensor(), B=half))
    """
    assert_served_as_triton_runs(workers, code)
    (library := workers.folder / "tests/kernels/library").mkdir(parents=True)
    (workers.folder / "tests/__init__.py").touch()
    text = (REPO / "tests/kernels/library/unusual.py").read_text()
    (library / "unusual.py").write_text(text.replace("(x, HIGH) * SCALE", "(x, HIGH) / SCALE"))
    check = ["--arch", 90, "--manifest", workers.manifest, "--cache-dir", workers.cache, "--check"]
    assert "unusual.clamped has changed" in cli("warm", *check, status=1).stderr


def test_an_enum_that_a_copy_would_not_match_is_refused(workers):
    code = """
    with pytest.raises(jitkern.CacheMiss, match="Contrary, which is plain Python"):
        unusual.compared[(1,)](Tensor(), unusual.Contrary.ONE, 1)
    """
    workers.serve(START + code)


def test_descriptors_halves_and_wrapping_integers_reach_the_kernel_as_from_triton(workers):
    code = """
    from triton.tools.tensor_descriptor import TensorDescriptor
    class Type(str):
        itemsize, is_floating_point = 4, True
    base = Tensor(0x8000)
    base.dtype, driver["fingerprint_maps"] = Type(base.dtype), 1
    driver.expect(*"QHHQQ")
    note("halves", unusual.halves[(1,)](Tensor(), 0.3, -1.00389))
    driver.expect(*"QiBQQ")
    note("wrapped", unusual.seeded[(1,)](Tensor(), 0x9E3779B9, 259))
    rounds = hasattr(TensorDescriptor, "round_f32_to_tf32")
    plain = [[20, 16], "zero"]
    for shape, *options in (plain, plain, [[24, 12], "nan"], plain + [True] * rounds):
        driver.expect("128s", *"iiqqQQQ")
        described = TensorDescriptor(base, shape, [32, 1], [16, 16], *options)
        note(f"{shape} {options}", kernels.copy_described[(1,)](described, Tensor()))
    """
    if triton.__version__.startswith("3.6."):  # its own launcher refuses what later ones wrap
        code = code.replace("0x9E3779B9", "0x9E3779B9 - 2**32")
    seen = assert_served_as_triton_runs(workers, code)
    assert seen["wrapped"]["values"][1:3] == [0x9E3779B9 - 2**32, 3]
    older = code.replace('"128s", *"iiqqQQQ"', '*"Qqqqq?", *"?" * rounds, *"iiqqQQQ"')
    older = START + '\n    driver["capability"] = 80' + older + END
    assert workers.run(older, CC="/absent").stdout == workers.run(older, adopt="").stdout


def test_packed_and_im2col_descriptors_are_encoded_as_by_triton(workers):
    if not hasattr(triton.backends.nvidia.driver, "TMA_TF32"):
        pytest.skip("this Triton has no im2col descriptors")
    code = """
    import ctypes, types
    from triton.backends.nvidia.driver import CudaUtils, make_tensordesc_arg
    from jitkern._adopt.triton.descriptors import encoder, rank_of
    driver["fingerprint_maps"] = 1
    one = types.SimpleNamespace(
        base=Tensor(), shape=[2, 5, 6, 64], strides=[1920, 384, 64, 1], padding="zero",
        round_f32_to_tf32=False, element_strides=[1, 2, 3, 1],
        pixel_box_lower_corner=[-1, -2], pixel_box_upper_corner=[0, 1],
    )
    for im2col, packed, box in ((True, False, [32, 64]), (False, True, [1, 1, 4, 128])):
        layout = dict(block_size=box, fp4_padded=packed, is_im2col=im2col)
        layout.update(swizzle=3, elem_size=2, elem_type=10)
        theirs = make_tensordesc_arg(one, layout, None)[0]
        held = ctypes.string_at(id(theirs), type(theirs).__basicsize__)
        assert encoder(layout, 128, 0)(one)[:8] in held
    assert rank_of("tensordesc_im2col<fp16[32,64],input_rank=4,NVMMASharedLayout()>") == 4
    """
    workers.run(START + code)


def test_a_stored_choice_leaves_arguments_and_tuner_as_a_benchmark_does(workers):
    code = """
    out, hooks = Tensor(), []
    out.zero_ = lambda: seen.update(zeroed=driver["launches"])
    tuner = unusual.tuner(reset_to_zero=["out"])
    tuner[(1,)](n=17, out=out, width=16)
    seen["zeroed"] -= driver["launches"]
    assert len(tuner.configs_timings[tuner.best_config]) == 3
    twins = [triton.Config({"BLOCK": 32}, pre_hook=lambda _, i=i: hooks.append(i)) for i in (0, 1)]
    tuner = unusual.tuner(configs=twins)
    tuner[(1,)](out, 19, 16), hooks.clear(), tuner[(1,)](out, 19, 16)
    seen["hooks"] = hooks
    pruning = {"early_config_prune": unusual.no_larger_than_n}
    tuner = unusual.tuner(prune_configs_by=pruning)
    tuner[(1,)](out, 64, 16)
    assert tuner.best_config.kwargs["BLOCK"] < 128
    """
    seen = assert_served_as_triton_runs(workers, code)
    assert (seen["zeroed"], seen["hooks"]) == (-1, [1])


def test_timings_are_kept_and_a_tuning_in_which_all_fail_is_not(workers):
    code = """
    def broken(launch, quantiles):
        raise triton.runtime.errors.OutOfResources(1, 0, "room")
    unusual.tuner(do_bench=broken)[(1,)](Tensor(), 17, 16)
    for _ in range(2):
        (tuner := unusual.tuner())[(1,)](Tensor(), 17, 16)
        assert [tuner.configs_timings[c][0] for c in tuner.configs] == [-1, -2, -3]
    driver["most_threads"] = 32
    with pytest.raises(triton.runtime.errors.OutOfResources, match="threads"):
        fill()
    """
    workers.run(START + code, CC="/absent")


def test_pruned_calls_hit_in_any_order(workers):
    calls = """
    tuner = unusual.pruning(["width"])
    for n in {}:
        assert tuner[(1,)](Tensor(), n, 16).src.constants[(3,)] == 128
    """
    workers.record(START + calls.format((1024, 64, 16)))
    workers.warm(JITKERN_EXACT=1)
    for order in ((64, 1024, 16), (16, 64, 1024)):
        workers.serve(START + calls.format(order), JITKERN_EXACT=1)


LOADS_A_PLUG_IN = """
    import os
    scope = {"__name__": os.environ["NAME"]} if os.environ["NAME"] else {}
    with open(file := os.environ["FILE"]) as source:
        exec(compile(source.read(), file, "exec"), scope)
    scope["tuned"][(1,)](Tensor(), 17)
"""
PLUG_IN = """
import triton, triton.language as tl
@triton.jit
def one():
    return 1.0
configs = [triton.Config({}, num_warps=n) for n in (1, 2)]
@triton.autotune(configs, ["n"], do_bench=lambda *args, **options: [1] * 3)
@triton.jit
def tuned(out, n):
    tl.store(out + n, one())
"""


def test_a_module_name_that_a_loader_made_up_is_not_in_the_key(workers):
    write(workers.folder, {"plug_in.py": PLUG_IN})
    code, file = START + LOADS_A_PLUG_IN, workers.folder / "plug_in.py"
    workers.record(code, NAME="/home/a/nodes/my-node", FILE=file)
    workers.warm(JITKERN_EXACT=1)
    assert "my" not in workers.manifest.read_text()
    for name in ("_srv_nodes_my_node", "tests.commit_3fa94c1", ""):
        workers.serve(code, NAME=name, FILE=file, JITKERN_EXACT=1)


def test_what_the_release_stored_under_such_a_name_still_serves(workers):
    write(workers.folder, {"plug_in.py": PLUG_IN})
    place = {"NAME": "/home/a/nodes/my-node", "FILE": workers.folder / "plug_in.py"}
    as_released = """
    from jitkern._adopt.triton import extraction
    extraction.is_lasting = lambda module: True
    """
    workers.record(START + as_released.rstrip() + LOADS_A_PLUG_IN, **place)
    assert "_home_a_nodes_my_node.one.py@" in workers.manifest.read_text()
    workers.warm(JITKERN_EXACT=1)
    workers.serve(START + LOADS_A_PLUG_IN, JITKERN_EXACT=1, **place)


REPEATED = """
    from triton import knobs
    grids, calls = [], []
    def grid(named):
        grids.append({name: repr(x) for name, x in named.items() if name != "out"})
        return np.int64(3), 2
    tuner = unusual.tuner(configs=[triton.Config({"BLOCK": 32}, num_warps=n) for n in (1, 2)])
    for turn in range(3):
        for n, at in ((17, 4096), (32, 4096), (1, 4096), (2**31, 4096), (17, 4100)):
            note(f"{turn} {n} {at}", unusual.clear[grid](Tensor(at), width=16, n=n, BLOCK=32))
        note(f"{turn} option", unusual.clear[(1,)](Tensor(), 17, 16, 32, num_warps=2))
        note(f"{turn} dtype", tuner[(1,)](Tensor(dtype="float16"), 17, 16))
        note(f"{turn} tuned", tuner[(1, 2, 3)](Tensor(), 17, width=16))
        note(f"{turn} key", tuner[(1,)](Tensor(), 32, 16))
    seen["grids"], seen["keys"] = grids, list(tuner.cache)
    tuner.cache[17, "torch.float32"] = tuner.configs[0]
    note("edited", tuner[(1, 2, 3)](Tensor(), 17, width=16))
    tuner.configs[0].num_warps = 4
    note("edited option", tuner[(1, 2, 3)](Tensor(), 17, width=16))
    tuner.configs[0].kwargs["BLOCK"] = 64
    note("edited constant", tuner[(1, 2, 3)](Tensor(), 17, width=16))
    launch = lambda: unusual.clear[(1,)](Tensor(), 17, 16, BLOCK=32)
    first = launch()
    unusual.clear.device_caches[0][0].clear()
    assert launch() is launch() is not first
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    for hooks in (enter.calls, leave.calls, unusual.clear.pre_run_hooks):
        hooks.append(lambda *args, **named: calls.append([len(args), "BLOCK" in named]))
        launch(), hooks.clear()
    unusual.clear.run = lambda *args, **named: calls.append(sorted(named))
    launch()
    seen["calls"] = calls
    pytest.raises(TypeError, lambda: unusual.seeded[(1,)](Tensor()))
"""


def test_repeated_launches_do_what_tritons_own_path_does(workers):
    assert len(assert_served_as_triton_runs(workers, REPEATED)["calls"]) == 4


def test_only_a_known_runtime_gets_the_short_path():
    code = """
    import sys, triton, jitkern
    from triton.runtime.autotuner import Autotuner
    {}
    jitkern.adopt_triton()
    print(*(kind.run.__module__.partition(".")[0] for kind in (triton.JITFunction, Autotuner)))
    """
    if triton.__version__.startswith(("3.6.", "3.9.")):
        assert python(code.format("")).stdout == "jitkern jitkern\n"
    assert python(code.format("triton.__version__ = '4.0.0'")).stdout == "triton triton\n"
    patched = "triton.JITFunction.run = lambda self: self.something_new"
    assert python(code.format(patched)).stdout.startswith("__main__")
