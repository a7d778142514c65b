"""Finds every place where C++ text names a file, however that is spelt.

NVRTC does not report what it read, and a hit has no compiler to ask. So this follows the
preprocessor's rules, and the compiler is then kept from reading any file that was not found here.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

PLAIN_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*("[^"\n]+"|<[^>\n]+>)', re.MULTILINE)

_GAP = r"(?:[ \t\f\v]|/\*(?s:.*?)\*/)*+"
_HEADER = r'(?:"[^"\n]+"|<[^>\n]+>)'
_HASH = rf"(?:\#|%:){_GAP}"
_TOKEN = rf"""
    {_HASH} (?P<keyword>include_next|include|embed)\b {_GAP} (?P<operand>{_HEADER}|\w+)
    | {_HASH} define {_GAP} (?P<macro>\w+) {_GAP} (?P<value>{_HEADER})? (?(value){_GAP}(?=//|\n|\Z))
    | {_HASH} (?P<condition>if|elif)\b
    | (?P<comment>/\*(?s:.*?)(?:\*/|\Z)) | //.*
    | (?:u8|[uUL])?R"(?P<fence>[^\s()\\]{{0,16}})\( (?s:.*?) (?:\)(?P=fence)"|\Z)
    | [0-9](?:'?\w|\.)*
    | (?P<function>\w+) (?:{_GAP} \( {_GAP} (?P<argument>{_HEADER}|\w+) {_GAP} \))?
    | "(?:\\.|[^"\\\n])*"? | '(?:\\.|[^'\\\n])*'?
    | (?P<newline>\n)
    | \S
    """
_QUERIES = ("__has_include", "__has_include_next", "__has_embed")
_KERNEL = r"__global__\s[^;{]*?\b(?!__launch_bounds__)([A-Za-z_]\w*)\s*\("


def first_kernel(text: str) -> str | None:
    """As much of its name as an op's may be."""
    found = re.search(_KERNEL, text, re.ASCII)
    return found[1][:100] if found else None


class Directive:
    def __init__(
        self, keyword: str, operand: str, start: int, end: int, gap: str = "", macro: str = ""
    ) -> None:
        self.keyword = keyword  # define, embed, include or has_include; the last two may add _next
        self.operand = operand  # "file", <file> or a macro
        self.start, self.end = start, end  # of the text that a replacement takes the place of
        self.gap = gap  # what a replacement must keep before the operand
        self.macro = macro  # the one that is defined

    @property
    def is_macro(self) -> bool:
        return self.operand[0] not in '"<'

    @property
    def spelling(self) -> str:
        return self.operand[1:-1]


def rewrite(text: str, replacements: Iterable[tuple[Directive, str]]) -> str:
    """Give each directive another operand. Every line keeps its number."""
    pieces: list[str] = []
    position = 0
    for found, operand in replacements:
        splices = "\\\n" * text.count("\\\n", found.start, found.end)
        pieces += text[position : found.start], splices, found.gap, operand
        position = found.end
    return "".join(pieces) + text[position:]


class NotPlain(Exception):
    """A file may name another in a way that `PLAIN_INCLUDE` does not see."""


def plain_includes(text: str) -> list[Directive]:
    """`directives` of a usual file, which saves a first hit some 10 ms."""
    found = [Directive("include", m[1], *m.span(1)) for m in PLAIN_INCLUDE.finditer(text)]
    joined = text.replace("\\\n", "")
    words = joined.count("include") - joined.count("includes") - joined.count("included")
    if words > len(found) or "embed" in joined or 'R"' in joined:
        raise NotPlain
    return found


def directives(text: str) -> Iterator[Directive]:
    """Includes, `__has_include`s, and the definitions of macros, which may name a header."""
    splices = [m.start() - 2 * n for n, m in enumerate(re.finditer(r"\\\n", text))]
    joined = text.replace("\\\n", "")

    def found(keyword: str, operand: str, start: int, end: int, **more: str) -> Directive:
        start, end = (at + 2 * bisect_left(splices, at) for at in (start, end))
        return Directive(keyword, operand, start, end, **more)

    def named(token: re.Match[str], keyword: str, word: str, operand: str) -> Directive:
        if not token[word].endswith("_next"):
            return found(keyword, token[operand], *token.span(operand))
        # The replacement names one file, so it drops the `_next`.
        start, gap = token.end(word) - len("_next"), joined[token.end(word) : token.start(operand)]
        return found(f"{keyword}_next", token[operand], start, token.end(operand), gap=gap)

    starts_line, in_condition = True, False
    for token in re.finditer(_TOKEN, joined, re.VERBOSE):
        if token["newline"]:
            starts_line, in_condition = True, False
            continue
        if token["comment"]:
            # Stored keys hold the files that a commented-out include names.
            for plain in PLAIN_INCLUDE.finditer(joined, *token.span()):
                yield found("include", plain[1], *plain.span(1))
            continue
        if token["keyword"] and (starts_line or token["operand"][0] in '"<'):
            yield named(token, token["keyword"].removesuffix("_next"), "keyword", "operand")
        elif token["macro"]:
            yield found("define", token["value"] or '""', *token.span(), macro=token["macro"])
        # In a condition, a macro that takes a header's name can only be a wrapper of a query.
        elif (argument := token["argument"]) and (
            token["function"] in _QUERIES or (in_condition and argument[0] in '"<')
        ):
            keyword = "embed" if token["function"] == "__has_embed" else "has_include"
            yield named(token, keyword, "function", "argument")
        in_condition |= bool(token["condition"])
        starts_line = False
