"""Batches that have lost some rows, or all: what is left of them, what the module makes of that, and what is listed."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from tests.helpers import Net, actions, finite, fit, outcome, sgd
from tests.salvage.scoring import TRUNCATED, Scored, guarded
from tests.salvage.support import Drive, Rows, Touchy, assert_close, in_batches, read_list, salvaging

pytestmark = pytest.mark.filterwarnings("ignore:Trying to infer")

FIELDS = {
    "count": lambda x: len(x),
    "tokens": lambda x: x.numel(),
    "share": lambda x: torch.tensor(1 / len(x)),
    "partners": lambda x: torch.arange(len(x)) // 2 * 2,
    "pairs": lambda x: torch.eye(len(x)),
}


def with_field(name):
    def collate(samples):
        x, y = default_collate(samples)
        return x, y, FIELDS[name](x)

    return collate


class Checking(Touchy):
    def __init__(self, name):
        super().__init__(sgd())
        self.name = name

    def training_step(self, batch, batch_idx):
        assert torch.equal(torch.as_tensor(batch[2]), torch.as_tensor(FIELDS[self.name](batch[0])))
        return super().training_step(batch[:2], batch_idx)


@pytest.mark.parametrize("name", FIELDS)
def test_field_that_counts_rows_or_points_to_them_is_made_anew(name):
    rows, (callback, incidents) = Rows(40, {3: "nan", 14: "gradient", 25: "nan"}), salvaging()
    salvaged = fit(Checking(name), in_batches(rows, 10, collate_fn=with_field(name)), callback)
    drawn = [[i for i in range(at, at + 10) if i not in rows.bad] for at in range(0, 40, 10)]
    assert actions(incidents) == ["salvage"] * 3
    assert_close(outcome(salvaged), outcome(fit(Touchy(sgd()), DataLoader(rows, batch_sampler=drawn))))


def test_or_else_the_batch_is_not_cut():
    callback, incidents = salvaging()
    fit(Checking("count"), list(in_batches(Rows(32, {3: "nan"}), collate_fn=with_field("count"))), callback)
    assert actions(incidents) == ["skip"]


class Fixed(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0].view(8, 8), batch[1]), batch_idx)


@pytest.mark.parametrize("replay", [True, False])
def test_module_that_needs_whole_batches_gets_them(replay):
    callback, incidents = salvaging(salvage="auto", replay=replay)
    trainer = fit(Fixed(), in_batches(Rows(40, dict.fromkeys([3, 20, 30], TRUNCATED))), callback)
    assert actions(incidents) == ["salvage", "skip", "salvage", "salvage"] and finite(outcome(trainer))
    assert ["filled the gap" in incident.message for incident in incidents] == [False, False, True, True]


def test_and_from_a_drive_that_fails_now_and_then():
    callback, incidents = salvaging()
    fit(Fixed(), in_batches(Drive(320, lambda read: random.Random(read).random() < 0.1)), callback)
    assert sum("filled the gap" in incident.message for incident in incidents) > 5


@pytest.mark.parametrize(("replay", "times"), [(True, 1), (True, 99), (False, 1)])
def test_bug_that_falls_on_a_short_batch_raises(replay, times):
    class Buggy(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1 and left:
                left.pop()
                raise RuntimeError("oops")
            return super().training_step(batch, batch_idx)

    left = list(range(times))
    with pytest.raises(RuntimeError, match="oops"):
        fit(Buggy(), in_batches(Rows(32, {9: TRUNCATED})), salvaging(replay=replay)[0])


def test_only_batches_as_short_as_one_that_has_raised_are_filled():
    class Sizes(Net):
        def on_train_batch_start(self, batch, batch_idx):
            sizes.append(len(batch[0]))

    sizes, rows = [], Rows(64, dict.fromkeys([*range(9, 16), 20, *range(25, 32)], TRUNCATED))
    fit(Sizes(), in_batches(rows), salvaging()[0])
    assert sizes[:4] == [8, 1, 7, 8]


@pytest.mark.parametrize("salvage", [True, "auto"])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(("how", "listed"), [("nan", range(8, 14)), ("gradient", range(8, 16))])
def test_samples_of_a_batch_that_goes_whole_are_listed(how, listed, accumulate, salvage):
    rows = Rows(48, dict.fromkeys(range(8, 14), how))
    fit(Touchy(), in_batches(rows), salvaging(salvage=salvage)[0], accumulate_grad_batches=accumulate)
    found = read_list()
    assert list(found) == list(listed) and ("left out whole" in found[8][1]) == (how == "gradient")


def test_in_validation_its_samples_tell_which_is_bad():
    class Flat(Scored):
        def validation_step(self, batch, batch_idx):
            return super().validation_step((batch[1].view(-1, 8), batch[0]), batch_idx)

    def collate(samples):
        x, y = default_collate(samples)
        return y, x.flatten()

    val = DataLoader(Rows(24, {9: "nan"}), 4, collate_fn=collate)
    guarded(Flat(), val, guard={"replay": False})
    assert list(read_list()) == [9]
