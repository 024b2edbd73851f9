"""Validation steps that only store what they get, and leave the scores to the epoch's end."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from tests.helpers import NAN, actions, assert_identical, finite
from tests.salvage.scoring import guarded, scores
from tests.salvage.storing import STORES, Storing, tasks
from tests.salvage.support import assert_close


class Checking(Storing):
    def score(self, predictions, labels):
        if predictions.isnan().any():
            raise ValueError("Input contains NaN")
        return super().score(predictions, labels)


class Unmasked(Storing):
    def score(self, predictions, labels):
        return (predictions - labels).square().mean()


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("store", STORES)
def test_labels_that_are_masked_later_are_left_alone(store, replay):
    options, module = {"max_epochs": 2, "num_sanity_val_steps": 1}, Storing(store)
    found, incidents = guarded(module, tasks(), guard={"replay": replay}, **options)
    assert_identical(found, scores(Storing(store), tasks(), **options))
    assert not incidents and module.passes.made() == 3


@pytest.mark.parametrize("sanity", [0, 2])
@pytest.mark.parametrize(("kind", "store"), [(Storing, "column"), (Storing, "metric"), (Checking, "numbers")])
def test_input_that_spoils_the_epochs_end_goes_before_any_callback_sees_the_score(kind, store, sanity):
    best, module = ModelCheckpoint(monitor="val_loss"), kind(store)
    options = {"max_epochs": 3, "enable_checkpointing": True, "num_sanity_val_steps": sanity}
    found, incidents = guarded(module, tasks(bad=[2, 20]), EarlyStopping("val_loss"), best, **options)
    streams = torch.get_rng_state()
    assert_close(found, scores(kind(store), tasks(without=[2, 20]), max_epochs=3, num_sanity_val_steps=sanity))
    assert torch.equal(streams, torch.get_rng_state()) and module.training
    assert [incident.details["left_out"] for incident in incidents] == [2] * 3 and "epoch=2" in best.best_model_path
    assert module.passes.made() == 4 + bool(sanity)


@pytest.mark.parametrize(("replay", "done"), [(True, ["salvage"] * 2), (False, ["alert", "salvage"])])
def test_so_does_a_label_that_is_not_masked(replay, done):
    val = tasks(unlabelled=False)
    val.dataset.tensors[1][11] = NAN
    found, incidents = guarded(Unmasked(), val, max_epochs=2, guard={"replay": replay})
    assert actions(incidents) == done and finite(found)
    assert all("dataset index 11" in incident.message for incident in incidents)


def test_labels_are_not_blamed_for_a_score_that_is_nan_without_them():
    class Broken(Storing):
        def score(self, predictions, labels):
            return super().score(predictions, labels) * (NAN if self.current_epoch < 2 else 1)

    module = Broken()
    found, incidents = guarded(module, tasks(), max_epochs=3)
    assert_identical(found, scores(Broken(), tasks(), max_epochs=3))
    assert actions(incidents) == ["alert"] * 2 and module.passes.made() == 5
    assert not any("held non-finite" in incident.message for incident in incidents)


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_bug_at_the_epochs_end_still_raises(error):
    class Buggy(Storing):
        def score(self, predictions, labels):
            raise error("oops")

    with pytest.raises(error, match="oops"):
        guarded(Buggy(), tasks())
