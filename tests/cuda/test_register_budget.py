"""A `setmaxnreg` that waits for registers which nobody has would hang the GPU."""

import pytest

import jitkern

SOURCE = """
__global__ void BOUNDS roles(int* out) {
  const int group = ROLE;
  if (group < PRODUCERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEW));
    for (int i = 0; i < out[0]; ++i) out[i + 1] = i;
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MANY));
    out[threadIdx.x] = group;
  }
}
"""
BY_WARP = "__shfl_sync(~0u, threadIdx.x / 32, 0) / 4"
HANGS = r"would hang the GPU: the warpgroups ask for \[{}\] .* start with {} each"


@pytest.mark.parametrize(
    ("bounds", "role", "producers", "few", "many", "refusal"),
    [
        ("__launch_bounds__(384, 1)", BY_WARP, 1, 40, 232, None),
        ("__launch_bounds__(384, 1)", BY_WARP, 1, 40, 240, HANGS.format("40, 240, 240", 168)),
        ("__launch_bounds__(384, 1)", BY_WARP, 2, 40, 240, None),
        ("__maxnreg__(160)", "threadIdx.x / 128", 1, 40, 232, HANGS.format("40, 232, 232", 160)),
        ("__launch_bounds__(512, 1)", BY_WARP, 1, 40, 232, HANGS.format("40, 232, 232", 128)),
        ("__launch_bounds__(384, 1)", BY_WARP, 2, 176, 184, "dec asks for 176 .* only 168"),
        ("__launch_bounds__(384, 1)", "out[threadIdx.x / 128]", 1, 40, 240, None),
        ("__maxnreg__(96)", "out[threadIdx.x / 128]", 1, 40, 240, HANGS.format("40, 40, 240", 96)),
        ("", BY_WARP, 1, 40, 240, None),  # with no limit, ptxas drops the instructions
    ],
)
def test_the_counts_must_fit_the_registers_at_the_start(
    shared_entry, tmp_path, bounds, role, producers, few, many, refusal
):
    (tmp_path / "roles.cu").write_text(SOURCE.replace("BOUNDS", bounds).replace("ROLE", role))
    variant = jitkern.Kernel(
        "roles",
        source=tmp_path / "roles.cu",
        args={"out": "*i32"},
        constants={"PRODUCERS": [producers], "FEW": [few], "MANY": [many]},
        options={"threads": 384},
    ).variant()
    if refusal:
        with pytest.raises(jitkern.CompileError, match=refusal):
            shared_entry(variant, 90)
    else:
        assert shared_entry(variant, 90).cubin.startswith(b"\x7fELF")
