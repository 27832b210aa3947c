"""Fails when jsonargparse imports a path in a way that `imports_replaced` does not see."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytest
from jsonargparse import ArgumentError, ArgumentParser

from loader_workers.compat.jsonargparse import import_object, imports_replaced


def test_import_object_takes_a_dotted_path():
    assert import_object("contextlib.suppress") is suppress


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Callable, "colorsys.Thing"),
        (type[Exception], "colorsys.Thing"),
        (Any, {"class_path": "colorsys.Thing"}),
        (ArgumentParser, {"class_path": "colorsys.Thing"}),
    ],
)
def test_every_import_is_replaced(kind, value, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    parser, asked = ArgumentParser(exit_on_error=False), []
    parser.add_argument("--option", type=kind)

    def look_up(path):
        asked.append(path)
        raise ImportError(path)

    with imports_replaced(look_up), suppress(ArgumentError, ImportError):
        parser.parse_object({"option": value})
    assert "colorsys.Thing" in asked and "colorsys" not in sys.modules
