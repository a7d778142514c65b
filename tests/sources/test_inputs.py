"""The key is all that the compiler saw: whatever shapes a binary is keyed, or refused."""

import json
import random
import zipfile

import pytest

import jitkern
from jitkern import CompileError, Kernel
from jitkern._base.settings import current_settings
from jitkern._cache.lookup import obtain
from jitkern._cache.tiers import Tiers
from jitkern._compilers.process import CompilerProcess
from jitkern._model.key import digest
from tests.support.processes import cli, cli_json, python
from tests.support.project import write

OLD, NEW = 0x11223344, 0x55667788
STORES = "\n__global__ void k(int* out) { *out = V; }\n"
TRITON = "\nimport triton, triton.language as tl\nW = tl.constexpr(V)\n"
TRITON += "@triton.jit\ndef k(out):\n    tl.store(out, W)\n"

INCLUDES = [
    '#include "{}"',
    '/* a comment */ #include "{}"',
    '# /* over\n two lines */ include /**/ "{}"',
    '#inc\\\nlude \\\n "{}"',
    '%:include "{}"',
    '\f#\vinclude"{}"',
    '#define HEADER_{n} "{}"\n#include HEADER_{n}',
    '#if __has_include("{0}")\n#include "{0}"\n#endif',
    '#if 0\ndon\'t /* stop\n#endif\n#include "{}"',
    'static_assert(1\'000 + sizeof("/*"));\n#include "{}"',
]
IMPORTS = [
    "from {0} import V as V{n}",
    "import {0}\nV{n} = {0}.V",
    "from . import {0} as m{n}\nV{n} = m{n}.V",
    "from pkg.{0} import V as V{n}",
    "try:\n    from .{0} import V as V{n}\nexcept ImportError:\n    V{n} = 0",
]
MEDDLING = [
    "",
    "import os\nos.environ['TRITON_F32_DEFAULT'] = 'ieee'",
    "import triton\ntriton.knobs.nvidia.disable_ptxas_opt = True",
]


@pytest.fixture(scope="module")
def compiler():
    with CompilerProcess() as process:
        yield process


def key_of(source, **changes):
    options = {"threads": 1} if source.suffix == ".cu" else {}
    kernel = Kernel("k", source=source, args={"out": "*i32"}, options=options, **changes)
    return kernel.variant().key(80)


@pytest.fixture
def cached(compiler, jitkern_cache):
    """A source's cubin, by way of the cache."""

    def cubin(source, **changes):
        tiers = Tiers(current_settings(), warming=True)
        return obtain(tiers, key_of(source, **changes), compiler.compile)[0].cubin

    return cubin


def holds(cubin, value):
    return value.to_bytes(4, "little") in cubin


class Generated:
    """Files in which each adds a number of its own to the values of some later ones."""

    def __init__(self, folder, suffix, rng):
        self.folder, self.suffix, self.rng = folder, suffix, rng
        self.own, self.uses = {}, {}
        write(folder, {"pkg/__init__.py": ""})
        for number in reversed(range(5)):
            self.edit(number)

    def path(self, number):
        return self.folder / f"pkg/f{number}{self.suffix}"

    def value(self, number):
        return self.own[number] + sum(map(self.value, self.uses[number]))

    def edit(self, number):
        rng, later = self.rng, range(max(number + 1, 2), 5)  # the first two are kernels
        own = self.own[number] = rng.randrange(1 << 24, 1 << 25)
        uses = self.uses[number] = rng.sample(later, min(len(later), rng.randint(1, 2)))
        total = " + ".join([str(own), *(f"V{n}" for n in uses)])
        if self.suffix == ".cu":
            names = [rng.choice([f"f{n}.cu", f"../pkg/f{n}.cu", self.path(n)]) for n in uses]
            lines = [
                rng.choice(INCLUDES).format(name, n=f"{number}_{i}") for i, name in enumerate(names)
            ]
            end = f"#define V V{number}{STORES}" if number < 2 else ""
            lines = ["#pragma once", *lines, f"constexpr int V{number} = {total};", end]
        else:
            lines = [rng.choice(IMPORTS).format(f"f{n}", n=n) for n in uses]
            lines += [f"V = {total}", *([rng.choice(MEDDLING), TRITON] if number < 2 else [])]
        self.path(number).write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(("suffix", "steps"), [(".cu", 12), (".py", 4)])
@pytest.mark.parametrize("seed", range(2))
def test_under_any_edits_and_order_the_cache_gives_what_a_fresh_compile_does(
    cached, tmp_path, suffix, steps, seed
):
    rng = random.Random(seed)
    project = Generated(tmp_path, suffix, rng)
    for _ in range(steps):
        project.edit(rng.randrange(5))
        for number in rng.sample(range(2), 2):
            cubin = cached(project.path(number))
            with CompilerProcess() as fresh:
                assert cubin == fresh.compile(key_of(project.path(number))).cubin
            assert holds(cubin, project.value(number))


