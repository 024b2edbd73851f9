"""A fit ends with a summary if anything happened in it, however it ends."""

import shlex

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_stability import NaNRollback, StabilityError, Stabilizer
from lightning_stability.incidents.causes import report_command
from tests.helpers import After, Net, batches, fit, poison_weight, spoiled
from tests.incidents.report.support import report


def summaries(caplog):
    return [record.message for record in caplog.records if "This fit had" in record.message]


def test_summary_names_a_command_that_works(caplog, capsys):
    fit(Net(), spoiled(batches(12), [2, 5]), Stabilizer(), After([8], poison_weight), logger=CSVLogger("my logs"))
    [summary] = summaries(caplog)
    first, gravest, second, last = summary.splitlines()
    assert first == "[stability] This fit had 3 incidents:"
    assert gravest.endswith(": 1 rollback, step 8") and second.endswith(": 2 skips, steps 2 to 5")
    [directory] = shlex.split(last.partition("lightning-stability report")[2])
    assert "3 incidents in steps 0 to 11: 1 rollback, 2 skips." in report(capsys, directory)


def test_command_is_quoted_for_the_shells_of_windows():
    assert report_command(r"C:\logs\v0", "win32") == r"lightning-stability report C:\logs\v0"
    assert report_command(r"C:\my logs", "win32") == r'lightning-stability report "C:\my logs"'


def test_healthy_fit_is_silent_even_after_a_troubled_one(caplog):
    callback = NaNRollback()
    fit(Net(), spoiled(batches(5), [2]), callback)
    caplog.clear()
    fit(Net(), batches(5), callback)
    assert not [record for record in caplog.records if record.name == "lightning_stability"]


def test_summary_after_the_users_exception(caplog):
    with pytest.raises(ZeroDivisionError):
        fit(Net(), spoiled(batches(9), [2]), NaNRollback(), After([6], lambda *_: 1 / 0))
    [summary] = summaries(caplog)
    assert "1 incident:" in summary


def test_summary_after_a_stop(caplog):
    with pytest.raises(StabilityError):
        fit(Net(), spoiled(batches(9), range(2, 9)), NaNRollback(max_skips=2))
    [summary] = summaries(caplog)
    assert "1 stop" in summary.splitlines()[1]
