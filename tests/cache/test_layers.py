"""Read-only caches under the writable one."""

import os
import shutil

import pytest

import jitkern
from jitkern._storage.store import Store
from tests.support.processes import cli, cli_json, finish
from tests.support.project import entries
from tests.support.stock import counted, fingerprint, flip_a_bit


def test_a_layer_is_looked_at_first_and_never_changed(jitkern_cache, built, warmed):
    store = Store(warmed)
    first, second = map(store.read, entries(warmed))
    Store(jitkern_cache.path).publish(first._replace(cubin=b"from the cache"))
    before = fingerprint(warmed)
    jitkern.configure(cache_layers=warmed, max_size=1)
    assert [built.variant(tile).compile(90) for tile in (32, 64)] == [first.cubin, second.cubin]
    assert counted() == {"hits": 2, "layer_hits": 2}
    assert (fingerprint(warmed), len(entries(jitkern_cache.path))) == (before, 1)


def test_layers_are_looked_at_in_order(built, warmed, tmp_path):
    entry = Store(warmed).read(entries(warmed)[0])
    Store(tmp_path / "top").publish(entry._replace(cubin=b"from the top"))
    layers = os.pathsep.join(map(str, [tmp_path / "absent", tmp_path / "top", warmed]))
    code = "print(FILL.variant('f32', 32).compile(90)); fetch(64)"
    served = finish(built.start_worker(code, JITKERN_CACHE_LAYERS=layers, JITKERN_STRICT=1))
    assert (served.stdout, served.stderr) == ("b'from the top'\n", "")


def test_a_damaged_layer_is_repaired_in_the_writable_cache(jitkern_cache, built, warmed):
    path = entries(warmed)[0]
    sound = path.read_bytes()
    flip_a_bit(path)
    before = fingerprint(warmed)
    jitkern.configure(cache_layers=[warmed])
    cubin = built.variant().compile(90)
    jitkern_cache.clear_memory()
    assert built.variant().compile(90) == cubin
    assert [path.read_bytes() for path in entries(jitkern_cache.path)] == [sound]
    assert [counted()[name] for name in ("compiles", "repairs", "cache_hits")] == [1, 1, 1]
    assert fingerprint(warmed) == before


@pytest.mark.parametrize("kept", [0, 0.5], ids=["empty", "cut short"])
def test_a_strict_worker_passes_over_a_damaged_layer(built, warmed, tmp_path, kept):
    damaged = entries(shutil.copytree(warmed, tmp_path / "layer"))[0]
    os.truncate(damaged, int(kept * damaged.stat().st_size))
    jitkern.configure(cache_layers=tmp_path / "layer", strict=True)
    with pytest.raises(jitkern.CacheMiss):
        built.variant().compile(90)
    jitkern.configure(remote=warmed)
    assert built.variant().compile(90) == Store(warmed).read(entries(warmed)[0]).cubin
    assert counted() == dict.fromkeys(("damaged", "misses", "hits", "remote_hits", "repairs"), 1)


def test_an_unreadable_layer_does_not_hide_the_cache(built, warmed, tmp_path, caplog):
    (tmp_path / "loop").symlink_to("loop")
    jitkern.configure(cache_layers=[tmp_path / "loop"], cache_dir=warmed, strict=True)
    assert built.variant(32).compile(90) != built.variant(64).compile(90)
    [warning] = caplog.messages
    assert "cannot read" in warning


def test_the_installed_compilers_entry_wins_over_a_layers_other(built, warmed, tmp_path):
    entry = Store(warmed).read(entries(warmed)[0])
    Store(tmp_path / "old").publish(entry._replace(compiler_version="99.0", cubin=b"other"))
    jitkern.configure(cache_layers=tmp_path / "old", cache_dir=warmed, strict=True)
    assert built.variant().compile(90) == entry.cubin


def test_a_miss_points_out_a_mistyped_layer(built, tmp_path):
    worker = built.start_worker(JITKERN_CACHE_LAYERS=tmp_path / "kernles", JITKERN_STRICT=1)
    assert "kernles is not a directory" in finish(worker, status=1).stderr


def test_warm_adds_only_what_the_layers_lack(jitkern_cache, built, warmed):
    entries(warmed)[0].unlink()
    before, layer = fingerprint(warmed), {"JITKERN_CACHE_LAYERS": warmed}
    words = ["warm", "--arch", "90", "--module", built.module, "--op", "fill", "--dtype", "f32"]
    assert cli_json(*words, **layer) == {"compiled": 1, "cached": 1, "failed": 0, "missing": 0}
    cli(*words, "--check", **layer)
    assert cli_json("clear", **layer) == {"removed": 1}
    assert fingerprint(warmed) == before
