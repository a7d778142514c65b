import subprocess
from pathlib import Path

from jitkern._compilers.child import Binary
from jitkern._model.entry import NO_LAUNCH

from . import keys  # noqa: F401 (for its kind)

SURE_ARCHS = (0,)


def prepare(tools, arch):
    pass


def build(key, tools):
    Path("toy.c").write_text(key.files["toy.c"])
    subprocess.run(["cc", "-shared", "-fPIC", "toy.c", "-o", "toy.so"], check=True)
    return Binary(Path("toy.so").read_bytes(), "", "", NO_LAUNCH)
