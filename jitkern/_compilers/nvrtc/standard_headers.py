"""The standard headers that device code commonly includes. NVRTC has none, so CCCL's stand in.

They shape binaries and are in no key, so a release may add a header but never change what a name
in one means.
"""

_INTEGERS = [
    f"{sign}int{size}_t"
    for sign in ("", "u")
    for size in (
        "ptr",
        "max",
        *(f"{k}{n}" for k in ("", "_fast", "_least") for n in (8, 16, 32, 64)),
    )
]
# NVRTC declares these itself, outside any namespace.
_MATH = """abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2
expm1 fabs fdim floor fma fmax fmin fmod frexp hypot isfinite isinf isnan ldexp lgamma llrint
llround log log10 log1p log2 lrint lround modf nearbyint nextafter pow remainder rint round scalbn
signbit sin sinh sqrt tan tanh tgamma trunc""".split()  # noqa: SIM905
_MATH_MACROS = {
    "INFINITY": "(cuda::std::numeric_limits<float>::infinity())",
    "HUGE_VALF": "(cuda::std::numeric_limits<float>::infinity())",
    "HUGE_VAL": "(cuda::std::numeric_limits<double>::infinity())",
    "NAN": "(cuda::std::numeric_limits<float>::quiet_NaN())",
    "M_E": "2.7182818284590452354",
    "M_LOG2E": "1.4426950408889634074",
    "M_LOG10E": "0.43429448190325182765",
    "M_LN2": "0.69314718055994530942",
    "M_LN10": "2.30258509299404568402",
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "1.57079632679489661923",
    "M_PI_4": "0.78539816339744830962",
    "M_1_PI": "0.31830988618379067154",
    "M_2_PI": "0.63661977236758134308",
    "M_2_SQRTPI": "1.12837916709551257390",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.70710678118654752440",
}


def _in_std(names: list[str]) -> list[str]:
    return ["namespace std {", *(f"using ::{name};" for name in names), "}"]


_C_HEADERS = {
    "assert": [],
    "float": ["#include <cuda/std/cfloat>"],
    "limits": ["#include <cuda/std/climits>"],
    "math": [
        "#include <cuda/std/limits>",
        *(f"#ifndef {name}\n#define {name} {v}\n#endif" for name, v in _MATH_MACROS.items()),
        *_in_std(_MATH),
    ],
    "stddef": ["#include <cuda/std/cstddef>", *_in_std(["size_t", "ptrdiff_t"])],
    "stdint": [
        "#include <cuda/std/cstdint>",
        *(f"using cuda::std::{name};" for name in _INTEGERS),
        *_in_std(_INTEGERS),
    ],
    "stdio": _in_std(["printf"]),
    "stdlib": [],
    "string": _in_std(["memcpy", "memset"]),
}
_CPP_HEADERS = ("array", "bit", "limits", "tuple", "type_traits", "utility")

HEADERS = {
    **{f"{name}.h": "\n".join(["#pragma once", *lines, ""]) for name, lines in _C_HEADERS.items()},
    **{f"c{name}": f"#include <{name}.h>\n" for name in _C_HEADERS},
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace cuda::std; }}\n"
        for name in _CPP_HEADERS
    },
}
