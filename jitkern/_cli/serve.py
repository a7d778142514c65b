"""`jitkern serve`: check the image, then run a server in which a miss never raises."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from jitkern._adopt._shared.patching import can_write
from jitkern._base.errors import JitkernError
from jitkern._base.metrics import prometheus
from jitkern._base.settings import VARIABLES, Settings, configure, current_settings
from jitkern._cli import options
from jitkern._cli.options import BadUsage, CacheDir
from jitkern._cli.output import tell
from jitkern._warm.readiness import obstacles

_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_GRACE_SECONDS = 10


def serve(
    command: Annotated[list[str], typer.Argument(help="The server, with its arguments.")],
    manifest: Annotated[
        list[str], typer.Option(metavar="F", help="Every row of it must be served. May repeat.")
    ],
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Give Prometheus the counts here.")
    ] = None,
    overlap: Annotated[
        bool, typer.Option("--overlap", help="Check while the server starts, and not before.")
    ] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Check that this image holds what was recorded, then run a server that no miss can stop."""
    with ExitStack() as stack:
        with options.user_input():
            settings = _prepare(manifest, Path(stack.enter_context(_scratch())))
        if metrics:
            stack.callback(_export(*options.parse_option("--metrics", metrics, _address)))

        def check() -> None:
            with options.user_input():
                problems = obstacles(manifest, settings)
            for problem in problems:
                tell(problem)
            if problems:
                raise JitkernError(f"this image cannot serve {', '.join(manifest)}")
            tell(f"serving {', '.join(manifest)}; misses are recorded in {settings.record}")

        if not overlap:
            check()
        status = _run(command, check if overlap else lambda: None)
    raise typer.Exit(status)


def _scratch() -> "tempfile.TemporaryDirectory[str]":
    try:
        return tempfile.TemporaryDirectory(prefix="jitkern-", ignore_cleanup_errors=True)
    except OSError as error:
        raise JitkernError(f"a miss could not be compiled here: {error.strerror}") from None


def _prepare(manifests: Sequence[str], scratch: Path) -> Settings:
    """Put the server's settings into the environment, where all of its processes find them."""
    given = current_settings()
    cache, layers = given.cache_dir, list(given.cache_layers)
    if not (cache and can_write(cache)):
        layers += [cache] if cache and os.path.isdir(cache) else []
        cache = scratch / "cache"
    trusted = [*given.trust, *(Path(file).expanduser().absolute() for file in manifests)]
    values = {
        "serve": 1,
        "cache_dir": cache,
        "cache_layers": os.pathsep.join(map(str, layers)),
        "trust": os.pathsep.join(map(str, trusted)),
        "record": given.record or os.environ.get(VARIABLES["record"]) or cache / "misses.json",
        "metrics": given.metrics or scratch / "counts",
    }
    os.environ.update((VARIABLES[name], str(value)) for name, value in values.items())
    configure(cache_dir=None)
    if not can_write(Path(os.path.expanduser("~/.triton"))):
        os.environ.setdefault("TRITON_CACHE_DIR", str(scratch / "triton"))
    return current_settings()


def _run(command: Sequence[str], meanwhile: Callable[[], None]) -> int:
    """Run the server to its end, and give its status as a shell would."""
    try:
        server = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        raise BadUsage(f"cannot run {command[0]!r:.200}: {error.strerror}") from None
    for number in _PASSED_ON:
        signal.signal(number, lambda number, frame: server.send_signal(number))
    with suppress(OSError):
        if os.tcgetpgrp(0) == os.getpgrp():  # the terminal's Ctrl-C reaches the server by itself
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        meanwhile()
    except BaseException:
        server.terminate()
        try:
            server.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
        raise
    return status if (status := server.wait()) >= 0 else 128 - status


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 1 << 16):
        raise ValueError("a port, or an address such as 0.0.0.0:9400")
    return host or "127.0.0.1", int(port)


def _export(host: str, port: int) -> Callable[[], None]:
    """Answer Prometheus on a thread. Returns the way to stop."""
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = prometheus().encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise JitkernError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_close
