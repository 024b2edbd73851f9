"""A short form of the awkward tasks, on generated data: the defaults must leave each within seed noise."""

import functools
import math
from pathlib import Path

import pytest

from benchmarks.awkward import AWKWARD
from benchmarks.awkward import __main__ as awkward
from benchmarks.awkward.__main__ import OURS, PLAIN, within_noise
from benchmarks.tables import read

# Each task's steps, and a score that only a run which learns can reach.
SHORT = {"wake-word": (360, 0.5), "wake-word-weighted": (240, 0.55), "claims": (400, 0.4), "one-lever": (500, 0.5)}


@pytest.fixture(autouse=True)
def restored_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # seed_everything sets it; this restores it afterwards


@functools.cache
def runs(task, arm):
    return [awkward.run(task, arm, seed, None, SHORT[task][0]) for seed in "012"]


@pytest.mark.parametrize("task", SHORT)
def test_defaults_do_no_harm_and_raise_no_alarm(task):
    plain, guarded = runs(task, PLAIN), runs(task, OURS)
    assert min(float(row["score"]) for row in plain) > SHORT[task][1]
    assert within_noise(guarded, plain)
    assert all(row["rollbacks"] == row["alerts"] == "0" and int(row["spikes"]) <= 3 for row in guarded)


def test_clipping_at_the_median_loses_the_wake_word_and_says_so():
    clipped = runs("wake-word", "median")
    assert not within_noise(clipped, runs("wake-word", PLAIN))
    assert all(row["alerts"] == "1" for row in clipped)


@pytest.mark.parametrize("task", AWKWARD)
def test_task_trains(task, data):
    row = awkward.run(task, PLAIN, "0", data, steps=2)
    assert not row["failure"] and row["score"]


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ((4, 5, 6), "5.000 | 1.633 | yes | -1.000"),
        ((6, 6, 0), "4.000 | 1.633 | **no** | -7.000"),  # its own spread is no excuse
        ((9, 9, math.nan), "**no** | died"),
    ],
)
def test_seed_noise_is_that_of_the_unguarded_runs(scores, verdict):
    rest = {"task": "claims", "rollbacks": "0", "alerts": "0", "spikes": "0", "lr_scale": "1"}
    rows = [
        {**rest, "arm": arm, "seed": str(seed), "score": str(score)}
        for arm, each in {PLAIN: (5, 6, 7), OURS: scores}.items()
        for seed, score in enumerate(each)
    ]
    assert verdict in awkward.report(rows)


def test_runner_skips_what_is_done(capsys):
    command = "--data . --results out.csv --steps 2 --tasks claims --seeds 0"
    awkward.main(command.split())
    awkward.main([*command.split(), "1"])
    assert [row["seed"] for row in read(Path("out.csv"))] == ["0", "0", "1", "1"]
    assert "| claims | R² |" in capsys.readouterr().out
