"""One step of five dense models with seeded weights, stock and with `enable_attention`."""

import argparse
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from timing import print_machine

from jitkern.integrations.diffusers import enable_attention

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import dense_models, models

ROUNDS = 2


def compare(name: str, config: dict[str, int]) -> None:
    case = dense_models.CASES[name]("cuda", **config)
    times, results = {"stock": [], "16bit": [], "8bit": []}, {}
    for _ in range(1 + ROUNDS):
        for setup, found in times.items():
            with (
                nullcontext() if setup == "stock" else enable_attention(case.model, precision=setup)
            ):
                torch.cuda.synchronize()
                start = time.perf_counter()
                results[setup] = case.run()
                torch.cuda.synchronize()
                found.append(1000 * (time.perf_counter() - start))
    medians = {setup: statistics.median(found[1:]) for setup, found in times.items()}
    print(f"{name}, tokens {case.grid}, {len(case.model.attn_processors)} attention layers")
    for setup, ms in medians.items():
        error = models.relative_error(results[setup], results["stock"])
        print(f"  {setup:6}{ms:9.1f} ms {medians['stock'] / ms:5.2f} x, {error:.4f} from stock")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=dense_models.CASES)
    parser.add_argument("--layers", type=int, help="fewer than the model's own, to save memory")
    options = parser.parse_args()
    print_machine()
    for name in [options.only] if options.only else dense_models.CASES:
        compare(name, {"num_layers": options.layers} if options.layers else {})
