import pytest

from tests.support.manual import write_examples
from tests.support.processes import finish, start
from tests.support.project import write

ISOLATION = """
import os
import pytest
import jitkern
from jitkern._base.settings import current_settings
from declared import FILL

def fetch():
    return FILL.variant("float32", 32).compile(90)

@pytest.fixture(scope="module", autouse=True)
def the_suites_own_state():
    fetch()
    jitkern.configure(strict=True, cache_dir="empty")
    yield
    assert os.environ["JITKERN_CACHE_DIR"] == os.path.abspath("outer")
    assert current_settings().strict
    fetch()  # from memory, since the directory has changed

@pytest.mark.parametrize("turn", range(4))
def test_each_starts_cold(jitkern_cache, turn):
    assert (jitkern_cache.compiles, jitkern_cache.hits) == (0, 0)
    assert fetch() == fetch()
    assert (jitkern_cache.compiles, jitkern_cache.hits) == (1, 1)
    assert len(list(jitkern_cache.path.rglob("*.jkc"))) == 1
"""


def run_pytest(folder, *options, **env):
    words = ["-m", "pytest", "-q", "-p", "jitkern.pytest_plugin", *options]
    return finish(start(*words, cwd=folder, **env)).stdout


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_test_is_isolated_and_the_state_comes_back(project, workers):
    write(project.folder, {"test_it.py": ISOLATION})
    assert "4 passed" in run_pytest(project.folder, "-n", workers, JITKERN_CACHE_DIR="outer")


def test_a_suite_that_does_not_use_it_imports_nothing_more(tmp_path):
    test = """
import sys
def test_it():
    ours = {name for name in sys.modules if name.startswith(("jitkern", "torch", "triton"))}
    assert ours - {"jitkern._base", "jitkern._base.environment"} == {
        "jitkern", "jitkern.pytest_plugin"
    }
"""
    assert "1 passed" in run_pytest(write(tmp_path, {"test_it.py": test}))


def test_the_manuals_example_passes(tmp_path):
    assert "1 passed" in run_pytest(write_examples(tmp_path))


def test_a_tests_declarations_go_but_those_of_a_module_that_it_imports_stay(project):
    tests = """
import jitkern
from jitkern._declare.registry import declared

def test_declares(jitkern_cache):
    import declared as module
    jitkern.Kernel("temporary", source="gone.py", args={"x": "*f32"})

def test_after():
    assert [kernel.op for kernel in declared] == ["fill"]
"""
    assert "2 passed" in run_pytest(write(project.folder, {"test_it.py": tests}))
