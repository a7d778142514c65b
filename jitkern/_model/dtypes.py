"""Element types: one canonical name each, and what every tool calls them."""


class DType:
    def __init__(
        self, size: int, triton: str, cpp: str, pack: str | None, tensor_map: int | None
    ) -> None:
        self.size, self.triton, self.cpp = size, triton, cpp
        self.pack = pack  # the `struct` code, for types that can be scalar arguments
        self.tensor_map = tensor_map  # CUtensorMapDataType


DTYPES = {
    "bool": DType(1, "i1", "bool", "?", None),
    "int8": DType(1, "i8", "signed char", "b", 0),
    "int16": DType(2, "i16", "short", "h", 1),
    "int32": DType(4, "i32", "int", "i", 3),
    "int64": DType(8, "i64", "long long", "q", 5),
    "uint8": DType(1, "u8", "unsigned char", "B", 0),
    "uint16": DType(2, "u16", "unsigned short", "H", 1),
    "uint32": DType(4, "u32", "unsigned int", "I", 2),
    "uint64": DType(8, "u64", "unsigned long long", "Q", 4),
    "float8_e4m3fn": DType(1, "fp8e4nv", "__nv_fp8_e4m3", None, 0),
    "float8_e5m2": DType(1, "fp8e5", "__nv_fp8_e5m2", None, 0),
    "bfloat16": DType(2, "bf16", "__nv_bfloat16", None, 9),
    "float16": DType(2, "fp16", "__half", None, 6),
    "float32": DType(4, "fp32", "float", "f", 7),
    "float64": DType(8, "fp64", "double", "d", 8),
}

_SPELLINGS = {
    **{name: name for name in DTYPES},
    **{dtype.triton: name for name, dtype in DTYPES.items()},
    **dict.fromkeys(("f16", "half"), "float16"),
    **dict.fromkeys(("f32", "float"), "float32"),
    **dict.fromkeys(("f64", "double"), "float64"),
}


def parse_dtype(spec: object) -> str:
    """The canonical name of a torch, CuPy or NumPy dtype, or of text such as `BF16`."""
    text = spec.__name__ if isinstance(spec, type) else str(spec)
    name = _SPELLINGS.get(text.strip().lower().removeprefix("torch."))
    if name is None:
        raise ValueError(f"unknown dtype {spec!r:.80}; choose from {', '.join(DTYPES)}")
    return name
