"""Validation in micro-batches gives the scores of whole batches."""

from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torchmetrics.classification import MulticlassF1Score

from lightning_stability import NaNRollback, Stabilizer
from tests.helpers import NAN, actions, by_sample, fit, loader, make_trainer
from tests.memory.micro_batches.support import (
    CLASSES,
    Cramped,
    assert_as_with_room,
    assert_near,
    clips,
    exhaust,
    masked_error,
    mean_error,
    pad,
    result,
    sequences,
    summed_error,
    token_entropy,
)
from tests.memory.support import monitor, only
from tests.salvage.support import read_list


@pytest.mark.parametrize("loss", [mean_error, summed_error, token_entropy, masked_error])
@pytest.mark.parametrize("others", [list, lambda: [NaNRollback()]], ids=["alone", "with NaNRollback"])
def test_the_same_scores(loss, others):
    def options():
        return {"val": sequences(5, seed=3, long=[1, 3]), "max_epochs": 2}

    _, incidents = assert_as_with_room(partial(Cramped, loss=loss), 100, sequences(4), *others(), options=options)
    assert "validation batch 1 in epoch 0" in only(incidents).message
    assert "batch_size=4 for this validation loader" in incidents[0].message


def test_the_sanity_check_is_split_and_that_is_reported():
    def options():
        return {"val": sequences(3, long=[0]), "num_sanity_val_steps": 2}

    _, incidents = assert_as_with_room(Cramped, 100, sequences(3), options=options)
    assert "validation batch 0 in the sanity check" in only(incidents).message


def test_each_loader_has_its_own_sizes_and_scores():
    def run(room, *callbacks):
        trainer, val = make_trainer(*callbacks), [sequences(3, long=[1]), sequences(8, rows=7, length=20, seed=4)]
        trainer.fit(module := Cramped(room), loader(sequences(2)), list(map(loader, val)))
        assert len(module.failures) <= 1
        return result(trainer)

    assert_near(run(100, monitor()[0]), run(None))


class Collecting(Cramped):
    def __init__(self, room):
        super().__init__(room)
        self.predictions = []

    def validation_step(self, batch, batch_idx):
        self.predictions.append(predicted := self(batch[0]).flatten())
        super().validation_step(batch, batch_idx)
        return {"predicted": predicted, "names": [f"{value:.3f}" for value in batch[0][:, 0, 0]]}

    def on_validation_epoch_end(self):
        self.log("median", torch.cat(self.predictions).median())
        self.log("count", float(len(torch.cat(self.predictions))))


class Outputs(Callback):
    def __init__(self):
        self.given = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.given.append(outputs)


def test_lists_and_hooks_get_each_row_once():
    cramped, roomy, val = Outputs(), Outputs(), sequences(3, long=[1, 2])
    scores = result(fit(Collecting(100), sequences(2), monitor()[0], cramped, val=val))
    assert_near(scores, result(fit(Collecting(None), sequences(2), roomy, val=val)))
    assert [each.pop("names") for each in cramped.given] == [each.pop("names") for each in roomy.given]
    assert_near(cramped.given, roomy.given)


class Scoring(Cramped):
    def __init__(self, room):
        super().__init__(room)
        self.f1 = MulticlassF1Score(CLASSES)

    def on_validation_epoch_start(self):
        self.outputs, self.confusion = {"hits": []}, np.zeros((CLASSES, CLASSES))

    def validation_step(self, batch, batch_idx):
        if not self.fits(batch[0]):
            exhaust()
        predicted, target = self(batch[0])[:, 0].argmax(-1), batch[1][:, 0]
        self.outputs["hits"].append(predicted == target)
        np.add.at(self.confusion, (target.numpy(), predicted.numpy()), 1)
        self.f1(predicted, target)
        self.log_dict({"f1": self.f1, "misses": torch.sum(predicted != target).item() / len(target)})

    def on_validation_epoch_end(self):
        self.log_dict({"listed": float(len(torch.cat(self.outputs["hits"]))), "counted": self.confusion.sum()})


def test_scores_that_are_kept_by_hand():
    _, incidents = assert_as_with_room(
        Scoring, 100, sequences(2, rows=6), options=lambda: {"val": sequences(3, length=24)}
    )
    assert actions(incidents) == ["split"]


