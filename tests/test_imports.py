"""What may not be imported from where."""

import ast
import re
from pathlib import Path

from lightning_stability import policies


def test_policies_import_neither_lightning_nor_torch():
    for path in Path(policies.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert name.split(".")[0] not in ("lightning", "pytorch_lightning", "torch"), path


def test_no_file_imports_a_test_module():
    """What tests share belongs in a helper module or a fixture. That holds for the scripts in their strings too."""
    statement = re.compile(r"\bfrom +[\w.]+ +import +(?:\([^)]*\)|.*)|\bimport +.*")
    found = [
        f"{path}: {text}"
        for path in Path(__file__).parent.rglob("*.py")
        for text in statement.findall(path.read_text(encoding="utf-8"))
        if re.search(r"\btest_\w+", text)
    ]
    assert not found
