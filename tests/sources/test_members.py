"""A kernel's key has the variables that shape it and no others, and sees the host's changes."""

import importlib
import json
import sys

import pytest

from jitkern import CompileError
from jitkern._cache.lookup import compile_key
from tests.sources.test_inputs import TRITON, key_of
from tests.support.processes import python
from tests.support.project import write

SIZE, TOKEN = 'int(os.environ.get("APP_SIZE", 1))', 'os.environ["APP_TOKEN"]'
START = "import dataclasses, os, types, typing\n"
APART = [
    f"class S:\n    size = {SIZE}\n    token = {TOKEN}\nV = S.size",
    f"S = {{'size': {SIZE}, 'token': {TOKEN}}}\nV = S['size']",
    f"S = types.SimpleNamespace(size={SIZE}, token={TOKEN})\nV = S.size",
    f"def load():\n    return dict(size={SIZE}, token={TOKEN})\nV = load()['size']",
    f"V, token = {SIZE}, {TOKEN}",
    f"class S:\n    def __init__(self):\n        self.size = {SIZE}\n"
    f"        self.token = {TOKEN}\nV = S().size",
    f"@dataclasses.dataclass\nclass S:\n    size: int = {SIZE}\n    token: str = {TOKEN}\n"
    "V = S().size",
]
TOGETHER = [
    f"class S:\n    token = {TOKEN}\n    size = {SIZE} + len(token)\nV = S.size",
    f"class S:\n    size = {SIZE}\n    token = {TOKEN}\nV = S.size + len(getattr(S, 'to' + 'ken'))",
    f"S = {{'size': {SIZE}, 'token': {TOKEN}}}\nV = len(str(S))",
    f"S = {{'size': {SIZE}}}\nif len({TOKEN}) > 3:\n    S['size'] = 2\nV = S['size']",
]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_SIZE", "7")
    monkeypatch.setenv("APP_TOKEN", "s3cret-value")
    return lambda text: write(tmp_path, {"k.py": START + text + TRITON}) / "k.py"


@pytest.mark.parametrize("text", APART + TOGETHER)
def test_only_a_variable_that_reaches_the_kernel_is_keyed(source, text):
    names = ["APP_SIZE"] + ["APP_TOKEN"] * (text in TOGETHER)
    assert list(key_of(source(text)).options["environment"]) == names


def test_the_compiler_needs_no_other_and_builds_the_same(source):
    expected = compile_key(key_of(source("V = 7")))
    entry = compile_key(key_of(source(APART[-1])))
    assert entry.cubin == expected.cubin and b"s3cret" not in entry.encode()


def test_no_message_prints_a_value(source, tmp_path):
    with pytest.raises(CompileError, match=r"invalid literal .*\$APP_TOKEN"):
        compile_key(key_of(source(f"V = int({TOKEN})")))
    source(TOGETHER[0])
    code = """
    import jitkern, json, os, pytest
    variant = lambda: jitkern.Kernel("k", source="k.py", args={"out": "*i32"}).variant()
    variant().compile(80)
    os.environ["APP_TOKEN"] = "s3cret-rotated"
    jitkern.configure(strict=True)
    print(json.dumps(str(pytest.raises(jitkern.CacheMiss, variant().compile, 80).value)))
    """
    message = json.loads(python(code, cwd=tmp_path).stdout)
    assert "variable APP_TOKEN (another value here)" in message and "s3cret" not in message


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ("module.W = module.tl.constexpr(2)", "W"),
        ("module.S['size'] = 2", "S"),
        ("module.S['name'] = 'other'; module.UNUSED = 2", None),
    ],
)
def test_a_change_by_host_code_is_refused(tmp_path, monkeypatch, change, refused):
    text = "UNUSED = 1\nS = {'size': 1, 'name': ''}\nV = S['size']" + TRITON
    monkeypatch.syspath_prepend(write(tmp_path, {"changed_by_host.py": text}))
    module = importlib.import_module("changed_by_host")
    try:
        key = key_of(tmp_path / "changed_by_host.py")
        exec(change, {"module": module})
        if refused:
            with pytest.raises(CompileError, match=f"depends on {refused}, which is not in this"):
                key_of(tmp_path / "changed_by_host.py")
        else:
            assert key_of(tmp_path / "changed_by_host.py").recipe() == key.recipe()
    finally:
        del sys.modules["changed_by_host"]
