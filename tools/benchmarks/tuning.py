"""What `jitkern tune` gains with the portable kernels forced, beside an exhaustive search.

Run `JITKERN_PORTABLE=1 jitkern tune` first. The cases are those of the other benchmarks, not the
examples that it measures on, and the search covers far more than the declared candidates.
"""

import argparse
import itertools
import math
from contextlib import suppress
from functools import partial
from unittest import mock

import block_sparse
import neighborhood
import torch
from block_sparse_peers import Problem
from timing import device_ms, print_machine, verdict

import jitkern
from jitkern import ops
from jitkern._base.settings import current_settings
from jitkern._declare.tuning.autotuner import Autotuner
from jitkern._declare.tuning.benchmark import build
from jitkern._declare.tuning.candidates import changed, describe_config
from jitkern._model.key import digest

MOST_BEHIND, NOISE = 1.03, 1.01
FINALISTS, BURST_MS = 3, 200  # each runs alone for so long, since the clock follows its power
BOXES = [(1, 8, 8), (2, 2, 16), (4, 4, 4), (1, 8, 16), (2, 4, 16), (1, 4, 8)]
LINES = [(1, 1, 32), (1, 1, 64), (1, 1, 128)]


def search_space(default):
    values = default.constants
    if "BITS" in values:
        keys = (32, 64) if values["BITS"] == 16 else (64,)
        tiles = [{"QUERIES": q, "KEYS": k} for q in {64, values["QUERIES"]} for k in keys]
        stages = 1, 2, 3, 4
    else:
        boxes = LINES if values["BOX_H"] == 1 else BOXES
        boxes = [dict(zip(("BOX_T", "BOX_H", "BOX_W"), box, strict=True)) for box in boxes]
        tiles, stages = [box | {"QUERIES": q} for box in boxes for q in (64, 128)], (2, 3)
    caps = (128, 168, None) if values["DIM"] < 128 else (168, None)
    return [
        changed(default, tile | {"num_warps": warps, "num_stages": stage, "maxnreg": registers})
        for tile, warps, stage, registers in itertools.product(tiles, (4, 8), stages, caps)
        if tile["QUERIES"] >= 16 * warps
    ]


def choices(run):
    """The default of the call's portable kernel, and what it runs in its place."""
    seen, choose = [], Autotuner.choose

    def watch(tuner, default, *args):
        seen.append((default, chosen := choose(tuner, default, *args)))
        return chosen

    with mock.patch.object(Autotuner, "choose", watch):
        run()
    return seen[-1]


def with_variant(run, variant):
    with mock.patch.object(Autotuner, "choose", lambda *_: variant):
        return run()


def times_of(run, variants, **options):
    current = [None]

    def call(variant):
        current[0] = variant
        return run()

    with mock.patch.object(Autotuner, "choose", lambda *_: current[0]):
        return device_ms({one: partial(call, one) for one in variants}, **options)


def key_of(variant):
    return variant.key(jitkern.device_info().arch)


def fits(variant):
    with suppress(jitkern.CompileError, jitkern.DriverError):
        variant.load()
        return True
    return False


def measure(title, run, shown) -> None:
    default, stored = choices(run)
    # Last, so that they stand for the same binary in the search.
    space = {digest(key_of(v).recipe()): v for v in (*search_space(default), default, stored)}
    list(build(list(map(key_of, space.values())), current_settings()))
    heats = times_of(run, filter(fits, space.values()), rounds=1, repeats=1)
    ranked, expected = sorted(heats, key=heats.get), with_variant(run, default)
    finalists = [default, stored, *ranked[:FINALISTS]]
    for variant in finalists:
        assert (with_variant(run, variant) - expected).norm() < 0.01 * expected.norm(), variant
    repeats = min(math.ceil(BURST_MS / heats[default]), 200)
    times = times_of(run, finalists, rounds=5, repeats=repeats)
    best = min(times, key=times.get)
    gain, behind = times[default] / times[stored], times[stored] / times[best]
    print(
        f"{title}: default {times[default]:.3f} ms, stored {times[stored]:.3f} ms "
        f"({describe_config(stored.config)}), gain {gain:.2f} ({verdict(gain * NOISE >= 1)})\n"
        f"  best of {len(heats)}: {times[best]:.3f} ms ({describe_config(best.config)}), "
        f"stored / best {behind:.3f} (target {MOST_BEHIND}, {verdict(behind <= MOST_BEHIND)})"
    )
    for variant in ranked[:shown]:
        print(f"    {heats[variant]:8.3f} {describe_config(variant.config)}")


def cases():
    for name, case in neighborhood.CASES.items():
        tensors = neighborhood.inputs(1, case.grid, case.heads, case.dim, torch.bfloat16, "cuda")
        op = getattr(ops, f"na{len(case.grid)}d")
        yield name, partial(op, *tensors, case.window, case.stride, scale=1.0)
    for case in block_sparse.TARGETS:
        yield str(case), block_sparse.ours(Problem(case), "16bit")
    for case in block_sparse.TARGETS_8BIT:
        yield f"{case}, 8-bit", block_sparse.ours(Problem(case, whole_blocks=True), "8bit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases with these in the name")
    parser.add_argument("--show", type=int, default=0, help="list so many of each search's best")
    options = parser.parse_args()
    torch.manual_seed(0)
    jitkern.configure(portable=True)
    print_machine()
    for title, run in cases():
        if any(word in title for word in options.only):
            measure(title, run, options.show)
