"""`JITKERN_ADOPT`, and adoption in the processes that a worker starts."""

import pytest

from tests.support.processes import cli, finish, python, start
from tests.support.project import write

IS_ADOPTED = 'isinstance(vars(triton.JITFunction).get("compile"), property)'


@pytest.mark.parametrize(
    ("value", "adopted"),
    [("triton", True), (" Triton,\r", True), ("ALL", True), ("0", False), (" ", False)],
)
def test_the_variable_adopts_once_triton_is_imported(value, adopted):
    code = f"""
    import importlib.util, sys, jitkern
    assert importlib.util.find_spec("triton").origin and "triton" not in sys.modules
    import triton
    assert {IS_ADOPTED} == {adopted}
    """
    assert python(code, JITKERN_ADOPT=value).stderr == ""


def test_an_unknown_name_stops_only_a_process_that_imports_a_library():
    message = "JITKERN_ADOPT names 'tritn'; choose from "
    message += "cupy, cute, engines, inductor, native, others, triton, all"
    assert message in python("import jitkern", JITKERN_ADOPT="tritn").stderr
    log = python("import jitkern, triton", status=1, JITKERN_ADOPT="triton,tritn").stderr
    assert log.endswith(f"ValueError: {message}\n")
    assert message in cli("doctor", status=1, JITKERN_ADOPT="tritn").stdout


def test_a_spawned_child_of_a_worker_is_adopted_too(tmp_path):
    script = f"""
import multiprocessing, triton, jitkern

def is_adopted():
    return {IS_ADOPTED}

if __name__ == "__main__":
    jitkern.adopt_triton()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(is_adopted)
"""
    write(tmp_path, {"worker.py": script})
    finish(start(tmp_path / "worker.py"))
