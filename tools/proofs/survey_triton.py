"""Report which of a library's Triton functions jitkern cannot write into a manifest, and why.

    python tools/proofs/survey_triton.py vllm sglang fla liger_kernel sageattention

It needs no GPU, and none of the library's dependencies but torch and Triton. The files that hold
kernels are imported, with the library's files that they import. All else is stubbed, as for an
H100. Each function is extracted, and the extracted files are imported again. Nothing is compiled,
and values that a kernel is given only at a launch are not seen.
"""

import argparse
import ast
import contextlib
import gc
import importlib.util
import io
import multiprocessing
import re
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import SourceFileLoader
from pathlib import Path

import torch  # before any stub, which it would take for an optional dependency
from kernel_files import Library, Stub
from triton.runtime.jit import JITFunction

from jitkern._adopt.triton.extraction import Extraction, Unreplayable
from jitkern._compilers.modules import imported

DECORATOR = re.compile(r"^[ \t]*@\w*(?:triton|gluon)[._]jit\b", re.MULTILINE)
DEFINES = re.compile(r"(?:triton|gluon)[._](?:jit|constexpr_function)\b")
REFUSED, BROKEN, STUBBED = "refused", "extracted but not importable", "undecided because of a stub"
FAILED = "modules that could not be imported"


class Surveyed(Library):
    """A library whose files that hold no kernel may fail part of the way through."""

    def __init__(self, package):
        super().__init__(package)
        self.texts = {
            ".".join(file.relative_to(folder.parent).with_suffix("").parts).removesuffix(
                ".__init__"
            ): file.read_text(errors="replace")
            for folder in self.folders
            for file in sorted(folder.rglob("*.py"))
        }
        self.kernel_modules = [name for name, text in self.texts.items() if DEFINES.search(text)]
        real = set(self.kernel_modules).union(*map(self.imports, self.kernel_modules))
        packages = {name for name in real if name in self.texts and self.is_package(name)}
        real = real.union(*map(self.imports, packages))  # they pass on what their files define
        tops = {name.partition(".")[0] for one in real for name in self.imports(one)}
        absent = {top for top in tops - set(sys.modules) if not importlib.util.find_spec(top)}
        self.install((real - {package}).__contains__, (9, 0), absent)

    def is_package(self, name):
        return self.file(name).name == "__init__.py"

    def imports(self, module):
        """The names that `module` may import, as modules."""
        names = set()
        with contextlib.suppress(SyntaxError, KeyError, ImportError):
            tree = ast.parse(self.texts[module])
            home = module if self.is_package(module) else module.rpartition(".")[0]
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    names.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), home)
                    names.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
        return names

    def loader(self, name, path):
        library = self

        class Forgiving(SourceFileLoader):
            def exec_module(self, module):
                try:
                    super().exec_module(module)
                except Exception:
                    library.exec_module(module)

        return (SourceFileLoader if name in self.kernel_modules else Forgiving)(name, path)

    def place(self, function):
        """Where a function is defined, or `None` if outside the library."""
        code = function.fn.__code__
        for folder in self.folders:
            if (file := Path(code.co_filename)).is_relative_to(folder):
                return f"{file.relative_to(folder.parent)}:{code.co_firstlineno} {code.co_name}"
        return None


def culprit(error):
    """The last value that the extractor was looking at."""
    values, trace = [], error.__traceback__
    while trace:
        frame, trace = trace.tb_frame, trace.tb_next
        if frame.f_globals["__name__"].startswith("jitkern.") and "value" in frame.f_locals:
            values.append(frame.f_locals["value"])
    return values[-1] if values else None


def examine(function):
    """`None` if the function can be replayed, or else a heading, a reason and a detail."""
    try:
        files = Extraction(function).files
    except Exception as error:
        value = culprit(error)
        if isinstance(value, Stub) or re.search(r"\bStub\b|<stub for", str(error)):
            return STUBBED, "it uses a value from a module that was left out", brief(repr(value))
        reason = str(error) if isinstance(error, Unreplayable) else describe(error)
        return REFUSED, reason, "" if value is None else brief(repr(value))
    try:
        with imported(files):
            return None
    except Exception as error:
        return BROKEN, describe(error), ""


def brief(text):
    return " ".join(text.split())[:160]


def describe(error):
    return brief(f"{type(error).__name__}: {error}")


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise OSError("the survey allows no network access")


def survey(package, examples):
    """The report on one library, whose imports leave the process unfit for another."""
    sys.addaudithook(refuse_network)
    library, found = Surveyed(package), defaultdict(lambda: defaultdict(list))
    setattr(torch.ops, package, Stub(f"torch.ops.{package}"))  # the engine would register these
    written = {name: len(DECORATOR.findall(text)) for name, text in library.texts.items()}
    failed = []
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for name in library.kernel_modules:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:
                failed.append(name)
                found[FAILED][describe(error)].append(f"{name} ({written[name]} decorators)")
    functions = {
        place: thing
        for thing in gc.get_objects()
        if issubclass(type(thing), JITFunction) and (place := library.place(thing))
        if thing.fn.__module__ not in failed
    }
    taken = 0
    for place, function in sorted(functions.items()):
        if fault := examine(function):
            heading, reason, detail = fault
            found[heading][reason].append(f"{place}: {detail}" if detail else place)
        taken += not fault
    lost = sum(written[name] for name in failed)
    lines = [
        f"{package}: {taken} of {len(functions)} functions can be replayed",
        f"  Its files have {sum(written.values())} decorators, {lost} of them in modules that "
        f"failed. Functions that importing does not define are not seen.",
    ]
    for heading, reasons in sorted(found.items(), reverse=True):
        lines.append(f"  {heading}: {sum(map(len, reasons.values()))}")
        for reason, places in sorted(reasons.items(), key=lambda item: -len(item[1])):
            lines.append(f"    {len(places):4}  {reason}")
            lines.extend(f"            {place}" for place in places[:examples])
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("packages", nargs="+", help="by the names under which they are imported")
    parser.add_argument("--examples", type=int, default=1, help="how many for each reason")
    options = parser.parse_args()
    for package in options.packages:
        if "." in package or not importlib.util.find_spec(package):
            parser.error(f"no top-level package named {package} is on the path")
    for package in options.packages:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            print(pool.submit(survey, package, options.examples).result(), flush=True)


if __name__ == "__main__":
    main()
