"""What may not be imported from where."""

import ast
from pathlib import Path

from lightning_stability import policies


def test_policies_import_neither_lightning_nor_torch():
    for path in Path(policies.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert name.split(".")[0] not in ("lightning", "pytorch_lightning", "torch"), path
