"""One request for each kind of entry, on the stand-in driver: `python serve.py KIND`."""

import sys
import types


def declared():
    from declared import TRIPLE

    from tests.support import tuning

    tuning.on_the_cpu(setattr)
    from jitkern._cuda import driver

    driver.device_facts(0)
    print(tuning.block(tuning.autotuned(TRIPLE)(TRIPLE.variant(), *tuning.arrays(100))))


def adopted():
    from tests.support.stand_ins import Tensor, become_gpu_machine

    become_gpu_machine().expect(*"QiQQ")
    from library import fill

    fill[(1,)](Tensor(), 17)
    print(fill.best_config.kwargs["BLOCK"])


def cupy():
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda import compiler

    class Module:
        def load(self, cubin):
            print(cubin[:4])

    compiler.function = types.SimpleNamespace(Module=Module)
    source = 'extern "C" __global__ void put(int* x) { *x = 2; }'
    options = assemble_cupy_compiler_options(tuple(sys.argv[2:]))
    compiler._compile_module_with_cache(source, options, arch="90")


def graph():
    import torch

    print(torch.compile(lambda x: x @ x)(torch.ones(4, 4)).sum().item())


def kernel():
    from tests.support.generated import launch_on_stand_in

    print(launch_on_stand_in("user_autotune").tolist())


globals()[sys.argv[1]]()
