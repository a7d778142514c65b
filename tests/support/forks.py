"""Runs programs in forks of a process that has done their slow imports, and compiled nothing."""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback

from tests.support.processes import environment

SECONDS = 240


class Forks:
    """Calling it runs a program, and gives its `result`, its `miss` or its `error`."""

    def __init__(self, imports="", cwd=None, **env):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, imports],
            env=environment(**env),
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, program, folder, **env):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "program.py").write_text(program)  # Triton and Dynamo read their sources
        job = {
            "folder": str(folder),
            "env": {k: v if v is None else str(v) for k, v in env.items()},
        }
        with self._lock:
            print(json.dumps(job), file=self._process.stdin, flush=True)
            assert self._process.stdout.readline(), "the process that forks has died"
        if (report := folder / "report.json").exists():
            return json.loads(report.read_text())
        return {"error": (folder / "log").read_text()[-2000:] or "it died"}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate()


def _run(folder, env):
    import runpy

    signal.alarm(SECONDS)
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name, value in env.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    try:
        report = {"result": runpy.run_path("program.py", run_name="program")["result"]}
    except Exception as error:
        is_miss = type(error).__name__ == "CacheMiss"
        report = {"miss": str(error)} if is_miss else {"error": traceback.format_exc()[-3000:]}
    if jitkern := sys.modules.get("jitkern"):
        report["stats"] = jitkern.stats()
    with open(os.path.join(folder, "report.json"), "w") as file:
        json.dump(report, file)


if __name__ == "__main__":
    if os.environ.get("JITKERN_ADOPT"):
        import jitkern  # noqa: F401 (a checkout has no start-up hook)
    exec(sys.argv[1])
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                _run(**json.loads(line))
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.waitpid(child, 0)
        print("done", flush=True)
