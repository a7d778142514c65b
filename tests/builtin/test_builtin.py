import pytest

import jitkern._builtin
from jitkern import Kernel
from jitkern._model.arch import KNOWN
from tests.support.sass import disassemble

KERNELS = {
    f"{family}.{name}": kernel
    for family in jitkern._builtin.__all__
    for name, kernel in vars(getattr(jitkern._builtin, family)).items()
    if isinstance(kernel, Kernel)
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_built_in_kernel_compiles_for_each_of_its_archs(shared_entry, name):
    """One variant an arch, in turn. The install test builds every variant for sm_90."""
    kernel = KERNELS[name]
    for turn, arch in enumerate(KNOWN):
        if variants := kernel.variants(arch):
            entry = shared_entry(variants[5 * turn % len(variants)], arch)
            assert entry.cubin.startswith(b"\x7fELF")
            # sm_86, sm_89 and sm_120 give a block only 99 KiB.
            assert entry.launch.shared_bytes <= (227 if arch in (90, 100, 103) else 99) * 1024


@pytest.mark.parametrize("name", [name for name in KERNELS if "HOPPER" in name])
def test_hopper_products_stay_asynchronous(shared_entry, name, tmp_path):
    """Short of registers, ptxas waits after every product and gives only a remark."""
    kernel = KERNELS[name]
    per_wait = 3 if "8BIT" in name else 4  # an 8-bit product covers twice as many channels
    for variant in kernel.variants(90):
        if variant.dtype == "bfloat16":
            sass = disassemble(shared_entry(variant, 90).cubin, tmp_path)
            assert sass.count("GMMA") >= per_wait * sass.count("WARPGROUP.DEPBAR") > 0, variant
