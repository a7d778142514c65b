"""The environment that a process was started in, before the program changed it or its directory.

`jitkern.pth` brings a process here at start-up, so this imports next to nothing.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

# Lists of names, which are read when Python starts.
ADOPT, PROVIDE, BACKENDS = "JITKERN_ADOPT", "JITKERN_PROVIDE", "JITKERN_BACKENDS"
# The packages that jitkern can stand in for, with the version that it follows.
PACKAGES = {
    "fastvideo_kernel": "0.3.5",
    "natten": "0.21.7",
    "sageattention": "2.2.0",
    "vsa": "0.0.4",
}
BACKEND_NAMES = ("dense", "neighborhood", "routed", "sparse")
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
    return _words(environment.get(ADOPT, ""))


def _words(text: str) -> list[str]:
    return text.lower().replace("-", "_").replace(",", " ").replace(";", " ").split()


def chosen(variable: str, known: Collection[str]) -> list[str]:
    """Those of the known names that a variable lists. An unknown one is a `ValueError`."""
    words = _words(os.environ.get(variable, ""))
    if unknown := [word for word in words if word not in {*known, "all", "none", *OFF}]:
        choices = ", ".join([*known, "all"])
        raise ValueError(f"{variable} names {unknown[0]!r:.80}; choose from {choices}")
    return [name for name in known if name in words or "all" in words]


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
