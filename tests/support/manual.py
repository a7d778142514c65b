"""The examples in the docs, written out as the files that their first lines name."""

import re

from tests.support.processes import REPO
from tests.support.project import write


def write_examples(folder):
    page = "".join((REPO / f"docs/{name}.md").read_text() for name in ("kernels", "tuning"))
    blocks = re.findall(r"```\w+\n((?:#|//) (\w+\.\w+)\n.*?)```", page, re.DOTALL)
    assert len(blocks) == 5
    return write(folder, {name: text for text, name in blocks})
