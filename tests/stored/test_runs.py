"""Several runs in one log directory open in every later release. Fix the reader, not the files."""

import shutil
from pathlib import Path

from lightning_stability import NaNRollback
from lightning_stability.incidents.report.run import read_run
from tests.helpers import Net, batches, fit

STORED = Path(__file__).parent / "runs-1"


def test_each_run_has_its_own_counts_and_all_share_the_list():
    first, second = (read_run(str(STORED / "logs" / folder)) for folder in ("stability", "stability/run-2"))
    assert sum(first.summary.counts.values()) == 1 and sum(second.summary.counts.values()) == 2
    assert first.samples_path == second.samples_path


def test_new_run_comes_after_them():
    shutil.copytree(STORED / "logs", "logs")
    fit(Net(), batches(2), callback := NaNRollback(), default_root_dir="logs")
    assert callback.summary.directory.endswith("stability/run-3")
