"""The pytest plugin that adds the callback, keeps to one process and one machine, and writes down each outcome."""

import functools
import ipaddress
import json
import os
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pytest
import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stabilizer", action="store_true", help="add Stabilizer(clipping=False) to every Trainer")
    parser.addoption("--outcomes", type=Path, help="a file that gets a line of JSON for each test")
    parser.addoption("--only", type=Path, help="a JSON list of the tests to run")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.stabilizer:
        add_to_every_trainer()
    torch.multiprocessing.start_processes = leave_out_ranks
    sys.addaudithook(leave_out_connections)
    config.pluginmanager.register(Recorder(config.option.outcomes))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.only:
        chosen = set(json.loads(config.option.only.read_text()))
        items[:] = [item for item in items if item.nodeid in chosen]


def pytest_runtest_setup() -> None:
    """Many tests set no seed, and each must meet the same data with the callback as without it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def add_to_every_trainer() -> None:
    """As a user would: at the end of the ``callbacks`` argument."""
    from lightning.pytorch import Trainer

    from lightning_stability import Stabilizer

    original = Trainer.__init__

    @functools.wraps(original)
    def guarded(self: Trainer, *args: Any, callbacks: Any = None, **kwargs: Any) -> None:
        given = callbacks if isinstance(callbacks, list) else [] if callbacks is None else [callbacks]
        ours = [] if any(isinstance(each, Stabilizer) for each in given) else [Stabilizer(clipping=False)]
        original(self, *args, callbacks=[*given, *ours], **kwargs)

    Trainer.__init__ = guarded  # type: ignore[method-assign]


def leave_out_ranks(*args: object, **kwargs: object) -> NoReturn:
    pytest.skip("starts ranks")


def leave_out_connections(event: str, args: tuple[Any, ...]) -> None:
    """An audit hook, so it runs before the name is looked up or the connection is opened."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host and not is_loopback(os.fsdecode(host)):
        pytest.skip("connects to another machine")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Recorder:
    """A test has failed if its set-up, its body or its teardown has."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reports: list[pytest.TestReport] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        folder = Path.cwd()
        before, self._reports = set(folder.iterdir()), []
        result = yield
        self._write(item.nodeid, self._reports)
        # Lightning fails a test that leaves files here. If they stayed, the next test to write the same would pass.
        for path in set(folder.iterdir()) - before:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report.nodeid, [report], failure="unreadable")

    def _write(self, test: str, reports: list[Any], failure: str = "failed") -> None:
        failed = next((report for report in reports if report.failed), None)
        outcome = failure if failed else "skipped" if any(report.skipped for report in reports) else "passed"
        text = failed.longreprtext if failed else ""
        error = "\n".join(line[1:].strip() for line in text.splitlines() if line.startswith("E ")) or text
        with self._path.open("a") as file:
            file.write(json.dumps({"test": test, "outcome": outcome, "error": error}) + "\n")
