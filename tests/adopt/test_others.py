"""Compilers that are only counted. test_compilers_on_gpu.py has torch's own."""

import pytest

from tests.support.processes import python
from tests.support.project import write

LIBRARIES = {
    "CuTe DSL": ("cutlass/base_dsl/compiler.py", "Compiler", "compile"),
    "TileLang": ("tilelang/jit/kernel.py", "JITKernel", "_compile_and_create_adapter"),
}


def call_twice(folder, name, defined, **env):
    file, holder, method = LIBRARIES[name]
    source = f"class {holder}:\n    def {defined or method}(self, x): return x + 1"
    write(folder, {file: source, f"{file.partition('/')[0]}/__init__.py": ""})
    code = f"""
    import jitkern
    from {file.removesuffix(".py").replace("/", ".")} import {holder} as Holder
    print([Holder().{defined or method}(x=n) for n in range(2)], jitkern.stats()["uncached"])
    """
    return python(code, cwd=folder, JITKERN_ADOPT="others", **env)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("strict", [0, 1])
def test_each_compile_is_counted_and_a_strict_worker_is_warned_once(tmp_path, name, strict):
    result = call_twice(tmp_path, name, None, JITKERN_STRICT=strict)
    assert result.stdout == "[1, 2] 2\n"
    assert result.stderr.count(f"{name} compiles a kernel, which strict mode cannot") == strict


def test_a_version_that_cannot_be_watched_still_works_and_says_so(tmp_path):
    result = call_twice(tmp_path, "TileLang", "renamed")
    assert result.stdout == "[1, 2] 0\n"
    assert "cannot see tilelang.jit.kernel compile" in result.stderr
