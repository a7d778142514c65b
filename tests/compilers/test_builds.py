"""An edited Triton, or another build of one release, has entries of its own."""

import hashlib
import os
import shutil

import pytest

from jitkern._compilers import builds
from jitkern._compilers.toolchain import toolchain
from jitkern._compilers.triton import Triton, triton_build
from tests.support.processes import python
from tests.support.project import entries, write
from tests.support.tritons import SIGMOID, edit, install_triton


@pytest.fixture
def package(tmp_path):
    return install_triton(tmp_path / "site")


@pytest.fixture
def large_reads(monkeypatch):
    reads, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda f, n: reads.append(f.name) or digest(f, n))
    return reads


def test_the_same_wheel_is_one_build_wherever_it_lies(package, large_reads):
    assert Triton(package).build.digest == triton_build()
    for file in package.rglob("*.py"):  # as a plain `cp -r` may leave them
        file.touch()
    (package / "backends/nvidia/bin/ptxas").unlink()  # as a slim image does
    assert next(Triton(package).versions()) == toolchain("triton").release
    assert not large_reads


@pytest.mark.parametrize("times", ["later", "put back", "all equal"])
def test_an_edit_that_keeps_the_size_is_seen(package, times):
    before = (file := package / SIGMOID[0]).stat()
    edit(package, *SIGMOID)
    [record] = package.parent.glob("*/RECORD")
    for path in {"later": [], "put back": [file], "all equal": [file, record]}[times]:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    build = Triton(package).build
    assert file.stat().st_size == before.st_size
    assert build.is_edited and build.digest != triton_build()


def test_a_new_file_counts_where_triton_would_import_it(package):
    digests = [triton_build()]
    for files in {"language/extra/mine/__init__.py": ""}, {"__init__.py": "import triton.fix"}:
        digests.append(Triton(write(package, files | {"fix.py": "A = 1"})).build.digest)
    digests.append(Triton(write(package, {"fix.py": "A = 2"})).build.digest)
    assert len(set(digests)) == 4


def test_files_count_alike_with_and_without_a_record(tmp_path):
    package = write(tmp_path, {"p/__init__.py": "a", "p/b/c.py": "b", "p/d/e.py": "c"}) / "p"
    bare = builds.build_of(package, (".py",), skip=("d/",))
    write(tmp_path, {"p-1.dist-info/RECORD": "p/__init__.py,sha256=x,1\n", "p/d/e.py": "other"})
    write(tmp_path, {"p/__init__.py": "a", "p/notes.txt": ""})
    assert builds.build_of(package, (".py",), skip=("d/",)).digest == bare.digest
    write(tmp_path, {"p/b/new.py": ""})
    assert builds.build_of(package, (".py",), skip=("d/",)).digest != bare.digest


def test_a_large_file_is_read_once_for_all_that_share_a_cache(jitkern_cache, tmp_path, large_reads):
    jitkern_cache.path.mkdir(exist_ok=True)
    for number in (1, 2):
        (file := tmp_path / "large").write_bytes(content := bytes([number]) * (5 << 20))
        os.utime(file, (number, number))
        hashes = {builds.file_sha256(str(file)) for _ in range(3)}
        assert (hashes, len(large_reads)) == ({hashlib.sha256(content).hexdigest()}, number)


def test_each_build_runs_its_own_binary(jitkern_cache, package, tmp_path):
    source = """
import triton, triton.language as tl
@triton.jit
def gate(x):
    tl.store(x, tl.sigmoid(tl.load(x)))
"""
    write(tmp_path, {"gate.py": source})
    code = """
        import hashlib, jitkern
        kernel = jitkern.Kernel("gate", source="gate.py", args={"x": "*f32"})
        try:
            print(hashlib.sha256(kernel.variant().compile(90)).hexdigest())
        except jitkern.CacheMiss as miss:
            print(miss)
    """

    def binary(site=None, strict=1):
        return python(code, cwd=tmp_path, PYTHONPATH=site, JITKERN_STRICT=strict).stdout

    usual = binary(strict=0)
    assert binary(package.parent) == usual
    edit(package, *SIGMOID)
    assert "differs in compiler" in binary(package.parent)
    shutil.rmtree(package.parent)
    edit(install_triton(package.parent), *SIGMOID, rebuilt=True)
    rebuilt = binary(package.parent, strict=0)
    assert (binary(), binary(package.parent)) == (usual, rebuilt) and usual != rebuilt
    assert len(entries(jitkern_cache.path)) == 2
