"""The launcher's host logic, on real cubins and a stand-in driver."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern
from jitkern._cuda.arguments import Array, check_arguments, check_grid
from jitkern._cuda.devices import arch_of
from jitkern._cuda.driver import failure, is_device_fault
from jitkern._cuda.launcher import Launcher
from tests.kernels import declared
from tests.support.stand_ins import CUPY_STREAM, SCRATCH, TORCH_STREAM, CupyArray, Tensor

ECHO = declared.ECHO["triton"].variant()
ECHO_CODES = "QQ?iqfQ"


def echo_args(device=0, **changes):
    args = {"out": Tensor(64, "float64", device), "x": Tensor(4096, device=device), "flag": True}
    return {**args, "small": -7, "large": 2**40, "real": 0.5, "huge": 2**64 - 1, **changes}.values()


@pytest.mark.parametrize(("language", "threads"), [("triton", 128), ("cuda", 1)])
def test_arguments_reach_the_driver_on_the_first_and_later_launches(driver, language, threads):
    hidden = "QQ" if language == "triton" else ""
    driver.expect(*ECHO_CODES, *hidden)
    for grid, blocks in [(5, [5, 1, 1]), ((2, 3), [2, 3, 1]), ([4, 5, np.int64(6)], [4, 5, 6])]:
        declared.ECHO[language].variant().launch(grid, *echo_args(small=blocks[0]))
        assert driver.last_launch() == {
            "device": 0,
            "stream": TORCH_STREAM,
            "grid": blocks,
            "block": [threads, 1, 1],
            "cluster": [1, 1, 1],
            "shared": 0,
            "values": (64, 4096, True, blocks[0], 2**40, 0.5, 2**64 - 1, *[0] * len(hidden)),
        }
    assert (driver["loads"], driver["load_was_relaxed"]) == (1, True)


def test_each_device_gets_its_own_arch_context_and_stream(jitkern_cache, driver):
    driver["capability"] = [90, 80]
    driver.expect(*ECHO_CODES)
    driver.library.set_device(0)
    for device in (1, 0) * 3:
        ECHO.launch(1, *echo_args(device))
        launch = driver.last_launch()
        assert (launch["device"], launch["stream"]) == (device, TORCH_STREAM + device)
        assert driver.library.current_device() == 0
    assert driver["loads"] == jitkern_cache.hits + jitkern_cache.compiles == 2
    assert jitkern.device_info("cuda:1") == ("Stand-in 1", 80, 132, 232448)
    driver.library.set_device(1)
    assert [arch_of(name) for name in ("native", "cuda:0")] == [80, 90]
    with pytest.raises(ValueError, match="no device cuda:2"):
        ECHO.load(2)


@pytest.mark.parametrize("devices", [1, 2])
def test_threads_with_no_context_share_one_load_and_keep_their_own_arguments(driver, devices):
    driver["devices"] = devices
    driver.expect(*ECHO_CODES)

    def launch_many(number):
        for _ in range(300):
            ECHO.launch(number, *echo_args(small=number))
            launch = driver.last_launch()
            assert launch["grid"][0] == launch["values"][3] == number
        return driver.library.current_device()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(launch_many, range(1, 9))) == {-1}
    assert (driver["loads"], driver["launches"]) == (1, 2400)


def test_a_cupy_array_runs_on_cupys_stream(driver, project):
    driver.expect("Q")
    project.variant().launch(1, CupyArray(512, device=1))
    launch = driver.last_launch()
    assert (launch["values"], launch["stream"]) == ((512,), CUPY_STREAM + 1)


def test_an_empty_grid_launches_nothing(driver):
    ECHO.launch(1, *echo_args())
    ECHO.launch((3, 0), *echo_args())
    assert driver["launches"] == 1


class Fake(Tensor):
    __torch_dispatch__ = object()


def negated():
    """Of the plain type, as torch's are."""
    view = Tensor()
    view.is_negated = True
    return view


