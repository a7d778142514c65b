"""Records `torch.compile`, changes one thing, and compares a strict worker with torch alone.

The settings and the variables come from torch's and Triton's own lists.
"""

import itertools
import re
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import jitkern
from tests.support.differential import OUT_OF_BOUNDS, verdict
from tests.support.edited_programs import EDITS, PROGRAMS, edited
from tests.support.forks import Forks

# All that a first compile would set up, short of compiling.
_IMPORTS = """
import torch, torch._inductor.compile_fx, torch._inductor.codegen.cpp
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
torch._inductor.codecache.torch_key()
torch.compile(lambda x: x @ x, backend="aot_eager")(torch.ones(1, 1))
torch._dynamo.reset()
for passes in joint_graph, post_grad, pre_grad:
    passes.lazy_init()
"""
_QUICK = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": 1,
    "TORCHINDUCTOR_COMPILE_THREADS": 1,
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0,
    "TORCHINDUCTOR_VEC_ISA_OK": 1,
    "TRITON_DISABLE_LINE_INFO": 1,  # or each binary would hold its own path
}
KERNEL = """
from tests.support.generated import binary_on_stand_in
result = binary_on_stand_in("libdevice.erf(tl.load(out + index) * 3 + 1)")
"""
_SETTINGS = """
import sys
from torch.utils._config_module import ConfigModule
modules = [m for m in list(sys.modules.values()) if isinstance(m, ConfigModule)]
values = {f"{m.__name__}.{name}": v for m in modules for name, v in m.get_config_copy().items()}
simple = {name: v for name, v in values.items() if isinstance(v, bool | int | float | None)}
result = {"settings": simple, "files": [m.__file__ for m in modules]}
"""
# What a check would compare. It must differ wherever a variable makes a worker miss.
_SEEN_BY_CHECK = """
from jitkern._adopt.inductor import needs, settings
result = [settings.variables(), settings.all_settings() | needs.of_cpp_kernel()]
"""


class Workers(ExitStack):
    """Each run has empty folders for torch and Triton, unless `like` names an earlier run's."""

    def __init__(self, folder, **machine):
        super().__init__()
        self.folder, self._env, self._numbers = folder, _QUICK | machine, itertools.count()
        self.manifest, self.cache = folder / "kernels.json", folder / "warmed"
        self._forks = {}

    def run(self, program, adopt="inductor", at_start=None, like=None, **env):
        """`at_start` are variables that torch must be imported with."""
        folder = self.folder / f"run{next(self._numbers)}"
        own = self.folder / like if like else folder
        places = {f"{n}_CACHE_DIR": own / n for n in ("JITKERN", "TORCHINDUCTOR", "TRITON")}
        start = partial(Forks, JITKERN_ADOPT=adopt, **self._env)
        if at_start:
            with start(cwd=self.folder, **at_start) as forks:  # torch puts its reports there
                return forks(program, folder, **places | env)
        if adopt not in self._forks:
            self._forks[adopt] = self.enter_context(start(_IMPORTS))
        return self._forks[adopt](program, folder, **places | env)

    def record(self, program, **options):
        report = self.run(program, like="recorder", JITKERN_RECORD=self.manifest, **options)
        assert "result" in report and not report["stats"]["uncached"], report
        return report["result"]

    def warm(self):
        result = jitkern.warm(90, manifest=self.manifest, cache_dir=self.cache)
        assert result, result.problems

    def serve(self, program, **options):
        return self.run(program, JITKERN_STRICT=1, JITKERN_CACHE_LAYERS=self.cache, **options)

    def stock(self, program, **options):
        return self.run(program, adopt=None, **options)

    def compare(self, program, **options):
        return verdict(self.serve(program, **options), partial(self.stock, program, **options))


def _other(value):
    return not value if isinstance(value, bool | None) else type(value)(value * 2 + 1)


def _variables(files):
    """Each variable that these files name, with a value that is not its default."""
    text = "".join(Path(file).read_text() for file in files)
    names = set(re.findall(r'"([A-Z][A-Z0-9]*_[A-Z0-9_]+)"', text)) - {"TRITON_INTERPRET"}
    on = set(re.findall(r'"(\w+)",\s*(?:"1"|True)\s*\)', text))
    return {name: "0" if name in on or _QUICK.get(name) == 1 else "1" for name in names}


def _with_variable(workers, program, usual, name, value):
    outcome = workers.compare(program, at_start={name: value})
    if outcome == "miss" and "error" not in (
        seen := workers.run(_SEEN_BY_CHECK, at_start={name: value})
    ):
        is_seen = name in seen["result"][0] and seen["result"][1] != usual[1]
        assert is_seen or name.endswith("_THREADS"), "a check would pass, and the worker misses"
    return outcome


def trials(workers, programs=PROGRAMS):
    """Each change by its name, and the function that tries it."""
    for program in (*map(PROGRAMS.get, programs), KERNEL):
        workers.record(program)
    workers.warm()
    found = {}
    for label, (name, _) in EDITS.items():
        program, env = edited(label)
        found |= (
            {f"edit {label}": partial(workers.compare, program, **env)} if name in programs else {}
        )
    main, lists = PROGRAMS["arithmetic"], workers.stock(_SETTINGS)["result"]
    for name, value in lists["settings"].items():
        module = name.partition("config")[0] + "config" + "_comms" * ("config_comms" in name)
        program = f"import {module}\n{name} = {_other(value)!r}\n{main}"
        found[f"setting {name}"] = partial(workers.compare, program)
    usual = workers.run(_SEEN_BY_CHECK)["result"]
    inductor, triton = (Path(find_spec(name).origin).parent for name in ("torch", "triton"))
    builders = (inductor / "_inductor" / name for name in ("cpp_builder.py", "cpu_vec_isa.py"))
    for program, files in (main, [*lists["files"], *builders]), (KERNEL, [triton / "knobs.py"]):
        for name, value in _variables(files).items():
            found[f"variable {name}"] = partial(
                _with_variable, workers, program, usual, name, value
            )
    return {name: trial for name, trial in found.items() if not OUT_OF_BOUNDS.search(name)}
