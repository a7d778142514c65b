"""The environment that a process was started in, before the program changed it or its directory.

`jitkern.pth` brings a process here at start-up, so this imports next to nothing.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

ADOPT = "JITKERN_ADOPT"
# The settings that hold paths, and whether each is a list.
PATH_VARIABLES = {
    "JITKERN_CACHE_DIR": False,
    "JITKERN_CACHE_LAYERS": True,
    "JITKERN_METRICS": False,
    "JITKERN_RECORD": False,
    "JITKERN_REMOTE": False,
    "JITKERN_TRUST": True,
}
ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def _given() -> dict[str, str]:
    given = {}
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        items = (item.partition("=") for item in os.fsdecode(file.read()).split("\0"))
        given = {name: value for name, equals, value in items if equals}
    # `setproctitle` writes over that copy.
    return given if given.keys() & os.environ.keys() else dict(os.environ)


AT_START = _given()


def adoption_words(environment: Mapping[str, str]) -> list[str]:
    return environment.get(ADOPT, "").lower().replace(",", " ").replace(";", " ").split()


def ecosystem_names() -> list[str]:
    """The folders of `_adopt`. Each names its `LIBRARIES`, and has `adoption.adopt`."""
    folders = os.scandir(os.path.join(os.path.dirname(os.path.dirname(__file__)), "_adopt"))
    return sorted(f.name for f in folders if f.is_dir() and not f.name.startswith("_"))


def anchor(variable: str) -> str:
    """A setting's text, with its paths made absolute for this process and those that it starts."""
    text = os.environ.get(variable, "").strip()
    if variable not in PATH_VARIABLES or "://" in text:
        return text
    is_list = PATH_VARIABLES[variable]
    parts = [part.strip() for part in text.split(os.pathsep)] if is_list else [text]
    may_be_off = variable.endswith(("METRICS", "RECORD", "REMOTE"))
    is_switch = may_be_off and text.lower() in (*ON, *OFF, "none")
    is_chained_url = variable.endswith("REMOTE") and "::" in text
    if is_switch or is_chained_url or not any(map(_is_relative, parts)):
        return text
    here = os.getcwd()
    if is_list and os.pathsep in here:  # such a path would read as two
        return text
    parts = [os.path.join(here, part) if _is_relative(part) else part for part in parts]
    os.environ[variable] = text = os.pathsep.join(parts)
    return text


def _is_relative(path: str) -> bool:
    return bool(path) and not path.startswith(("/", "~"))
