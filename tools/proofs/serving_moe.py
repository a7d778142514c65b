"""Runs vLLM's MoE kernel for `serving.py`: `record` at some lengths, or `time` it at new ones.

Timing captures a CUDA graph on the substitute and another on the exact binary, waits for a line of
input, and then runs the two in turns.
"""

import json
import statistics
import sys

import torch
from vllm.model_executor.layers.fused_moe import fused_moe

import jitkern

RECORDED, NEW = (1, 512, 1023, 2047), (499, 1024, 2048)
EXPERTS, CHOSEN, HIDDEN, INNER = 128, 8, 2048, 768


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02


def launches_of(tokens, weights):
    """Run the layer, and give back its calls of the kernel alone."""
    calls, launch = [], fused_moe.invoke_fused_moe_triton_kernel
    fused_moe.invoke_fused_moe_triton_kernel = lambda *a, **k: (
        calls.append((a, k)),
        launch(*a, **k),
    )
    scores, chosen = random(tokens, EXPERTS).float().softmax(-1).topk(CHOSEN)
    fused_moe.fused_experts(random(tokens, HIDDEN), *weights, scores, chosen.int())
    fused_moe.invoke_fused_moe_triton_kernel = launch
    assert calls
    return lambda: [launch(*args, **options) for args, options in calls]


def captured(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(10):
            run()
    return graph


def microseconds(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), graph.replay(), end.record(), end.synchronize()
    return start.elapsed_time(end) * 100


def main(mode):
    torch.manual_seed(0)
    weights = random(EXPERTS, 2 * INNER, HIDDEN), random(EXPERTS, HIDDEN, INNER)
    runs = {n: launches_of(n, weights) for n in (RECORDED if mode == "record" else NEW)}
    if mode == "record":
        return
    substitutes, counts = {n: captured(run) for n, run in runs.items()}, jitkern.stats()
    assert counts["substitutions"] and not counts["compiles"], counts
    kernels = fused_moe.fused_moe_kernel.device_caches[0][0]
    kernels.clear()
    jitkern.configure(exact=True)
    exact = {n: captured(run) for n, run in runs.items()}
    input()
    # A general form may be the very binary that a length needs, which is then no substitution.
    report = {
        "substitutions": counts["substitutions"],
        "exact compiles": jitkern.stats()["compiles"],
    }
    for n in NEW:
        turns = [(microseconds(substitutes[n]), microseconds(exact[n])) for _ in range(21)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        report[n] = {"substitute_us": round(ours, 1), "exact_us": round(theirs, 1)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
