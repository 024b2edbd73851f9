"""What the oracle does not cross: a module's own way to cut, large state, and what is said without a proof."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_stability.rollback.trials import Trials
from tests.helpers import NAN, Net, actions, adamw, assert_identical, batches, by_sample, fit, guard, outcome, sgd
from tests.memory.micro_batches.support import (
    Cramped,
    assert_as_with_room,
    assert_near,
    contrastive,
    exhaust,
    mean_error,
    result,
    sequences,
    token_entropy,
)
from tests.memory.support import monitor, only
from tests.salvage.support import Rows, Touchy, assert_close, read_list, salvaging, without_the_bad


class TimeFirst(Cramped):
    def training_step(self, batch, batch_idx):
        return super().training_step([batch.x.transpose(0, 1), batch.target.T], batch_idx)

    def log(self, *args, **options):
        super().log(*args, **options | {"batch_size": 1})


class Declaring(TimeFirst):
    def stability_rows(self, batch):
        return batch.x.shape[1]

    def stability_select(self, batch, rows):
        return SimpleNamespace(x=batch.x[:, rows], target=batch.target[:, rows])


def time_first(data):
    return [SimpleNamespace(x=x.transpose(0, 1), target=target.T) for x, target in data]


def test_a_module_may_say_how_its_batches_are_cut():
    data, (callback, incidents) = sequences(4), monitor()
    assert actions(assert_as_with_room(Declaring, 20, time_first(data))[1]) == ["split"]
    fit(TimeFirst(60), time_first(sequences(3, long=[1])), callback)
    assert actions(incidents) == ["skip"]
    data[1][0][5, 0, 0] = NAN
    salvaged = fit(Declaring(), time_first(data), salvaging()[0])
    data[1] = tuple(torch.cat([part[:5], part[6:]]) for part in data[1])
    assert_near(result(salvaged), result(fit(Declaring(), time_first(data))))


def test_and_how_their_parts_are_weighed():
    def weighed(module, output, target):
        return ((output[..., 0] - target).square() * (target > 0)).sum() * (1 / int((target > 0).sum()))

    class Weighing(Cramped):
        def stability_weight(self, batch):
            return (batch[1] > 0).sum()

    data, (callback, incidents) = sequences(4), monitor()
    for _, target in data:
        target[:, 0] = 1
    _, declared = assert_as_with_room(lambda room: Weighing(room, loss=weighed), 20, by_sample(data))
    fit(Cramped(20, loss=weighed), by_sample(data), callback)
    assert actions(declared) == ["split"] and actions(incidents) == ["split", "alert"]
    assert incidents[1].details["error"] > 0.01 and "the gradient of a batch" in incidents[1].message


def test_ready_made_batches_whose_rows_depend_on_each_other_stay_whole():
    callback, incidents = monitor()
    fit(Cramped(60, loss=contrastive), sequences(3, long=[1]), callback)
    assert only(incidents).action == "skip" and "could not be shown to add up" in incidents[0].message


def test_a_validation_score_that_does_not_add_up_is_not_published():
    with pytest.raises(RuntimeError, match=r"(?s)allocate.*val_loss could not be shown to add up"):
        fit(Cramped(100, loss=contrastive), sequences(1), monitor()[0], val=by_sample(sequences(2, length=24)))


def test_dropout_does_not_hide_that_parts_add_up():
    def dropped(module, output, target):
        return token_entropy(module, nn.functional.dropout(output, 0.3), target)

    callback, incidents = monitor()
    fit(Cramped(20, loss=dropped), sequences(3), callback)
    assert actions(incidents) == ["split"]


class Taught(Cramped):
    """Its teacher is too large to be copied on suspicion."""

    def __init__(self, room, where):
        super().__init__(room, where, self.imitating)
        self.extra = nn.Linear(5, 20_000)
        self.teacher = copy.deepcopy(self.extra).requires_grad_(False)
        self.teacher.weight.mul_(0.5)

    def imitating(self, _, output, target):
        with torch.no_grad():
            wanted = self.teacher(output)
        self.teacher.weight.data.lerp_(self.extra.weight.data, 0.2)
        return mean_error(self, output, target) + 10 * (self.extra(output) - wanted).square().mean()


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_large_teacher_moves_once(where):
    _, incidents = assert_as_with_room(lambda room: Taught(room, where), 72, sequences(6, long=[3, 4], times=3))
    assert actions(incidents) == ["split"]


def test_and_is_not_split_before_it_is_known_to_move():
    callback, incidents = monitor()
    fit(Taught(20, "forward"), sequences(3), callback)
    assert (
        actions(incidents) == ["skip", "split"] and "teacher.weight, which had not been saved" in incidents[0].message
    )


def test_a_count_that_was_not_saved_is_not_made_twice():
    class Counting(Cramped):
        def training_step(self, batch, batch_idx):
            self.counts["rows"] += len(batch[0])
            if batch_idx in (2, 4) and len(batch[0]) > 6:
                exhaust()
            return super().training_step(batch, batch_idx)

    module, (callback, incidents) = Counting(), monitor()
    module.counts = {"rows": 0}
    fit(module, sequences(6), callback)
    assert actions(incidents) == ["skip", "split"] and module.counts == {"rows": 6 * 12}


def test_a_fault_of_one_random_draw_is_cut_out_of_that_draw():
    class Once(Rows):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            self.bad.pop(index, None)
            return sample

    rows, (callback, incidents) = Once(16, {11: "gradient"}), salvaging()
    salvaged = fit(Touchy(sgd()), DataLoader(rows, 8, collate_fn=lambda each: default_collate(each)), callback)
    assert actions(incidents) == ["salvage"] and list(read_list()) == [11]
    assert_close(outcome(salvaged), outcome(fit(Touchy(sgd()), without_the_bad(Rows(16, {11: "gradient"})))))


class Banked(Net):
    """Its run shows signs of trouble that trials clear."""

    def __init__(self):
        super().__init__(adamw(0.02, weight_decay=0))
        self.net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
        self.bank, self.state = torch.zeros(50_000, 128), SimpleNamespace(inner=SimpleNamespace(steps=0))

    def training_step(self, batch, batch_idx):
        self.state.inner.steps += 1
        self.bank[0, 0] += 1e-3
        shift = 500 + self.bank[0, 0].item() + 1e-3 * self.state.inner.steps
        return (self.net(batch[0]).squeeze(1) - 50 * batch[1] - shift).square().mean()


def test_silent_trials_leave_large_tensors_and_plain_records_as_they_were(monkeypatch):
    asked, possible, data = [], Trials.possible, batches(120, 0, size=4)
    monkeypatch.setattr(Trials, "possible", lambda self: asked.append(possible(self)) or asked[-1])
    callback, incidents = guard()
    assert_identical(outcome(fit(Banked(), data, callback)), outcome(fit(Banked(), data)))
    assert any(asked) and not incidents


@pytest.mark.parametrize("hook", ["looks", "flips in place", "replaces"])
def test_samples_are_read_again_only_if_a_hook_at_the_start_changes_the_batch(hook):
    class Hooked(Touchy):
        def on_train_batch_start(self, batch, batch_idx):
            for place, part in enumerate(batch if hook != "looks" else ()):
                batch[place] = part.flip(0) if hook == "replaces" else part.copy_(part.flip(0))

    rows = Rows(16, {11: "gradient"})
    salvaged = fit(Hooked(sgd()), DataLoader(rows, 8), salvaging()[0])
    assert_close(outcome(salvaged), outcome(fit(Touchy(sgd()), without_the_bad(rows))))
    assert (len(rows.asked) == 16) == (hook == "looks")
    assert ('"certain": true' in Path("stability/bad_samples.jsonl").read_text()) == (hook == "looks")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_salvage_keeps_what_the_modules_hooks_have_written(accumulate):
    class Noting(Touchy):
        def __init__(self):
            super().__init__(sgd())
            self.calls, self.zeroed = [], 0

        def training_step(self, batch, batch_idx):
            self.calls.append("step")
            return super().training_step(batch, batch_idx)

        def on_before_zero_grad(self, optimizer):
            self.zeroed += 1

        def on_train_batch_end(self, *_):
            self.calls.append("end")

    rows, guarded, plain = Rows(32, {11: "gradient"}), Noting(), Noting()
    fit(guarded, DataLoader(rows, 8), salvaging()[0], accumulate_grad_batches=accumulate)
    fit(plain, without_the_bad(rows), accumulate_grad_batches=accumulate)
    assert (guarded.calls, guarded.zeroed) == (plain.calls, plain.zeroed)


def test_salvage_counts_each_sample_of_accumulated_batches_once():
    class Counting(Touchy):
        count = 0

        def training_step(self, batch, batch_idx):
            self.count += len(batch[0])
            return super().training_step(batch, batch_idx)

    fit(module := Counting(sgd()), DataLoader(Rows(32, {11: "gradient"}), 8), salvaging()[0], accumulate_grad_batches=2)
    assert module.count == 31


class Recurrent(Cramped):
    def forward(self, x):
        return super().forward(x.cumsum(1) / 4)


@pytest.mark.parametrize(("make", "action"), [(Cramped, "skip"), (Recurrent, "salvage")])
def test_a_row_is_dropped_from_a_ready_made_batch_only_if_it_cannot_be_a_time_step(make, action):
    data, (callback, incidents) = sequences(3), salvaging()
    data[1][0][5, 0, 0] = NAN
    guarded = fit(make(), data, callback)
    data[1:2] = [tuple(torch.cat([part[:5], part[6:]]) for part in data[1])] * (action == "salvage")
    assert_near(*(list(each.lightning_module.parameters()) for each in (guarded, fit(make(), data))))
    assert actions(incidents) == [action]


@pytest.mark.parametrize("room", [12, 20])
def test_a_loss_term_that_joins_later_is_measured_at_once(room):
    def joined(module, output, target):
        return mean_error(module, output, target) + (output.std(0).mean() if module.global_step >= 3 else 0)

    callback, incidents = monitor()
    fit(Cramped(room, loss=joined), by_sample(sequences(4)), callback)
    assert [(each.action, each.step) for each in incidents] == [("split", 0), ("alert", 3)]
