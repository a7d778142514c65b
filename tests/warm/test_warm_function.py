"""`jitkern.warm`, in the caller's own process."""

import numpy as np
import pytest

import jitkern
from tests.support.processes import finish, start
from tests.support.project import DECLARATION, entries


def test_it_takes_the_commands_options_and_counts_alike(jitkern_cache, project, tmp_path, caplog):
    options = {"module": project.module, "op": "FILL", "cache_dir": tmp_path / "image"}
    missing = jitkern.warm("sm_90", check=True, **options)
    assert (bool(missing), missing.missing) == (False, 4)
    assert list(missing.problems) == caplog.messages and len(caplog.messages) == 4
    jitkern.configure(strict=True)
    assert jitkern.warm(90, dtype=np.float32, jobs=1, **options).compiled == 2
    result = jitkern.warm(["9.0a", 70], dtype=["BF16", "f32"], **options)
    assert result and result == jitkern.WarmResult(2, 2, 0, 0, ())
    assert jitkern.warm("hopper", check=True, **options).cached == len(project.compilers()) == 4
    assert entries(jitkern_cache.path) == []


def test_it_stores_what_this_process_declared_and_holds_only_in_memory(jitkern_cache, project):
    project.variant().compile(90)
    entries(jitkern_cache.path)[0].unlink()
    assert not jitkern.warm(90, op="fill", dtype="float32", check=True)
    assert jitkern.warm(90, op="fill", dtype="float32").compiled == 2


def test_a_failure_is_in_the_result_and_a_mended_module_is_tried_again(project):
    project.module.write_text("import nothing_of_the_kind")
    with pytest.raises(ValueError, match="No module named 'nothing_of_the_kind'"):
        jitkern.warm(90, module=project.module)
    project.module.write_text(DECLARATION.replace("fill.py", "absent.py"))
    result = jitkern.warm(90, module=project.module, op="fill")
    assert (bool(result), result.failed) == (False, 4)
    assert "absent.py" in result.problems[0]


def test_a_script_may_warm_its_own_manifest(project):
    code = """
jitkern.configure(record="kernels.json")
FILL.variant("f32", 32).compile(80)
print(jitkern.warm(90, manifest="kernels.json").compiled)
"""
    project.module.write_text(DECLARATION + code)
    assert finish(start(project.module, cwd=project.folder)).stdout == "1\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "banana"}, "sm_80, sm_86"),
        ({"arch": []}, "unknown arch"),
        ({"op": "nope"}, "fused_pack_qkv"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"manifest": "absent.json"}, "cannot read the manifest"),
        ({"jobs": 0}, "jobs must be"),
        ({"cache_dir": ""}, "cache_dir must be a path"),
    ],
)
def test_a_bad_option_is_a_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        jitkern.warm(**{"arch": 90, **options})
