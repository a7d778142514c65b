"""Turns a manifest's rows back into the variants and keys that a worker will ask for."""

import ast
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from typing import NamedTuple

from jitkern._arch import arch_name, parse_arch
from jitkern._entry import Entry, Launch
from jitkern._kernel import Kernel, declared
from jitkern._key import Key
from jitkern._manifest import Manifest, Row, Source, triton_key, tuning_key
from jitkern._options import TRITON_OPTIONS
from jitkern._origins import module_file, still_holds
from jitkern._variant import Variant


class Gap(NamedTuple):
    """Something that a worker will want and that cannot be built."""

    op: str
    message: str


class Choice(NamedTuple):
    key: Key
    config: Row


def choice_entry(key: Key, config: Row, triton_version: str) -> Entry:
    nothing = Launch(symbol="", threads=[], shared_bytes=0, cluster=[])
    return Entry(key.recipe(), triton_version, "", nothing, b"", {"config": config})


def import_declarations(module: str) -> None:
    """Run a module, or a `.py` file, for the kernels that it declares."""
    if module.endswith(".py"):
        path = os.path.abspath(os.path.expanduser(module))
        sys.path.append(os.path.dirname(path))
        runpy.run_path(path)
    else:
        sys.path.append(os.getcwd())
        import_module(module.strip())


def declared_variants(manifest: Manifest, arch: int) -> Iterator[Variant | Gap]:
    """Imports the modules that declare them, unless their ops are declared already."""
    import_module("jitkern._builtin")
    failures: dict[str, str] = {}
    for number, row in enumerate(manifest.rows["declared"], 1):
        try:
            if not _kernels(row) and (module := row.get("module")):
                if module not in failures:
                    failures[module] = _import(manifest, module)
                if failures[module] and not _kernels(row):
                    raise ValueError(failures[module])
            yield from _on_arch(_recorded(row), row, arch)
        except ValueError as error:
            yield Gap(row["op"], f'{manifest.path}: "declared", row {number}: {error}')


def _import(manifest: Manifest, module: str) -> str:
    folder = manifest.path.absolute().parent
    try:
        with redirect_stdout(sys.stderr):  # what a module prints must not spoil --json
            if module.endswith(".py"):
                import_declarations(str(folder / module))
            else:
                sys.path.append(str(folder))
                import_declarations(module)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        return f"cannot import {module} ({cause}); say where the kernel is declared with --module"
    return ""


def _kernels(row: Row) -> list[Kernel]:
    op, source = row["op"], row.get("source")
    named = [k for k in declared if k.op == op] or [k for k in declared if k.op == op.lower()]
    return [kernel for kernel in named if source in (None, kernel.source.name)]


def _recorded(row: Row) -> list[Variant]:
    variants, cause = [], ""
    for kernel in _kernels(row):
        try:
            variants.append(kernel._find(row.get("dtype"), row.get("tile"), row.get("values", {})))
        except ValueError as error:
            cause = str(error)
    if not variants:
        source = f" from {row['source']}" if "source" in row else ""
        known = ", ".join(sorted({kernel.op for kernel in declared}))
        raise ValueError(cause or f"no {row['op']}{source} is declared, only {known}; add --module")
    return variants


def _on_arch(recorded: Sequence[Variant], row: Row, arch: int) -> list[Variant]:
    """On another arch the op may choose a tuned kernel, or a portable one, that it did not here."""
    variants = [variant for variant in recorded if arch in variant.kernel._archs]
    recorded_arch = parse_arch(row["arch"]) if "arch" in row else arch
    op = recorded[0].kernel.op
    others = [
        variant
        for kernel in declared
        if kernel.op == op and (not variants or recorded_arch not in kernel._archs)
        for variant in kernel.variants(arch)
        if _agree(variant, recorded[0])
    ]
    if not variants and not others:
        needs = recorded[0].kernel._arch_text()
        raise ValueError(f"{op} runs on {needs}, not on {arch_name(arch)}")
    return variants + others


def _agree(a: Variant, b: Variant) -> bool:
    ours, theirs = a._choices(), b._choices()
    return a.dtype == b.dtype and all(ours[n] == theirs[n] for n in ours.keys() & theirs.keys())


def adopted_keys(manifest: Manifest, arch: int) -> Iterator[Key | Choice | Gap]:
    name = arch_name(arch)
    changed = {source for source in manifest.sources.values() if _has_changed(source)}
    tuned_here = [row for row in manifest.rows["autotuned"] if row["arch"] == name]
    problems_here = {(row["op"], row["key"]) for row in tuned_here}
    ops_here = {row["op"] for row in tuned_here}
    for row in manifest.rows["triton"] + manifest.rows["autotuned"]:
        op, sources = row["op"], manifest.sources_of(row)
        files = {source.file: source.text for source in sources}
        if row.get("arch", name) != name and op in ops_here:
            continue  # another GPU's choice, which may not even compile for this one
        if edited := [source for source in sources if source in changed]:
            what = f"{edited[0].file.removesuffix('.py')} has changed since it was recorded"
            yield Gap(op, f"cannot build {op}: {what}. Record again, into a new manifest.")
        elif "config" not in row:
            yield triton_key(row, files, arch)
        elif row["arch"] == name:
            yield Choice(tuning_key(row, files), row["config"])
            if not any(_is_chosen(kernel, row) for kernel in manifest.rows["triton"]):
                what = f'no row of "triton" has the choice {row["config"]} for {op}'
                yield Gap(op, f"{what}. Record again, or edit the kernel's row too.")
    for row in manifest.rows["autotuned"]:
        if (row["op"], row["key"]) not in problems_here:
            what = f"{row['op']} was autotuned for {row['key']} on {row['gpu']}"
            yield Gap(row["op"], f"{what}, but on no {name} GPU. Record on one too.")
    for row in manifest.rows["unrecorded"]:
        yield Gap(row["op"], f"{row['op']} could not be recorded: {row['reason']}")


def _is_chosen(kernel: Row, choice: Row) -> bool:
    if kernel["sources"][0] != choice["sources"][0]:
        return False
    options = {"num_ctas": 1, "maxnreg": None, **kernel["options"]}
    values = {name: options[name] for name in TRITON_OPTIONS if name in options}
    values |= kernel["constants"]
    return all(
        values.get(name, value) == value or name in choice.get("heuristics", ())
        for name, value in choice["config"].items()
    )


def _has_changed(source: Source) -> bool:
    """False where the library is not installed, as a build stage need not have it."""
    if source.module and (file := module_file(source.module)):
        with suppress(SyntaxError, ValueError):  # the compiler reports a source that is no Python
            for node in ast.parse(source.text).body:
                if isinstance(node, ast.FunctionDef):
                    lines = source.text.split("\n")[node.lineno - 1 : node.end_lineno]
                    return not still_holds(file, "\n".join(lines))
    return False
