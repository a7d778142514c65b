"""What a Triton source takes from outside its own text as it is imported.

A hit cannot run the source, so this reads it. Starting at the kernel, it follows names back to the
top-level statements that give them their values. Among those, a variable of the environment becomes
part of the key, and anything else from outside is refused. The rest of the file may do as it likes.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from jitkern._base.errors import CompileError
from jitkern._base.locking import importing
from jitkern._model.key import Snapshot
from jitkern._sources import python_slice
from jitkern._sources.python_slice import File, Statement

if TYPE_CHECKING:
    from jitkern._sources.python_members import Members

_OUTSIDE = frozenset(
    """__file__ __import__ argparse builtins bz2 codecs configparser ctypes datetime dbm fileinput
    getpass glob gzip http importlib input io.open linecache locale lzma mmap multiprocessing open
    os pathlib pkgutil platform posix random resource runpy secrets shelve shutil site socket
    sqlite3 subprocess sys sysconfig tarfile tempfile time urllib uuid zipfile""".split()  # noqa: SIM905
)
_FIXED = ("sys.byteorder", "sys.float_info", "sys.maxsize", "sys.version_info")
_SEEDED = {"random.seed", "random.Random"}
_ENVIRONMENT_CALLS = ("os.getenv", "os.environ.get", "os.environ.setdefault", "os.environ.pop")


class Slice:
    """The statements of a source's files that give its kernel its value."""

    def __init__(self, files: Snapshot, hosts: Snapshot, function: str) -> None:
        """`hosts` are the `__init__.py` files that are left out of the snapshot."""
        modules = {part for name in files for part in PurePosixPath(name).with_suffix("").parts}
        self.files = [File(name, text, modules, is_host=False) for name, text in files.items()]
        parsed = list(self.files)
        for name, text in hosts.items():
            with suppress(CompileError):  # host code need not suit this Python
                parsed.append(File(name, text, modules, is_host=True))
        statements = [python_slice.describe(file, node) for file in parsed for node in file.body]
        self.whole = python_slice.reach(statements, parsed[0].symbols([function]))
        self._function = function

    @cached_property
    def members(self) -> "Members":
        with importing:
            from jitkern._sources.python_members import Members

        defined = {name for file in self.files for name in file.assigned}
        passes_a_module = any(  # of which any name may then be taken
            s.file.is_module(names := python_slice.chain(node)) and names[-1] not in defined
            for s in self.whole
            for node in python_slice.outermost(s.node)
        )
        return Members([s.node for s in self.whole], self._function, passes_a_module)

    @cached_property
    def needed(self) -> list[Statement]:
        """`whole`, without the members that the kernel never looks at."""
        return [s._replace(node=self.members.without_dead(s.node)) for s in self.whole]

    def variables(self) -> list[str]:
        """Those that reach the kernel. Raises `CompileError` for any other input."""
        return _variables(self.whole) and _variables(self.needed)

    def withholds_a_variable(self) -> bool:
        return _variables(self.whole) != self.variables()

    def trees(self, steering: bool = True) -> dict[str, ast.Module]:
        """Each file with only what is needed. `steering` keeps what sets variables and knobs."""
        pairs = zip(self.whole, self.needed, strict=True)
        kept = {a.node: b.node for a, b in pairs if steering or not a.always_counts or a.writes}
        trees = {}
        for file in self.files:
            body: list[ast.stmt] = []
            for node in file.body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    body += self._imports(file, node, is_needed=node in kept)
                elif node in kept:
                    body.append(kept[node])
            trees[file.name] = ast.fix_missing_locations(ast.Module(body, []))
        return trees

    def _imports(
        self, file: File, node: ast.Import | ast.ImportFrom, is_needed: bool
    ) -> Iterator[ast.stmt]:
        for alias, (name, dotted) in zip(node.names, python_slice.bindings(node), strict=True):
            one = ast.copy_location(type(node)(**{**vars(node), "names": [alias]}), node)
            if file.is_project(dotted) and not self.members.is_used(name):
                # The name may be gone, but its file may still change what the kernel uses.
                handler = ast.ExceptHandler(ast.Name("ImportError", ast.Load()), None, [ast.Pass()])
                yield ast.copy_location(ast.Try([one], [handler], [], []), node)
            elif is_needed or file.is_project(dotted) or dotted.startswith("__future__"):
                yield one


