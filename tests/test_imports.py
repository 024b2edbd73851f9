"""What tests may not import. The package's own rules are import-linter's contracts, in ``pyproject.toml``."""

import re
from pathlib import Path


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
