import ast
from pathlib import Path

import pytest

import lockstep

RECIPES = Path(lockstep.__file__).parent / "recipes"


def dotted_names(tree, package):
    """Everything that a module imports, and every `a.b.c` that it reads."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node).partition("(")[0]


def is_private(name):
    first, *rest = name.split(".")
    if first in ("trainer", "run", "progress"):
        return rest[-1].startswith("_") and not rest[-1].endswith("__") if rest else False
    if first != "lockstep" or not rest or rest[0] == "recipes":
        return False
    if rest[0] == "datasets" and len(rest) > 1:
        return rest[1] not in lockstep.datasets.__all__
    return rest[0] not in lockstep.__all__


def private_names(source, package):
    return sorted(filter(is_private, set(dotted_names(ast.parse(source), package))))


@pytest.mark.parametrize("path", sorted(RECIPES.rglob("*.py")), ids=lambda path: str(path.relative_to(RECIPES)))
def test_a_recipe_uses_only_public_names(path):
    package = ["lockstep", "recipes", *path.relative_to(RECIPES).parts[:-1]]
    assert private_names(path.read_text(), package) == []


@pytest.mark.parametrize(
    "source",
    [
        "from lockstep.errors import suggest",
        "from ..config import flag",
        "import lockstep.cluster.world",
        "lockstep.datasets.cache.once",
        "trainer._strategy",
    ],
)
def test_the_check_sees_each_way_to_reach_a_private_name(source):
    assert private_names(source, ["lockstep", "recipes"])
