"""Kernels that between them use every kind of argument and launch."""

from jitkern import Kernel, TensorMap

_ECHO_ARGS = {
    "out": "*f64",
    "x": "*f32:16",
    "flag": "bool",
    "small": "i32",
    "large": "i64:4",
    "real": "f32",
    "huge": "u64",
}
ECHO = {
    "triton": Kernel("echo", source="features.py", args=_ECHO_ARGS),
    "cuda": Kernel("echo", source="features.cu", args=_ECHO_ARGS, options={"threads": 1}),
}

WRITE_FAR_AWAY = Kernel(
    "write_far_away", source="features.cu", args={"out": "*i32"}, options={"threads": 1}
)

SWAP_IN_CLUSTER = Kernel(
    "swap_in_cluster",
    source="features.cu",
    args={"out": "*i32"},
    archs="sm_90",
    options={"threads": 1, "cluster": 2, "shared_bytes": 200_000},
)

COUNT_UP_IN_PAIRS = Kernel(
    "count_up",
    source="features.py",
    args={"out": "*i32"},
    tiles=[{"BLOCK": 1024}],
    archs="sm_90+",
    options={"num_ctas": 2},
)

_BOX = {"dtypes": ["bf16"], "tiles": [{"ROWS": 16}], "archs": "sm_90+"}
_MAPPED = {"source": TensorMap("T", ("ROWS", 64), swizzle=128), "out": "*T", "row": "i32"}
BOX_COPY = {
    "cuda": Kernel("box_copy", source="box_copy.cu", args=_MAPPED, options={"threads": 1}, **_BOX),
    "triton": Kernel("box_copy", source="features.py", args=_MAPPED, **_BOX),
    "gluon": Kernel("gluon_box_copy", source="features.py", args=_MAPPED, **_BOX),
    "scratch": Kernel(
        "box_copy_on_device",
        source="features.py",
        args={"x": "*T:16", "out": "*T", "row": "i32"},
        **_BOX,
    ),
}

ALL = [*ECHO.values(), WRITE_FAR_AWAY, SWAP_IN_CLUSTER, COUNT_UP_IN_PAIRS, *BOX_COPY.values()]
