"""Reads the plain kind of ninja file that a JIT writes, since a worker may have no ninja to ask."""

import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

_ESCAPE = re.compile(r"\$(?:([ :$])|\{([\w.-]+)\}|([\w-]+))")
_BINDING = re.compile(r"([\w.-]+) *= *(.*)")
_PATH = re.compile(r"(?:\$.|[^ :|$])+|[:|]+")
_COMMENT_OR_CONTINUATION = re.compile(r"^ *#.*\n|(\$\$)|\$\n *", re.MULTILINE)
_RULE_FIELDS = {"command", "depfile", "deps", "description"}

Scope = dict[str, str]


class Edge(NamedTuple):
    command: str
    inputs: list[str]
    output: str


class _Statement(NamedTuple):
    rule: Scope
    inputs: list[str]
    implicit: list[str]
    output: str
    scope: Scope


def edges_of(text: str) -> list[Edge] | None:
    """What makes the one default target, each edge after those that it needs.

    `None` for a file with anything else, as those of CMake, Meson and setuptools have.
    """
    try:
        variables, statements, [target] = _parse(text)
        ordered: dict[str, Edge] = {}

        def visit(output: str) -> None:
            if (one := statements.get(output)) and output not in ordered:
                for needed in (*one.inputs, *one.implicit):
                    visit(needed)
                ordered[output] = Edge(_command(one, variables), one.inputs + one.implicit, output)

        visit(target)
    except (KeyError, ValueError, RecursionError):
        return None
    return list(ordered.values()) or None


def _parse(text: str) -> tuple[Scope, dict[str, _Statement], list[str]]:
    variables: Scope = {}
    rules: dict[str, Scope] = {}
    statements: dict[str, _Statement] = {}
    defaults: list[str] = []
    block, is_rule = Scope(), False

    def expand(value: str) -> str:
        return _expand(value, lambda name: variables.get(name, ""))

    joined = _COMMENT_OR_CONTINUATION.sub(lambda match: match[1] or "", f"{text}\n")
    for line in filter(str.strip, joined.split("\n")):
        keyword, _, rest = line.partition(" ")
        if binding := _BINDING.fullmatch(line.lstrip(" ")):
            name, value = binding.groups()
            if keyword:
                variables[name] = expand(value)
            elif is_rule and name not in _RULE_FIELDS:
                raise ValueError(name)
            else:
                block[name] = value if is_rule else expand(value)
        elif keyword == "rule":
            block, is_rule = rules.setdefault(rest.strip(), {}), True
        elif keyword == "build":
            output, colon, rule, *paths = map(expand, _PATH.findall(rest))
            if colon != ":" or "||" in paths or output in statements:
                raise ValueError(line)
            block, is_rule, bar = {}, False, [*paths, "|"].index("|")
            statements[output] = _Statement(
                rules[rule], paths[:bar], paths[bar + 1 :], output, block
            )
        elif keyword == "default":
            defaults += map(expand, _PATH.findall(rest))
        else:
            raise ValueError(line)
    return variables, statements, defaults


def _command(statement: _Statement, variables: Scope) -> str:
    own = {"in": shlex.join(statement.inputs), "out": shlex.quote(statement.output)}

    def value_of(name: str) -> str:
        if name in own or name in statement.scope:
            return (statement.scope | own)[name]
        if name in statement.rule:
            return _expand(statement.rule[name], value_of)
        return variables.get(name, "")

    return value_of("command")


def _expand(text: str, value_of: Callable[[str], str]) -> str:
    return _ESCAPE.sub(lambda match: match[1] or value_of(match[2] or match[3]), text)
