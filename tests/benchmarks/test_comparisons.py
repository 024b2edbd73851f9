"""The benchmarks' machinery, on a few steps of stand-in data."""

import dataclasses
import math
from pathlib import Path

import pytest

from benchmarks import clipping, recovery
from benchmarks.tasks import TASKS, train
from examples.detection.data import VOCDataModule
from examples.sequence.data import PronunciationDataModule
from examples.speech.data import SpeechData

SMALL_DATA = {
    "speech": lambda root: SpeechData(redraw_silent=True, batch_size=4, eval_size=4),
    "detection": lambda root: VOCDataModule(longest_side=64),
    "sequence": lambda root: PronunciationDataModule(batch_size=8, held_out=8),
}


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # seed_everything sets it; this restores it afterwards
    for name, load in SMALL_DATA.items():
        monkeypatch.setitem(TASKS, name, dataclasses.replace(TASKS[name], load=load))


def rows(arm, *scores):
    cell = {"task": "speech", "condition": "good", "arm": arm, "final_loss": "1", "clipped_share": "0"}
    return [{**cell, "score": str(score), "failure": "died" if math.isnan(score) else ""} for score in scores]


@pytest.mark.parametrize("name", TASKS)
def test_outliers_change_the_gradients_and_leave_the_data_as_it_was(name):
    before, spoiled, after = (train(TASKS[name], None, 0, steps=2, outlier_share=share) for share in (0, 0.5, 0))
    assert not before.failure and math.isfinite(before.score) and before.clipped_share == 0
    assert spoiled.norms != before.norms == after.norms


@pytest.mark.parametrize("arm", ["fixed-1.0", "zclip-package", "precedent", "median"])
def test_clipping_is_seen_whoever_does_it(arm):
    outcome = train(TASKS["speech"], None, 0, steps=4, outlier_share=0.25, **clipping.trainer_options(arm))
    assert outcome.clipped_share == 0.25 and max(outcome.applied_norms) < 1.001 < max(outcome.norms)


def test_run_that_dies_is_a_failure():
    outcome = train(TASKS["sequence"], None, 0, steps=4, lr_factor=1e30)
    assert outcome.failure and math.isnan(outcome.score)


def test_runner_skips_what_is_done(capsys):
    command = "--stand-in --results out.csv --steps 2 --tasks sequence --conditions good --arms precedent --seeds 0"
    clipping.main(command.split())
    clipping.main([*command.split(), "1"])
    assert [row["seed"] for row in clipping.read(Path("out.csv"))] == ["0", "1"]
    assert "| sequence, good | precedent |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [((4, 5, 6), "1.0000 | 1.6330 | yes"), ((3, 4, 5), "2.0000 | 1.6330 | **no**"), ((9, 9, math.nan), "it died")],
)
def test_default_is_judged_against_the_best_arm_that_never_died(scores, verdict):
    text = clipping.report(rows("none", 20, 20, math.nan) + rows("agc", 5, 6, 7) + rows("precedent", *scores))
    assert "1 of 3 died (rest 20.000)" in text and "**6.000 ± 1.000**" in text and verdict in text


def test_recovery_counts_the_steps_of_a_search():
    row = recovery.run("sequence", "10000", recovery.OURS, "0", None, 20)
    assert int(row["rollbacks"]) == 1 and float(row["lr_scale"]) < 0.1 and float(row["extra_steps"]) > 0.8
    assert float(recovery.run("sequence", "10000", "drop-and-clip", "0", None, 4)["extra_steps"]) == 0


def test_recovery_target_applies_where_the_unguarded_run_diverges():
    scores = {("0", "untrained"): 1, ("1", "unguarded"): 11, ("10", "unguarded"): 8, ("50", "unguarded"): math.nan}
    scores |= {("10", "Stabilizer"): 8, ("50", "Stabilizer"): 8.5}
    rest = {"task": "speech", "seed": "0", "failure": "", "rollbacks": "0", "lr_scale": "1"}
    rest |= {"extra_steps": "0", "extra_time": "0"}
    text = recovery.report({**rest, "factor": f, "arm": arm, "score": str(x)} for (f, arm), x in scores.items())
    assert "| speech, 10x | no | 70% |" in text and "| speech, 50x | yes | 75% (missed) |" in text
