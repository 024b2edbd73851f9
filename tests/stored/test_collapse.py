"""What a run knows of a collapse opens whole in every later release. If this fails, fix the reader, not the file."""

from pathlib import Path

import torch
import yaml

from lightning_stability import NaNRollback
from tests.helpers import batches, fit
from tests.rollback.collapsing import Model, perceptron

STORED = yaml.safe_load((Path(__file__).parent / "collapse-1" / "callbacks.yaml").read_text())


def test_resumed_run_knows_its_best_gradients_and_the_rate_that_collapsed():
    fit(Model(perceptron, 0.02), batches(60, size=32)).save_checkpoint("last.ckpt")
    torch.save(torch.load("last.ckpt", weights_only=True) | {"callbacks": STORED}, "last.ckpt")
    fit(Model(perceptron), batches(1), NaNRollback(), ckpt_path="last.ckpt", max_epochs=2).save_checkpoint("next.ckpt")
    states = STORED, torch.load("next.ckpt", weights_only=True)["callbacks"]
    before, after = (state["NaNRollback"]["guard"] for state in states)
    assert before["collapse"]["cuts"] == [1.0] and before["rate_plan"]["collapsed"] == 1.0
    for name, value in before["collapse"].items():
        assert after["collapse"][name] == value
    assert after["rate_plan"].items() >= before["rate_plan"].items()
