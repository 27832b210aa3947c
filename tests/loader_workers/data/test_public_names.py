"""Users' jobs import the readers, so a released name stays for good."""

import ast
import importlib
import inspect
import pkgutil

import pytest

from loader_workers import data

RELEASED = [
    "arrays.DAMAGE",
    "arrays.MAX_UNPACKED_BYTES",
    "arrays.fingerprint",
    "arrays.read_npz",
    "corpus.Corpus",
    "corpus.Lines",
    "fashion.CLASSES",
    "fashion.FOLDER",
    "fashion.fashion_mnist",
    "images.FORMATS",
    "images.HASHED_BYTES",
    "images.HASHED_FILES",
    "images.ImageFiles",
    "images.MAX_FOLDER_DEPTH",
    "images.SUFFIXES",
    "images.UNREADABLE_SUFFIXES",
    "images.class_folders",
    "images.read_image",
    "mapped.Mapped",
    "tables.DELIMITERS",
    "tables.MAX_TITLE_LINES",
    "tables.read_table",
    "text.MAX_LINE_BYTES",
    "text.decode_lines",
    "text.is_gzip",
    "text.read_lines",
    "tokens.Tokens",
    "tokens.Windows",
    "tokens.files_under",
    "tokens.read_ids",
    "tokens.read_text",
]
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


def test_every_released_name_is_still_exported():
    exported = {f"{module}.{name}" for module in READERS for name in reader(module).__all__}
    assert [name for name in RELEASED if name not in exported] == []


@pytest.mark.parametrize("module", [reader(name) for name in READERS], ids=READERS)
def test_a_reader_exports_exactly_the_public_names_that_it_defines(module):
    assert set(module.__all__) == {name for name in defined_names(module) if not name.startswith("_")}
