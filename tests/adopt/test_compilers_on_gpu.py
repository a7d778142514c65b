"""Real workers: recorded, warmed with the GPU hidden, and served with no compiler."""

import pytest

import jitkern
from tests.support.compiled import Deployment, assert_compiled_nothing
from tests.support.processes import finish, python, start

pytestmark = pytest.mark.gpu

OTHER_SIZES = {"dynamic": ["dynamic_at_new_sizes"], "cupy_images": ["cupy_images_of_new_sizes"]}


@pytest.mark.parametrize(
    "program",
    [
        *("flex", "dynamic", "regional", "cuda_graphs", "users_triton"),
        *("cpu_tensors", "padded_with_gradients", "cupy_images"),
    ],
)
def test_a_strict_worker_gives_the_recordings_bits_and_compiles_nothing(program):
    arch = jitkern.device_info().arch
    with Deployment("all") as deployment:
        recorded = deployment.record(program, CXX="g++")
        deployment.warm(arch=arch)
        deployment.warm("--check", arch=arch)
        programs = *OTHER_SIZES.get(program, ()), program
        served = deployment.serve(*programs, **deployment.as_another_user())
    assert recorded["stats"]["compiles"] > 0 and served["misses"] == {}
    assert served["outputs"][program] == recorded["outputs"][program]
    assert_compiled_nothing(served)


def test_cupy_gives_the_same_bits_as_with_its_own_compiler():
    with Deployment("cupy") as deployment:
        ours, theirs = (deployment.run("cupy_images", JITKERN_ADOPT=n) for n in ("cupy", "0"))
    assert ours["outputs"] == theirs["outputs"]
    assert ours["stats"]["compiles"] > 8 and "_NVRTCProgram.compile" not in ours["work"]


def test_an_unrecorded_graph_is_a_miss_before_any_benchmark():
    with Deployment() as deployment:
        served = deployment.serve("regional", "flex")
    assert served["misses"].keys() == {"regional", "flex"} and served["work"] == {}


def test_the_jiterator_and_cudnn_are_counted_and_warn_a_strict_worker(tmp_path):
    code = """
    import jitkern, torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from tests.support.processes import wait_until

    seen = []
    jitkern.subscribe(lambda event: seen.append(event.subject))
    x = torch.randn(1, 2, 256, 64, dtype=torch.bfloat16, device="cuda")

    @torch.compile(backend="eager")
    def attend(x):
        eager = torch.compiler.disable(torch.nn.functional.scaled_dot_product_attention, False)
        return eager(x + 1, x, x)

    expected = torch.softmax((x + 1).float() @ x.float().mT / 8, -1) @ x.float()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for _ in range(3):
            torch.testing.assert_close(attend(x).float(), expected, atol=0.02, rtol=0.02)
            attend(x[:, :, :128])
    assert seen == [f"cuDNN: attention for [1, 2, {n}, 64] and {n} keys" for n in (256, 128)], seen
    torch.special.i1(x.float())
    wait_until(lambda: seen[-1].startswith("torch's jiterator: i1"), 10)
    assert jitkern.stats()["uncached"] == 3, seen
    """
    log = python(code, JITKERN_ADOPT="others", JITKERN_STRICT=1, HOME=tmp_path).stderr
    assert log.count("which strict mode cannot prevent") == 2


TRITON_OP = """
import jitkern, torch, triton, triton.language as tl

@triton.jit
def scale(x, out):
    tl.store(out, tl.load(x) * {factor})

KERNELS = dict(float32=scale)

@torch.library.triton_op("app::scale", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(KERNELS[str(x.dtype).removeprefix("torch.")])[(1,)](x, out)
    return out

print(torch.compile(lambda x: op(x) + 1)(torch.ones(1, device="cuda")).item())
"""


def test_an_edit_to_a_kernel_behind_a_triton_op_is_followed(tmp_path):
    places = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "torch", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    for factor, strict in (2, 0), (2, 1), (3, 0):
        (app := tmp_path / "app.py").write_text(TRITON_OP.format(factor=factor))
        run = finish(start(app, JITKERN_ADOPT="inductor", JITKERN_STRICT=strict, **places))
        assert float(run.stdout) == factor + 1