def test_single_rows_cannot_show_how_those_add_up():
    with pytest.raises(RuntimeError, match=r"(?s)allocate.*Scoring.confusion.*could not be shown to add up"):
        fit(Scoring(24), sequences(2, rows=6), monitor()[0], val=by_sample(sequences(3, length=24)))


def test_a_row_that_cannot_fit_is_left_out_and_listed():
    (callback, incidents), val = monitor(), clips(16, long=[11])
    (cramped := make_trainer(callback)).fit(Cramped(100), loader(sequences(2)), val)
    kept = [pad(val.dataset[:8]), pad(val.dataset[8:11] + val.dataset[12:])]
    assert_near(result(cramped), result(fit(Cramped(), sequences(2), val=kept)))
    assert actions(incidents) == ["split", "salvage"] and list(read_list()) == [11]


def test_rows_that_the_module_cuts_are_not_lost_for_their_padding():
    class Declaring(Cramped):
        def stability_rows(self, batch):
            return len(batch[0])

        def stability_select(self, batch, rows):
            return batch[0][rows], batch[1][rows]

    callback, incidents = monitor()
    make_trainer(callback).fit(Declaring(100), loader(sequences(2)), clips(16, long=[11]))
    assert actions(incidents) == ["split", "salvage"] and list(read_list()) == [11]


def test_a_batch_of_which_no_row_fits_raises_and_says_why():
    with pytest.raises(RuntimeError, match="allocate") as raised:
        fit(Cramped(60), sequences(2), monitor()[0], val=by_sample(sequences(2, long=[1], times=20)))
    assert "most of its rows do not fit" in "".join(raised.value.__notes__)


class Checking(Cramped):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if batch[0].isnan().any():
            raise ValueError("NaN in the input")


@pytest.mark.parametrize(("make", "rows"), [(Cramped, 12), (Cramped, 6), (Checking, 12)])
@pytest.mark.parametrize("room", [24, 72])
def test_a_bad_sample_in_a_batch_that_does_not_fit(make, rows, room):
    val = sequences(3, rows, long=[0])
    val[0][0][[0, 5], 2, 1] = NAN
    cramped = fit(make(room), sequences(2, rows=4), Stabilizer(clipping=False), val=by_sample(val))
    val[0] = tuple(torch.cat([part[1:5], part[6:]]) for part in val[0])
    assert_near(result(cramped), result(fit(Cramped(), sequences(2, rows=4), val=val)))


def test_a_batch_that_does_not_fit_and_has_no_good_sample():
    val = sequences(3, long=[0])
    val[0][0][:, 2, 1] = NAN
    cramped = fit(Cramped(48), sequences(2), Stabilizer(clipping=False), val=by_sample(val))
    assert_near(result(cramped), result(fit(Cramped(), sequences(2), val=val[1:])))


def test_the_variance_of_single_rows_is_not_taken_for_the_batch_s():
    class Spreading(Cramped):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("spread_loss", self(batch[0]).var(0).mean())

    with pytest.raises(RuntimeError, match=r"(?s)allocate.*spread_loss could not be shown to add up"):
        fit(Spreading(24), sequences(1, rows=4), monitor()[0], val=by_sample(sequences(1, long=[0])))


def test_the_module_is_left_as_it_was_and_validate_is_not_split():
    module, callback, val = Cramped(100), monitor()[0], sequences(2, long=[1])
    fit(module, sequences(2), callback, val=val)
    assert "validation_step" not in vars(module)
    with pytest.raises(RuntimeError, match="allocate"):
        make_trainer(callback).validate(module, loader(val), verbose=False)


def test_a_row_that_fails_by_chance_is_not_left_out():
    class Fragmented(Cramped):
        def fits(self, x):
            unlucky = [row for row in (3, 7) if len(x) == 1 and x.equal(val[0][0][[row]]) and row not in failed]
            if unlucky and self.trainer.validating:
                failed.extend(unlucky)
                return False
            return self.training or super().fits(x)

    val, failed, (callback, incidents) = sequences(1), [], monitor()
    cramped = fit(Fragmented(4), sequences(1), callback, val=by_sample(val))
    assert_near(result(cramped), result(fit(Cramped(), sequences(1), val=val)))
    assert failed == [3, 7] and actions(incidents) == ["split"]
