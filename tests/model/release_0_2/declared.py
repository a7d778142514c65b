import jitkern

TRIPLE = jitkern.Kernel(
    "triple",
    source="triple.py",
    args={"x": "*T", "out": "*T", "n": "i32"},
    dtypes=["float32"],
    tiles=[{"BLOCK": 32}],
    constants={"FLAW": ["none"]},
    candidates=[{"BLOCK": 64}],
)
