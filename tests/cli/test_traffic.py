"""`jitkern traffic`, against a server of the test's own on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.processes import cli


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "small", "max_model_len": 100}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self.reply(self.server.refusal if "min_p" in body else 200, {})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.refusal = [], 400
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_each_option_and_size_is_sent_and_a_refusal_is_only_reported(server):
    result = cli("traffic", f"{server.url}/v1/", "--max-batch", 40, "--json", OPENAI_API_KEY="k")
    assert json.loads(result.stdout) == {"served": len(server.seen) - 4, "refused": 4}
    assert '{"min_p": 0.05}: HTTP 400' in result.stderr
    paths, keys, bodies = zip(*server.seen, strict=True)
    assert ({*paths}, {*keys}) == ({"/v1/completions"}, {"Bearer k"})
    assert max(len(body["prompt"]) for body in bodies) == 40
    assert max(len(body["prompt"][0]) + body["max_tokens"] for body in bodies) == 99
    assert any("top_p" in body and "top_k" not in body for body in bodies)


def test_a_server_that_fails_fails_the_command(server):
    server.refusal = 500
    assert "HTTP 500" in cli("traffic", server.url, status=1).stderr
    assert "must be a URL" in cli("traffic", "file:///tmp", status=2).stderr
