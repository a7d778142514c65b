"""A worker for the tests and the benchmark of `torch.compile` and CuPy.

`python -m tests.support.compiled PROGRAM...` runs each program of `compiled_programs.py`, and
prints as JSON what it gave and all the compiling that it took.
"""

import hashlib
import json
import os
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.image import python_for_anyone
from tests.support.processes import cli, finish, start

_HARMLESS = "ldconfig", "uname", "nvidia-smi"  # libraries ask these about the machine
_NO_COMPILER = {"PATH": "", "CC": "/absent", "CXX": "/absent"}


class Deployment(tempfile.TemporaryDirectory):
    """Records, warms and serves, each with folders of its own."""

    def __init__(self, adopt="inductor"):
        super().__init__()  # pytest's own folders are closed to other users
        self.folder, self.adopt = Path(self.name), adopt
        self.folder.chmod(0o755)
        self.manifest, self.cache = self.folder / "kernels.json", self.folder / "warmed"

    def __enter__(self):
        return self

    def run(self, *programs, scratch=None, **env):
        """`scratch` is where the libraries keep their own caches. By default it is new."""
        scratch = self.folder / (scratch or os.urandom(4).hex())
        scratch.mkdir(exist_ok=True)
        scratch.chmod(0o777)
        places = {"TMPDIR": scratch, "HOME": scratch, "JITKERN_CACHE_DIR": scratch / "jitkern"}
        places |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"))
        settings = {"JITKERN_ADOPT": self.adopt, **places, **env}
        result = finish(start("-m", "tests.support.compiled", *programs, **settings))
        return {**json.loads(result.stdout.splitlines()[-1]), "log": result.stderr}

    def record(self, *programs, **env):
        report = self.run(*programs, JITKERN_RECORD=self.manifest, **env)
        assert "cannot be recorded" not in report["log"], report["log"]
        return report

    def warm(self, *flags, arch=90, **env):
        options = "--arch", arch, "--manifest", self.manifest, "--cache-dir", self.cache
        return cli("warm", *options, *flags, **{"CUDA_VISIBLE_DEVICES": "", **env})

    def serve(self, *programs, **env):
        strict = {"JITKERN_STRICT": 1, "JITKERN_CACHE_LAYERS": self.cache, **_NO_COMPILER}
        return self.run(*programs, **strict | env)

    def as_another_user(self):
        """For `serve`: a user with no name, no home, and only a temporary folder to write."""
        settings = {"HOME": "/absent", **dict.fromkeys(("LOGNAME", "USER", "JITKERN_CACHE_DIR"))}
        if os.getuid():  # only root can change uid
            return settings
        python = python_for_anyone(self.folder / "python")
        packages = [path for path in sys.path if not path.startswith(sys.base_prefix + "/lib/p")]
        libraries = [os.environ.get("LD_LIBRARY_PATH"), str(python.parents[1] / "lib")]
        return settings | {
            "user": 54321,
            "program": python,
            "PYTHONPATH": os.pathsep.join([*packages, sysconfig.get_path("purelib")]),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        }


def assert_compiled_nothing(report):
    assert (report["work"], report["misses"]) == ({}, {}), (report["work"], report["misses"])
    assert [report["stats"][name] for name in ("misses", "compiles")] == [0, 0], report["stats"]


def _count_work(work):
    """Count, apart from jitkern, each way in which a worker could wait for a compiler."""
    from jitkern._adopt._shared.startup import after_import

    def audit(event, args):
        if event == "subprocess.Popen" and Path(args[0]).name not in _HARMLESS:
            work[f"process {' '.join(map(str, args[1][:2]))}"] += 1

    def count_calls(label, holder, name):
        original = getattr(holder, name)

        def counted(*args, **options):
            work[label] += 1
            return original(*args, **options)

        setattr(holder, name, counted)

    sys.addaudithook(audit)
    for module, holder, name in [
        ("torch._inductor.graph", "GraphLowering", "codegen"),
        ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "bench"),
        ("torch._inductor.runtime.benchmarking", "benchmarker", "benchmark_gpu"),
        ("cupy.cuda.compiler", "_NVRTCProgram", "compile"),
    ]:
        after_import(module, lambda m, h=holder, n=name: count_calls(f"{h}.{n}", getattr(m, h), n))


def _fingerprint(output):
    """A hash of its bits, and a sample of its values."""
    values = output.get() if hasattr(output, "get") else output.detach().float().cpu().numpy()
    return hashlib.sha256(values.tobytes()).hexdigest()[:16], values.flat[
        :: values.size // 999 + 1
    ].tolist()


def _main(names):
    import jitkern
    from tests.support import compiled_programs

    report = {"outputs": {}, "seconds": {}, "misses": {}, "work": Counter()}
    _count_work(report["work"])
    for name in names:
        try:
            requests = getattr(compiled_programs, name)()
            report["outputs"][name], report["seconds"][name] = outputs, seconds = [], []
            for request in requests:
                begin = time.perf_counter()
                output = request()
                float(output.reshape(-1)[0].item())  # waits for the device
                seconds.append(time.perf_counter() - begin)
                outputs.append(_fingerprint(output))
        except jitkern.CacheMiss as miss:
            report["misses"][name] = str(miss)
    print(json.dumps({**report, "stats": jitkern.stats()}))


if __name__ == "__main__":
    _main(sys.argv[1:])
