import shutil

import pytest

from tests.support.processes import finish
from tests.support.project import Project


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    project, cache = Project(tmp_path_factory.mktemp("built")), tmp_path_factory.mktemp("entries")
    finish(project.start_worker("fetch(32); fetch(64)", JITKERN_CACHE_DIR=cache))
    return project, cache


@pytest.fixture
def built(_built):
    """A project that tests share, and so must not edit."""
    return _built[0]


@pytest.fixture
def warmed(_built, tmp_path):
    """This test's own copy of a cache with both float32 variants of `built` for sm_90."""
    return shutil.copytree(_built[1], tmp_path / "warmed")
