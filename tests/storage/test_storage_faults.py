"""A worker gets its kernel whatever the storage does; the command line fails loudly."""

import errno
import fcntl
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import jitkern
from tests.support.processes import cli, finish
from tests.support.project import Project, entries

DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "flipped bit": lambda data: data[:-99] + bytes([data[-99] ^ 4]) + data[-98:],
}


def failing(code, times=10**9, then=None):
    """A stand-in for a system call, since no local file system gives these errors on demand."""
    calls = iter(range(times))

    def call(*args, **kwargs):
        if next(calls, None) is None:
            return then(*args, **kwargs)
        raise OSError(code, os.strerror(code))

    return call


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_never_loaded_and_is_rebuilt(jitkern_cache, project, damage):
    cubin = project.variant().compile(90)
    [path] = entries(jitkern_cache.path)
    sound = path.read_bytes()
    path.write_bytes(DAMAGE[damage](sound))
    jitkern_cache.clear_memory()
    jitkern.configure(strict=True)
    with pytest.raises(jitkern.CacheMiss):
        project.variant().compile(90)
    jitkern.configure(strict=False)
    assert project.variant().compile(90) == cubin
    assert path.read_bytes() == sound


def test_an_entry_in_another_keys_place_is_not_loaded(jitkern_cache, project):
    cubins = [project.variant(tile).compile(90) for tile in (32, 64)]
    shutil.copy(*entries(jitkern_cache.path))
    jitkern_cache.clear_memory()
    assert [project.variant(tile).compile(90) for tile in (32, 64)] == cubins


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EBUSY])
def test_passing_errors_are_retried(jitkern_cache, project, monkeypatch, caplog, code):
    monkeypatch.setattr(os, "replace", failing(code, 2, os.replace))
    cubin = project.variant().compile(90)
    jitkern_cache.clear_memory()
    monkeypatch.setattr(Path, "read_bytes", failing(code, 2, Path.read_bytes))
    assert project.variant().compile(90) == cubin
    assert (jitkern_cache.compiles, warnings(caplog)) == (1, [])


@pytest.mark.parametrize("code", [errno.ESTALE, errno.ENOENT], ids=["stale", "hidden"])
def test_a_file_that_cannot_be_read_back_is_not_needed(jitkern_cache, project, monkeypatch, code):
    monkeypatch.setattr(Path, "read_bytes", failing(code))
    cubin = project.variant().compile(90)
    jitkern_cache.clear_memory()
    assert project.variant().compile(90) == cubin


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ESTALE])
def test_without_locks_the_entry_is_still_published(jitkern_cache, project, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    assert project.variant().compile(90)
    assert len(entries(jitkern_cache.path)) == 1


def test_a_lock_file_in_use_is_never_unlinked(jitkern_cache, project):
    holder = project.hold(project.start_worker)
    [lock] = jitkern_cache.path.rglob("*.lock")
    with lock.open() as held:
        cli("clear")
        cli("verify", "--fix")
        project.release()
        finish(holder)
        assert os.fstat(held.fileno()).st_nlink == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS])
def test_a_full_disk_warns_once_and_runs_from_memory(
    jitkern_cache, project, monkeypatch, caplog, code
):
    monkeypatch.setattr(os, "fsync", failing(code))
    assert all(project.variant(tile).compile(90) for tile in (32, 64, 32))
    assert jitkern_cache.compiles == 2
    [warning] = warnings(caplog)
    assert os.strerror(code) in warning
    assert entries(jitkern_cache.path) == list(jitkern_cache.path.rglob("*.part")) == []


def test_an_unwritable_cache_serves_a_worker_and_fails_warm(project, tmp_path):
    (tmp_path / "file").touch()
    cache = tmp_path / "file/cache"
    worker = finish(project.start_worker("fetch(32); fetch(64)", JITKERN_CACHE_DIR=cache))
    assert len(worker.stderr.splitlines()) == 1
    assert "memory only" in worker.stderr
    words = ["--arch", "90", "--module", project.module, "--op", "fill", "--cache-dir", cache]
    assert "Not a directory" in cli("warm", *words, status=1).stderr


def test_a_user_with_no_home_runs_from_memory(project):
    no_passwd_entry = "import pwd; pwd.getpwuid = {}.__getitem__"
    unset = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "JITKERN_CACHE_DIR"])
    worker = finish(project.start_worker(before=no_passwd_entry, **unset))
    assert "no home directory" in worker.stderr
    assert not (project.folder / "~").exists()


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_files_follow_the_umask_and_none_is_executable(jitkern_cache, project, umask):
    finish(project.start_worker(before=f"import os; os.umask({umask})"))
    for path in jitkern_cache.path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask


def test_a_read_only_cache_serves_another_uid():
    # Only root can change uid; anyone else meets the same cache through its permissions.
    serve = """
import os
# This Python's own library may lie where only root can read it.
import encodings.utf_8_sig, importlib.metadata
importlib.metadata.version("filelock")
if os.getuid() == 0:
    os.setgid(54321)
    os.setuid(54321)
print(fetch())
"""
    with tempfile.TemporaryDirectory() as folder:
        project, cache = Project(Path(folder)), Path(folder, "cache")
        built = finish(
            project.start_worker(before="import os; os.umask(0o22)", JITKERN_CACHE_DIR=cache)
        )
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        served = project.start_worker(serve, JITKERN_CACHE_DIR=cache, JITKERN_STRICT=1, HOME=None)
        result = finish(served)
    assert (result.stdout, result.stderr) == (built.stdout, "")
