import sys

import pytest
import typer

import jitkern
from jitkern._base import memo
from jitkern._cli import doctor
from jitkern._compilers.nvrtc import Nvrtc
from jitkern._compilers.toolchain import installed_version
from jitkern._model.entry import Entry, Launch
from jitkern._storage.store import Store
from tests.support.processes import cli, cli_json
from tests.support.project import write

RECIPE = {"op": "a", "dtype": "any", "tile": "none", "arch": "sm_90", "compiler": "nvrtc"}


def problems():
    return "\n".join(f"{f.subject}: {f.detail}" for f in doctor._examine() if f.status == "problem")


@pytest.fixture
def no_compilers(monkeypatch):
    """Starting them is most of the command's time."""
    monkeypatch.setattr(doctor, "TOOLCHAINS", ())


def test_a_sound_machine_passes_and_nothing_is_written(gpu_machine, tmp_path):
    findings = cli_json("doctor", "--cache-dir", tmp_path / "new", JITKERN_STRICTT=1, **gpu_machine)
    details = {finding["subject"]: finding["detail"] for finding in findings}
    assert details["cuda:1"] == "Stand-in 1, sm_90"
    assert details["triton"] == installed_version("triton")
    assert "JITKERN_STRICTT has no effect" in details["settings"]
    assert list(tmp_path.iterdir()) == []


def test_no_gpu_is_no_problem_but_a_bad_setting_is():
    lines = cli("doctor", status=1, JITKERN_STRICT="perhaps", CUDA_VISIBLE_DEVICES="").stdout
    assert [line.split()[1] for line in lines.splitlines() if line.startswith("problem")] == [
        "settings"
    ]


def test_compilers_that_do_not_suit_the_machine(driver, tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    driver["capability"], driver["version"] = [75, 990], 11080
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.syspath_prepend(write(tmp_path, {"triton/__init__.py": "1 / 0"}))
    found = problems()
    assert "cuda:0: Stand-in 0, sm_75: below sm_80" in found
    assert "does not work: ZeroDivisionError" in found
    assert "is too old for sm_990" in found
    assert "is too new for a CUDA 11 driver" in found


def test_a_compiler_is_judged_by_what_it_builds(driver, monkeypatch):
    pytest.importorskip("cupy")
    driver["version"] = 11080
    assert "That of Triton 3.6 is for CUDA 12" in problems()
    monkeypatch.setattr(Nvrtc, "include_dirs", lambda self: [])
    memo.forget()
    assert "does not work: cannot compile probe" in problems()


def test_faults_in_layers_the_cache_and_the_manifest(driver, no_compilers, tmp_path):
    layer = Store(tmp_path / "layer")
    for op in "ab":
        layer.publish(Entry({**RECIPE, "op": op}, "14.0", "14.0", Launch("a", [], 0, []), b""))
    next(layer.paths()).write_bytes(b"")
    layer.directory.chmod(0o777)
    write(tmp_path, {"file": "", "kernels.json": "{"})
    jitkern.configure(
        cache_layers=[layer.directory, tmp_path / "absent"],
        cache_dir=tmp_path / "file/cache",
        record=tmp_path / "kernels.json",
        remote="no-such-protocol://bucket",
        trust=tmp_path / "mistyped.json",
    )
    found = problems()
    for text in (
        "any user can write to it",
        "1 unusable",
        "cannot load what nvrtc 14.0 for CUDA 14.0 built",
        "absent is not a directory",
        "cache cannot be written",
        "kernels.json:1:2: not valid JSON",
        "shared tier: ",
        "mistyped.json: No such file",
    ):
        assert text in found
    with pytest.raises(typer.Exit):
        doctor.doctor()


def test_strict_mode_with_nothing_for_this_gpu(driver, no_compilers, tmp_path):
    jitkern.configure(strict=True, cache_dir=tmp_path)
    assert "run `jitkern warm --arch sm_90`" in problems()
    shared = Store(tmp_path / "shared")
    shared.publish(Entry(RECIPE, "13.0", "13.0", Launch("a", [], 0, []), b""))
    pytest.importorskip("fsspec")
    jitkern.configure(remote=shared.directory)
    assert problems() == ""
    assert f"{shared.directory}: 1 entries" in [finding.detail for finding in doctor._examine()]
