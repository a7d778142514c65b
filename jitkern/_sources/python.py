"""The snapshot of a Triton source: it, and every project module that it imports."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jitkern._base.locking import importing
from jitkern._model.key import Snapshot
from jitkern._sources.files import Sources, add_file, is_file, parse, read_file

# With no other import and none of these words, a source can read nothing outside the snapshot.
_HARMLESS_MODULES = ("triton", "__future__", "math", "typing")
_WAYS_OUT = ("open", "input(", "exec(", "eval(", "__import__", "__file__")


def snapshot_python(source: Path, include_dirs: Sequence[Path], function: str) -> Sources:
    """Read a source and what it imports, under import paths such as `package/scale.py`.

    A package's `__init__.py` is host code, so it is left out unless a name is imported from it.
    """
    top = source.parent
    while top.name and is_file(top / "__init__.py"):
        top = top.parent
    own_package = source.relative_to(top).parts[:1]
    files: Snapshot = {}
    reexports: dict[str, dict[str, None]] = {}
    pending = [(top, source)]
    packages: dict[str, Path] = {}
    self_contained = True

    def follow(name: str, root: Path, text: str) -> None:
        nonlocal self_contained
        for level, module, member in _imports(_with_imports(name, text)):
            package = name.split("/")[:-level] if level else []
            # `top` may be site-packages, where only the kernel's own package is the project's.
            nearest = top if tuple(module[:1]) == own_package else source.parent
            places = [root] if level else [nearest, *include_dirs]
            if not (found := _find_module(places, [*package, *module], member)):
                self_contained &= bool(module) and module[0] in _HARMLESS_MODULES
                continue
            pending.append(found)
            home = "/".join([*package, *module, "__init__.py"])
            if member and (host := _rival(found, home, member)):
                with importing:
                    from jitkern._sources.python_packages import rebinding

                if (line := rebinding(member, host, text, read_file(found[1]) or "")) == "":
                    pending.append((found[0], found[0] / home))
                elif line and line not in reexports.setdefault(home, {}):
                    reexports[home][line] = None
                    follow(home, found[0], line)

    for root, path in pending:
        if (relative := path.relative_to(root)).as_posix() not in files:
            follow(relative.as_posix(), root, add_file(files, relative.as_posix(), path))
            for folder in relative.parents[:-1]:
                packages[f"{folder.as_posix()}/__init__.py"] = root / folder / "__init__.py"
    hosts = {name: read_file(path) or "" for name, path in packages.items() if name not in files}
    files |= {name: "".join(lines) for name, lines in reexports.items() if name not in files}

    stems = [Path(name).stem for name in files]
    hosts = {name: text for name, text in hosts.items() if any(stem in text for stem in stems)}
    if self_contained and not hosts and not any(w in t for t in files.values() for w in _WAYS_OUT):
        return files, ()
    with importing:
        from jitkern._sources.python_inputs import Slice

    return files, Slice(files, hosts, function).variables()


def _rival(found: tuple[Path, Path], home: str, member: str) -> str | None:
    """The package's `__init__.py`, if it may bind the name of the submodule that was found."""
    root, path = found
    if path in (root / home, root / home.replace("/__init__.py", ".py")) or "/" not in home:
        return None
    text = read_file(root / home)
    return text if text and member in text else None


def _with_imports(name: str, text: str) -> ast.Module:
    """As much of a file as holds its imports, since parsing its kernels would slow every hit."""
    head, found, _ = text.partition("\n@")
    with suppress(SyntaxError, ValueError):
        if found and text.find("import", len(head)) < 0:
            return ast.parse(head)
    return parse(name, text)


def _imports(tree: ast.Module) -> Iterator[tuple[int, list[str], str | None]]:
    """Every import in a file, as its count of leading dots, its module and the name taken."""
    statements: list[ast.AST] = [tree]
    for node in statements:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split("."), None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, module, alias.name) for alias in node.names)
        else:
            statements += (n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr))


def _find_module(
    roots: Sequence[Path], module: list[str], member: str | None
) -> tuple[Path, Path] | None:
    if module[:1] == ["triton"]:
        return None
    for root in roots:
        for parts in ([*module, member], module) if member else (module,):
            for tail in ("/__init__.py", ".py"):
                if parts and is_file(path := root / ("/".join(parts) + tail)):
                    return root, path
    return None
