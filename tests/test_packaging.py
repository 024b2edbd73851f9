"""The declared dependencies are those that are imported, at the versions that were run."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_lower_bounds_are_the_oldest_tested_set():
    extras = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    requirements = map(Requirement, PROJECT["dependencies"] + extras)
    bounds = {f"{r.name}=={bound.version}" for r in requirements for bound in r.specifier if bound.operator == ">="}
    assert bounds == {line for line in (ROOT / ".ci/oldest.txt").read_text().splitlines() if not line.startswith("#")}


def test_the_package_imports_only_what_it_declares():
    imported = set()
    for path in (ROOT / "lightning_stability").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    declared = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["report"]
    known = {
        "lightning_stability",
        *sys.stdlib_module_names,
        *(Requirement(r).name.replace("-", "_") for r in declared),
    }
    assert {name.partition(".")[0] for name in imported} <= known
