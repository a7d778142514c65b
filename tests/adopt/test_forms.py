"""The rules for assumptions, against what Triton makes of real values."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend

from jitkern._adopt.triton import forms

UNTYPED = {"out", "n", "stride", "pair"}
EDGES = [0, 1, -1, 16, 17, 2**31 - 16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**40, 2**63 - 1]
integers = st.sampled_from(EDGES) | st.integers(-(2**63), 2**63 - 1) | st.integers(0, 64)
PLACES = "n", "stride", "pair.0", "pair.1"
calls = st.fixed_dictionaries(
    {"out": st.sampled_from([4096, 4100]), **dict.fromkeys(PLACES, integers)}
)


def row_of(call):
    pointer = SimpleNamespace(dtype="float32", data_ptr=lambda: call["out"])
    kinds = {}
    for place, value in (call | {"out": pointer}).items():
        kind, mark = native_specialize_impl(BaseBackend, value, False, True, True)
        kinds[place] = kind + ":16" * (mark == "D")
    ones = {place: 1 for place, kind in kinds.items() if kind == "constexpr"}
    args = {p: kind for p, kind in kinds.items() if "." not in p and p not in ones}
    args["pair"] = repr((kinds["pair.0"], kinds["pair.1"]))
    return {"op": "k", "args": args, "constants": {"BLOCK": 1, **ones}, "options": {}}


def kinds_of(row):
    return forms.kinds_of(row["args"], row["constants"], UNTYPED)


def is_true_of(kind, value):
    if kind == forms.ONE:
        return value == 1
    fits = not kind.startswith("i32") or -(2**31) <= value < 2**31
    return fits and (value % 16 == 0 or not kind.endswith(":16"))


@settings(max_examples=500)
@given(calls, calls, st.sets(st.sampled_from(["out", *PLACES])))
def test_a_binary_holds_only_if_each_assumption_is_true(built_for, other, changed):
    call = built_for | {place: other[place] for place in changed}
    assumed, actual = kinds_of(row_of(built_for)), kinds_of(row_of(call))
    is_true = all(is_true_of(assumed[place], value) for place, value in call.items())
    # 32-bit arithmetic wraps, so a call that has only such integers never gets wider ones.
    is_narrow = all(is_true_of("i32", call[place]) for place in PLACES)
    is_widened = is_narrow and any(kind.startswith("i64") for kind in assumed.values())
    assert forms.holds(assumed, actual, UNTYPED) == (is_true and not is_widened)


@settings(max_examples=200)
@given(calls, calls)
def test_the_general_forms_of_any_call_serve_every_other(recorded, call):
    row = row_of(recorded)
    assert forms.with_kinds(row, kinds_of(row)) == row
    general = [form for form, _ in forms.general_forms([row], UNTYPED)]
    assert all(form["constants"]["BLOCK"] == 1 for form in general)
    assert any(forms.holds(kinds_of(form), kinds_of(row_of(call)), UNTYPED) for form in general)


def test_only_parameters_with_no_type_of_their_own_are_untyped():
    text = "def k(a, b: torch.Tensor, c: tl.int64, d: int, e: 'i32', F: tl.constexpr = 1): pass"
    assert forms.untyped_parameters(text, "k") == {"a", "b"}