@pytest.mark.parametrize(
    ("grid", "args", "error", "message"),
    [
        (1, [Tensor()], TypeError, r"echo.* arguments.*flag"),
        (1, echo_args(x=Tensor(dtype="float16")), ValueError, "x must hold float32, not float16"),
        (1, echo_args(x=Tensor(device=-1)), ValueError, "x must be on a CUDA device"),
        (1, echo_args(x=Tensor(device=1)), ValueError, "x is on cuda:1, but .* cuda:0"),
        (1, echo_args(x=Tensor(4100)), ValueError, "x must be aligned to 16 bytes"),
        (1, echo_args(x=4096), TypeError, "x must be a torch tensor or a CuPy array"),
        (1, echo_args(x=Fake()), TypeError, "x is a Fake, which has no memory"),
        (1, echo_args(x=negated()), ValueError, "x is a view whose memory holds its negation"),
        (1, echo_args(small=2**31), ValueError, "small is 2147483648, which does not fit int32"),
        (1, echo_args(small=1.5), TypeError, "small must be a number that fits int32"),
        (1, echo_args(small=np.array([1])), TypeError, "small must be a number"),
        (1, echo_args(huge=-1), ValueError, "does not fit uint64"),
        (1, echo_args(large=6), ValueError, "large must be a multiple of 4"),
        (1, echo_args(real=1e39), ValueError, "does not fit float32"),
        (1, echo_args(flag=2), ValueError, "does not fit bool"),
        (-1, echo_args(), ValueError, "grid"),
        ((1, 65536), echo_args(), ValueError, "grid"),
        ((1, 1, 1, 1), echo_args(), TypeError, "grid"),
        ((1.0,), echo_args(), TypeError, "grid"),
    ],
)
def test_a_mistake_is_a_python_error_cold_and_warm(driver, grid, args, error, message):
    for launches in range(3):
        with pytest.raises(error, match=message):
            ECHO.launch(grid, *args)
        assert driver["launches"] == launches
        ECHO.launch(1, *echo_args())


ANYTHING = st.one_of(
    st.integers(-(2**65), 2**65),
    st.sampled_from([2**31 - 1, 2**31, -(2**31), 2**63, None, "1", True]),
    st.floats(),
    st.tuples(st.integers(-1, 70_000), st.integers(-1, 70_000)),
    st.builds(
        Tensor, st.integers(0, 64), st.sampled_from(["float32", "float64"]), st.integers(-1, 1)
    ),
)


@pytest.fixture
def checked(monkeypatch):
    """Lists the launches that take the slow path."""
    grids, launch = [], jitkern.Variant._checked_launch

    def listed(variant, grid, args):
        grids.append(grid)
        launch(variant, grid, args)

    monkeypatch.setattr(jitkern.Variant, "_checked_launch", listed)
    return grids


@pytest.mark.parametrize("place", range(8))
def test_the_fast_path_accepts_only_what_the_checks_accept(driver, checked, place):
    for _ in range(3):
        ECHO.launch(1, *echo_args())
    assert len(checked) == 2

    @given(ANYTHING)
    def compare(value):
        grid, *args = (value if i == place else x for i, x in enumerate([1, *echo_args()]))
        checked.clear()
        with suppress(TypeError, ValueError):
            ECHO.launch(grid, *args)
        if not checked:
            assert 0 not in check_grid("echo", grid)
            check_arguments("echo", ECHO.args, args)

    compare()


def matrix(shape=(20, 64), strides=(128, 1), address=4096):
    return Tensor(address, "bfloat16", shape=shape, strides=strides)


@pytest.mark.parametrize(
    ("kernel", "codes", "args"),
    [
        (declared.SWAP_IN_CLUSTER, "Q", [Tensor(dtype="int32")]),
        (declared.COUNT_UP_IN_PAIRS, "QQQ", [Tensor(dtype="int32")]),
        (declared.BOX_COPY["cuda"], ["128s", *"Qi"], [matrix(), matrix(address=32), 8]),
        (declared.BOX_COPY["gluon"], ["128s", *"iiqqQiQQ"], [matrix(), matrix(address=32), 8]),
        (declared.BOX_COPY["scratch"], "QQiQQ", [matrix(), matrix(address=32), 8]),
    ],
)
def test_every_kind_of_launch_has_a_fast_path_that_sends_the_same(
    driver, checked, kernel, codes, args
):
    driver.expect(*codes)
    sent = []
    for _ in range(4):
        kernel.variant().launch((4, 3), *args)
        sent.append(driver.last_launch())
    assert sent == sent[:1] * 4 and len(checked) == 2 and driver["maps"] <= 1


