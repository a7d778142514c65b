"""Real processes: the command line, and workers that run a few lines of Python."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

REPO = Path(__file__).parents[2]


def environment(**changes):
    """This process's variables with `changes`; `None` removes one."""
    usual = {"TRITON_INTERPRET": None, "PYTHONFAULTHANDLER": 1, "JITKERN_NEIGHBORS": 0}
    merged = {**os.environ, **usual, **changes}
    paths = [merged.get("PYTHONPATH"), REPO]
    merged["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return {name: str(value) for name, value in merged.items() if value is not None}


def start(*arguments, cwd=None, program=sys.executable, user=None, **env):
    return subprocess.Popen(
        [program, *map(str, arguments)],
        env=environment(**env),
        cwd=cwd,
        **({"user": user, "group": user, "extra_groups": []} if user else {}),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)  # on which Python says where each thread is
        raise AssertionError(f"it hangs:\n{process.communicate(timeout=10)[1]}") from None
    finally:
        process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    return subprocess.CompletedProcess(process.args, status, out, err)


def start_python(code, **options):
    return start("-c", textwrap.dedent(code), **options)


def python(code, status=0, **options):
    return finish(start_python(code, **options), status)


def in_a_new_process(test):
    """For a test of Inductor on a GPU, which fails with Triton's interpreter on, as it is here."""

    @functools.wraps(test)
    def run():
        python(f"""
            import torch, {test.__module__} as tests
            torch.manual_seed(0)
            tests.{test.__name__}.__wrapped__()
        """)

    return run


def cli(*arguments, status=0, **options):
    result = finish(start("-m", "jitkern", *arguments, **options), status)
    assert "Traceback" not in result.stderr
    return result


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def assert_clean_under_sanitizer(code):
    tool = shutil.which("compute-sanitizer")
    assert tool, "this test needs the CUDA toolkit's compute-sanitizer on PATH"
    result = subprocess.run(
        [tool, "--target-processes", "application-only", sys.executable, "-c", code],
        env=environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ERROR SUMMARY: 0 errors" in result.stdout
