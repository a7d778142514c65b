"""`JITKERN_PROVIDE`: what a process finds when it imports or probes a package."""

import pytest

from jitkern._base.environment import PACKAGES
from tests.support.processes import REPO, cli_json, python
from tests.support.project import write

# As `site` runs it. The installed copy may be older than this checkout's.
START = (REPO / "jitkern.pth").read_text()
FOUND = f"""
import sys
from importlib.metadata import distributions, version
from importlib.util import find_spec
ours = [x for x in {list(PACKAGES)} if (spec := find_spec(x)) and "_provided" in spec.origin]
assert [version(x.replace("_", "-")) for x in ours] == [{PACKAGES}[x] for x in ours]
assert "torch" not in sys.modules and "vsa" not in [x.name for x in distributions(path=["."])]
print(*ours)
"""


@pytest.fixture
def installed(tmp_path):
    """Another NATTEN."""
    metadata = "Name: natten\nVersion: 0.1\n"
    write(tmp_path, {"natten/__init__.py": "", "natten-0.1.dist-info/METADATA": metadata})
    return {"PYTHONPATH": tmp_path}


@pytest.mark.parametrize(
    ("value", "provided"),
    [
        (None, []),
        ("0", []),
        ("vsa", ["vsa"]),
        (" NATTEN, fastvideo-kernel,\r", ["fastvideo_kernel", "natten"]),
        ("All", list(PACKAGES)),
    ],
)
def test_only_the_names_asked_for_win_over_installed_packages(installed, value, provided):
    result = python(START + FOUND, JITKERN_PROVIDE=value, **installed)
    assert (result.stdout.split(), result.stderr) == (provided, "")


def test_an_unknown_name_stops_only_a_process_that_imports_one_of_them():
    message = "JITKERN_PROVIDE names 'naten'; choose from fastvideo_kernel, natten, "
    assert message in python(START + "import json", JITKERN_PROVIDE="naten").stderr
    log = python(START + "import natten", status=1, JITKERN_PROVIDE="naten").stderr
    assert f"ValueError: {message}" in log


def test_doctor_says_which_package_is_in_use(installed, tmp_path):
    write(tmp_path, {"vsa/__init__.py": ""})
    variables = {"JITKERN_PROVIDE": "natten", "JITKERN_BACKENDS": "Dense", **installed}
    found = {row["subject"]: row["detail"] for row in cli_json("doctor", **variables)}
    assert found["natten"].startswith("provided by jitkern as 0.21.7, in place of the package in")
    assert found["vsa"].startswith(f"the package in {tmp_path / 'vsa'}")
    assert found["back ends"] == "dense" and "settings" not in found


def test_the_imports_and_probes_of_the_hosts(installed):
    code = """
import inspect, pickle, pytest
from importlib.util import find_spec

from fastvideo_kernel import moba_attn_varlen, video_sparse_attn, video_sparse_attn_bshd
from fastvideo_kernel.block_sparse_attn import block_sparse_attn
from fastvideo_kernel.block_sparse_attn_256 import block_sparse_attn_256_bshd
from fastvideo_kernel.triton_kernels.index import map_to_index
from natten import backends
from natten.functional import na2d, na3d
from sageattention import sageattn, sageattn_qk_int8_pv_fp8_cuda_sm90, sageattn_varlen
from sageattention.sm90_compile import qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf_fake_impl
from vsa import block_sparse_attn
import fastvideo_kernel, natten

assert natten.HAS_LIBNATTEN and natten.__version__ == "0.21.7"
assert callable(fastvideo_kernel.block_sparse_attn) and not hasattr(natten, "na2d_qk")
assert find_spec("fastvideo_kernel.ops") and not find_spec("fastvideo_kernel.vmoba")
assert list(inspect.signature(na2d).parameters)[10:12] == ["attention_kwargs", "backend"]
assert b"natten.modules" in pickle.dumps(natten.NeighborhoodAttention2D(8, 2, 3))
for statement, error in {
    "from fastvideo_kernel import comm_ops": ImportError,
    "import sageattention.sm89_compile": ImportError,
    "natten.functional.na2d_qk": AttributeError,
    "moba_attn_varlen()": NotImplementedError,
}.items():
    with pytest.raises(error, match="is not implemented by jitkern, which provides"):
        exec(statement)
print("checked")
"""
    assert python(START + code, JITKERN_PROVIDE="all", **installed).stdout == "checked\n"
