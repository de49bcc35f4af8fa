"""What keeps the tree easy to enter. `lint-imports` checks the direction of imports."""

import ast

import cachekit
from cachekit import provisional
from scripts.machines import PROJECT


def python_files(*folders):
    return [path for folder in folders for path in (PROJECT / folder).rglob("*.py")]


def test_few_modules_lie_loose_in_the_package():
    assert len(list((PROJECT / "cachekit").glob("*.py"))) <= 12


def test_every_class_has_a_docstring():
    classes = [
        (path.name, node)
        for path in python_files("cachekit", "plugins", "scripts")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    ]
    assert classes and [(file, n.name) for file, n in classes if not ast.get_docstring(n)] == []


def test_every_published_name_exists():
    for module in (cachekit, provisional):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []
