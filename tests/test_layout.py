"""The limits that keep the tree readable. `lint-imports` checks the layers."""

from collections import Counter

from tests.harness import ROOT

SOURCES = [
    path
    for top in ("trainer", "loader_workers", "launch", "benchmarks", "tests")
    for path in (ROOT / top).rglob("*.py")
    if path.name != "__init__.py"
]


def test_no_folder_has_more_than_14_modules():
    assert {folder: count for folder, count in Counter(p.parent for p in SOURCES).items() if count > 14} == {}


def test_no_file_has_more_than_400_lines():
    assert [path for path in SOURCES if len(path.read_text().splitlines()) > 400] == []
