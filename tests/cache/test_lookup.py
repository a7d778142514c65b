import shutil
import sys

import pytest

import jitkern
from jitkern._compilers.toolchain import installed_version
from jitkern._storage.store import Store
from tests.support.processes import finish
from tests.support.project import entries, write

NO_COMPILERS = "import sys; sys.modules.update(triton=None, cupy=None)"


def relabel(cache, version):
    """Make the one entry look as if another version of its compiler had built it."""
    store, [path] = Store(cache), entries(cache)
    store.publish(store.read(path)._replace(compiler_version=version, cubin=version.encode()))
    return path


def test_memory_then_disk_then_the_compiler(jitkern_cache, project):
    cubin = project.variant().compile("sm_90a")
    [path] = entries(jitkern_cache.path)
    assert path.parts[-5:-2] == ("v1", "sm_90", "fill")
    assert path.parent.name.startswith("float32-32-")
    assert path.name == f"triton-{installed_version('triton')}.jkc"
    jitkern_cache.clear_memory()
    assert project.variant().compile("9.0") == cubin
    path.unlink()
    assert project.variant().compile(90) == cubin
    assert (jitkern_cache.compiles, jitkern_cache.hits) == (1, 2)


def test_a_hit_imports_no_compiler_and_takes_no_lock(jitkern_cache, project):
    project.variant().compile(90)
    shutil.rmtree(jitkern_cache.path / "v1/locks")
    code = "fetch(); import sys; print({'triton', 'cupy', 'torch', 'filelock'} & set(sys.modules))"
    assert finish(project.start_worker(code, PATH="")).stdout == "set()\n"
    assert not (jitkern_cache.path / "v1/locks").exists()


def test_a_moved_cache_and_moved_sources_still_hit(jitkern_cache, project, tmp_path):
    built = finish(project.start_worker()).stdout
    cache = shutil.copytree(jitkern_cache.path, tmp_path / "moved", copy_function=shutil.copy)
    project.folder = shutil.copytree(project.folder, tmp_path / "other", copy_function=shutil.copy)
    served = project.start_worker(before=NO_COMPILERS, JITKERN_CACHE_DIR=cache, PATH="")
    assert finish(served).stdout == built


def test_a_strict_miss_gives_the_command_and_writes_nothing(jitkern_cache, project):
    jitkern.configure(strict=True)
    with pytest.raises(jitkern.CacheMiss, match="jitkern warm --arch sm_90 --op fill") as miss:
        project.variant().compile(90)
    assert "fill (float32, tile 32, sm_90)" in str(miss.value)
    assert not isinstance(miss.value, RuntimeError)
    assert list(jitkern_cache.path.iterdir()) == []


def test_a_miss_with_no_compiler_says_what_to_install(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"triton is not installed\. Install Triton"):
        project.variant().compile(90)


def test_an_upgraded_compiler_rebuilds_and_keeps_the_old_entry(jitkern_cache, project):
    cubin = project.variant().compile(90)
    relabel(jitkern_cache.path, "3.0.0").unlink()
    jitkern_cache.clear_memory()
    assert project.variant().compile(90) == cubin
    assert (jitkern_cache.compiles, len(entries(jitkern_cache.path))) == (2, 2)


@pytest.mark.parametrize("situation", ["strict", "no compiler", "broken compiler"])
def test_another_versions_entry_serves(jitkern_cache, project, monkeypatch, tmp_path, situation):
    project.variant().compile(90)
    relabel(jitkern_cache.path, "2.9.0").unlink()
    relabel(jitkern_cache.path, "2.10.0")
    jitkern_cache.clear_memory()
    if situation == "strict":
        jitkern.configure(strict=True)
    elif situation == "no compiler":
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.delitem(sys.modules, "triton", raising=False)
        monkeypatch.syspath_prepend(write(tmp_path, {"triton.py": "raise ImportError('broken')"}))
    assert project.variant().compile(90) == b"2.10.0"


def test_strict_mode_prefers_the_installed_compilers_entry(jitkern_cache, project):
    cubin = project.variant().compile(90)
    relabel(jitkern_cache.path, "99.0.0")
    jitkern_cache.clear_memory()
    jitkern.configure(strict=True)
    assert project.variant().compile(90) == cubin
