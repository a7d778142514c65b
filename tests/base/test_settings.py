import logging
from pathlib import Path

import pytest

import jitkern
from jitkern._base.settings import current_settings
from jitkern._base.units import parse_duration
from tests.support.processes import finish, python


@pytest.mark.parametrize(
    ("text", "strict"), [("1", True), ("TRUE\r", True), ("on", True), ("0", False), ("", False)]
)
def test_strict_as_people_type_it(monkeypatch, text, strict):
    monkeypatch.setenv("JITKERN_STRICT", text)
    assert current_settings().strict is strict


@pytest.mark.parametrize("name", ["STRICT", "LOG", "LOCK_TIMEOUT", "MAX_SIZE", "REMOTE_TIMEOUT"])
def test_a_bad_value_names_its_variable(monkeypatch, name):
    variable = f"JITKERN_{name}"
    monkeypatch.setenv(variable, "perhaps")
    with pytest.raises(ValueError, match=f"{variable} must be .*'perhaps'"):
        current_settings()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2 << 30),
        ("2Gi", 2 << 30),
        ("500 MB\r", 500_000_000),
        ("1.1g", 1_100_000_000),
        (".5 kib", 512),
        ("4096", 4096),
        ("10 Bytes", 10),
    ],
)
def test_sizes_as_people_type_them(monkeypatch, text, size):
    monkeypatch.setenv("JITKERN_MAX_SIZE", text)
    assert current_settings().max_size == size


@pytest.mark.parametrize("size", [0, -1, "1,5GB", "1e9", "GB", "2 GBs", "9" * 400, True])
def test_a_doubtful_size_is_refused(size):
    with pytest.raises(ValueError, match="max_size must be"):
        jitkern.configure(max_size=size)


def test_times_as_people_type_them():
    texts = ["30d", "1.5 Hours", "90 min", "2w\r", "45s", "0"]
    assert list(map(parse_duration, texts)) == [30 * 86_400, 5400, 5400, 14 * 86_400, 45, 0]


def test_layers_leave_out_blanks_repeats_and_the_cache_itself(jitkern_cache, monkeypatch):
    monkeypatch.setenv("JITKERN_CACHE_LAYERS", f":/a: ~/b ::/a/:{jitkern_cache.path}\r")
    assert current_settings().cache_layers == (Path("/a"), Path.home() / "b")
    jitkern.configure(cache_layers=[])
    assert current_settings().cache_layers == ()


def test_configure_overrides_the_variable_until_given_none(jitkern_cache, tmp_path):
    jitkern.configure(cache_dir=tmp_path, strict=True, log="Debug")
    assert current_settings()[:2] == (tmp_path, True)
    assert logging.getLogger("jitkern").level == logging.DEBUG
    jitkern.configure(cache_dir=None)
    assert current_settings()[:2] == (jitkern_cache.path, True)


def test_a_refused_configure_changes_nothing():
    with pytest.raises(ValueError, match="lock_timeout"):
        jitkern.configure(strict=True, lock_timeout=-1)
    with pytest.raises(TypeError, match="cache_dir"):
        jitkern.configure(strict=True, cachedir="x")
    assert not current_settings().strict


def test_the_default_is_the_users_cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("JITKERN_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert current_settings().cache_dir == tmp_path / "jitkern"


def test_a_tilde_is_expanded(monkeypatch):
    monkeypatch.setenv("JITKERN_CACHE_DIR", "~/kernels")
    assert current_settings().cache_dir == Path.home() / "kernels"


def test_the_log_shows_compiles_only_when_asked(project):
    assert finish(project.start_worker("fetch(32)")).stderr == ""
    logged = finish(project.start_worker("fetch(64)", JITKERN_LOG="info")).stderr
    assert "compiled fill (float32, tile 64, sm_90) with triton" in logged


def test_threads_that_start_the_log_together_print_each_message_once():
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from jitkern._base.settings import current_settings, log

        both, add = threading.Barrier(2, timeout=60), log.addHandler
        log.addHandler = lambda handler: (both.wait(), add(handler))
        list(ThreadPoolExecutor(2).map(current_settings, [None, None]))
        log.info("heard")
    """
    assert python(code, JITKERN_LOG="info").stderr == "jitkern: heard\n"


def test_importing_and_declaring_touch_nothing(tmp_path):
    code = """
        import sys, jitkern, jitkern._builtin
        print(sorted({"torch", "triton", "cupy", "filelock", "typer"} & sys.modules.keys()))
        print("libcuda" in open("/proc/self/maps").read())
    """
    result = python(code, cwd=tmp_path, HOME=tmp_path, JITKERN_CACHE_DIR=tmp_path / "cache")
    assert result.stdout.split() == ["[]", "False"]
    assert list(tmp_path.iterdir()) == []


def test_every_public_name_exists():
    assert all(getattr(jitkern, name) for name in jitkern.__all__)
    assert set(jitkern.__all__) <= set(dir(jitkern))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("record", "0", None),
        ("record", "Off", None),
        ("remote", "false", None),
        ("remote", "simplecache::s3://bucket/k/", "simplecache::s3://bucket/k"),
        ("cache_dir", "file:///opt/my%20kernels", Path("/opt/my kernels")),
        ("cache_layers", "file:///a:/b", (Path("/a"), Path("/b"))),
        ("lock_timeout", "10s", 10),
        ("remote_timeout", "500 ms", 0.5),
        ("compile_timeout", "2 Min", 120),
    ],
)
def test_what_was_meant_is_understood(monkeypatch, name, text, value):
    monkeypatch.setenv(f"JITKERN_{name.upper()}", text)
    assert getattr(current_settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("record", "1", "a file such as kernels.json"),
        ("cache_dir", "s3://bucket/k", "JITKERN_REMOTE"),
        ("cache_layers", "/a:s3://bucket/k", "JITKERN_REMOTE"),
        ("compile_timeout", "0", "above 0"),
    ],
)
def test_what_would_be_misread_is_refused(name, text, message):
    with pytest.raises(ValueError, match=message):
        jitkern.configure(**{name: text})


def test_a_capital_m_may_be_months():
    with pytest.raises(ValueError, match="months or minutes"):
        parse_duration("6M")
