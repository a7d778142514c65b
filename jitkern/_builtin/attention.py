"""Dense attention."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitkern._builtin import block_sparse, mma
from jitkern._builtin.block_sparse import TOKEN_AXES
from jitkern._builtin.common import ATTENTION_DTYPES, DIMS, HOPPER_HEADERS, SOURCES, per_axis, typed
from jitkern._declare.declaration import Family, families
from jitkern._declare.kernel import Kernel
from jitkern._model.signature import TensorMap

FOLDER = SOURCES / "attention"

OP = "attention"
KEYS = 128  # of a KV tile
SLICE = 64  # the queries of one warpgroup
# By DIM. Small heads leave registers for a third warpgroup, which hides more of the softmax.
CONSUMERS = {64: 3, 128: 2}

families[OP] = Family(traits=["DIM"])

_ARCHS = sorted((*mma.ARCHS, 90))
_SIZES = "heads key_heads queries keys head_size"
_BIASES = "*f32:16 biases; i32 has_mask mask_batch mask_head"
_MASK = typed(f"*i32 tiles counts; {_BIASES}")

SURVEY_MASK = Kernel(
    OP,
    source=FOLDER / "attention_mask.py",
    entry="survey_mask",
    args=typed(
        "*MASK mask; *f32:16 biases; *i32 tiles counts; i32 heads keys; f32 reach; "
        "i64 mask_batch mask_head mask_key"
    ),
    tiles=[{"TILES": 64, "KEYS": KEYS}],
    types={"MASK": ["uint8", "float32", *ATTENTION_DTYPES]},
    archs=_ARCHS,
    options={"num_warps": 16},
)


def _quantising(
    entry: str, args: dict[str, str], archs: Sequence[int], options: dict[str, int], **tile: int
) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / "attention_quantise.py",
        entry=entry,
        args=args,
        dtypes=ATTENTION_DTYPES,
        tiles=[{**tile, "KEYS": KEYS}],
        constants={"DIM": DIMS},
        archs=archs,
        include_dirs=[block_sparse.FOLDER],
        options=options,
    )


def _quantise(values: str, archs: Sequence[int]) -> Kernel:
    args = typed(
        f"*T:16 k v; *i8:8 k_bytes; {values} v_bytes; *f32:16 key_scales statistics; "
        "i32 is_second_try key_heads keys; i32:8 head_size"
    )
    args |= per_axis("k v", TOKEN_AXES) | typed(_BIASES)
    return _quantising("quantise", args, archs, {"num_warps": 4, "maxnreg": 128})


SAMPLE = _quantising(
    "sample_statistics",
    typed("*T:16 q k v; *f32:16 statistics; i32 has_integer_values heads key_heads queries keys")
    | {"head_size": "i32:8"}
    | per_axis("q k v", TOKEN_AXES)
    | _MASK,
    _ARCHS,
    {"num_warps": 8},
    SAMPLES=128,
)
QUANTISE, QUANTISE_INT8 = _quantise("*fp8e4nv:16", [90]), _quantise("*u8:16", mma.ARCHS)


def _rows(count: int) -> TensorMap:
    return TensorMap("T", (1, 1, 1, count, 64), swizzle=128)


def _hopper_options(values: dict[str, Any]) -> dict[str, Any]:
    return {"threads": 128 * (CONSUMERS[values["DIM"]] + 1), "shared_bytes": 226 << 10}


def _hopper(file: str, keys: Mapping[str, str | TensorMap]) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / file,
        entry="attention::attention",
        args={
            "q": _rows(SLICE),
            **typed(f"*T:16 out; *f32 lse; i32 has_lse batch_size {_SIZES} is_causal; f32 scale"),
            **per_axis("out", TOKEN_AXES),
            **_MASK,
            **typed("i32 groups query_tiles; *i32 counter"),
            **keys,
        },
        dtypes=ATTENTION_DTYPES,
        tiles=[{"KEYS": KEYS}],
        constants={"DIM": DIMS},
        archs="sm_90",
        include_dirs=HOPPER_HEADERS,
        options=_hopper_options,
    )


HOPPER = _hopper("attention_sm90.cu", dict.fromkeys("kv", _rows(KEYS)))
HOPPER_8BIT = _hopper(
    "attention_8bit_sm90.cu", typed("*i8:16 k; *fp8e4nv:16 v; *f32:16 key_scales statistics")
)


def _mma(bits: int) -> Kernel:
    return Kernel(
        OP,
        source=FOLDER / "attention_sm80.cu",
        entry="attention::attention",
        args={
            **typed(f"*T:16 q out; *f32 lse; i32 has_lse {_SIZES} is_causal; f32 scale"),
            **per_axis("q out", TOKEN_AXES) | mma.OPERANDS[bits] | per_axis("k v", TOKEN_AXES),
            **typed("*f32:16 key_scales statistics") | _MASK,
        },
        **mma.declared(bits, queries=[128], MASK_KEYS=KEYS),
    )


MMA, MMA_8BIT = _mma(16), _mma(8)
