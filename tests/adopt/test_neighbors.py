"""Which specialisations `warm` adds to the recorded ones. Nothing here compiles."""

import json

import pytest

import jitkern
from jitkern._adopt.triton import forms
from jitkern._adopt.triton.neighbors import neighbors

SOURCE = """
def k(x, ks, table, K, M, stride, TOP_K: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    tl.load(x)
    if TOP_K and M > 0:
        tl.load(ks), tl.load(table)
"""
UNTYPED = forms.untyped_parameters(SOURCE, "k")


def row(M="i32", **constants):
    args = {"x": "*fp32:16", "ks": "*i32:16", "table": "*i8:16", "K": "i32:16", "M": M}
    constants = {"stride": 1, "TOP_K": True, "BLOCK": 8, "WIDTH": 100} | constants
    return {"op": "k", "args": args, "constants": constants, "options": {}}


def near(*rows, tuned=()):
    return neighbors(rows, forms.definition(SOURCE, "k"), UNTYPED, tuned)


def values_of(name, found):
    return list(dict.fromkeys(one.row["constants"][name] for one in found if one.constant == name))


def test_a_form_keeps_what_held_in_every_row_whatever_its_name():
    """As in an MoE kernel, whose largest tile was recorded at one length, a multiple of 16."""
    general = [form for form, _ in forms.general_forms([row(), row("i32:16", BLOCK=128)], UNTYPED)]
    assert row(BLOCK=128) in general
    by_chance = [row("i32:16"), row("i32:16", BLOCK=128)]
    assert row(BLOCK=128) in [form for form, _ in forms.general_forms(by_chance, UNTYPED)]


def test_booleans_flip_and_powers_of_two_spread_from_the_nearest():
    found = near(row(BLOCK=8), row(BLOCK=2))
    assert values_of("BLOCK", found) == [16, 4, 1, 32, 64, 128]
    assert values_of("TOP_K", found) == [False]
    assert {one.constant for one in found} == {"BLOCK", "TOP_K"}
    assert not values_of("BLOCK", near(row(), tuned={"BLOCK"}))
    assert max(values_of("BLOCK", near(row(BLOCK=512)))) == 1024


def test_an_array_that_a_flag_turns_off_may_be_none_or_another_array():
    off = [one.row for one in near(row()) if one.constant == "TOP_K"]
    kinds = {(one["args"].get("ks"), one["args"].get("table")) for one in off}
    assert {("*fp32:16", "*i8:16"), (None, "*i8:16"), (None, None)} <= kinds
    assert all(one["args"]["x"] == "*fp32:16" for one in off)


def test_the_check_says_what_is_over_the_budget_and_what_is_not_built(tmp_path):
    sources = {"app.k.py@0": {"lines": SOURCE.split("\n")}}
    document = {"jitkern_manifest": 3, "triton": [row() | {"sources": [*sources]}]}
    (manifest := tmp_path / "kernels.json").write_text(json.dumps(document | {"sources": sources}))
    jitkern.configure(neighbors=1)
    notes = "\n".join(jitkern.warm(90, manifest=manifest, check=True).notes)
    assert "neighbours are over the budget of 1 (JITKERN_NEIGHBORS), for BLOCK, TOP_K" in notes
    assert "k: some neighbours are absent, or do not compile, for TOP_K" in notes
    for bad in (-1, "many", 10**9):
        with pytest.raises(ValueError, match="from 0 to 10000"):
            jitkern.configure(neighbors=bad)
