"""Recipes prove that the job API is enough only if they use nothing else, and the engine ignores them."""

import ast
import re
import tomllib

import pytest

import loader_workers
import trainer
from tests.harness import ROOT

PUBLIC = {f"{package.__name__}.{name}" for package in (trainer, loader_workers) for name in package.__all__}
RECIPES = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["stoker.jobs"])
USERS = sorted([*ROOT.glob("trainer/recipes/**/*.py"), *ROOT.glob("examples/*.py")])
ENGINE = sorted({*ROOT.glob("trainer/**/*.py"), *ROOT.glob("loader_workers/**/*.py")} - set(USERS))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def private_imports(source):
    def is_public(name):
        in_open_package = re.match(r"(trainer\.recipes|loader_workers\.data)\.", name) and "._" not in name
        return name in PUBLIC or name in ("trainer", "loader_workers") or in_open_package

    ours = re.compile(r"\.|(trainer|loader_workers|launch)\b")
    return [name for name in imports(ast.parse(source)) if ours.match(name) and not is_public(name)]


def recipes_named(source):
    tree = ast.parse(source)
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    paths = [text for text in [*imports(tree), *strings] if isinstance(text, str)]
    return (strings & RECIPES) | {path for path in paths if "trainer.recipes" in path}


def test_no_recipe_or_example_imports_anything_private():
    assert len(USERS) > len(RECIPES)
    assert {path: found for path in USERS if (found := private_imports(path.read_text()))} == {}


def test_the_engine_names_no_recipe():
    assert ROOT / "trainer" / "step" / "update.py" in ENGINE
    named = {(path.name, name) for path in ENGINE for name in recipes_named(path.read_text())}
    assert named <= {("train.py", "lm"), ("__main__.py", "lm")}  # The two commands' default job.


@pytest.mark.parametrize(
    "source",
    [
        "from trainer.run import JobRun",
        "from trainer import run",
        "import loader_workers.plan",
        "from loader_workers.data.arrays import _read",
        "from .. import loop",
    ],
)
def test_a_private_import_would_be_caught(source):
    assert private_imports(source)


@pytest.mark.parametrize("source", ["from trainer.recipes import grow", "special = name == 'grow'"])
def test_a_named_recipe_would_be_caught(source):
    assert recipes_named(source)
