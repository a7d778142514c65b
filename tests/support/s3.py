"""A real S3 server, SeaweedFS, on loopback; and the variables that point a process at it."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.processes import wait_until

KEY, SECRET = "jitkern-tests", "not-a-secret"


def client_variables(port):
    """They leave a client no reason to ask any other host, such as a cloud's metadata service."""
    inherited = [n for n in os.environ if n.startswith(("AWS_", "FSSPEC_")) or "proxy" in n.lower()]
    return dict.fromkeys(inherited) | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        # botocore releases that ignore AWS_ENDPOINT_URL must not fall back to Amazon's.
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


def free_ports(count):
    with ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def _program():
    beside = Path(sys.prefix, "seaweedfs/bin/weed")
    if found := shutil.which(beside) or shutil.which("weed"):
        return found
    pytest.skip(
        "these tests need SeaweedFS: put `weed` on PATH, or install micromamba, mamba or conda and "
        "run tools/test, which then takes it from conda-forge"
    )


@contextmanager
def running_server(folder):
    """Yields the S3 port once it listens."""
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "users.json").write_text(json.dumps({"identities": [{**user, "actions": ["Admin"]}]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {
        **ports,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": ".",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [_program(), "-logtostderr", "server", *(f"-{k}={v}" for k, v in options.items())]
    private = {"HOME": folder, "TMPDIR": folder}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=private, stdout=log, stderr=log)

    def listens():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    try:
        wait_until(listens)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        for name, port in ports.items():  # SeaweedFS has no option to put these elsewhere
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)
