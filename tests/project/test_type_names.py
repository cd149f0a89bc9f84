"""A type's name has one meaning in the whole source."""

import ast
from collections import defaultdict

from support import PROJECT


def test_no_two_public_classes_share_a_name():
    homes = defaultdict(list)
    for path in (PROJECT / "src/onward").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path.relative_to(PROJECT)))
    assert "Task" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
