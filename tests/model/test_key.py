import os
import shutil

import pytest

from jitkern import CompileError, Kernel
from jitkern._model.key import digest
from jitkern._sources.files import MAX_FILE_BYTES
from tests.support.project import write

CUDA = {
    "a.cu": '#include "lib/outer.cuh"\n#include <extra.cuh>\n#include <cuda_bf16.h>\n',
    "b.cu": "// includes nothing\n",
    "lib/outer.cuh": '# include "inner.cuh"\n',
    "lib/inner.cuh": '#include "outer.cuh"\nconstexpr int N = 1;\n',
    "more/extra.cuh": "constexpr int M = 1;\n",
}
PYTHON = {
    "pkg/__init__.py": "import torch\n",
    "pkg/a.py": "import triton\nfrom .lib import outer\nimport sibling\nfrom extra import M\n",
    "pkg/b.py": "import math\n",
    "pkg/sibling.py": "S = 1\n",
    "pkg/lib/outer.py": "if True:\n    from pkg.lib.inner import N\n",
    "pkg/lib/inner.py": "from . import outer\nN = 1\n",
    "more/extra.py": "M = 1\n",
}


def key_of(folder, source, arch=90, **changes):
    fields = {
        "source": folder / source,
        "args": {"x": "*T"},
        "dtypes": ["bf16"],
        "include_dirs": [folder / "more"],
        "options": {"threads": 32} if source.endswith(".cu") else {},
    }
    kernel = Kernel("op", **{**fields, **changes})
    return digest(kernel.variant().key(arch).recipe())


@pytest.mark.parametrize(
    "edited",
    ["lib/inner.cuh", "more/extra.cuh", "pkg/lib/inner.py", "pkg/sibling.py", "more/extra.py"],
)
def test_editing_a_helper_changes_only_the_kernels_that_use_it(tmp_path, edited):
    write(tmp_path, CUDA | PYTHON)
    sources = ["a.cu", "b.cu", "pkg/a.py", "pkg/b.py"]
    before = {source: key_of(tmp_path, source) for source in sources}
    path = tmp_path / edited
    stat = path.stat()
    path.write_text(path.read_text().replace("= 1", "= 2"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed = [source for source in sources if key_of(tmp_path, source) != before[source]]
    assert changed == ["a.cu" if edited.endswith("cuh") else "pkg/a.py"]


def test_host_code_of_the_package_is_not_in_the_key(tmp_path):
    before = key_of(write(tmp_path, PYTHON), "pkg/a.py")
    assert key_of(write(tmp_path, {"pkg/__init__.py": "VERSION = 2\n"}), "pkg/a.py") == before


@pytest.mark.parametrize("source", ["a.cu", "pkg/a.py"])
def test_place_and_windows_line_endings_are_not_in_the_key(tmp_path, source):
    here = write(tmp_path / "here", CUDA | PYTHON)
    there = shutil.copytree(here, tmp_path / "somewhere else", copy_function=shutil.copy)
    for name, text in (CUDA | PYTHON).items():
        (there / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert key_of(here, source) == key_of(there, source)


def test_all_that_shapes_the_binary_is_in_the_key(tmp_path):
    changes = [
        {},
        {"arch": 80},
        {"dtypes": ["fp16"]},
        {"entry": "other"},
        {"args": {"x": "*T:16"}},
        {"tiles": [{"M": 1}]},
        {"tiles": [{"N": 1}]},
        {"constants": {"M": [1]}},
        {"constants": {"M": [1.0]}},
        {"constants": {"M": [True]}},
        {"types": {"M": ["i32"]}},
        {"options": {"num_warps": 8}},
        {"options": lambda values: {"num_stages": values["arch"] // 30}},
    ]
    write(tmp_path, PYTHON)
    assert len({key_of(tmp_path, "pkg/b.py", **change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot read kernel source .*k.py"),
        (b"\xff\xfe", "cannot read kernel source .*utf-8"),
        (b"x = 1\ndef (:\n", "k.py:2"),
        (b"#" * (MAX_FILE_BYTES + 1), "at most 16 MiB"),
    ],
    ids=["absent", "not text", "bad syntax", "huge"],
)
def test_an_unusable_source_is_named(tmp_path, contents, message):
    if contents:
        (tmp_path / "k.py").write_bytes(contents)
    with pytest.raises(CompileError, match=message):
        key_of(tmp_path, "k.py")
