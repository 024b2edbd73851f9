"""The sweep's machinery, on a few steps of made-up data."""

import math

import pytest

from benchmarks import sweep
from benchmarks.small_tasks import SMALL_TASKS


@pytest.mark.parametrize("task", [task for task in SMALL_TASKS if task != "lora"])  # that one needs a download
def test_task_trains(task, data, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # seed_everything sets it; this restores it afterwards
    row = sweep.run(task, "1", sweep.PLAIN, "0", data, steps=2)
    assert not row["failure"] and math.isfinite(float(row["gain"]))


def test_totals_count_the_runs_that_are_ruined_unguarded():
    gains = {"1": (2.0, 2.0), "3": (1.8, 1.7), "10": (0.9, 1.9), "30": (math.nan, 1.5), "100": (-5.0, 1.0)}
    rest = {"task": "gru", "seed": "0", "rollbacks": "0", "alerts": "0", "lr_scale": "1"}
    rows = [
        {**rest, "factor": factor, "arm": arm, "gain": str(gain)}
        for factor, pair in gains.items()
        for arm, gain in zip((sweep.PLAIN, sweep.OURS), pair, strict=True)
    ]
    text = sweep.report(rows)
    assert "| Development, Stabilizer | 3 | 1 | 1 | 0.50 | 0 of 1 | -0.05 |" in text and "| 0.00 → 0.75 |" in text
