"""Shows which changes torch's `aot_compile` fails to notice. It needs no GPU.

Each function is compiled in one process and loaded in another, where one thing differs. Every guard
that torch can save is kept, which is more than it keeps by default.
"""

import argparse
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from torch._dynamo.guards import CheckFunctionManager
from torch.testing._internal.distributed.fake_pg import FakeStore

IS_LOADING = len(sys.argv) > 1
NUMBER = 1 + IS_LOADING


def square(x):
    return x @ x


def cube(x):
    return x @ x @ x


class Model(torch.nn.Module):
    def inner(self, x):
        return x @ x

    def forward(self, x):
        return self.inner(x)


@torch.compiler.assume_constant_result
def setting():
    return NUMBER


power = cube if IS_LOADING else square
CHANGES = {
    "a global number": lambda model, x: x * NUMBER,
    "a replaced function": lambda model, x: power(x),
    "a replaced method": lambda model, x: model(x),
    "an environment variable": lambda model, x: x * int(os.environ["NUMBER"]),
    "the result of assume_constant_result": lambda model, x: x * setting(),
    "the rank": lambda model, x: x * dist.get_rank(),
}


def all_that_can_be_saved(guards):
    unsaved = set(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
    return [not unsaved & {guard.guard_type, *guard.derived_guard_types} for guard in guards]


def save(folder, inputs):
    for name, function in CHANGES.items():
        options = {"guard_filter_fn": all_that_can_be_saved}
        compiled = torch.compile(function, fullgraph=True, options=options)
        compiled.aot_compile((inputs, {})).save_compiled_function(f"{folder}/{name}")


def load(folder, inputs):
    Model.inner = lambda self, x: cube(x)
    for name, function in CHANGES.items():
        with open(f"{folder}/{name}", "rb") as file:
            loaded = torch.compiler.load_compiled_function(file, f_globals=globals())
        if not loaded.guard_check(*inputs):
            print(f"{name}: refused")
        else:
            print(f"{name}: {'right' if loaded(*inputs).equal(function(*inputs)) else 'WRONG'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", nargs="?", help=argparse.SUPPRESS)
    saved = parser.parse_args().saved
    torch._dynamo.config.enable_aot_compile = True
    os.environ["NUMBER"] = str(NUMBER)
    dist.init_process_group("fake", rank=NUMBER, world_size=4, store=FakeStore())
    inputs = Model(), torch.full((2, 2), 3.0)
    if IS_LOADING:
        load(saved, inputs)
    else:
        with tempfile.TemporaryDirectory() as folder:
            save(folder, inputs)
            subprocess.run([sys.executable, __file__, folder], check=True)
