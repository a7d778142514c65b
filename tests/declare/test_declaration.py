import itertools

import pytest

from jitkern import Kernel, TensorMap


def declare(op="scale", **changes):
    fields = {
        "source": "scale.py",
        "args": {"x": "*T", "ids": "*INDEX", "n": "i64"},
        "dtypes": ["bf16", "float32"],
        "tiles": [{"M": 64, "N": 32}, {"N": 64, "M": 128}],
        "constants": {"CAUSAL": [False, True]},
        "types": {"INDEX": ["i32"]},
    }
    return Kernel(op, **{**fields, **changes})


def test_the_variants_are_every_wanted_combination():
    assert len(declare().variants()) == 8
    kernel = declare(where=lambda v: v["dtype"] == "bfloat16" or v["M"] == 64)
    assert len(kernel.variants()) == 6
    with pytest.raises(ValueError, match="leaves out"):
        kernel.variant("fp32", (128, 64), CAUSAL=True)


@pytest.mark.parametrize("tile", [(128, 64), [128, 64], "128x64", {"M": 128, "N": 64}])
def test_spellings_choose_the_same_variant(tile):
    kernel = declare()
    variant = kernel.variant("BF16", tile, CAUSAL=1)
    assert variant is kernel.variant("bfloat16", (128, 64), CAUSAL=True, INDEX="int32")
    assert (variant.dtype, variant.tile) == ("bfloat16", "128x64")
    assert variant.constants == {"M": 128, "N": 64, "CAUSAL": True}


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"dtype": "fp16"}, "dtype from bfloat16, float32, not float16"),
        ({"tile": 7}, "tile from 64x32, 128x64, not 7"),
        ({"CAUSAL": None}, "CAUSAL from False, True"),
        ({"CASUAL": True}, "no constant CASUAL; it declares CAUSAL, INDEX"),
    ],
)
def test_an_undeclared_variant_is_refused_with_the_choices(choice, message):
    with pytest.raises(ValueError, match=message):
        declare().variant(**{"dtype": "bf16", "tile": (64, 32), "CAUSAL": True, **choice})


def test_archs():
    assert [bool(declare(archs="sm_90+").variants(a)) for a in (89, 90, 121)] == [False, True, True]
    assert [bool(declare(archs="9.0").variants(a)) for a in (89, 90, 100)] == [False, True, False]
    with pytest.raises(ValueError, match="runs on sm_90, not on sm_80"):
        declare(archs=["sm_90a"]).variants()[0].compile(80)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "../escape"}, "op name"),
        ({"entry": 'f"); evil("'}, "cannot be the name"),
        ({"source": "scale.txt"}, r"\.py \(Triton\) or \.cu"),
        ({"args": {"x": "float*"}}, "argument 'x'.* is not a type"),
        ({"args": {"x": "*quux"}}, "unknown dtype 'quux'"),
        ({"args": {"x": "*T:12"}}, "power of two"),
        ({"args": {"x": "*T", "y": "bf16"}}, "scalar cannot be bfloat16"),
        ({"args": {"n": "i32"}}, "must be an array"),
        ({"args": {"x": TensorMap("T", ("M", 8))}}, r"need archs='sm_90\+'"),
        ({"args": {"x": TensorMap("T", ("K", 8))}}, "names of constants"),
        ({"args": {"x": TensorMap("T", (8, 128), 128)}}, "within the swizzle"),
        ({"dtypes": []}, "declares no dtypes"),
        ({"tiles": [64, 128]}, "same names"),
        ({"tiles": [{"M": 0}]}, "positive"),
        ({"constants": {"M": [1]}}, "used twice"),
        ({"constants": {"A; B": [1]}}, "cannot be the name"),
        ({"constants": {"A": [float("nan")]}}, "finite"),
        ({"constants": {"A": range(100), "B": range(100)}}, "10000 variants"),
        ({"options": {"threads": 128}}, "unknown option 'threads'"),
        ({"source": "scale.cu"}, "needs its block size"),
        ({"source": "scale.cu", "options": {"threads": (64, 32)}}, "at most 1024"),
        ({"source": "scale.cu", "options": {"threads": 1, "flags": ["-I/x"]}}, "include_dirs"),
        ({"where": lambda values: False}, "every variant"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(change, message):
    with pytest.raises(ValueError, match=message):
        declare(**change)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"args": {"x": TensorMap("bf16", (512, 64))}, "archs": "90"}, "is over 256"),
        ({"options": {"threads": (1, 1, 128)}}, "at most 64 along z"),
        ({"options": {"threads": 1, "cluster": 2}, "archs": ["80", "89"]}, "clusters need"),
        ({"options": {"threads": 1, "flags": ["--use-pch=k.pch"]}}, "reads a file"),
        ({"source": "k.py", "options": {"num_warps": 3}}, "power of two"),
        ({"constants": {"N": range(2**31)}}, "1 to 10000 variants"),
        ({"tiles": ({"N": n} for n in itertools.count(1))}, "1 to 10000 variants"),
    ],
)
def test_what_could_never_launch_is_refused(changes, message):
    usual = {"source": "k.cu", "args": {"x": "*f32"}, "options": {"threads": 1}}
    with pytest.raises(ValueError, match=message):
        Kernel("k", **{**usual, **changes})


def test_a_cluster_narrows_the_default_archs():
    kernel = Kernel("k", source="k.cu", args={"x": "*f32"}, options={"threads": 1, "cluster": 2})
    assert [len(kernel.variants(arch)) for arch in (89, 90, 120)] == [0, 1, 1]
