"""Builds through ninja and nvcc, by a library that jitkern does not know."""

import ctypes
import json
import os
import shlex
import shutil
import signal
import subprocess

import pytest

import jitkern
from jitkern._adopt.native.answers import keep_answers
from jitkern._adopt.native.ninja_file import edges_of
from jitkern._storage.store import Store
from tests.support.native import Checkout, needs_ninja, needs_nvcc, without_tools, worker
from tests.support.processes import cli, finish, python, start_python, wait_until
from tests.support.project import write

pytestmark = needs_ninja

ANSWER = 80
RANK = """
import json, subprocess, jitkern
jitkern.adopt_native()
subprocess.run(["ninja"], check=True)
print(json.dumps(jitkern.stats()))
"""


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout")


def counts(*names):
    return [jitkern.stats()[name] for name in names]


def warm(manifest, cache, arch=90, **options):
    with worker():
        return jitkern.warm(arch, manifest=manifest, cache_dir=cache, **options)


def slow_compiler(checkout, condition):
    """One that tells when it has linked, and then waits."""
    script = f"""#!/bin/sh
    {shutil.which("c++")} "$@" || exit
    case "$*" in *-shared*)
        echo >>{checkout.root}/links; until {condition}; do sleep .05; done
    esac
    """
    write(checkout.root, {"c++": script})
    checkout.cxx = checkout.root / "c++"
    checkout.cxx.chmod(0o755)


def test_a_recording_is_warmed_checked_and_served_with_no_tools(checkout, tmp_path):
    manifest, cache, bare = (
        checkout.root / "kernels.json",
        tmp_path / "new",
        without_tools(tmp_path),
    )
    with worker(JITKERN_RECORD=manifest):
        assert (checkout.ninja(), *counts("misses", "compiles")) == (ANSWER, 1, 1)
    assert warm(manifest, cache, check=True).missing == 2
    assert warm(manifest, cache)
    assert warm(manifest, cache, check=True)
    other = Checkout(tmp_path / "elsewhere")
    with worker(JITKERN_STRICT=1, JITKERN_CACHE_DIR=cache, **bare):
        assert (other.ninja(), *counts("hits", "compiles")) == (ANSWER, 1, 0)
        assert f"{other.root}/system/system.h" in (other.root / "build/main.o.d").read_text()
    checkout.edit("second/nested.h")
    [problem] = warm(manifest, cache, check=True).problems
    assert problem.startswith("second/nested.h has changed since answer was recorded")


def test_a_server_builds_and_records_a_miss_and_leaves_other_caches_on(checkout, tmp_path):
    with worker(JITKERN_SERVE=1, JITKERN_RECORD=(misses := tmp_path / "misses.json")):
        assert "TILELANG_DISABLE_CACHE" not in os.environ
        assert checkout.ninja() == ANSWER
    assert warm(misses, tmp_path / "new").compiled == 2
    with worker(**without_tools(tmp_path)):
        notes = jitkern.warm(90, manifest=misses, check=True).notes
    assert "c++ is not installed, so a build that was not recorded will fail" in notes


def test_a_miss_says_what_differs(checkout, tmp_path):
    def miss():
        with worker(JITKERN_STRICT=1), pytest.raises(jitkern.CacheMiss) as raised:
            checkout.ninja()
        return str(raised.value)

    assert "No build for answer is cached" in miss()
    with worker():
        checkout.ninja()
    checkout.edit("system/system.h")
    assert f"differs in {checkout.root}/system/system.h (edited)." in miss()
    checkout.flags = "-O2"
    assert "flags (-O2 -O2 wanted, none cached)" in miss()
    checkout.edit("src/main.cpp")
    assert "source file main.cpp (edited)" in miss()
    with worker(**without_tools(tmp_path)), pytest.raises(jitkern.CompilerMissing, match=r"c\+\+"):
        checkout.ninja()


