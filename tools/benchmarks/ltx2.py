"""The LTX-2 fusions beside diffusers' eager code and `torch.compile`.

It fails if a fusion returns None, or differs from eager code in any bit.
"""

import argparse
import sys
from pathlib import Path

import torch
from timing import device_ms, print_machine, verdict

import jitkern

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.ltx2 import FUSIONS, GRID, assert_same, outputs, shape_for, swiglu_module

TARGETS_MS = {"qk": 0.64, "norm": 0.58, "add3": 0.71, "swiglu": 3.2}  # on an H100


def measure(name: str, with_compiler: bool) -> None:
    fusion = FUSIONS[name]
    args = fusion.inputs(shape_for(name, 1, GRID), "cuda")
    # The module is built once, or its construction would be timed and traced.
    eager, own = (swiglu_module(*args[1:]), args[:1]) if name == "swiglu" else (fusion.eager, args)

    def fused() -> object:
        result = fusion.fused(*args)
        assert result is not None, f"{name} returned None"
        return result

    expected = eager(*own)
    assert_same(fused(), expected, name)
    contenders = {"jitkern": fused, "eager": lambda: eager(*own)}
    notes = {"jitkern": "bit-equal"}
    if with_compiler:
        compiled = torch.compile(eager, dynamic=False)
        contenders["torch.compile"] = lambda: compiled(*own)
        pairs = zip(outputs(compiled(*own)), outputs(expected), strict=True)
        unequal = max(float((ours != theirs).float().mean()) for ours, theirs in pairs)
        notes["torch.compile"] = f"{unequal:.1%} of the elements differ from eager"

    times = device_ms(contenders, rounds=3, repeats=5)
    target = TARGETS_MS[name]
    notes["jitkern"] += f" (target {target} ms, {verdict(times['jitkern'] <= target)})"
    print(f"{fusion.fused.__name__} on {list(args[0].shape)}")
    for label, ms in times.items():
        speed = f"{times['eager'] / ms:5.1f} x eager"
        print(f"  {label:14}{ms:8.3f} ms {speed}  {notes.get(label, '')}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--only", choices=FUSIONS, action="append")
    options = parser.parse_args()
    jitkern.configure(log="debug")  # which says why a fusion returned None
    torch.manual_seed(0)
    print_machine()
    failures = []
    for name in options.only or FUSIONS:
        try:
            with torch.no_grad():
                measure(name, not options.no_compile)
        except AssertionError as failure:
            failures.append(f"FAILED: {failure}")
    sys.exit("\n".join(failures) or None)
