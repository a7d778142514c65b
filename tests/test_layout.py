"""What `lint-imports` cannot see of the package's layout."""

import ast
from collections import defaultdict

from tests.support.processes import REPO

# Other libraries' members, which happen to be named like some of ours.
THEIRS = {"_active", "_version"}


def test_no_folder_uses_the_underscore_members_of_another():
    defined, used = defaultdict(set), []
    for file in (REPO / "jitkern").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(file.parent)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(file.parent)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.append((file, node.attr))
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined[node.attr].add(file.parent)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("jitkern"):
                used += ((file, alias.name) for alias in node.names)
    private = {name for name in defined if name[0] == "_" != name[1:2]} - THEIRS
    assert len(private) > 100
    assert not {(str(f), n) for f, n in used if n in private and f.parent not in defined[n]}
