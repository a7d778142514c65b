from pathlib import Path

import pytest

import jitkern
from tests.support.processes import cli, cli_json
from tests.support.project import entries, write


def test_ls(jitkern_cache, project):
    project.variant(64).compile(80)
    [row] = cli_json("ls")
    assert [row[name] for name in ("op", "dtype", "tile", "arch")] == [
        "fill",
        "float32",
        "64",
        "sm_80",
    ]
    assert [Path(row["path"])] == entries(jitkern_cache.path)
    assert row["bytes"] == Path(row["path"]).stat().st_size
    assert cli("ls").stdout.splitlines()[1].split()[:4] == ["fill", "float32", "64", "sm_80"]


def test_an_absent_cache_is_empty_and_stays_absent(tmp_path):
    flag = ["--cache-dir", tmp_path / "absent"]
    assert cli_json("ls", *flag) == []
    assert cli_json("verify", *flag)["sound"] == cli_json("clear", *flag)["removed"] == 0
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("command", ["ls", "verify", "clear", "prune --stale"])
def test_a_mistyped_cache_is_named(tmp_path, command):
    absent = tmp_path / "absent"
    said = cli(*command.split(), "--cache-dir", absent).stderr
    assert said == f"jitkern: the cache {absent} does not exist\n"
    assert cli(*command.split(), "--cache-dir", tmp_path).stderr == ""


def test_a_file_is_not_a_cache():
    assert "not a directory" in cli("ls", "--cache-dir", __file__, status=1).stderr


def test_ops(project):
    listed = {row["op"]: row for row in cli_json("ops", "--module", project.module)}
    assert {"tile": "64", "dtype": "bfloat16", "BLOCK": 64} in listed["fill"]["variants"]
    assert len(listed["fill"]["variants"]) == 4
    assert "fused_pack_qkv" in listed
    rows = [line.split() for line in cli("ops").stdout.splitlines()[1:]]
    assert [row[0] for row in rows] == sorted(listed.keys() - {"fill"})
    assert rows[0][:3] == ["attention", "8", "32"]


def test_verify_finds_damage_and_fix_removes_only_that(jitkern_cache, project):
    for tile in (32, 64):
        project.variant(tile).compile(90)
    damaged, sound = entries(jitkern_cache.path)
    cli("verify")
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert str(damaged) in cli("verify", status=1).stdout
    assert len(cli_json("ls")) == 1
    assert cli_json("verify", "--fix") == {"sound": 1, "damaged": 1, "unreadable": 0, "removed": 1}
    assert entries(jitkern_cache.path) == [sound]


def test_clear_removes_entries_and_nothing_else(jitkern_cache, project):
    project.variant().compile(90)
    [entry] = entries(jitkern_cache.path)
    others = ["notes.txt", "mine.jkc", "v1/mine/a/b/c.jkc", "v2/x.jkc", entry.with_name("keep")]
    write(jitkern_cache.path, dict.fromkeys(others, "mine"))
    assert cli_json("clear") == {"removed": 1}
    assert not entry.exists()
    assert all((jitkern_cache.path / name).exists() for name in others)


def test_version():
    assert cli("--version").stdout == f"jitkern {jitkern.__version__}\n"