def test_each_version_of_a_header_keeps_its_own_build(checkout):
    with worker():
        answers = [checkout.ninja()]
        for value in (11, 10, 11):
            checkout.edit("src/beside.h", f"#define BESIDE {value}")
            answers.append(checkout.ninja() - ANSWER)
        assert (answers, *counts("compiles", "hits")) == ([ANSWER, 1, 0, 1], 2, 2)


def test_a_compilers_own_headers_count_only_where_it_is_installed(checkout, tmp_path):
    script = f'#!/bin/sh\nexec {shutil.which("c++")} -isystem {tmp_path}/own "$@"'
    write(tmp_path, {"bin/c++": script, "own/optional.h": "#define EXTRA 1"})
    checkout.cxx = tmp_path / "bin/c++"
    checkout.cxx.chmod(0o755)
    with worker():
        assert checkout.ninja() == ANSWER + 1
    write(tmp_path, {"own/optional.h": "#define EXTRA 2"})
    with worker(JITKERN_STRICT=1):
        with pytest.raises(jitkern.CacheMiss, match=r"own/optional.h \(edited"):
            checkout.ninja()
        checkout.cxx.unlink()
        assert checkout.ninja() == ANSWER + 1


def test_the_real_ninja_does_not_take_our_output_for_its_own(checkout):
    assert checkout.ninja() == ANSWER
    checkout.flags = "-DEXTRA=1"
    with worker():
        assert checkout.ninja() == ANSWER + 1
    checkout.flags = ""
    assert checkout.ninja() == ANSWER


def test_a_bundle_or_the_shared_tier_serves_only_what_is_vouched_for(checkout, tmp_path):
    manifest, bundle, tier = (tmp_path / name for name in ("k.json", "k.tar", "tier"))
    with worker(JITKERN_RECORD=manifest):
        checkout.ninja()
    cli("export", bundle)
    cli("import", bundle, "--cache-dir", tier)
    for number, place in enumerate(("JITKERN_REMOTE", "JITKERN_CACHE_LAYERS")):
        env = {place: tier, "JITKERN_CACHE_DIR": tmp_path / str(number), "JITKERN_STRICT": 1}
        env |= without_tools(tmp_path)
        with worker(**env), pytest.raises(jitkern.CacheMiss, match="nothing here vouches for it"):
            checkout.ninja()
        with worker(**env, JITKERN_TRUST=manifest):
            assert shutil.which("ninja")
            assert checkout.ninja() == ANSWER


def test_ranks_build_once_however_short_the_lock_timeout(checkout, jitkern_cache):
    slow_compiler(checkout, f"[ -e {checkout.root}/go ]")
    env = {"cwd": checkout.generate(), "JITKERN_LOCK_TIMEOUT": 0, "JITKERN_LOG": "info"}
    ranks = [start_python(RANK, **env)]
    wait_until((checkout.root / "links").exists)
    ranks += (start_python(RANK, **env) for _ in range(2))
    for rank in ranks[1:]:
        assert "waiting for another process" in rank.stderr.readline()
    (checkout.root / "go").touch()
    assert [json.loads(finish(rank).stdout)["compiles"] for rank in ranks] == [1, 0, 0]
    assert (checkout.root / "links").read_text() == "\n"


def test_a_killed_build_leaves_nothing(checkout, jitkern_cache, tmp_path):
    slow_compiler(checkout, f"[ -e {checkout.root}/go ]")
    rank = start_python(RANK, cwd=(folder := checkout.generate()), TMPDIR=tmp_path)
    wait_until((checkout.root / "links").exists)
    os.killpg(rank.pid, signal.SIGKILL)
    finish(rank, -signal.SIGKILL)
    assert sorted(os.listdir(folder)) == ["build.ninja", "part.cpp"]
    assert not list(Store(jitkern_cache.path).paths())
    (checkout.root / "go").touch()
    with worker():
        assert checkout.ninja() == ANSWER


@pytest.mark.parametrize("file", ["src/beside.h", "src/main.cpp"])
def test_a_file_that_is_edited_during_the_build_is_not_cached_under_its_new_text(checkout, file):
    slow_compiler(checkout, f"sed -i s/10/11/ {checkout.root}/{file}")
    with worker():
        assert (checkout.ninja(), *counts("uncached")) == (ANSWER, 1)
        assert checkout.ninja() == ANSWER + 1


