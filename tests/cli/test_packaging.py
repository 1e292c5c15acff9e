import ast
import importlib.metadata
import os
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.cli import REPOSITORY, python, succeeded

import lockstep

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
EXTRAS = [
    line for name, lines in PROJECT["optional-dependencies"].items() if name not in ("dev", "bench") for line in lines
]
REQUIREMENTS = [Requirement(line) for line in PROJECT["dependencies"] + EXTRAS]


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    succeeded(python("-m", "build", "--no-isolation", "--outdir", tmp_path, REPOSITORY, cwd=tmp_path))
    (wheel,) = tmp_path.glob("*.whl")  # built from the source archive, so this tests both
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        archive.extractall(tmp_path / "site")

    source = REPOSITORY / "src"
    files = [path for path in source.glob("lockstep/**/*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.relative_to(source).as_posix() for path in files} == {n for n in names if n.startswith("lockstep/")}
    assert {"lockstep/py.typed", f"torch_lockstep-{lockstep.__version__}.dist-info/licenses/LICENSE"} <= names

    script = (
        "from importlib.metadata import entry_points; import lockstep; print(lockstep.__file__);"
        "entry_points(group='console_scripts')['lockstep'].load()(['--version'])"
    )
    result = succeeded(python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}))
    assert result.out.splitlines() == [str(tmp_path / "site/lockstep/__init__.py"), f"lockstep {lockstep.__version__}"]


def test_every_library_that_the_source_imports_is_declared():
    modules = set()
    for path in REPOSITORY.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    libraries = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"lockstep"}
    providers = importlib.metadata.packages_distributions()
    declared = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS}
    assert [name for name in libraries if not declared & set(map(canonicalize_name, providers.get(name, [name])))] == []


@pytest.mark.parametrize("requirement", REQUIREMENTS, ids=lambda requirement: requirement.name)
def test_each_dependency_has_a_lower_bound_and_admits_the_version_under_test(requirement):
    assert ">=" in str(requirement.specifier)
    try:
        installed = importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{requirement.name} is not installed")
    assert requirement.specifier.contains(installed, prereleases=True)
