"""Users' jobs import the readers, so each says which of its names are public."""

import ast
import importlib
import inspect
import pkgutil

import pytest

from loader_workers import data

READERS = [module.name for module in pkgutil.iter_modules(data.__path__)]


def reader(name):
    return importlib.import_module(f"{data.__name__}.{name}")


def defined_names(module):
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (one for one in ast.walk(node) if isinstance(one, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith(f"{module.__name__}."):
            yield from (alias.name for alias in node.names)  # a package's own modules


@pytest.mark.parametrize("module", [reader(name) for name in READERS], ids=READERS)
def test_a_reader_exports_exactly_the_public_names_that_it_defines(module):
    assert set(module.__all__) == {name for name in defined_names(module) if not name.startswith("_")}
