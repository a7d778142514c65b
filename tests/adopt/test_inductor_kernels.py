"""Inductor's Triton kernels, really compiled and tuned, and launched on the stand-in driver."""

from tests.support.compiled import Deployment, assert_compiled_nothing
from tests.support.processes import python

PROGRAM, BLOCKS = "generated_kernels", (1 << 20) // 4096
OLD_DRIVER = """
import jitkern
from tests.support.stand_ins import Driver
Driver("libcuda.so.1")["version"] = 11080
print(jitkern.warm(90, manifest="kernels.json", cache_dir="warmed", check=True, op="fill").problems)
"""


def test_a_strict_worker_runs_the_tuned_configuration_on_that_gpu_model_alone(gpu_machine):
    machine = {**gpu_machine, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    with Deployment() as deployment:
        recorded = deployment.record(PROGRAM, **machine)
        assert deployment.warm().stdout.startswith("2 compiled")
        served = deployment.serve(PROGRAM, **gpu_machine)
        elsewhere = deployment.serve(PROGRAM, MODEL=7, **gpu_machine)
        old_driver = python(OLD_DRIVER, cwd=deployment.folder, **gpu_machine).stdout
        check = deployment.warm("--check", status=1, CUDA_VISIBLE_DEVICES=None, **machine)
    # torch's launcher takes its own kernel, and jitkern's takes the user's.
    assert [blocks for _, blocks in served["outputs"][PROGRAM]] == [[BLOCKS, 0], [0, BLOCKS]]
    assert served["outputs"] == recorded["outputs"]
    assert_compiled_nothing(served)
    assert "GPU (Stand-in 7 wanted, Stand-in 0 cached)" in elsewhere["misses"][PROGRAM]
    assert "recorded on Stand-in 0, not on this Stand-in 1" in check.stderr
    assert old_driver.count("the driver cannot load") == 2
