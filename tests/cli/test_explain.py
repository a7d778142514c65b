import json
import logging
import shlex

import pytest

import jitkern
from jitkern._compilers.toolchain import installed_version
from jitkern._model.entry import Entry, Launch
from jitkern._storage.store import Store
from tests.support.processes import cli, cli_json
from tests.support.project import entries, write
from tests.support.stock import stock


def plant(cache, variant, arch=90, version=None):
    """Explaining compares recipes, so the binary does not matter."""
    key = variant.key(arch)
    version = version or installed_version(key.compiler)
    launch = Launch("fill", [32, 1, 1], 0, [1, 1, 1])
    Store(cache.path).publish(Entry(key.recipe(), version, "12.8", launch, b"binary"))


def miss(variant, arch=90):
    jitkern.configure(strict=True)
    with pytest.raises(jitkern.CacheMiss) as caught:
        variant.compile(arch)
    return str(caught.value)


def test_a_miss_names_what_differs_from_the_nearest_entry(jitkern_cache, project):
    kernel = project.variant().kernel
    assert "No entry for fill is cached." in miss(kernel.variant("f32", 32))
    plant(jitkern_cache, kernel.variant("f32", 32))
    assert "differs in arch (sm_80 wanted, sm_90 cached)." in miss(kernel.variant("f32", 32), 80)
    assert "in dtype (bfloat16 wanted, float32 cached)." in miss(kernel.variant("bf16", 32))
    assert "in tile (64 wanted, 32 cached); BLOCK (64" in miss(kernel.variant("f32", 64))
    plant(jitkern_cache, kernel.variant("bf16", 64))
    assert "in arch (sm_80 wanted, sm_90 cached)." in miss(kernel.variant("bf16", 64), 80)


def test_a_miss_names_the_edited_header_and_the_changed_declaration(jitkern_cache, tmp_path):
    def declare(n="i32", threads=32):
        args, options = {"x": "*f32", "n": n}, {"threads": threads}
        return jitkern.Kernel("k", source=tmp_path / "k.cu", args=args, options=options).variant()

    write(tmp_path, {"k.cu": '#include "a.cuh"', "a.cuh": '#include "b.cuh"', "b.cuh": ""})
    plant(jitkern_cache, declare())
    assert "in argument 2 (n: int64:16 wanted, n: int32 cached)." in miss(declare(n="i64:16"))
    assert "in option threads ([64, 1, 1] wanted" in miss(declare(threads=64))
    write(tmp_path, {"b.cuh": '#include "c.cuh"', "c.cuh": ""})
    assert "in source file b.cuh (edited); source file c.cuh (new)." in miss(declare())


def test_a_damaged_entry_is_given_as_the_cause(jitkern_cache, project):
    plant(jitkern_cache, project.variant())
    entries(jitkern_cache.path)[0].write_bytes(b"")
    assert "cannot be used: it is empty." in miss(project.variant())


def test_the_command_in_a_miss_fixes_it(project, tmp_path):
    jitkern.configure(cache_dir=tmp_path / "it's a cache")
    command = shlex.split(miss(project.variant()).split("`")[1])
    assert command[0] == "jitkern"
    cli(*command[1:], "--dtype", "f32")
    assert project.variant().compile(90).startswith(b"\x7fELF")


def test_the_log_of_a_compile_names_an_upgraded_compiler(jitkern_cache, project, caplog):
    plant(jitkern_cache, project.variant(), version="3.0.1")
    with caplog.at_level(logging.INFO, "jitkern"):
        project.variant().compile(90)
    assert f"(triton {installed_version('triton')} wanted, triton 3.0.1 cached)" in caplog.text
    assert f"--op fill --module {project.module}" in caplog.text


def test_explain_goes_through_the_variants(jitkern_cache, project):
    explain = ["explain", "FILL", "--module", project.module]
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert "give --arch" in cli(*explain, status=2, **no_gpu).stderr
    plant(jitkern_cache, project.variant())
    lines = cli(*explain, "--tile", "32", **no_gpu).stdout.splitlines()
    assert lines[0] == "fill (float32, tile 32, sm_90) BLOCK=32: cached"
    assert "would miss. The nearest entry differs in dtype" in lines[1]
    assert "jitkern warm --arch sm_90 --op fill --module" in lines[2]
    (row,) = cli_json(*explain, "--arch", "8.0", "--dtype", "f32", "--tile", "32")
    assert row["differences"] == ["arch (sm_80 wanted, sm_90 cached)"]
    assert row["nearest"] == str(entries(jitkern_cache.path)[0])
    assert "choose from 32, 64" in cli(*explain, "--arch", 90, "--tile", "7", status=2).stderr
    assert "or add --module" in cli("explain", "fill", "--arch", 90, status=2).stderr
    assert project.compilers() == []


def test_a_repeated_miss_reads_only_what_is_new(jitkern_cache, project, monkeypatch):
    variant, reads, read = project.variant(), [], Store.read
    recipe = json.loads(json.dumps(variant.key(90).recipe()))
    del recipe["tile"]
    stock(jitkern_cache.path, range(20), **recipe | {"arch": "sm_80"})
    monkeypatch.setattr(Store, "read", lambda *args: reads.append(args) or read(*args))
    jitkern.configure(strict=True)

    def miss():
        reads.clear()
        with pytest.raises(jitkern.CacheMiss) as error:
            variant.compile(90)
        return str(error.value)

    assert miss() == miss() and not any(path.exists() for _, path in reads)
    [nearer] = stock(jitkern_cache.path, [7], **recipe)
    assert "sm_80 cached" not in miss() and [p for _, p in reads if p.exists()] == [nearer]
    Store(jitkern_cache.path).remove(nearer)
    assert "sm_80 cached" in miss()
