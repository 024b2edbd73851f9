"""Runs Lightning's own tests with ``Stabilizer(clipping=False)`` in every Trainer, and lists those that only it fails.

    python -m benchmarks.lightning_tests CHECKOUT [TESTS ...]

The tests come from the checkout and Lightning from the environment, so check out the tag of the installed release.
They need pytest-rerunfailures, pytest-timeout, cloudpickle, scikit-learn and tensorboard. All run once with the
callback, and those that fail run again without it. Tests that start ranks or connect to another machine are skipped.
The exit status is 1 if ``known.toml`` does not explain a failure.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

FOLDERS = ("trainer", "loops", "callbacks", "checkpointing", "core", "models", "tuner")
KNOWN = Path(__file__).with_name("known.toml")
TESTS = "tests/tests_pytorch"
TIMEOUT_SECONDS = 300  # for one test, so that a hang is a failure


@dataclass(frozen=True)
class Result:
    test: str
    outcome: str  # passed, failed or skipped; or unreadable, for a file that cannot be imported
    error: str

    @property
    def name(self) -> str:
        return self.test.removeprefix(f"{TESTS}/")


def run(checkout: Path, arguments: Sequence[str], output: Path) -> list[Result]:
    """In a copy of the tests, and from their folder, where Lightning looks for files that a test leaves behind."""
    outcomes, log = output.with_suffix(".jsonl"), output.with_suffix(".log")
    outcomes.write_text("")
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    environment = {"PYTEST_TIMEOUT": str(TIMEOUT_SECONDS), **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "pytest", "-p", f"{__package__}.plugin", f"--outcomes={outcomes}", *arguments]
    command += ["--continue-on-collection-errors", "--tb=short", "--color=no"]
    with tempfile.TemporaryDirectory() as copy, log.open("w") as file:
        shutil.copytree(checkout / "tests", Path(copy, "tests"))
        shutil.copy(checkout / "pyproject.toml", copy)
        status = subprocess.call(command, cwd=Path(copy, TESTS), env=environment, stdout=file, stderr=file)
    results = {each.test: each for each in (Result(**json.loads(line)) for line in outcomes.read_text().splitlines())}
    if status not in (0, 1) or not results:
        sys.exit(f"pytest did not get through the tests (exit status {status}):\n{log.read_text()[-2000:]}")
    return list(results.values())


def compare(checkout: Path, tests: Sequence[str], output: Path) -> tuple[list[Result], list[Result]]:
    """All results with the callback, and those of its failures that do not fail without it."""
    guarded = run(checkout, ["--stabilizer", *tests], output / "guarded")
    if not (failed := [each for each in guarded if each.outcome == "failed"]):
        return guarded, []
    (chosen := output / "failed.json").write_text(json.dumps([each.test for each in failed]))
    files = dict.fromkeys(each.name.partition("::")[0] for each in failed)
    plain = run(checkout, [f"--only={chosen}", *files], output / "plain")
    anyway = {each.test for each in plain if each.outcome == "failed"}
    return guarded, [each for each in failed if each.test not in anyway]


def kind_of(failure: Result, known: dict[str, Any]) -> str | None:
    """A known test that fails with another error is not explained."""
    file, _, function = failure.name.partition("[")[0].partition("::")
    for kind, entry in known.items():
        if (pattern := entry["tests"].get(file, {}).get(function)) and re.search(pattern, failure.error):
            return kind
    return None


def report(guarded: Sequence[Result], ours: Sequence[Result], known: dict[str, Any]) -> bool:
    """Print the counts and the list, and return whether every failure is explained."""
    counts = Counter(each.outcome for each in guarded)
    kinds = {kind: [each for each in ours if kind_of(each, known) == kind] for kind in known}
    unexplained = [each for each in ours if kind_of(each, known) is None]
    print(
        f"Lightning {version('lightning')}: {counts['passed']} passed, {counts['skipped']} skipped, "
        f"{counts['failed'] - len(ours)} failed also without the callback, {len(ours)} failed only with it."
    )
    for each in guarded:
        if each.outcome == "unreadable":
            print(f"Could not import {each.name}: {textwrap.shorten(each.error, 200)}")
    for kind in filter(kinds.get, kinds):
        names = [each.name for each in kinds[kind]]
        print(f"\n{kind} ({len(names)}): {known[kind]['reason']}", *names, sep="\n  ")
    print(f"\nNot explained: {len(unexplained)}")
    for failure in unexplained:
        print(f"  {failure.name}\n    {textwrap.shorten(failure.error, 200)}")
    return not unexplained


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of Lightning, which is only read")
    parser.add_argument("tests", nargs="*", default=FOLDERS, help=f"under {TESTS}; by default {', '.join(FOLDERS)}")
    parser.add_argument("--known", type=Path, default=KNOWN, help="the known failures, by kind")
    parser.add_argument("--output", type=Path, help="a folder in which to keep pytest's output and each outcome")
    options = parser.parse_args(arguments)
    if not (options.checkout / TESTS).is_dir():
        parser.error(f"{options.checkout} has no {TESTS}, so it is not a checkout of Lightning")
    known = tomllib.loads(options.known.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        (output := (options.output or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        return 0 if report(*compare(options.checkout, options.tests, output), known) else 1


if __name__ == "__main__":
    sys.exit(main())