def test_a_source_that_steers_the_compiler_does_not_steer_the_next(compiler, tmp_path):
    plain = key_of(write(tmp_path, {"k.py": f"V = {OLD}{TRITON}"}) / "k.py")
    before = compiler.compile(plain).cubin
    steering = write(tmp_path, {"k.py": f"V = {OLD}\n{MEDDLING[2]}{TRITON}"}) / "k.py"
    assert compiler.compile(key_of(steering)).cubin != before == compiler.compile(plain).cubin


@pytest.mark.parametrize("spelling", INCLUDES)
def test_every_spelling_of_an_include_is_keyed(cached, tmp_path, spelling):
    write(tmp_path, {"k.cu": spelling.format(tmp_path / "v.cuh", n=0) + STORES})
    for value in (OLD, NEW):
        assert holds(cached(write(tmp_path, {"v.cuh": f"#define V {value}"}) / "k.cu"), value)


@pytest.mark.parametrize(
    "query", ['__has_include("v.cuh")', "__has_include(<v.cuh>)", 'HAS("v.cuh")']
)
def test_has_include_follows_a_header_as_it_comes(cached, tmp_path, query):
    text = f"#define HAS(x) __has_include(x)\n#if {query}\n#define V {NEW}\n#else\n#define V {OLD}"
    source = write(tmp_path, {"k.cu": f"{text}\n#endif{STORES}"}) / "k.cu"
    assert holds(cached(source, include_dirs=[tmp_path]), OLD)
    write(tmp_path, {"v.cuh": ""})
    assert holds(cached(source, include_dirs=[tmp_path]), NEW)


def test_include_next_goes_on_to_the_next_folder(cached, tmp_path):
    files = {"a/v.cuh": "#include_next <v.cuh>", "b/v.cuh": f"#define V {NEW}"}
    source = write(tmp_path, {**files, "k.cu": f"#include <v.cuh>{STORES}"}) / "k.cu"
    assert holds(cached(source, include_dirs=[tmp_path / "a", tmp_path / "b"]), NEW)


def test_text_that_only_looks_like_an_include_stays_as_it_is(tmp_path):
    text = 'constexpr char S[] = R"(\n#include "v.cuh"\n)"; // #include "v.cuh"\n'
    assert key_of(write(tmp_path, {"k.cu": text, "v.cuh": ""}) / "k.cu").files == {
        "project/k.cu": text
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#define NAME(x) #x\n#include NAME(v.cuh)", r"k\.cu:2: .*of a macro"),
        ('\n#embed "v.cuh"', r"k\.cu:2: .*#embed"),
        ("#include <../include/cuda_fp16.h>", "cannot open source file"),
    ],
)
def test_a_file_that_cannot_be_keyed_is_not_read(cached, tmp_path, text, message):
    with pytest.raises(CompileError, match=message):
        cached(write(tmp_path, {"k.cu": text, "v.cuh": ""}) / "k.cu")


@pytest.mark.parametrize(
    "text",
    [
        "import os\nV = int(os.environ.get('TUNE', {}))",
        "from os import environ as e\nV = int(e['TUNE']) if 'TUNE' in e else {}",
        "import os\nNAME = 'TUNE'\nV = int(os.getenv(NAME) or {})",
        "import os\ndef number(name, default):\n  return int(os.getenv(name, default))\n"
        "V = number('TUNE', {})",
    ],
)
def test_a_variable_that_the_source_reads_is_honoured(cached, tmp_path, monkeypatch, text):
    source = write(tmp_path, {"k.py": text.format(OLD) + TRITON}) / "k.py"
    assert holds(cached(source), OLD) and "environment" not in key_of(source).options
    monkeypatch.setenv("TUNE", str(NEW))
    assert holds(cached(source), NEW)


