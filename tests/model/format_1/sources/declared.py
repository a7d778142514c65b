from jitkern import Kernel

SHARED = {"args": {"out": "*T:16", "value": "f32"}, "dtypes": ["fp32"], "tiles": [{"BLOCK": 32}]}
KERNELS = [
    Kernel("fill", source="fill.py", options={"num_warps": 1}, **SHARED),
    Kernel("fill", source="fill.cu", options={"threads": 32}, **SHARED),
]
