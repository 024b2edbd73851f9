"""The script that runs Lightning's tests, on a checkout that has a few of our own."""

import json
from pathlib import Path

import pytest

from benchmarks.lightning_tests import __main__ as script
from benchmarks.lightning_tests.plugin import leave_out_connections

TESTS = """
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer

def trainer(**options):
    return Trainer(logger=False, barebones=True, **options)

@pytest.fixture
def tidy():
    yield
    assert not Path("litter").exists(), "left behind"

def test_passes():
    assert trainer(callbacks=(own := Callback())).callbacks[0] is own

def test_fails_anyway():
    assert trainer().loggers

def test_starts_ranks():
    torch.multiprocessing.start_processes(print)

def test_known():
    assert not trainer().callbacks

@pytest.mark.parametrize("run", [1, 2])
def test_fails_in_teardown(tidy, run):
    assert not Path("litter").exists(), "from another test"
    if trainer().callbacks:
        Path("litter").mkdir()
"""
KNOWN = """
[listed]
reason = "It is in the list."
[listed.tests."trainer/test_it.py"]
test_known = "Stabilizer"
test_fails_in_teardown = "some other error"
"""


def test_lists_what_fails_only_with_the_callback(capsys):
    (folder := Path("checkout", script.TESTS, "trainer")).mkdir(parents=True)
    Path("checkout/pyproject.toml").write_text("[tool.pytest.ini_options]")
    (folder / "test_it.py").write_text(TESTS)
    (folder / "test_needs_more.py").write_text("import not_installed")
    Path("known.toml").write_text(KNOWN)
    before = set(Path("checkout").rglob("*"))

    assert script.main(["checkout", "trainer", "--known=known.toml", "--output=kept"]) == 1
    explained, unexplained = capsys.readouterr().out.split("Not explained: 2")
    assert "1 passed, 1 skipped, 1 failed also without the callback, 3 failed only with it" in explained
    assert "trainer/test_needs_more.py" in explained.partition("Could not import")[2].splitlines()[0]
    assert "listed (1): It is in the list.\n  trainer/test_it.py::test_known" in explained
    assert "test_fails_in_teardown[2]" in unexplained and "from another test" not in unexplained
    again = [json.loads(line)["outcome"] for line in Path("kept/plain.jsonl").read_text().splitlines()]
    assert again == ["failed", "passed", "passed", "passed"]
    assert set(Path("checkout").rglob("*")) == before


def test_folder_that_is_no_checkout(capsys):
    with pytest.raises(SystemExit):
        script.main(["."])
    assert "not a checkout of Lightning" in capsys.readouterr().err


def test_only_connections_to_other_machines_are_left_out():
    """The hook is given the events, and no socket is opened."""
    leave_out_connections("socket.getaddrinfo", ("localhost", 80))
    leave_out_connections("socket.connect", (None, ("::1", 80, 0, 0)))
    leave_out_connections("socket.connect", (None, "a/unix/socket"))
    for event in (("socket.getaddrinfo", (b"elsewhere.invalid", 80)), ("socket.connect", (None, ("192.0.2.1", 80)))):
        with pytest.raises(pytest.skip.Exception):
            leave_out_connections(*event)
