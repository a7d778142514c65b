import json
import shutil
from pathlib import Path

import pytest

import jitkern
from jitkern._builtin import neighborhood
from jitkern._manifest.findings import Gap
from jitkern._manifest.format import read_manifest
from jitkern._warm.replay import declared_variants
from tests.support.processes import cli, cli_json, finish, python
from tests.support.project import entries

# As the first release wrote it. Never regenerate or edit it.
RELEASED = Path(__file__).with_name("manifest_1.json")
REWRITTEN = RELEASED.read_text().replace('manifest": 1', 'manifest": 3')
FILL = {"op": "fill", "dtype": "float32", "tile": "32"}
ADOPTED = {"op": "a", "args": {}, "constants": {}, "options": {}, "sources": ["b"]}


def manifest_of(folder, *rows, **sections):
    path = folder / "kernels.json"
    path.write_text(json.dumps({"jitkern_manifest": 1, "declared": rows, **sections}))
    return path


def record_misses(path, variants, arch=90):
    """Strict mode records what it misses, which takes no compiler."""
    jitkern.configure(strict=True, record=path)
    for variant in variants:
        with pytest.raises(jitkern.CacheMiss):
            variant.compile(arch)


def test_record_then_warm_another_arch_then_serve(jitkern_cache, project, tmp_path):
    manifest, cache = project.folder / "kernels.json", tmp_path / "warmed"
    finish(project.start_worker("fetch(64); fetch(64)", JITKERN_RECORD=manifest))
    warm = ["warm", "--manifest", manifest, "--arch", "sm_80", "--cache-dir", cache]
    assert "missing fill (float32, tile 64, sm_80)" in cli(*warm, "--check", status=1).stderr
    assert cli_json(*warm)["compiled"] == len(entries(cache)) == 1
    assert cli_json(*warm, "--check")["cached"] == 1
    code = "FILL.variant('float32', 64).compile(80)"
    finish(project.start_worker(code, JITKERN_STRICT=1, JITKERN_CACHE_DIR=cache))


def test_a_script_is_found_beside_a_manifest_that_has_moved(project, tmp_path):
    record_misses(project.folder / "kernels.json", [project.variant()])
    moved = shutil.move(project.folder, tmp_path / "moved")
    result = cli("warm", "--manifest", moved / "kernels.json", "--arch", 90, "--check", status=1)
    assert "missing fill (float32, tile 32, sm_90)" in result.stderr


def test_many_processes_record_into_one_file(project, tmp_path):
    code = """
import contextlib, jitkern
for variant in FILL.variants():
    with contextlib.suppress(jitkern.CacheMiss):
        variant.compile({})
"""
    manifest, archs = tmp_path / "new/kernels.json", (80, 86, 89, 90, 100, 120, 90, 90)
    options = {"JITKERN_RECORD": manifest, "JITKERN_STRICT": 1}
    for worker in [project.start_worker(code.format(arch), **options) for arch in archs]:
        assert finish(worker).stderr == ""
    rows = manifest.read_text().splitlines()[3:-2]
    assert len(rows) == len(set(rows)) == 4 * 6
    assert rows == sorted(rows)


def adopted(source, **options):
    row = {**ADOPTED, "sources": [source], "options": options}
    return {"triton": [row], "sources": {source: {"lines": []}}}


def asked_for(manifest, arch):
    return [asked.variant for asked in declared_variants(manifest, arch)]


def test_the_format_is_the_released_one(tmp_path):
    variant = neighborhood.HOPPER_TILED.variant("bf16", (8, 8), DIM=128, SQUARE_PATCH=False)
    record_misses(tmp_path / "kernels.json", [variant])
    revised = REWRITTEN.replace('tiled.cu"', 'tiled_sm90.cu", "revision": 2')
    assert (tmp_path / "kernels.json").read_text() == revised
    assert asked_for(read_manifest(tmp_path / "kernels.json"), 90) == [variant]
    assert variant in asked_for(read_manifest(RELEASED), 90)


