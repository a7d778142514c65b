import inspect
import re

import pytest

import jitkern._builtin
from jitkern import Kernel
from jitkern._declare.tuning.candidates import candidates_of
from jitkern._model.arch import KNOWN
from tests.support.resources import assert_fits
from tests.support.sass import disassemble

KERNELS = {
    f"{family}.{name}": kernel
    for family, module in inspect.getmembers(jitkern._builtin, inspect.ismodule)
    for name, kernel in vars(module).items()
    if isinstance(kernel, Kernel)
}
FIRST_THEN_THE_REST = [slice(1), pytest.param(slice(1, None), marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("part", FIRST_THEN_THE_REST, ids=["first", "rest"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * ("PORTABLE" in name)) for name in KERNELS],
)
def test_each_built_in_kernel_compiles_and_fits_on_its_archs(shared_entry, name, part, tmp_path):
    """One variant an arch, in turn. The install test builds every variant for sm_90."""
    kernel = KERNELS[name]
    swept = (100, 120) if kernel.variants(100) else ()  # by the next test
    archs = [(n, arch) for n, arch in enumerate(KNOWN) if kernel.variants(arch)]
    for turn, arch in [(n, arch) for n, arch in archs if arch not in swept][part]:
        variants = kernel.variants(arch)
        entry = shared_entry(variants[5 * turn % len(variants)], arch)
        assert entry.cubin.startswith(b"\x7fELF")
        assert_fits(entry, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.parametrize("name", [name for name in KERNELS if KERNELS[name].variants(100)])
def test_every_variant_fits_on_blackwell(shared_entry, name, arch, tmp_path):
    """No older GPU can run this code. Tensor memory is checked as it compiles."""
    variants = KERNELS[name].variants(arch)
    # Each float16 variant has a bfloat16 twin with the same memory and threads, so one is enough.
    spare = [one for one in variants if one.dtype == "float16"][1:]
    for variant in [one for one in variants if one not in spare]:
        assert_fits(shared_entry(variant, arch), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.parametrize("name", ["block_sparse.PORTABLE", "neighborhood.PORTABLE_RASTER"])
def test_the_largest_candidate_fits_on_blackwell(shared_entry, name, arch, tmp_path):
    def buffered_keys(candidate):
        values = candidate.constants
        keys = values.get("KEYS") or values["BOX_T"] * values["BOX_H"] * values["BOX_W"]
        return keys * candidate.config["num_stages"], values["QUERIES"]

    default = KERNELS[name].variants()[-1]
    assert default.constants["DIM"] == 128
    largest = max(candidates_of(default, arch)[1:], key=buffered_keys)
    assert_fits(shared_entry(largest, arch), tmp_path)


@pytest.mark.parametrize("part", FIRST_THEN_THE_REST, ids=["first", "rest"])
@pytest.mark.parametrize(
    "name", [name for name in KERNELS if re.search("HOPPER|ROUTE|block_sparse.COARSE", name)]
)
def test_hopper_products_stay_asynchronous(shared_entry, name, part, tmp_path):
    """Short of registers, ptxas waits after every product and gives only a remark."""
    kernel = KERNELS[name]
    per_wait = 2 if "8BIT" in name else 4  # an 8-bit product covers twice as many channels
    for variant in [one for one in kernel.variants(90) if one.dtype == "bfloat16"][part]:
        sass = disassemble(shared_entry(variant, 90).cubin, tmp_path)
        assert sass.count("GMMA") >= per_wait * sass.count("WARPGROUP.DEPBAR") > 0, variant


@pytest.mark.parametrize("part", FIRST_THEN_THE_REST, ids=["first", "rest"])
@pytest.mark.parametrize("name", ["PORTABLE_8BIT", "POOL_KEYS", "POOL_INT8_VALUES"])
def test_int8_is_cut_from_the_bits_of_a_float(shared_entry, name, part, tmp_path):
    """ptxas can convert the value instead, which the interpreter would never show."""
    kernel = KERNELS[f"block_sparse.{name}"]
    arch = 90 if kernel.variants(90) else 80
    variants = [one for one in kernel.variants(arch) if one.dtype == "bfloat16"]
    for variant in sorted(variants, key=lambda one: -one.constants["DIM"])[part]:
        sass = disassemble(shared_entry(variant, arch).cubin, tmp_path)
        assert "STG" in sass and not re.search(r"F2IP?\.[SU]8", sass), variant
