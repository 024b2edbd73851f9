"""A stored list of bad samples opens whole in every later release. If this fails, fix the reader, not the file."""

import shutil
from pathlib import Path

from lightning_stability.incidents.bad_samples import BadSample
from tests.incidents.report.support import report, write_samples

STORED = Path(__file__).parent / "bad-samples-1"


def test_report_reads_the_list(capsys):
    text = report(capsys, STORED, "--html", "report.html")
    assert "4 bad samples, 7 failures, and 2 more" in text and "Note:" not in text
    assert "train, index 412, 'größe.wav', 3 failures: batch['noisy'] held non-finite values" in text
    assert "val/1, index 17 (uncertain), 'b.wav', 2 failures" in text
    assert "train, index 'key-7', 1 failure" in text and "val, index unknown, 'c.wav', 1 failure" in text
    assert "größe.wav" in Path("report.html").read_text(encoding="utf-8")


def test_later_fit_adds_to_the_list(capsys):
    shutil.copytree(STORED / "stability", "stability")
    write_samples(BadSample("train", 412, None, "unreadable"))
    text = report(capsys, ".")
    assert "4 bad samples, 8 failures, and 2 more" in text and "'größe.wav', 4 failures: unreadable" in text