def test_another_arch_gets_the_kernels_that_the_op_would_choose_there(tmp_path):
    def alike(kernel):
        return [v for v in kernel.variants() if (v.dtype, v.constants["DIM"]) == ("bfloat16", 128)]

    portable = alike(neighborhood.PORTABLE_TILED)
    assert asked_for(read_manifest(RELEASED), 80) == portable
    record_misses(tmp_path / "ampere.json", portable[:1], arch=80)
    manifest = read_manifest(tmp_path / "ampere.json")
    assert asked_for(manifest, 89) == portable[:1]
    assert asked_for(manifest, 90) == [portable[0], *alike(neighborhood.HOPPER_TILED)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_may_be_edited_and_saved_on_windows(tmp_path, encoding):
    text = RELEASED.read_text().replace("bfloat16", "BF16").replace('"sm_90"', "9.0")
    path = tmp_path / "edited.json"
    path.write_text(text.replace(", ", ",\n\n\t"), encoding, newline="\r\n")
    assert read_manifest(path).encode() == REWRITTEN.encode()
    path.write_text(text.replace("fna3d", "FNA3D"), encoding)
    edited, released = (asked_for(read_manifest(p), 80) for p in (path, RELEASED))
    assert edited == released


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[]", "not a manifest"),
        ("\xff\xfe\xfd", "decode"),
        ("[" * 100_000, "recursion"),
        (" " * (33 << 20), "at most 32 MiB"),
        ('{"jitkern_manifest": 4, "new": 1}', "format 4, and this jitkern reads 1 to 3; upgrade"),
        ('{"jitkern_manifest": 1,\n"declared": [\n{"op": "a"},\n]}', r":\d:\d+: not valid JSON"),
        ('{"jitkern_manifest": 1,\n"declared": [{"op', ":2:15: not valid JSON"),
        ('{"jitkern_manifest": 1, "triton": [], "triton": []}', "'triton' is given twice"),
        ('{"jitkern_manifest": 1 // for Wan\n}', ":1:24: not valid JSON: it cannot hold comments"),
        ('{"declared": [\n<<<<<<< HEAD', ":2:1: not valid JSON: it has a merge conflict"),
        ({"declard": []}, "unknown field 'declard'; choose from declared"),
        ({"declared": [FILL, {"dtype": "bf16"}]}, '"declared", row 2: "op" is missing'),
        ({"declared": [{"op": "../../x"}]}, "row 1: '../../x' cannot be the name of an op"),
        ({"declared": [{**FILL, "dtype": "f17"}]}, "row 1: unknown dtype 'f17'"),
        ({"declared": [{**FILL, "arch": "native"}]}, "must be like sm_90"),
        ({"declared": [{**FILL, "values": {"A": []}}]}, "'A' in \"values\" cannot be"),
        ({"declared": [7]}, "row 1: an object is needed"),
        ({"sources": {"../x.py@0": {"lines": []}}}, "with no folder"),
        (adopted("m.A.py@0"), "row 1: the first source must be that of a"),
        ({"triton": [ADOPTED]}, "\"triton\", row 1: 'b' is not among"),
        (adopted("m.a.py@0", num_warps="4"), "num_warps must be int"),
        (adopted("m.a.py@0", environment={"A": 1}), "object of strings"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_manifest_is_refused_with_the_place_and_the_cause(tmp_path, text, message):
    path = tmp_path / "bad.json"
    text = text if isinstance(text, str) else json.dumps({"jitkern_manifest": 1, **text})
    path.write_text(text, "latin-1")
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        read_manifest(path)


def test_a_refusal_is_bad_usage_and_leaves_the_cache_alone(jitkern_cache, tmp_path):
    bad = manifest_of(tmp_path, {"op": "fna3d", "tiles": 1})
    warm = ["warm", "--arch", 90, "--manifest", RELEASED, "--manifest"]
    assert "row 1: unknown field 'tiles'" in cli(*warm, bad, status=2).stderr
    assert "No such file" in cli(*warm, tmp_path / "absent", status=2).stderr
    assert list(jitkern_cache.path.iterdir()) == []


def test_rows_that_match_no_declaration_are_gaps_and_the_rest_is_built(project):
    rows = [
        {**FILL, "tile": 48, "module": "declared.py"},
        {"op": "lost", "module": "nowhere"},
        {"op": "unheard_of"},
        FILL,
    ]
    result = cli("warm", "--arch", 90, "--manifest", manifest_of(project.folder, *rows), status=1)
    assert result.stdout.startswith("1 compiled, 0 cached, 3 failed")
    assert "row 1: fill needs a tile from 32, 64, not 48" in result.stderr
    assert "row 2: cannot import nowhere (ModuleNotFoundError" in result.stderr
    assert "row 3: no unheard_of is declared" in result.stderr


def test_a_kernel_with_no_sibling_for_the_arch_is_a_gap(tmp_path):
    jitkern.Kernel("only_hopper", source="absent.py", args={"x": "*f32"}, archs="sm_90")
    manifest = read_manifest(manifest_of(tmp_path, {"op": "only_hopper"}))
    (gap,) = declared_variants(manifest, 80)
    assert isinstance(gap, Gap)
    assert "runs on sm_90, not on sm_80" in gap.message


def test_a_worker_outlives_its_manifest_and_never_overwrites_it(project, tmp_path, caplog):
    damaged = tmp_path / "damaged.json"
    damaged.write_text("{ precious")
    for path in (damaged, damaged / "below", tmp_path):
        record_misses(path, [project.variant()])
        assert f"cannot record fill in {path}" in caplog.text
    assert damaged.read_text() == "{ precious"


def test_a_kernel_that_no_import_declares_is_named_as_it_is_recorded(project):
    code = """
    import jitkern
    jitkern.Kernel("fill", source="fill.py", args={"out": "*f32"}).variant().compile(90)
    """
    options = {"JITKERN_RECORD": "kernels.json", "JITKERN_STRICT": 1, "cwd": project.folder}
    assert "fill cannot be replayed alone" in python(code, status=1, **options).stderr
