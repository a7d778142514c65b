"""Imports a library's kernel files, unedited, without the engine around them.

The library may be installed, or be a folder on the path that holds only the files asked for.
"""

import importlib.util
import inspect
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

OFFLINE = dict.fromkeys(
    ["DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS"], "1"
)


class Stub:
    """Stands for any value of a module that was left out. It is false, and an idle decorator."""

    def __init__(self, name, **known):
        vars(self).update(known, _name=name)

    def __repr__(self):
        return f"<stub for {self._name}>"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Stub(f"{self._name}.{name}")

    def __call__(self, *args, **kwargs):
        decorates = len(args) == 1 and (inspect.isfunction(args[0]) or inspect.isclass(args[0]))
        return args[0] if decorates and args[0].__name__ != "<lambda>" else self

    def __mro_entries__(self, bases):
        class Base:  # a new one each time, since a class may have several stubs as bases
            def __init__(self, *args, **kwargs):
                pass

            def __init_subclass__(cls, **options):
                pass

            def __class_getitem__(cls, item):
                return cls

        return (Base,)

    def __bool__(self):
        return False

    def __iter__(self):
        return iter(())

    def _itself(self, other):
        return self

    __getitem__ = __or__ = __ror__ = __add__ = __radd__ = __mul__ = __rmul__ = _itself
    __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __floordiv__ = _itself


def engine_answers(capability):
    """What kernel files ask of their engines, answered for an NVIDIA GPU, by module."""
    import torch

    number = capability[0] * 10 + capability[1]
    platform = Stub(
        "current_platform",
        is_cuda=lambda: True,
        is_cuda_alike=lambda: True,
        is_rocm=lambda: False,
        fp8_dtype=lambda: torch.float8_e4m3fn,
        is_arch_support_pdl=lambda: number >= 90,
        is_device_capability_family=lambda family: family // 10 == capability[0],
    )
    arch = Stub("current_arch()", is_sm=lambda *wanted: wanted == capability[: len(wanted)])
    return {
        "vllm.platforms": {"current_platform": platform},
        "vllm.compilation.decorators": {},
        "vllm.utils.torch_utils": {},
        "vllm.triton_utils.importing": {"HAS_TRITON": True},
        "sglang.kernels.arch": {"current_arch": lambda: arch},
        "sglang.multimodal_gen.runtime.platforms": {"current_platform": platform},
        "sglang.srt.utils": {"is_cuda": lambda: True, "is_hip": lambda: False},
    }


class Library:
    """An import hook. Modules for which `is_real` holds come from their files; the rest are stubs.

    `absent` names other packages to stub.
    """

    def __init__(self, package):
        spec = importlib.util.find_spec(package)
        if not (spec and spec.submodule_search_locations):
            raise ModuleNotFoundError(f"no package named {package} is on the path", name=package)
        self.package, self.folders = package, list(map(Path, spec.submodule_search_locations))

    def install(self, is_real, capability, absent=()):
        os.environ.update(OFFLINE)
        self.is_real, self.answers = is_real, engine_answers(capability)
        self.covered = {self.package, *absent}
        sys.meta_path.insert(0, self)

    def file(self, module):
        top, *parts = module.split(".")
        for folder in self.folders if top == self.package else ():
            path = folder.joinpath(*parts)
            for file in (path / "__init__.py", path.with_name(f"{path.name}.py")):
                if file.is_file():
                    return file
        return None

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in self.covered:
            return None
        if name not in self.answers and (file := self.file(name)) and self.is_real(name):
            return importlib.util.spec_from_file_location(
                name, file, loader=self.loader(name, str(file))
            )
        return ModuleSpec(name, self, is_package=True)

    loader = SourceFileLoader

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        """Give `module` a stub for each name that it lacks."""

        def missing(name):
            whole = f"{module.__name__}.{name}"
            if name.startswith("__") or self.file(whole):  # then `from` imports the submodule
                raise AttributeError(name)
            return Stub(whole)

        vars(module).update(self.answers.get(module.__name__, {}), __getattr__=missing)
        vars(module).setdefault("__version__", "0")
