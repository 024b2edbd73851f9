"""The salvage benchmark's machinery, on a few steps of stand-in data."""

import math
from pathlib import Path

import pytest

from benchmarks import salvage
from benchmarks.tables import read


@pytest.fixture(autouse=True)
def forget_the_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # seed_everything sets it; this restores it afterwards


def unguarded(condition, batches):
    return salvage.run((condition, "unguarded", "0"), None, 2, batch_size=4, batches_per_epoch=batches, eval_size=8)


@pytest.mark.parametrize(("condition", "error"), [("mixed-10%", "LibsndfileError"), ("silent-10%", "ValueError")])
def test_unguarded_run_dies_of_the_damage(condition, error):
    row = unguarded(condition, 20)
    assert row["failure"] == f"{error} at step {row['updates']}" and math.isnan(float(row["score"]))


def test_one_nan_validation_clip_stops_a_run_after_its_first_epoch():
    row = unguarded("mixed-1%", 3)  # too few samples for any of the training set to be damaged
    assert row["failure"] == "EarlyStopping at step 3" and math.isfinite(float(row["score"]))


def test_runner_skips_what_is_done(capsys):
    command = "--results out.csv --epochs 2 --batches-per-epoch 2 --conditions clean --arms unguarded --seeds 0"
    salvage.main(command.split())
    salvage.main([*command.split(), "1"])
    rows = read(Path("out.csv"))
    assert [(row["seed"], row["steps"], row["updates"]) for row in rows] == [("0", "4", "4"), ("1", "4", "4")]
    assert "| finished, finished | 100.0%, 100.0% |" in capsys.readouterr().out


def test_table_sets_finished_runs_against_the_clean_one():
    columns = (*salvage.KEY, "score", "steps", "updates", "cpu_seconds", "failure")
    runs = [
        ("silent-10%", "skipping", "1", "nan", "0", "0", "1", "ValueError at step 0"),
        ("silent-10%", "skipping", "0", "6", "100", "20", "15", ""),
        ("clean", "unguarded", "0", "8", "100", "100", "10", ""),
    ]
    assert salvage.report(dict(zip(columns, run, strict=True)) for run in runs).splitlines()[2:] == [
        "| clean | unguarded | 8.00 | finished | 100.0% | 1.00x |",
        "| silent-10% | skipping | 6.00, died | finished, ValueError at step 0 | 20.0%, - | 1.50x, - |",
    ]