def test_a_manifest_holds_the_variables_that_were_read(tmp_path):
    declaration = "import jitkern\nK = jitkern.Kernel('k', source='k.py', args={'out': '*i32'})"
    write(
        tmp_path, {"k.py": f"import os\nV = int(os.environ['TUNE']){TRITON}", "app.py": declaration}
    )
    use, place = "import app; app.K.variant().compile(80)", {"cwd": tmp_path}
    python(use, 1, JITKERN_RECORD="kernels.json", JITKERN_STRICT=1, TUNE=7, **place)
    [row] = json.loads((tmp_path / "kernels.json").read_text())["declared"]
    assert row["environment"] == {"TUNE": "7"}
    warm = ["warm", "--arch", 80, "--manifest", "kernels.json"]
    assert cli_json(*warm, **place)["compiled"] == 1
    python(use, JITKERN_STRICT=1, TUNE=7, **place)
    cli(*warm, "--check", status=1, TUNE=8, **place)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"p/k.py": "import json\nV = json.load(open('/v.json'))"}, r"k\.py:2: .*`open`"),
        ({"p/k.py": "from pathlib import Path\nV = Path('v').exists()"}, "`pathlib.Path`"),
        ({"p/k.py": "try:\n  import pytest\n  V = 1\nexcept ImportError:\n  V = 2"}, "of pytest"),
        ({"p/k.py": "import os\nV = int(os.getenv('A' + 'B'))"}, "name is computed"),
        ({"p/k.py": "import random\nV = random.randrange(9)"}, "`random.randrange`"),
        ({"p/k.py": "V = 1\nexec(open('v').read())"}, "`open`"),
        ({"p/k.py": "from .c import *", "p/c.py": "import time\nV = time.time()"}, r"c\.py:2"),
        ({"p/k.py": "T = {}\nT.update(eval(input()))\nV = T['v']"}, "`input`"),
        ({"p/k.py": "def load():\n  global V\n  V = len(open('v').read())\nload()"}, "`open`"),
        ({"p/__init__.py": "from . import c\nc.V = 2"}, r"__init__\.py:2: .*a change"),
        ({"p/__init__.py": "from .c import choose\nchoose(2)"}, r"__init__\.py:2: .*a change"),
    ],
)
def test_any_other_input_is_refused_with_its_place(tmp_path, files, message):
    usual = {"p/k.py": "from . import c\nV = c.V", "p/__init__.py": ""}
    files = {"p/c.py": "V = 1\ndef choose(v):\n  global V\n  V = v", **usual, **files}
    write(tmp_path, {**files, "p/k.py": files["p/k.py"] + TRITON})
    with pytest.raises(CompileError, match=message):
        key_of(tmp_path / "p/k.py")


@pytest.mark.parametrize(
    "text",
    [
        "import os, logging\nV = 1\nlogging.info('%s %s', V, os.getpid())",
        "V = 1\ndef host(out):\n  W = open(out).read()\n  return W",
        "V = 1\ntry:\n  import pytest\nexcept ImportError:\n  pytest = None",
        "try:\n  import not_installed\n  V = 2\nexcept ImportError:\n  V = 1",
        "V = 1\nif __name__ == '__main__':\n  V = int(input())",
        "import random\nV = random.Random(0).randrange(9)",
    ],
)
def test_what_cannot_reach_the_kernel_is_no_obstacle(tmp_path, text):
    host = "from . import k\nfrom .k import V\nprint(V)\nk.host('x')\n__all__ = ['V']"
    write(tmp_path, {"p/k.py": text + TRITON, "p/__init__.py": host})
    key = key_of(tmp_path / "p/k.py")
    assert (key.files, key.options) == ({"p/k.py": text + TRITON}, {})


@pytest.mark.parametrize("export", ["from .V import V", "from .V import *", f"V = {NEW}"])
def test_a_name_that_is_also_a_module_is_what_python_makes_it(cached, tmp_path, export):
    host = export if "=" in export else f"import torch\n{export}"
    files = {"p/__init__.py": host, "p/V.py": f"V = {NEW}", "p/k.py": f"from p import V{TRITON}"}
    assert holds(cached(write(tmp_path, files) / "p/k.py"), NEW)


def test_sources_may_lie_in_a_zip_file(cached, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "app.zip", "w") as files:
        files.writestr("p/__init__.py", "")
        files.writestr("p/k.py", f"from .c import V{TRITON}")
        files.writestr("p/c.py", f"V = {OLD}")
        files.writestr("p/k.cu", f'#include "../v.cuh"{STORES}')
        files.writestr("v.cuh", f"#define V {NEW}")
    assert holds(cached(archive / "p/k.py"), OLD) and holds(cached(archive / "p/k.cu"), NEW)


def test_two_dots_follow_a_link_as_the_system_does(cached, tmp_path):
    files = {"release/k.cu": f"#define V {NEW}{STORES}", "k.cu": f"#define V {OLD}{STORES}"}
    (write(tmp_path, {**files, "release/app/x": ""}) / "current").symlink_to(
        tmp_path / "release/app"
    )
    assert holds(cached(tmp_path / "current/../k.cu"), NEW)


@pytest.mark.parametrize("choices", [[0.0, -0.0], [1, 1.0, True], [0, False]])
def test_choices_that_compare_equal_stay_apart(tmp_path, choices):
    source = write(tmp_path, {"k.py": ""}) / "k.py"
    kernel = jitkern.Kernel("k", source=source, args={"out": "*i32"}, constants={"C": choices})
    variants = [kernel.variant(C=choice) for choice in choices * 2]
    assert [repr(variant.constants["C"]) for variant in variants] == [*map(repr, choices * 2)]
    assert len({digest(v.key(80).recipe()) for v in variants}) == len(choices)


def test_flags_may_be_any_iterable(tmp_path):
    source, flags = write(tmp_path, {"k.cu": ""}) / "k.cu", ["-DA", "-DB"]
    for options in (
        {"threads": 1, "flags": iter(flags)},
        {"threads": 1, "flags": set(flags)},
        lambda values: {"threads": 1, "flags": iter(flags)},
    ):
        kernel = Kernel("k", source=source, args={"out": "*i32"}, options=options)
        assert [kernel.variant().key(a).options["flags"] for a in (80, 90)] == [flags] * 2
