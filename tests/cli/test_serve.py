"""`jitkern serve`, around workers that use Triton's real runtime on the stand-in driver."""

import json
import shutil
import signal
import socket
import sys
import textwrap

import pytest

import jitkern
from tests.support.adoption import START, Workers
from tests.support.processes import cli, finish, start

pytestmark = pytest.mark.xdist_group("serve")

CALLS = """
from tests.kernels.library import unusual
driver.expect("Q")
def fill(n=17, BLOCK=32):
    return unusual.clear[(1,)](Tensor(), n, 1, BLOCK)
"""


@pytest.fixture(scope="module")
def workers(gpu_machine, tmp_path_factory):
    workers = Workers(gpu_machine, tmp_path_factory.mktemp("serve"))
    workers.record(CALLS + "fill()")
    assert workers.warm("--neighbors", 1)["compiled"] == 1
    return workers


@pytest.fixture
def serve(workers, gpu_machine, tmp_path):
    """Starts a server that has a layer, no home and no C compiler."""

    def serve(code, *flags, **env):
        bare = {"PATH": "", "CC": "/absent", "HOME": "/dev/null", "TMPDIR": tmp_path}
        places = {"JITKERN_CACHE_LAYERS": workers.cache, "JITKERN_CACHE_DIR": tmp_path / "cache"}
        command = "serve", "--manifest", workers.manifest, *flags, sys.executable, "-c", code
        return start("-m", "jitkern", *command, **gpu_machine | bare | places | env)

    return serve


def worker(code):
    return START.format(adopt="jitkern.adopt_triton()") + CALLS + textwrap.dedent(code)


def test_a_miss_is_served_logged_counted_over_processes_and_recorded(serve, workers, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    code = f"""
    import logging, os, urllib.request
    logging.basicConfig(level=logging.ERROR), logging.root.handlers[0].setLevel(logging.ERROR)
    heard, hooked = [], []
    earlier = triton.knobs.compilation.listener
    triton.knobs.compilation.listener = lambda **k: (earlier(**k), heard.append(k["cache_hit"]))
    triton.knobs.runtime.jit_post_compile_hook = lambda **k: hooked.append(k["compile"])
    fill(), fill(48), fill(BLOCK=64)
    assert (heard, hooked, jitkern.stats()["compiles"]) == ([True] * 3, [], 0)
    if os.fork() == 0:
        fill(BLOCK=512)
        os._exit(int((heard[3:], len(hooked)) != ([False], 1)))
    assert os.wait()[1] == 0
    print(urllib.request.urlopen("http://127.0.0.1:{port}/metrics").read().decode())
    """
    result = finish(serve(worker(code), "--metrics", port, no_proxy="127.0.0.1"))
    for line in ("compiles_total 1", "substitutions_total 1", "uncached_total 0"):
        assert f"\njitkern_{line}\n" in result.stdout
    assert "# TYPE jitkern_compile_seconds_total counter" in result.stdout
    assert "compiled clear (float32, sm_90)" in result.stderr
    assert f"misses.json --cache-dir {workers.cache}` where that layer is built" in result.stderr
    rows = json.loads((tmp_path / "cache/misses.json").read_text())["triton"]
    assert (32, "i32") not in (found := [(r["constants"]["BLOCK"], r["args"]["n"]) for r in rows])
    assert {(32, "i32:16"), (512, "i32")} <= set(found)


def test_a_kernel_that_cannot_be_cached_needs_no_c_compiler_either(serve):
    code = """
    from jitkern._adopt.triton import compiling
    def refuse(*args):
        raise compiling.Unreplayable("it is odd")
    compiling.describe = refuse
    driver.expect(*"QiQQ"), fill(19)
    assert (driver.last_launch()["values"], jitkern.stats()["uncached"]) == ((4096, 19, 0, 0), 1)
    """
    finish(serve(worker(code), JITKERN_CACHE_DIR=None, XDG_CACHE_HOME=None, TRITON_CACHE_DIR=None))


def test_strict_mode_keeps_its_meaning_and_preloaded_kernels_load_no_more(serve):
    code = """
    pytest.raises(jitkern.CacheMiss, fill, BLOCK=512)
    assert jitkern.preload() == driver["loads"] > 1
    triton.knobs.runtime.kernel_load_start_hook.add(lambda *_: 1 / 0)
    loads = driver["loads"]
    fill(), fill(48), fill(BLOCK=64)
    assert (driver["loads"], driver["launches"]) == (loads, 3)
    """
    finish(serve(worker(code), JITKERN_STRICT=1))


def test_a_bad_image_fails_at_its_start(serve, workers, tmp_path):
    layer = shutil.copytree(workers.cache, tmp_path / "layer")
    shutil.rmtree(layer / "v1/sm_90/clear")
    result = finish(serve("print('up')", JITKERN_CACHE_LAYERS=layer), status=1)
    assert (result.stdout, "missing clear (float32, sm_90)" in result.stderr) == ("", True)
    # Its output ends only once the server has ended too.
    forever = "import signal; signal.pause()"
    finish(serve(forever, "--overlap", JITKERN_CACHE_LAYERS=layer), status=1)
    finish(serve("pass", JITKERN_CACHE_LAYERS=layer, JITKERN_REMOTE=workers.cache))


def test_the_server_gets_signals_and_gives_the_status(serve):
    code = "import signal; print(flush=True); signal.pause()"
    (process := serve(code)).stdout.readline()
    process.terminate()
    finish(process, status=128 + signal.SIGTERM)


def test_bad_usage_is_named(tmp_path):
    (manifest := tmp_path / "kernels.json").write_text('{"jitkern_manifest": 3}')
    for flags, cause in {
        ("--manifest", "absent.json", "true"): "cannot read the manifest",
        ("--manifest", manifest, "--metrics", "host", "true"): "--metrics must be a port",
        ("--manifest", manifest, "--", "/absent"): "cannot run '/absent'",
    }.items():
        assert cause in cli("serve", *flags, status=2).stderr


def test_a_line_that_was_cut_short_spoils_no_other_count(tmp_path):
    (counts := tmp_path / "counts").write_text("hits 1.0\nmisses 1hits 1\nhits 2.0\nhits 5")
    jitkern.configure(metrics=counts)
    assert "\njitkern_hits_total 3\n" in jitkern.prometheus()
