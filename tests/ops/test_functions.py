"""`FUNCTIONS` lets a public function's name stand for its ops, so it must be complete and true."""

from functools import partial

import numpy as np
import pytest
import torch

from jitkern import Variant, ops
from jitkern._builtin import FUNCTIONS
from jitkern._builtin.ltx2 import RESOLVER_USES
from jitkern._declare.declaration import families
from jitkern.ops import ltx2
from jitkern.ops.ltx2 import _self_check
from tests.support import programs
from tests.support.gradients import as_tuple
from tests.support.ltx2_fixtures import pass_for_an_h100
from tests.support.plans import dispatched_on_the_cpu

RESOLVER = "resolve_ltx2_vae_operators"
WITH_KERNELS = [name for name in (*ops.__all__, *ltx2.__all__) if hasattr(programs, name)]


def with_backward(function):
    def call(*args, **named):
        if (out := as_tuple(function(*args, **named))[0]).requires_grad:
            out.sum().backward()

    return call


@pytest.mark.parametrize("name", [name for name in WITH_KERNELS if name != RESOLVER])
def test_a_function_launches_kernels_of_its_ops_and_of_no_other(monkeypatch, name):
    launched = set()
    pass_for_an_h100(monkeypatch)
    if name == "attention":  # which has no kernel for every arch
        monkeypatch.setattr(Variant, "try_load", lambda *_: True)
    monkeypatch.setattr(Variant, "launch", lambda variant, *_: launched.add(variant.kernel.op))
    monkeypatch.setattr(_self_check, "difference", lambda actual, expected: None)
    if name in ops.__all__:
        monkeypatch.setattr(ops, name, with_backward(getattr(ops, name)))
    for trains in (False, name != "routed_attention"):
        with dispatched_on_the_cpu(), torch.set_grad_enabled(trains), np.errstate(all="ignore"):
            make = partial(torch.zeros, dtype=torch.bfloat16, requires_grad=trains)
            getattr(programs, name)(make, 64)
    assert launched == set(FUNCTIONS[name])


def test_the_resolver_stands_for_what_it_looks_for():
    assert set(FUNCTIONS[RESOLVER]) == {use["op"] for use in RESOLVER_USES}


def test_every_op_is_named_by_a_function():
    assert {op for names in FUNCTIONS.values() for op in names} == families.keys()


def test_every_public_function_with_kernels_is_listed():
    patches = pytest.importorskip("jitkern.integrations.diffusers", exc_type=ImportError).__all__
    assert FUNCTIONS.keys() == {*WITH_KERNELS, *(x for x in patches if x.startswith("enable_"))}
