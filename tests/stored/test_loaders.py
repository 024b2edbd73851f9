"""A list that names its data, the option that reads it, and the incidents of loaders and crashes keep opening."""

import re
import shutil
from pathlib import Path

from torch.utils.data import DataLoader

from lightning_stability import Incident
from tests.helpers import fit, read_incidents
from tests.incidents.report.support import report
from tests.salvage.records import Killing, Noting, all_but
from tests.stored.write import build_from_cli

STORED = Path(__file__).parent / "loaders-1"


def test_config_passes_over_the_stored_list_of_its_own_data():
    shutil.copytree(STORED / "stability", "stability")
    [callback, *_] = build_from_cli("--config", str(STORED / "config.yaml")).trainer.callbacks
    fit(module := Noting(), DataLoader(Killing([13]), 4), callback)
    assert module.seen == all_but(32, [13])


def test_report_shows_the_kinds_and_they_are_documented(capsys):
    text, kinds = report(capsys, STORED, "--html", "report.html"), {each["kind"] for each in read_incidents(STORED)}
    assert "SIGKILL" in text and "ended with an exception" in text and "Note:" not in text
    assert {"worker_died", "exception"} <= kinds <= set(re.findall(r"``(\w+)``", Incident.__doc__))