def test_the_compilers_own_output_is_shown_on_a_failure_and_on_a_hit(checkout):
    def ninja():
        return subprocess.run("ninja", cwd=checkout.generate(), capture_output=True, text=True)

    with worker():
        checkout.edit("wrapped.h", "#error 100% 'wrong' $HOME")
        assert (failed := ninja()).returncode == 1
        assert "wrapped.h:1:2: error: #error 100% 'wrong' $HOME" in failed.stdout
        assert (failed.args, *counts("compiles")) == ("ninja", 0)
        checkout.edit("wrapped.h", "#warning careful\nint part() { return 0; }")
        assert ninja().stdout == ninja().stdout
        assert "#warning careful" in ninja().stdout
        assert counts("compiles") == [1]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [("-save-temps", "built with -save-temps"), ("-DEXTRA=`echo 0`", "needs a shell")],
)
def test_what_cannot_be_cached_is_built_and_counted_or_refused(checkout, flags, reason):
    checkout.flags = flags
    with worker():
        assert (checkout.ninja(), *counts("uncached", "misses")) == (ANSWER, 1, 0)
    with worker(JITKERN_STRICT=1), pytest.raises(jitkern.CacheMiss, match=reason):
        checkout.ninja()


def test_tvms_host_code_is_served_under_any_compilers_name(checkout, tmp_path):
    def export(compiler, name):
        sources = {
            "lib0.c": '#include <system.h>\nextern "C" int f() { return SYSTEM; }',
            "devc.c": "",
        }
        write(folder := tmp_path / name, sources)
        command = [compiler, "-shared", "-fPIC", "-o", folder / "exported.so"]
        command += [f"-I{checkout.root}/system", *(folder / source for source in sources)]
        subprocess.run(command, check=True)
        return ctypes.CDLL(folder / "exported.so").f()

    with worker():
        assert export("g++", "first") == 10
    with worker(JITKERN_STRICT=1, **without_tools(tmp_path)):
        assert export(shutil.which("c++"), "second") == 10
        checkout.edit("system/system.h")
        with pytest.raises(jitkern.CacheMiss, match=r"system.h \(edited"):
            export("c++", "third")


def test_other_calls_pass_through_even_in_strict_mode(checkout, tmp_path):
    write(tmp_path, {"build.ninja": "rule touch\n  command = touch $out\nbuild made: touch\n"})
    folder = checkout.generate()
    with worker(JITKERN_STRICT=1):
        for words in (["-C", tmp_path], ["-t", "deps"], ["main.o"], ["-n"], ["--version"]):
            subprocess.run(["ninja", *words], cwd=folder, check=True, capture_output=True)
        assert subprocess.run("ninja -f absent", shell=True, capture_output=True).returncode
        assert subprocess.check_output([b"echo", b"ninja"]) == b"ninja\n"
        assert not any(jitkern.stats().values())
    assert (tmp_path / "made").exists()
    assert (folder / "main.o").exists()


def test_a_file_is_read_as_ninja_reads_it(tmp_path):
    text = """
# a comment $
a = one $$HOME $
    two$:
b = ${a}three $c
rule r
  # another
  command = cc $b $local $in -o $out -MF $depfile
  depfile = $out.d
build x$ y.o: r s$ 1.c | s2.c
  local = $a 'q r'
  b = own
c = late
build z.so: r x$ y.o s2.c
default z.so"""
    write(tmp_path, {"build.ninja": f"{text}\n"})
    said = subprocess.check_output(["ninja", "-t", "commands"], cwd=tmp_path, text=True)
    assert [shlex.split(edge.command) for edge in edges_of(text)] == [
        *map(shlex.split, said.splitlines())
    ]
    for other in ("include rules.ninja", "build all: phony z.so", "pool p", "default x$ y.o"):
        assert edges_of(f"{text}\n{other}") is None


