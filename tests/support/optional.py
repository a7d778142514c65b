"""Hooks that skip a test, or a file of them, if it fails for want of an optional package.

They read the failure's text and log, and so see a child process's imports and jitkern's too.
"""

import re
from importlib.util import find_spec

import pytest

PACKAGES = ("accelerate", "build", "cupy", "diffusers", "fsspec", "hatchling", "hypothesis", "s3fs")
PACKAGES += ("imageio_ffmpeg", "peft", "transformers")
# Found before any test can hide a package on purpose.
MISSING = [name for name in PACKAGES if not find_spec(name)]


def _sign_of(name):
    """jitkern looks for CuPy without importing it, and names the extra that installs it."""
    return rf"No module named '?{name}\b" + ("|cu13 extra" if name == "cupy" else "")


def _skipped_if_missing(report, node):
    for name in MISSING if report.failed else ():
        if re.search(_sign_of(name), report.longreprtext + report.caplog):
            report.outcome, report.longrepr = "skipped", (str(node.path), 1, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_missing((yield), item)