def test_arguments_may_be_named_cold_and_warm(driver, checked):
    driver.expect(*ECHO_CODES)
    kept_from_the_start, (out, x, *_) = ECHO.launch, echo_args()
    named = {"huge": 4, "real": 0.5, "large": 8, "flag": True, "x": x}
    for small in range(4):
        for mistake in ({}, {"small": 1, "out": out}, {"small": 1, "smal": 1}):
            with pytest.raises(TypeError, match=r"echo.*(smal|out)"):
                ECHO.launch(1, out, **named, **mistake)
        (kept_from_the_start if small % 2 else ECHO.launch)(1, out, small=small, **named)
        assert driver.last_launch()["values"] == (64, 4096, True, small, 8, 0.5, 4)
    assert len(checked) == 2


def test_an_argument_may_have_any_name(driver, tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k(float*, int, int, int) {}")
    args = {"in": "*f32", "grid": "i32", "launcher": "i32", "x": "i32"}
    variant = jitkern.Kernel(
        "k", source=tmp_path / "k.cu", args=args, options={"threads": 1}
    ).variant()
    driver.expect(*"Qiii")
    for _ in range(3):
        variant.launch(7, **{"x": 3, "launcher": 2, "grid": 1, "in": Tensor()})
        launch = driver.last_launch()
        assert (launch["grid"], launch["values"]) == ([7, 1, 1], (4096, 1, 2, 3))


def test_devices_whose_binaries_differ_each_get_their_own_cluster(driver):
    kernel = jitkern.Kernel(
        "count_up",
        source=declared.COUNT_UP_IN_PAIRS.source,
        args={"out": "*i32"},
        tiles=[{"BLOCK": 1024}],
        options=lambda values: {"num_ctas": 2 if values["arch"] == 90 else 1},
    )
    driver["capability"] = [90, 80]
    driver.expect("Q")
    for device in (0, 0, 0, 1, 1, 1, 0):
        kernel.variant().launch(3, Tensor(dtype="int32", device=device))
        assert driver.last_launch()["grid"][0] == (3 if device else 6)


def test_a_bound_launch_follows_its_base_addresses(driver):
    driver.expect("128s", "Q", "i")
    source = Array(sys.modules["torch"], 0, 32, "bfloat16", (20, 64), (256, 2), base=2)
    bound = declared.BOX_COPY["cuda"].variant().bind(1, [source, source._replace(base=1), 5])
    for base in (0x1000, 0x2000):
        bound([0, 0x9000, base])
        assert driver.last_map()["address"] == base + 32
        assert driver.last_launch()["values"][1:] == (0x9020, 5)


def test_clusters_and_dynamic_shared_memory(driver):
    driver.expect("Q")
    variant, out = declared.SWAP_IN_CLUSTER.variant(), Tensor(dtype="int32")
    for _ in range(3):
        variant.launch(6, out)
    launch = driver.last_launch()
    assert (launch["grid"], launch["cluster"]) == ([6, 1, 1], [2, 1, 1])
    assert launch["shared"] == driver["dynamic_shared_limit"] == 200_000
    with pytest.raises(ValueError, match="whole clusters"):
        variant.launch(3, out)
    assert not (driver["spread"] or driver["shared_mode"] or driver["launch_shared_mode"])
    declared.COUNT_UP_IN_PAIRS.variant().launch(3, out)
    assert (driver.last_launch()["grid"], driver.last_launch()["cluster"]) == ([6, 1, 1], [2, 1, 1])
    assert driver["spread"], "as Triton launches its clusters"


@pytest.mark.parametrize(("size", "modes"), [(1000, (0, 0)), (200_000, (1, 0)), (300_000, (1, 1))])
def test_sm_107_has_oversized_shared_memory(driver, shared_entry, size, modes):
    variant = declared.SWAP_IN_CLUSTER.variant()
    entry = shared_entry(variant, 90)
    entry = entry._replace(launch=entry.launch._replace(shared_bytes=size))
    driver["capability"] = [107, 100]
    driver.expect("Q")
    Launcher("swap", entry, variant.args, 0).send(2, 1, 1, 0, [64])
    assert (driver["shared_mode"], driver["launch_shared_mode"]) == modes
    assert (driver.last_launch()["shared"], driver["spread"]) == (size, modes[1])
    assert [jitkern.device_info(i).max_shared_bytes for i in (0, 1)] == [320_000, 232_448]


def test_every_error_that_cuda_h_calls_fatal_is_a_device_fault(driver, cuda_header):
    text = re.sub(r"\s*\n\s*\*? *", " ", cuda_header.read_text())
    errors = re.findall(r"/\*\*((?:(?!/\*\*).)*?) (CUDA_ERROR_\w+) += (\d+)", text)
    fatal = "terminated and relaunched|context cannot be used anymore|uncorrectable"
    assert len(errors) > 80
    for about, name, status in errors:
        error = failure(int(status), "launch")
        assert is_device_fault(error) == bool(re.search(fatal, about)), name


@pytest.mark.parametrize("language", ["cuda", "triton", "gluon"])
def test_an_array_becomes_a_tensor_map(driver, language):
    extents = {} if language == "cuda" else {"iiqq": (20, 64, 128, 1)}
    driver.expect("128s", *"".join(extents), "Q", "i")
    declared.BOX_COPY[language].variant().launch(1, matrix(), matrix(address=32), 8)
    assert driver.last_launch()["values"] == (b"\xab" * 128, *extents.get("iiqq", ()), 32, 8)
    assert driver.last_map() == {
        "bf16": True,
        "swizzle_128": True,
        "address": 4096,
        "shape": [64, 20],
        "stride": 256,
        "box": [64, 16],
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (matrix(shape=(20,), strides=(1,)), "2 axes"),
        (matrix(shape=(0, 64)), "2 axes of 1 to"),
        (matrix(strides=(128, 2)), "dense"),
        (matrix(strides=(65, 1)), "multiples of 16"),
        (matrix(address=8), "aligned"),
    ],
)
def test_an_array_that_cannot_be_mapped_is_refused(driver, source, message):
    variant = declared.BOX_COPY["cuda"].variant()
    for _ in range(3):
        with pytest.raises(ValueError, match=message):
            variant.launch(1, source, matrix(), 0)
        variant.launch(1, matrix(), matrix(), 0)