@needs_nvcc
def test_a_worker_sees_the_tools_that_the_recording_saw_and_no_others(checkout, tmp_path):
    def seen():
        version = [f"{tmp_path}/absent/bin/nvcc", "--version"]
        return shutil.which("nvcc") and subprocess.check_output(version)

    with worker(**without_tools(tmp_path)):
        assert seen() is None
    with worker():
        before = os.environ["PATH"], subprocess.check_output(["nvcc", "--version"])
        checkout.ninja()
    with worker():
        assert os.environ["PATH"] == before[0]
    with worker(**without_tools(tmp_path)):
        assert seen() == before[1]
    # Some libraries look only on PATH, and others in CUDA_HOME too.
    home = {"CUDA_HOME": os.path.dirname(os.path.dirname(shutil.which("nvcc")))}
    with worker(**without_tools(tmp_path) | home):
        assert shutil.which("nvcc") == f"{home['CUDA_HOME']}/bin/nvcc"
    with worker(**without_tools(tmp_path) | home):
        os.environ["PATH"] = ""
        keep_answers()
    with worker(**without_tools(tmp_path)):
        assert seen() is None


@needs_nvcc
def test_a_jit_in_cpp_is_served_through_the_stand_in(checkout, tmp_path):
    def deep_gemm(status=0, **env):
        command = checkout.nvcc_command("$DG_JIT_NVCC_COMPILER")
        code = f"""
        import os, sys, jitkern
        jitkern.adopt_native()
        sys.exit(bool(os.system({f"$DG_JIT_NVCC_COMPILER --version && {command}"!r})))
        """
        return python(code, status, **env)

    checkout.flags, manifest = "-arch=sm_90a -Xptxas=-v", tmp_path / "kernels.json"
    stock, recorded = checkout.nvcc(), deep_gemm(JITKERN_RECORD=manifest)
    assert "Record for that arch too" in warm(manifest, tmp_path / "new", 80).problems[0]
    assert warm(manifest, tmp_path / "new")
    (checkout.root / "kernel.cubin").unlink()
    bare = {"JITKERN_STRICT": 1, "JITKERN_CACHE_DIR": tmp_path / "new", **without_tools(tmp_path)}
    served = deep_gemm(**bare)
    assert (checkout.root / "kernel.cubin").read_bytes() == stock
    assert (served.stdout, served.stderr) == (recorded.stdout, recorded.stderr)
    assert "release" in served.stdout
    assert "ptxas info" in served.stderr
    checkout.flags = "-arch=sm_80"
    assert "CacheMiss: fill (native" in deep_gemm(1, **bare).stderr


@pytest.mark.exhaustive
def test_a_torch_extension_is_served_and_torch_finds_nothing_amiss(tmp_path):
    code = """
    import ctypes, jitkern
    from torch.utils.cpp_extension import load_inline
    source = '#include <torch/version.h>\\nextern "C" int major() { return TORCH_VERSION_MAJOR; }'
    path = load_inline("major", source, is_python_module=False, no_implicit_headers=True)
    print(ctypes.CDLL(path).major(), jitkern.stats()["compiles"])
    """
    pytest.importorskip("torch")
    manifest, env = tmp_path / "kernels.json", {"JITKERN_ADOPT": "all", "XDG_CACHE_HOME": None}
    assert python(code, HOME=tmp_path / "a", JITKERN_RECORD=manifest, **env).stdout == "2 1\n"
    [row] = json.loads(manifest.read_text())["native"]
    assert "torch" in row["packages"].keys() & row["needs"].keys()
    served = python(code, HOME=tmp_path / "b", JITKERN_STRICT=1, **without_tools(tmp_path), **env)
    assert (served.stdout, served.stderr) == ("2 0\n", "")
    assert warm(manifest, None, check=True)
    manifest.write_text(manifest.read_text().replace(row["needs"]["torch"], "2.0.0"))
    assert "recorded with torch 2.0.0" in warm(manifest, None, check=True).problems[0]