def variables_in_function(name: str, text: str) -> list[str]:
    """Those that an adopted function reads. `text` has it, after the imports that it uses."""
    file = File(name, text, set(), is_host=False)
    statements = [python_slice.describe(file, node) for node in file.body]
    function = next(s for s in statements if isinstance(s.node, ast.FunctionDef))
    for node in python_slice.outermost(function.node):
        if (dotted := file.qualified(node)).startswith("triton.knobs"):
            raise CompileError(
                f"{name}: the kernel depends on `{dotted}`, which the cache cannot track"
            )
    return sorted(set(_inputs(function, statements)))


def _variables(statements: list[Statement]) -> list[str]:
    variables = {name for statement in statements for name in _inputs(statement, statements)}
    return sorted(variables - {"TRITON_INTERPRET"})  # with that one, nothing could be compiled


def _inputs(statement: Statement, reached: list[Statement]) -> Iterator[str]:
    """The variables that a statement reads. Raises `CompileError` for any other input."""
    file = statement.file

    def refusal(node: ast.AST, what: str) -> CompileError:
        return CompileError(
            f"{file.name}:{getattr(node, 'lineno', 1)}: the kernel depends on {what}, which the "
            f"cache cannot track. Work the value out where the kernel is declared, and give it "
            f"in `constants`."
        )

    if file.is_host:
        raise refusal(statement.node, "a change that this file makes to another module")
    nodes = python_slice.outermost(statement.node)
    understood: set[ast.AST] = set()
    for node in nodes:
        if use := _environment_use(file, node):
            understood.add(use[0])
            if use[1] is not None:
                if not (names := _strings(use[1], statement, reached)):
                    raise refusal(node, "a variable whose name is computed")
                yield from names
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for _, dotted in python_slice.bindings(node):
                if not file.is_project(dotted) and _is_foreign(top := dotted.partition(".")[0]):
                    raise refusal(node, f"an import of {top}")
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and node not in understood:
            dotted = file.qualified(node)
            if dotted.startswith(_FIXED) or (dotted.startswith("random.") and _is_seeded(file)):
                continue
            if dotted in _OUTSIDE or dotted.partition(".")[0] in _OUTSIDE:
                raise refusal(node, f"`{dotted}`")


def _is_seeded(file: File) -> bool:
    calls = (n for node in file.body for n in ast.walk(node) if isinstance(n, ast.Call))
    return any(call.args and file.qualified(call.func) in _SEEDED for call in calls)


def _is_foreign(module: str) -> bool:
    """Whether this process could import it, though the compiler's cannot."""
    if module == "triton" or module in sys.stdlib_module_names:
        return False
    try:
        return importlib.util.find_spec(module) is not None
    except ValueError:
        return sys.modules.get(module) is not None


def _environment_use(file: File, node: ast.AST) -> tuple[ast.AST, ast.AST | None] | None:
    """For a use of one variable: the node that names the environment, and the name it reads."""
    if isinstance(node, ast.Call) and node.args:
        if (function := file.qualified(node.func)) in _ENVIRONMENT_CALLS:
            return node.func, node.args[0]
        if function in ("os.environ.update", "os.putenv"):
            return node.func, None
    elif isinstance(node, ast.Subscript) and file.qualified(node.value) == "os.environ":
        return node.value, node.slice if isinstance(node.ctx, ast.Load) else None
    elif isinstance(node, ast.Compare) and file.qualified(node.comparators[0]) == "os.environ":
        return node.comparators[0], node.left
    return None


def _strings(node: ast.AST, statement: Statement, reached: list[Statement]) -> list[str]:
    """The values of a literal, of a constant, or of a parameter that is only given literals."""
    values = [node]
    everywhere = [n for other in reached for n in ast.walk(other.node)]
    if isinstance(node, ast.Name):
        function = statement.node if isinstance(statement.node, ast.FunctionDef) else None
        if function and node.id in (parameters := [a.arg for a in function.args.args]):
            position = parameters.index(node.id)
            values = [
                n.args[position] if position < len(n.args) else n
                for n in everywhere
                if isinstance(n, ast.Call) and python_slice.chain(n.func)[-1:] == [function.name]
            ]
        else:
            values = [
                n.value
                for n in everywhere
                if isinstance(n, ast.Assign)
                and any(python_slice.chain(t) == [node.id] for t in n.targets)
            ]
    texts = [v.value for v in values if isinstance(v, ast.Constant) and isinstance(v.value, str)]
    return texts if len(texts) == len(values) else []
