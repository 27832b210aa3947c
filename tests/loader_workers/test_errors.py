import tomllib
from re import findall

import pytest

from loader_workers import StokerError, require
from tests.harness import ROOT


def test_a_missing_extra_is_named_with_the_command_that_installs_it():
    with pytest.raises(StokerError, match=r"module no_such_module, .*: pip install '\.\[images\]'"):
        require("no_such_module.part", "images")


def test_every_extra_that_the_code_asks_for_exists_and_is_part_of_all():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    sources = [file for package in ("trainer", "loader_workers") for file in (ROOT / package).rglob("*.py")]
    asked = {name for file in sources for name in findall(r'require\("[^"]+", "(\w+)"\)', file.read_text())}
    assert asked and asked <= set(extras)
    # nvjpeg brings torchvision, which must be of the same build as torch.
    assert all(name in extras["all"][0] for name in asked - {"nvjpeg"})
