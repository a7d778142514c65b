import pytest

from jitkern._storage.store import Store
from tests.support.processes import cli, cli_json
from tests.support.project import entries, write
from tests.support.stock import ENTRY_BYTES, fingerprint, flip_a_bit, stock


def test_max_size_removes_the_least_recently_used_and_nothing_else(jitkern_cache):
    paths = stock(jitkern_cache.path, [3, 1, 4, 2])
    others = ["notes.txt", "v1/mine/a/b/c.jkc", paths[2].with_name("keep")]
    write(jitkern_cache.path, dict.fromkeys(others, "mine" * ENTRY_BYTES))
    cli("verify")  # reading an entry for a check is not a use
    assert cli_json("prune", "--max-size", f"{3 * ENTRY_BYTES - 1} B") == {
        "removed": 2,
        "removed_bytes": 2 * ENTRY_BYTES,
        "kept": 2,
        "kept_bytes": 2 * ENTRY_BYTES,
    }
    assert [path.exists() for path in paths] == [False, True, False, True]
    assert all((jitkern_cache.path / name).exists() for name in others)


def test_age_and_the_configured_cap_both_apply(jitkern_cache):
    paths = stock(jitkern_cache.path, [1, 2, 6, 8])
    assert cli_json("prune", "--older-than", "1 Week")["removed"] == 1
    assert cli_json("prune", "--older-than", "5d", JITKERN_MAX_SIZE=ENTRY_BYTES)["removed"] == 2
    assert entries(jitkern_cache.path) == paths[:1]


def test_a_dry_run_and_a_bare_prune_change_nothing(jitkern_cache):
    _, old = stock(jitkern_cache.path, [1, 9])
    before = fingerprint(jitkern_cache.path)
    listed, summary = cli("prune", "--older-than", "48h", "--dry-run").stdout.splitlines()
    assert listed == f"would remove {old}" and summary.startswith("1 to remove")
    assert "give --max-size" in cli("prune").stderr
    assert fingerprint(jitkern_cache.path) == before


@pytest.mark.parametrize("words", [("--max-size", "lots"), ("--older-than", "30")])
def test_a_bad_amount_names_its_option(words):
    assert f"{words[0]} must be" in cli("prune", *words, status=2).stderr


def test_stale_takes_only_what_it_can_judge(jitkern_cache, project):
    store = Store(jitkern_cache.path)
    project.variant().compile(90)
    entry = store.read(*entries(jitkern_cache.path))
    edited = [["fill.py", "0" * 64]]

    def add(version=entry.compiler_version, without=(), **changes):
        recipe = {k: v for k, v in (entry.recipe | changes).items() if k not in without}
        store.publish(entry._replace(recipe=recipe, compiler_version=version))
        return store.path(recipe, version)

    stale = [add(files=edited), add(tile="128"), add(version="1.0")]
    kept = [
        add(),
        add(version="1.0", op="unknown"),
        add(files=[["another_projects_fill.py", "0" * 64]]),
        add(files=edited, compiler="another"),
        add(compiler="another", without=["files", "entry", "types", "constants"]),
        add(files=edited, tile="damaged"),
    ]
    flip_a_bit(kept[-1])
    assert len(cli_json("ls")) == len(stale + kept) - 1
    assert cli_json("prune", "--stale", "--dry-run")["removed"] == 1, "fill is not declared"
    words = ["prune", "--stale", "--module", project.module]
    source = project.folder / "fill.py"
    source.rename(away := source.with_name("away"))
    assert cli_json(*words, "--dry-run")["removed"] == 1, "its source cannot be read"
    away.rename(source)
    cli(*words)
    assert set(entries(jitkern_cache.path)) == set(kept)

    last_to_serve = add(version="1.0")
    kept[0].unlink()
    assert cli_json(*words)["removed"] == 0 and last_to_serve.exists()
