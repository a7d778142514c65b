"""Workers that use Triton's real runtime on the stand-in driver, and their way to strict mode."""

import textwrap

from tests.support.processes import cli_json, python

START = """
import hashlib, json, pytest
from tests.support.stand_ins import Tensor, become_gpu_machine
driver = become_gpu_machine()
import jitkern
{adopt}
import triton, triton.language as tl
from tests.kernels.library import helpers, kernels

triton.set_allocator(lambda size, alignment, stream: Tensor(0x100000 + size))
seen = {{}}

def note(name, kernel):
    seen[name] = {{**driver.last_launch(), "cubin": hashlib.sha256(kernel.kernel).hexdigest(),
                  "name": kernel.name, "registers": [kernel.n_regs, kernel.n_spills]}}

def mixed(out=Tensor(0x1000, "bfloat16"), n=48, factor=0.5, grid=(3, 2)):
    driver.expect(*"Qiq?fQiiQQ")
    pair = kernels.Pair(Tensor(0x2004), 7)
    return kernels.mixed[grid](
        out, None, n, 1, 1 << 40, True, factor, pair, (1, 32), helpers.square, tl.bfloat16,
        "Doubled", num_warps=2,
    )

def fill(value=2.0, **options):
    driver.expect(*"QiQQ")
    return kernels.make_fill(value)[(2,)](Tensor(), 17, BLOCK=32, **options)

def tuned(n=256):
    driver.expect(*"QiQQ")
    return kernels.tuned[(1,)](Tensor(), n)
"""


class Workers:
    def __init__(self, gpu_machine, folder):
        self.folder, self.manifest, self.cache = folder, folder / "kernels.json", folder / "warmed"
        self._defaults = {
            **gpu_machine,
            "JITKERN_CACHE_DIR": self.cache,
            "TRITON_CACHE_DIR": folder / "triton",
            "TRITON_DISABLE_LINE_INFO": 1,
        }

    def run(self, code, adopt="jitkern.adopt_triton()", **env):
        return python(START.format(adopt=adopt) + textwrap.dedent(code), **self._defaults | env)

    def record(self, code, **env):
        places = {"JITKERN_RECORD": self.manifest, "JITKERN_CACHE_DIR": self.folder / "recorded"}
        result = self.run(code, **places | env)
        assert "cannot be recorded" not in result.stderr
        return result

    def warm(self, *flags, **env):
        places = ["--manifest", self.manifest, "--cache-dir", self.cache]
        return cli_json("warm", "--arch", "90", *places, *flags, **env)

    def serve(self, code, **env):
        bare = {"PATH": "", "CC": "/absent", "TRITON_CACHE_DIR": "/dev/null/unusable"}
        return self.run(code, JITKERN_STRICT=1, **bare | env)
