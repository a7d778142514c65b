"""The user docs' fenced examples, and the files that some of their first lines name."""

import re
from collections import Counter
from typing import NamedTuple

from tests.support.processes import REPO
from tests.support.project import write

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]
USER_PAGES = [page for page in PAGES if page.stem != "development"]

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
_FENCE_OR_HEADING = re.compile(rf"{FENCE.pattern}|^##+ ([^\n]*)", FENCE.flags)


class Example(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        named = re.match(r"(?:#|//) (\w+\.\w+)\n", self.text)
        return named and named[1]


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def _examples():
    seen = Counter()
    for page in USER_PAGES:
        place = page.stem
        for language, text, heading in _FENCE_OR_HEADING.findall(page.read_text()):
            if heading:
                place = f"{page.stem}#{anchor(heading)}"
            elif language != "text":  # a diagram, a formula or a message
                example = Example(language, text)
                seen[name := example.file or f"{place}:{language}"] += 1
                yield name if seen[name] == 1 else f"{name}:{seen[name]}", example


# By the name of their file, or as `page#section:language`, with `:2` for the second there.
EXAMPLES = dict(_examples())


def write_examples(folder):
    return write(folder, {one.file: one.text for one in EXAMPLES.values() if one.file})