def test_scratch_memory_is_given_for_every_block(driver):
    driver.expect(*"QQiQQ")
    for blocks in (3, 5, 7):
        declared.BOX_COPY["scratch"].variant().launch(blocks, matrix(), matrix(), 0)
        assert driver.last_launch()["values"][3:] == (SCRATCH + 128 * blocks, 0)


GREEN, OTHER = 100, 200  # the kinds of context in driver.c


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("current", "used"), [(GREEN, GREEN), (OTHER, 0)])
def test_a_context_of_the_device_is_kept_if_it_can_run_the_kernel(driver, devices, current, used):
    driver["devices"] = devices
    driver.expect(*ECHO_CODES)
    driver.library.set_context(0, current)
    for _ in range(3):
        ECHO.launch(1, *echo_args())
        assert driver["launch_context"] == used
    driver.library.set_device(0)


@pytest.mark.parametrize(
    ("arch", "version", "rows", "bit"),
    [(100, 13010, 32, 0), (100, 13020, 32, 1), (90, 13010, 32, 1), (100, 13010, 1024, 1)],
)
def test_bit_85_of_a_small_map_is_cleared_where_nvidia_says(driver, arch, version, rows, bit):
    driver["capability"], driver["version"] = [arch, arch], version
    driver.expect("128s", "Q", "i")
    source = Tensor(0x10000, "bfloat16", shape=(rows, 64), strides=(256, 1))
    declared.BOX_COPY["cuda"].variant().launch(1, source, Tensor(0x20000, "bfloat16"), 0)
    encoded = int.from_bytes(driver.last_launch()["values"][0], "little")
    assert encoded ^ int.from_bytes(b"\xab" * 128) == (1 - bit) << 85
