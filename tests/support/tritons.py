"""Second installations of Triton, which a test may edit. Their large files are links."""

import base64
import hashlib
import os
import re
import shutil

from jitkern._compilers.toolchain import toolchain

SIGMOID = "language/standard.py", "1 / (1 + math.exp(-x))", "2 / (1 + math.exp(-x))"


def install_triton(site, without=()):
    """Put the installed Triton into `site` too, and return its package."""
    home = toolchain("triton").home

    def copy(source, target):
        (shutil.copy2 if source.endswith((".py", "RECORD")) else os.symlink)(source, target)

    left_out = shutil.ignore_patterns("include", "cupti*", *without)
    for folder in (home / "triton", *home.glob("*triton-*.dist-info")):
        shutil.copytree(folder, site / folder.name, copy_function=copy, ignore=left_out)
    return site / "triton"


def edit(package, name, old, new, rebuilt=False):
    """Change a file. `rebuilt` makes that another wheel's file, and not a hot fix."""
    text = (file := package / name).read_text()
    assert old in text
    file.write_text(text := text.replace(old, new))
    shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)
    if rebuilt:
        [record] = package.parent.glob("*.dist-info/RECORD")
        sha256 = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
        line = f"{package.name}/{name},sha256={sha256.rstrip('=')},{len(text.encode())}"
        record.write_text(re.sub(rf"(?m)^{package.name}/{name},.*", line, record.read_text()))
